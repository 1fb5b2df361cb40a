//! Knows which gRPC libraries have connections open to which members, and whether calls are made on them.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Steering;
use crate::membership::MemberKey;
use crate::protocol::Greeting;
use crate::routing::UnnamedClient;

const MAX_AUTHORITIES: usize = 8;
/// A host name and a port are no longer.
const MAX_AUTHORITY: usize = 260;

#[derive(Default)]
pub struct Clients(Mutex<HashMap<(Greeting, MemberKey), Weak<Presence>>>);

/// The open connections of one library to one member. Each of them holds it.
#[derive(Default)]
pub struct Presence {
    /// Only whether it changes matters.
    calls: AtomicU64,
    authorities: Mutex<Vec<String>>,
}

/// A library's connections to the members that are not avoided.
#[derive(Clone, Copy)]
pub struct OtherConnections {
    pub calls: u64,
    /// One has given the same authority. Two clients that each name their own member would not.
    pub is_same_client: bool,
}

impl Presence {
    pub fn note_call(&self) {
        self.calls.fetch_add(1, Ordering::Relaxed);
    }

    pub fn note_authority(&self, authority: &str) {
        let mut known = self.authorities.lock();
        let fits = known.len() < MAX_AUTHORITIES && (1..=MAX_AUTHORITY).contains(&authority.len());
        if fits && !known.iter().any(|other| other == authority) {
            known.push(authority.to_owned());
        }
    }
}

impl Steering {
    /// For a connection that has reached this member.
    pub fn join(&self, greeting: Greeting, member: MemberKey) -> Arc<Presence> {
        let mut all = self.clients.0.lock();
        if let Some(presence) = all.get(&(greeting, member)).and_then(Weak::upgrade) {
            return presence;
        }
        all.retain(|_, presence| presence.strong_count() > 0);
        let presence = Arc::new(Presence::default());
        all.insert((greeting, member), Arc::downgrade(&presence));
        presence
    }

    pub(super) fn other_connections(
        &self,
        client: UnnamedClient,
        member: MemberKey,
        authority: &str,
    ) -> Option<OtherConnections> {
        let mut found: Option<OtherConnections> = None;
        for ((greeting, other), presence) in self.clients.0.lock().iter() {
            let is_another = *greeting == client.greeting && other.cluster == member.cluster && *other != member;
            if is_another
                && let Some(presence) = presence.upgrade()
                && !self.health.avoids(*other)
            {
                let others = found.get_or_insert(OtherConnections { calls: 0, is_same_client: false });
                others.calls = others.calls.wrapping_add(presence.calls.load(Ordering::Relaxed));
                others.is_same_client |= presence.authorities.lock().iter().any(|given| given == authority);
            }
        }
        found
    }
}
