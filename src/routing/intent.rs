//! What an app meant to reach.

use rustls::pki_types::DnsName;

use super::Expected;
use crate::net::HostPort;

/// A client's whole list of endpoints may be in its `:authority`. Each name may cost a look-up.
const MAX_NAMES: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Intent {
    /// The app gave no name, so it means whoever is at the address.
    Address,
    /// The name that it dialled, from its SNI, its `Host` header or its proxy request.
    Name(String),
    /// The names in a gRPC call's `:authority`. They tell the cluster, but not the member: some clients send
    /// their first endpoint, or their whole list, to every member.
    Authority(Vec<String>),
    /// `--listen` or an alias.
    Listener(Expected),
}

impl Intent {
    /// An IP address or `localhost` says no more than the dialled address does.
    pub fn of_host(host: Option<&str>) -> Self {
        host.and_then(dns_name).map_or(Self::Address, Self::Name)
    }

    /// Takes one endpoint, or a list as in etcd 3.5.0's `#initially=[a:2379;b:2379]`.
    pub fn of_authority(authority: &str) -> Self {
        let authority = percent_encoding::percent_decode_str(authority).decode_utf8_lossy();
        let endpoints = authority.split([',', ';', '[', ']']).filter_map(|entry| HostPort::endpoint(entry).ok());
        let names: Vec<_> = endpoints.filter_map(|endpoint| dns_name(&endpoint.host)).take(MAX_NAMES).collect();
        if names.is_empty() { Self::Address } else { Self::Authority(names) }
    }

    pub fn names(&self) -> &[String] {
        match self {
            Self::Name(name) => std::slice::from_ref(name),
            Self::Authority(names) => names,
            Self::Address | Self::Listener(_) => &[],
        }
    }
}

fn dns_name(host: &str) -> Option<String> {
    let name = host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase();
    (DnsName::try_from(name.as_str()).is_ok() && name != "localhost").then_some(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_authority_gives_its_dns_names_in_every_form_that_clients_send() {
        for (authority, names) in [
            ("Etcd-0.lab.:2379", "etcd-0.lab"),
            ("#initially=[https://a.lab:2379;b.lab:2379]", "a.lab b.lab"),
            ("a.lab:2379%2Cb.lab:2379", "a.lab b.lab"),
            ("10.0.0.1:2379,[fd00::1]:2379", ""),
            ("localhost:2379", ""),
            ("", ""),
        ] {
            assert_eq!(Intent::of_authority(authority).names().join(" "), names, "{authority}");
        }
    }
}
