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
/// A client that was turned away has dialled again by then.
const WRONG_GUESS_LIFETIME: Duration = Duration::from_millis(500);
/// With this many in one lifetime, the client does not back off, and each guess costs a healthy member a handshake.
const MAX_WRONG_GUESSES: usize = 8;

#[derive(Default)]
pub struct History {
    /// By the name or address that the app dialled, newest first.
    visits: VecDeque<(HostPort, Visit)>,
    refusals: HashMap<SocketAddr, (LateRefusal, Instant)>,
    /// The name that the last gRPC call at each address needed as SNI.
    late_names: HashMap<SocketAddr, String>,
    /// The names that each kind of gRPC client has given at each address, newest first.
    first_calls: VecDeque<GivenName>,
    wrong_guesses: Vec<WrongGuess>,
}

struct GivenName {
    client: UnnamedClient,
    name: Option<String>,
    open: OpenMark,
}

/// A connection holds a clone from its first call until it ends.
#[derive(Clone, Default)]
pub struct OpenMark(Arc<()>);

impl OpenMark {
    fn is_held(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

/// A connection that was failed over, and then turned away because its call was for the member that it had dialled.
struct WrongGuess {
    client: UnnamedClient,
    until: Instant,
    has_held_one_back: bool,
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
        self.first_calls.iter().any(|call| call.client == client)
    }

    /// Whether its library has been met here, and anywhere else only under the same name and on connections that have
    /// ended. That is how a client looks whose only member has moved. One with several members may also give one name
    /// to all of them, but it stays connected to the others.
    pub fn has_only_one_endpoint(&self, client: UnnamedClient) -> bool {
        let Some(here) = self.first_calls.iter().find(|call| call.client == client) else { return false };
        let is_elsewhere = |call: &&GivenName| call.client.greeting == client.greeting && call.client != client;
        let was_before_a_move =
            |call: &GivenName| call.name.is_some() && call.name == here.name && !call.open.is_held();
        self.first_calls.iter().filter(is_elsewhere).all(was_before_a_move)
    }

    /// The names that clients with this library have given, at any address.
    pub fn names_given_by(&self, greeting: Greeting) -> impl Iterator<Item = &str> {
        let own = self.first_calls.iter().filter(move |call| call.client.greeting == greeting);
        own.filter_map(|call| call.name.as_deref())
    }

    pub fn add_first_call(&mut self, client: UnnamedClient, name: Option<&str>) -> OpenMark {
        if let Some(known) = self.first_calls.iter().find(|call| call.client == client && call.name.as_deref() == name)
        {
            return known.open.clone();
        }
        let open = OpenMark::default();
        self.first_calls.truncate(MAX_VISITS - 1);
        self.first_calls.push_front(GivenName { client, name: name.map(str::to_owned), open: open.clone() });
        open
    }

    /// Whether a new connection must not be failed over. A client that was turned away dials again at once, and backs
    /// off only after a failure. One failure is enough, and more would hit other apps with the same library.
    pub fn hold_back(&mut self, client: UnnamedClient, now: Instant) -> bool {
        self.wrong_guesses.retain(|guess| now < guess.until);
        let mut count = 0;
        for guess in self.wrong_guesses.iter_mut().filter(|guess| guess.client == client) {
            if !guess.has_held_one_back {
                guess.has_held_one_back = true;
                return true;
            }
            count += 1;
        }
        count >= MAX_WRONG_GUESSES
    }

    pub fn add_wrong_guess(&mut self, client: UnnamedClient, now: Instant) {
        self.wrong_guesses.push(WrongGuess { client, until: now + WRONG_GUESS_LIFETIME, has_held_one_back: false });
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

    fn at(host: u8) -> UnnamedClient {
        UnnamedClient { greeting: Greeting::default(), dialled: ([10, 0, 0, host], 2379).into() }
    }

    #[test]
    fn a_wrong_guess_holds_back_only_the_next_connection_to_that_address() {
        let now = Instant::now();
        let mut history = History::default();
        history.add_wrong_guess(at(1), now);
        assert!(!history.hold_back(at(2), now));
        assert!(history.hold_back(at(1), now));
        assert!(!history.hold_back(at(1), now));
    }

    #[test]
    fn a_client_that_does_not_back_off_is_held_back_until_its_wrong_guesses_are_old() {
        let now = Instant::now();
        let mut history = History::default();
        for _ in 0..MAX_WRONG_GUESSES {
            assert!(!history.hold_back(at(1), now));
            history.add_wrong_guess(at(1), now);
            assert!(history.hold_back(at(1), now));
        }
        assert!(history.hold_back(at(1), now));
        assert!(!history.hold_back(at(1), now + WRONG_GUESS_LIFETIME));
    }

    #[test]
    fn a_client_that_is_connected_to_another_address_has_several_endpoints_whatever_name_it_gave() {
        let mut history = History::default();
        history.add_first_call(at(1), Some("m1.lab"));
        let other = history.add_first_call(at(2), Some("m1.lab"));
        assert!(!history.has_only_one_endpoint(at(1)));
        drop(other);
        assert!(history.has_only_one_endpoint(at(1)));
    }

    #[test]
    fn a_client_has_one_endpoint_still_after_its_member_has_moved() {
        let mut history = History::default();
        assert!(!history.has_only_one_endpoint(at(1)));
        history.add_first_call(at(1), Some("m1.lab"));
        history.add_first_call(at(2), Some("m1.lab"));
        assert!(history.has_only_one_endpoint(at(2)));
        history.add_first_call(at(3), Some("m3.lab"));
        assert!(!history.has_only_one_endpoint(at(2)));
    }
}
