//! Where else a connection may go if its address fails. The app's own dialler would go on to the next address of the
//! name, but under capture its connect has succeeded already.

use std::net::SocketAddr;
use std::time::Instant;

use futures_util::future::join_all;
use tokio::time::timeout;

use super::Router;
use super::history::LateRefusal;
use crate::net::{Age, HostPort};

/// How many of the names that apps have dialled lately are tried.
const MAX_GUESSES: usize = 8;

impl Router {
    /// All addresses of those `names` that lead to `dialled`, in the resolver's order.
    pub async fn addresses_beside(&self, dialled: SocketAddr, names: &[String]) -> Vec<SocketAddr> {
        let mut lookups = Vec::new();
        for name in names {
            lookups.push(self.addresses_if_among_them(dialled, name));
        }
        join_all(lookups).await.concat()
    }

    /// The names that a gRPC app may have dialled, before it has said which. Its first call shows whether that was right.
    pub fn likely_names(&self, dialled: SocketAddr) -> Vec<String> {
        let history = self.history.lock();
        if matches!(history.refusal(dialled, Instant::now()), Some(LateRefusal::WrongAddress)) {
            return Vec::new();
        }
        let name =
            |endpoint: &HostPort| endpoint.server_name().filter(|_| endpoint.port == dialled.port()).map(str::to_owned);
        let given = self.membership.connector.settings.endpoints.iter().filter_map(name);
        history.dialled().filter_map(name).take(MAX_GUESSES).chain(given).collect()
    }

    /// Whether a call for these names may go to `reached`, though the app dialled another address. A call for a
    /// member's own name or address never may.
    pub async fn may_move(&self, dialled: SocketAddr, reached: SocketAddr, names: &[String]) -> bool {
        let may_move = self.addresses_beside(dialled, names).await.contains(&reached);
        if !may_move {
            self.history.lock().add_refusal(dialled, LateRefusal::WrongAddress, Instant::now());
        }
        may_move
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
