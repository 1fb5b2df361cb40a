//! Finds out whether a key that v2 does not have is in the v3 store.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::client::{CallError, Leader};
use crate::cluster::Discovery;
use crate::etcd::messages::RangeRequest;
use crate::net::NamedAddress;
use crate::telemetry::{Finding, Telemetry};

/// Missing keys are everyday business for v2 clients, and counting a prefix costs etcd a scan.
const INTERVAL: Duration = Duration::from_secs(60);
/// Lets someone who tries a few keys by hand have an answer at once.
const BURST: u32 = 3;
/// A key is not checked again for this long. Otherwise one that a client polls, and that is in
/// neither store, would take every turn.
const CHECKED_TTL: Duration = Duration::from_secs(3600);

pub struct V2Check {
    discovery: Arc<Discovery>,
    telemetry: Arc<Telemetry>,
    turns: Mutex<Turns>,
    hasher: RandomState,
}

#[derive(Default)]
struct Turns {
    /// When the checks so far will have been paid for, at one each [`INTERVAL`].
    paid_until: Option<Instant>,
    /// Hashes of the keys that were checked, oldest first. The rate bounds their number.
    checked: VecDeque<(u64, Instant)>,
}

impl V2Check {
    pub fn new(discovery: Arc<Discovery>, telemetry: Arc<Telemetry>) -> Self {
        Self { discovery, telemetry, turns: Mutex::default(), hasher: RandomState::new() }
    }

    /// Checks in the background, if it is this key's turn.
    pub fn consider(&self, at: NamedAddress, key: Vec<u8>) {
        if self.turns.lock().take(self.hasher.hash_one(&key), Instant::now()) {
            tokio::spawn(check(self.discovery.clone(), self.telemetry.clone(), at, key));
        }
    }
}

impl Turns {
    fn take(&mut self, key: u64, now: Instant) -> bool {
        let paid_until = self.paid_until.map_or(now, |until| until.max(now)) + INTERVAL;
        if paid_until > now + INTERVAL * BURST {
            return false;
        }
        self.checked.retain(|(_, at)| now < *at + CHECKED_TTL);
        if self.checked.iter().any(|(checked, _)| *checked == key) {
            return false;
        }
        self.checked.push_back((key, now));
        self.paid_until = Some(paid_until);
        true
    }
}

async fn check(discovery: Arc<Discovery>, telemetry: Arc<Telemetry>, at: NamedAddress, key: Vec<u8>) {
    let Ok(channel) = discovery.channel(&at).await else { return };
    for request in ranges(&key) {
        match channel.call(&request, Leader::Optional).await {
            Ok(reply) if reply.count > 0 => return telemetry.finding(Finding::V2KeyInV3, ""),
            // A role may allow one of the ranges and not the others.
            Ok(_) | Err(CallError::Status { .. }) => {}
            Err(_) => return,
        }
    }
}

/// The key and all below it, with and without the first `/`, which only v2 insists on.
fn ranges(key: &[u8]) -> impl Iterator<Item = RangeRequest> {
    let key = key.strip_suffix(b"/").unwrap_or(key);
    let spellings = [Some(key), key.strip_prefix(b"/")].into_iter().flatten().filter(|key| !key.is_empty());
    // `0` is the byte after `/`.
    spellings.flat_map(|key| {
        [RangeRequest::count(key.to_vec(), Vec::new()), RangeRequest::count([key, b"/"].concat(), [key, b"0"].concat())]
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_keys_gets_a_burst_and_then_one_check_each_interval() {
        let (mut turns, start) = (Turns::default(), Instant::now());
        let checks = (0..=3600).filter(|second| turns.take(*second, start + Duration::from_secs(*second))).count();
        assert_eq!(checks, 3 + 60);
        assert!(turns.checked.len() <= 63);
    }

    #[test]
    fn every_key_of_a_polling_client_gets_a_turn() {
        let (mut turns, start) = (Turns::default(), Instant::now());
        let polls = (0..10).flat_map(|round| (0..8).map(move |key| (key, start + INTERVAL * round)));
        let checked: Vec<_> = polls.filter(|(key, now)| turns.take(*key, *now)).map(|(key, _)| key).collect();
        assert_eq!(checked, [0, 1, 2, 3, 4, 5, 6, 7]);
        assert!(turns.take(0, start + CHECKED_TTL));
    }
}
