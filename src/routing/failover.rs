//! Where else a connection may go if its address fails. The app's own dialler would go on to the next address of the
//! name, but under capture its connect has succeeded already.

use std::net::SocketAddr;

use futures_util::future::join_all;
use tokio::time::timeout;

use super::Router;
use crate::net::{Age, HostPort};

impl Router {
    /// All addresses of those `names` that lead to `dialled`, in the resolver's order.
    pub async fn addresses_beside(&self, dialled: SocketAddr, names: &[String]) -> Vec<SocketAddr> {
        let mut lookups = Vec::new();
        for name in names {
            lookups.push(self.addresses_if_among_them(dialled, name));
        }
        join_all(lookups).await.concat()
    }

    /// The name's addresses, or none if `dialled` is not one of them.
    async fn addresses_if_among_them(&self, dialled: SocketAddr, name: &str) -> Vec<SocketAddr> {
        let connector = &self.membership.connector;
        let endpoint = HostPort { host: name.to_owned(), port: dialled.port() };
        // The app may have a newer answer, however young the stored one is.
        for age in [Age::Recent, Age::New] {
            let resolving = connector.dns.addresses(&endpoint, age);
            let addresses = timeout(connector.timeout, resolving).await.unwrap_or_default();
            if addresses.contains(&dialled) {
                return addresses;
            }
        }
        Vec::new()
    }
}
