//! Remembers which server each name and address has led to. Does no I/O and reads no clock.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::net::{HostPort, NamedAddress};
use crate::pki::Trusted;
use crate::protocol::Greeting;
use crate::telemetry::Failure;

const MAX_VISITS: usize = 512;
/// How long a refusal affects the next connections to its address.
const REFUSAL_LIFETIME: Duration = Duration::from_secs(5);
/// Only until the client has backed off. Meanwhile, other apps with the same library cannot fail over from that address.
const WRONG_GUESS_LIFETIME: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct History {
    /// By the name or address that the app dialled, newest first.
    visits: VecDeque<(HostPort, Visit)>,
    refusals: HashMap<SocketAddr, (LateRefusal, Instant)>,
    /// The name that the last gRPC call at each address needed as SNI.
    late_names: HashMap<SocketAddr, String>,
    /// The names that each kind of gRPC client has given at each address, newest first.
    first_calls: VecDeque<(UnnamedClient, Option<String>)>,
    /// Until when a client's connections are not failed over from an address.
    wrong_guesses: HashMap<UnnamedClient, Instant>,
}

/// A server that an app was let through to.
#[derive(Clone)]
pub struct Visit {
    pub at: NamedAddress,
    pub server: Arc<Trusted>,
    /// The name or address that the server was accepted under.
    pub accepted_as: String,
}

/// A gRPC connection that was refused at its first call, which is when it gave its name.
#[derive(Clone)]
pub struct LateRefusal {
    pub fingerprint: u64,
    pub failure: Failure,
}

/// A gRPC client that has not given its name yet: its library, and the address that it dialled.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct UnnamedClient {
    pub greeting: Greeting,
    pub dialled: SocketAddr,
}

impl History {
    pub fn visit(&self, dialled: &HostPort) -> Option<&Visit> {
        self.visits.iter().find(|(known, _)| known == dialled).map(|(_, visit)| visit)
    }

    pub fn add_visit(&mut self, dialled: HostPort, visit: Visit) {
        // The search usually ends at one of the first entries.
        if let Some(position) = self.visits.iter().position(|(known, _)| *known == dialled) {
            self.visits.remove(position);
        }
        self.visits.truncate(MAX_VISITS - 1);
        self.visits.push_front((dialled, visit));
    }

    pub fn has_accepted(&self, fingerprint: u64) -> bool {
        self.visits.iter().any(|(_, visit)| visit.server.chain.leaf().fingerprint == fingerprint)
    }

    /// Newest first.
    pub fn dialled(&self) -> impl Iterator<Item = &HostPort> {
        self.visits.iter().map(|(dialled, _)| dialled)
    }

    pub fn late_name(&self, address: SocketAddr) -> Option<&str> {
        self.late_names.get(&address).map(String::as_str)
    }

    pub fn add_late_name(&mut self, address: SocketAddr, name: String) {
        // They are only guesses, and each is learnt again at the next call.
        if self.late_names.len() >= MAX_VISITS {
            self.late_names.clear();
        }
        self.late_names.insert(address, name);
    }

    /// Whether such a client has made a call before.
    pub fn has_met(&self, client: UnnamedClient) -> bool {
        self.first_calls.iter().any(|(known, _)| *known == client)
    }

    /// Whether its library has been met here, and always at this address or always under one name. A member's address
    /// changes when its pod is replaced.
    pub fn has_only_one_endpoint(&self, client: UnnamedClient) -> bool {
        let Some((_, name)) = self.first_calls.iter().find(|(known, _)| *known == client) else { return false };
        let same_library = || self.first_calls.iter().filter(|(known, _)| known.greeting == client.greeting);
        same_library().all(|(known, _)| known.dialled == client.dialled)
            || name.is_some() && same_library().all(|(_, given)| given == name)
    }

    /// The names that clients with this library have given, at any address.
    pub fn names_given_by(&self, greeting: Greeting) -> impl Iterator<Item = &str> {
        let own = self.first_calls.iter().filter(move |(client, _)| client.greeting == greeting);
        own.filter_map(|(_, name)| name.as_deref())
    }

    pub fn add_first_call(&mut self, client: UnnamedClient, name: Option<&str>) {
        if !self.first_calls.iter().any(|(known, given)| *known == client && given.as_deref() == name) {
            self.first_calls.truncate(MAX_VISITS - 1);
            self.first_calls.push_front((client, name.map(str::to_owned)));
        }
    }

    pub fn was_just_guessed_wrong(&self, client: UnnamedClient, now: Instant) -> bool {
        self.wrong_guesses.get(&client).is_some_and(|until| now < *until)
    }

    pub fn add_wrong_guess(&mut self, client: UnnamedClient, now: Instant) {
        self.wrong_guesses.retain(|_, until| now < *until);
        self.wrong_guesses.insert(client, now + WRONG_GUESS_LIFETIME);
    }

    pub fn refusal(&self, address: SocketAddr, now: Instant) -> Option<&LateRefusal> {
        self.refusals.get(&address).filter(|(_, until)| now < *until).map(|(refusal, _)| refusal)
    }

    pub fn add_refusal(&mut self, address: SocketAddr, refusal: LateRefusal, now: Instant) {
        let until = now + REFUSAL_LIFETIME;
        self.refusals.retain(|_, (_, until)| now < *until);
        self.refusals.insert(address, (refusal, until));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_has_one_endpoint_still_after_its_member_has_moved() {
        let at = |host| UnnamedClient { greeting: Greeting::default(), dialled: ([10, 0, 0, host], 2379).into() };
        let mut history = History::default();
        assert!(!history.has_only_one_endpoint(at(1)));
        history.add_first_call(at(1), Some("m1.lab"));
        history.add_first_call(at(2), Some("m1.lab"));
        assert!(history.has_only_one_endpoint(at(2)));
        history.add_first_call(at(3), Some("m3.lab"));
        assert!(!history.has_only_one_endpoint(at(2)));
    }
}
