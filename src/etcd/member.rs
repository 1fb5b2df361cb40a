//! Members, and the ids of members and clusters.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::net::HostPort;

/// The most client URLs, and peer URLs, read for one member. Each may cost a DNS lookup and a connection.
const MAX_URLS: usize = 16;

/// A member as a list describes it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub id: MemberId,
    /// Empty until it has started.
    pub name: String,
    pub peer_urls: Vec<String>,
    pub client_urls: Vec<String>,
    pub is_learner: bool,
}

impl Member {
    /// Where its URLs say that it is: at each client URL, and at its peer URLs' hosts.
    pub fn endpoints(&self) -> Vec<HostPort> {
        let clients = self.client_endpoints();
        let mut endpoints = clients.clone();
        for peer in parse_all(&self.peer_urls) {
            for client in &clients {
                let endpoint = HostPort { host: peer.host.clone(), port: client.port };
                if !endpoints.contains(&endpoint) {
                    endpoints.push(endpoint);
                }
            }
        }
        endpoints.retain(|endpoint| !endpoint.ip().is_some_and(|ip| ip.is_unspecified()));
        endpoints
    }

    /// The endpoints that no other member of `list` names too, as all do with a Service or `localhost`.
    pub fn own_endpoints(&self, list: &[Self]) -> Vec<HostPort> {
        let others: Vec<_> = list.iter().filter(|other| other.id != self.id).flat_map(Self::endpoints).collect();
        self.endpoints().into_iter().filter(|endpoint| !others.contains(endpoint)).collect()
    }

    pub fn client_endpoints(&self) -> Vec<HostPort> {
        parse_all(&self.client_urls)
    }
}

macro_rules! id {
    ($name:ident) => {
        /// Shown in hexadecimal, as etcd shows it.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub u64);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:x}", self.0)
            }
        }
    };
}

id!(MemberId);
id!(ClusterId);

impl MemberId {
    /// In a list whose server gives no ids, as kine, etcd's grpc-proxy and `/v2/machines` do.
    pub const NONE: Self = Self(0);
}

fn parse_all(urls: &[String]) -> Vec<HostPort> {
    urls.iter().take(MAX_URLS).filter_map(|url| HostPort::from_url(url)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_that_all_advertise_is_nobodys_own() {
        let list = [1, 2].map(|id| Member {
            id: MemberId(id),
            peer_urls: vec![format!("https://peer-{id}:2380")],
            client_urls: vec!["https://service:2379".into()],
            ..Member::default()
        });
        assert_eq!(list[0].own_endpoints(&list), [HostPort { host: "peer-1".into(), port: 2379 }]);
    }
}
