//! gRPC gives its name only with its first call, after a server has answered. Until then the sidecar has to guess.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use tokio::time::timeout;

use super::history::{LateRefusal, OpenMark, UnnamedClient};
use super::{Candidate, Intent, Router};
use crate::client::Target;
use crate::net::{Age, HostPort, NamedAddress};
use crate::telemetry::Failure;

/// The app's call waits for this look-up, which only decides whether to dial again.
const DNS_TIMEOUT: Duration = Duration::from_secs(1);

/// How many of the names that apps have dialled lately are tried.
const MAX_GUESSES: usize = 8;

/// A connection whose name has to be guessed if its address fails.
#[derive(Clone, Copy)]
pub struct Guess {
    pub client: UnnamedClient,
    is_held_back: bool,
}

impl Router {
    /// To be called once for each connection.
    pub fn begin_guess(&self, client: UnnamedClient) -> Guess {
        Guess { client, is_held_back: self.history.lock().hold_back(client, Instant::now()) }
    }

    /// The names that the client may have dialled, for when its address fails. After a wrong guess, a client with several
    /// members sends its call to another. One with a single member would lose the call, so only its own names count.
    pub fn likely_names(&self, Guess { client, is_held_back }: Guess) -> Vec<String> {
        if is_held_back {
            return Vec::new();
        }
        let history = self.history.lock();
        if history.has_only_one_endpoint(client) {
            return history.names_given_by(client.greeting).take(MAX_GUESSES).map(str::to_owned).collect();
        }
        let name = |endpoint: &HostPort| {
            endpoint.server_name().filter(|_| endpoint.port == client.dialled.port()).map(str::to_owned)
        };
        let given = self.membership.connector.settings.endpoints.iter().filter_map(name);
        history.dialled().filter_map(name).take(MAX_GUESSES).chain(given).collect()
    }

    pub fn note_first_call(&self, client: UnnamedClient, intent: &Intent) -> OpenMark {
        let mut history = self.history.lock();
        let mut names = intent.names().iter().map(String::as_str);
        let open = history.add_first_call(client, names.next());
        for name in names {
            history.add_first_call(client, Some(name));
        }
        open
    }

    /// Whether the call may go to `reached`, though the app dialled another address. A call for a member's own name or
    /// address never may.
    pub async fn may_move(&self, client: UnnamedClient, reached: SocketAddr, intent: &Intent) -> bool {
        let may_move = self.addresses_beside(client.dialled, intent.names()).await.contains(&reached);
        if !may_move {
            self.history.lock().add_wrong_guess(client, Instant::now());
        }
        may_move
    }

    /// The name to send as SNI: the one that the last call at this address needed.
    pub fn name_to_try(&self, address: SocketAddr) -> Option<String> {
        self.history.lock().late_name(address).map(str::to_owned)
    }

    /// Whether a router might have picked another server, had it been given the call's name as SNI.
    pub async fn needs_own_handshake(&self, intent: &Intent, candidate: Candidate<'_>) -> bool {
        let [name] = intent.names() else { return false };
        let address = candidate.target.at.address;
        if candidate.server.sni.as_ref() == Some(name) {
            return false;
        }
        let is_one_members = self.membership.snapshot().member_at(address).is_some()
            && !self.membership.names_at(address).is_ambiguous();
        if is_one_members && candidate.server.certificate().is_valid_for(name) {
            return false;
        }
        // `--server-name` may fix the SNI.
        let named = Target { at: NamedAddress { address, name: Some(name.clone()) }, ..candidate.target.clone() };
        self.membership.connector.sni(&named) != candidate.server.sni && self.leads_to(intent, address).await
    }

    /// Whether the call's name resolves to the address. A client may send the name of another of its endpoints. If the
    /// name does lead there, the next connection to the address tries it first.
    pub async fn leads_to(&self, intent: &Intent, address: SocketAddr) -> bool {
        let [name] = intent.names() else { return false };
        let endpoint = HostPort { host: name.clone(), port: address.port() };
        let resolving = self.membership.connector.dns.addresses(&endpoint, Age::Recent);
        let leads_there = timeout(DNS_TIMEOUT, resolving).await.is_ok_and(|addresses| addresses.contains(&address));
        if leads_there {
            self.history.lock().add_late_name(address, name.clone());
        }
        leads_there
    }

    /// Whether to get the name out of a client whose connection has failed. Asking makes it believe for a moment that the
    /// member is up, so it is done only where a name can help: at a router, and once for each library and address.
    pub fn is_name_worth_asking(&self, client: UnnamedClient) -> bool {
        !self.history.lock().has_met(client) || self.membership.names_at(client.dialled).is_ambiguous()
    }

    /// Before the first call. A server that has just been refused, and that no app is known to want, is refused
    /// at once: the client then leaves it out, as it would after a failed handshake of its own.
    pub(super) fn admit_for_now(&self, candidate: Candidate<'_>) -> Result<(), Failure> {
        let history = self.history.lock();
        let own = candidate.server.certificate().fingerprint;
        match history.refusal(candidate.target.at.address, Instant::now()) {
            Some(LateRefusal { fingerprint, failure }) if *fingerprint == own && !history.has_accepted(own) => {
                Err(failure.clone())
            }
            _ => Ok(()),
        }
    }

    pub async fn admit_first_call(&self, intent: &Intent, candidate: Candidate<'_>) -> Result<(), Failure> {
        let Err(failure) = self.admit(intent, candidate).await else { return Ok(()) };
        let address = candidate.target.at.address;
        let fingerprint = candidate.server.certificate().fingerprint;
        let refusal = LateRefusal { fingerprint, failure: failure.clone() };
        self.history.lock().add_refusal(address, refusal, Instant::now());
        Err(failure)
    }
}
