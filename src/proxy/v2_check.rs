//! When etcd's v2 API reports a missing key, looks for it in the v3 store, to warn that the app reads the wrong one.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::client::{CallError, Leader};
use crate::etcd::messages::RangeRequest;
use crate::membership::Membership;
use crate::net::NamedAddress;
use crate::telemetry::{Finding, Telemetry};

/// Checks are rate-limited to one per interval: v2 clients often ask for missing keys, and counting a prefix makes etcd
/// scan it.
const INTERVAL: Duration = Duration::from_secs(60);
/// Lets someone who tries a few keys by hand have an answer at once.
const BURST: u32 = 3;
/// A key is not checked again for this long. Otherwise a polled key that is in neither store would use up the rate
/// limit.
const CHECKED_TTL: Duration = Duration::from_secs(3600);

pub struct V2Check {
    membership: Arc<Membership>,
    telemetry: Arc<Telemetry>,
    rate_limit: Mutex<RateLimit>,
    hasher: RandomState,
}

#[derive(Default)]
struct RateLimit {
    /// A token bucket that gains one check each [`INTERVAL`]: this is when it will be full again.
    full_at: Option<Instant>,
    /// Hashes of the keys that were checked, oldest first. The rate bounds their number.
    checked: VecDeque<(u64, Instant)>,
}

impl V2Check {
    pub fn new(membership: Arc<Membership>, telemetry: Arc<Telemetry>) -> Self {
        Self { membership, telemetry, rate_limit: Mutex::default(), hasher: RandomState::new() }
    }

    /// Checks in the background, unless the rate limit is reached or this key was checked recently.
    pub fn consider(&self, at: NamedAddress, key: Vec<u8>) {
        if self.rate_limit.lock().allow(self.hasher.hash_one(&key), Instant::now()) {
            tokio::spawn(check(self.membership.clone(), self.telemetry.clone(), at, key));
        }
    }
}

impl RateLimit {
    fn allow(&mut self, key: u64, now: Instant) -> bool {
        let full_at = self.full_at.map_or(now, |until| until.max(now)) + INTERVAL;
        if full_at > now + INTERVAL * BURST {
            return false;
        }
        self.checked.retain(|(_, at)| now < *at + CHECKED_TTL);
        if self.checked.iter().any(|(checked, _)| *checked == key) {
            return false;
        }
        self.checked.push_back((key, now));
        self.full_at = Some(full_at);
        true
    }
}

async fn check(membership: Arc<Membership>, telemetry: Arc<Telemetry>, at: NamedAddress, key: Vec<u8>) {
    let Ok(channel) = membership.channel(&at).await else { return };
    for request in ranges(&key) {
        match channel.call(&request, Leader::Optional).await {
            Ok(reply) if reply.count > 0 => return telemetry.finding(Finding::V2KeyInV3, ""),
            // A role may allow one of the ranges and not the others.
            Ok(_) | Err(CallError::Status { .. }) => {}
            Err(_) => return,
        }
    }
}

/// Ranges for the key and for everything below it, with and without the leading `/` that only v2 requires.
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
        let (mut rate_limit, start) = (RateLimit::default(), Instant::now());
        let checks =
            (0..=3600).filter(|second| rate_limit.allow(*second, start + Duration::from_secs(*second))).count();
        assert_eq!(checks, 3 + 60);
        assert!(rate_limit.checked.len() <= 63);
    }

    #[test]
    fn every_key_of_a_polling_client_gets_a_turn() {
        let (mut rate_limit, start) = (RateLimit::default(), Instant::now());
        let polls = (0..10).flat_map(|round| (0..8).map(move |key| (key, start + INTERVAL * round)));
        let checked: Vec<_> = polls.filter(|(key, now)| rate_limit.allow(*key, *now)).map(|(key, _)| key).collect();
        assert_eq!(checked, [0, 1, 2, 3, 4, 5, 6, 7]);
        assert!(rate_limit.allow(0, start + CHECKED_TTL));
    }
}
