//! Picks the sidecar's source ports so that they do not collide with the app's.
//!
//! The app and the sidecar dial the same members from the same address, and conntrack keeps an entry for a while after
//! a reset or a timeout. A connection that reuses that source port inherits the entry's NAT decision: the app is
//! rejected by the guard chain, or the sidecar is redirected to itself. Linux's `connect` prefers every second port of
//! the ephemeral range, so the sidecar binds the others.
//!
//! TIME_WAIT also keeps a port from the app for a minute. A bound socket can reuse its own TIME_WAIT port at once, so
//! the sidecar cycles through only a small share of its ports.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// The sidecar cycles through one in this many of its ports, which is a sixteenth of the ephemeral range.
const SHARE: usize = 8;
/// A dial tries this many ports of the share, and then this many of the others.
const ATTEMPTS: usize = 6;
const TIME_WAIT: Duration = Duration::from_secs(60);

pub struct SourcePorts {
    share: Ring,
    /// For when the share is taken by open connections.
    others: Ring,
    /// Since when dials have been counted, and how many there were.
    recent: Mutex<(Instant, usize)>,
}

#[derive(Default)]
struct Ring {
    ports: Vec<u16>,
    next: AtomicUsize,
}

impl Default for SourcePorts {
    fn default() -> Self {
        let setting = |name| std::fs::read_to_string(format!("/proc/sys/net/ipv4/{name}")).unwrap_or_default();
        Self::new(unused_by_connect(&setting("ip_local_port_range"), &setting("ip_local_reserved_ports")))
    }
}

impl SourcePorts {
    fn new(mut ports: Vec<u16>) -> Self {
        // A restarted sidecar should not begin among its predecessor's ports.
        let start = fastrand::usize(..=ports.len());
        ports.rotate_left(start);
        let others = ports.split_off(ports.len().div_ceil(SHARE));
        ports.shrink_to_fit();
        let [share, others] = [ports, others].map(|ports| Ring { ports, ..Ring::default() });
        Self { share, others, recent: Mutex::new((Instant::now(), 0)) }
    }

    /// The ports to try for one dial. There are none where the range is not known.
    pub fn candidates(&self) -> impl Iterator<Item = u16> {
        [&self.share, &self.others].into_iter().flat_map(|ring| (0..ATTEMPTS).map_while(|_| ring.next()))
    }

    /// Counts an app's connection. Returns true, at most once a minute, if the app connects fast enough to run out of
    /// ports.
    pub fn note_connection(&self, now: Instant) -> bool {
        let (since, count) = &mut *self.recent.lock();
        if now >= *since + TIME_WAIT {
            (*since, *count) = (now, 0);
        }
        *count += 1;
        // Half of what the app is left with, since a burst may straddle two counts.
        *count == self.others.ports.len() + self.share.ports.len() / 2
    }
}

impl Ring {
    /// The port that was used longest ago.
    fn next(&self) -> Option<u16> {
        let turn = self.next.fetch_add(1, Ordering::Relaxed);
        self.ports.get(turn.checked_rem(self.ports.len())?).copied()
    }
}

fn unused_by_connect(range: &str, reserved: &str) -> Vec<u16> {
    let reserved: Vec<_> = reserved.split(',').filter_map(parse_range).collect();
    let ports = parse_range(range).into_iter().flatten().skip(1).step_by(2);
    ports.filter(|port| !reserved.iter().any(|range| range.contains(port))).collect()
}

/// `1 2`, `1-2` or `1`.
fn parse_range(text: &str) -> Option<RangeInclusive<u16>> {
    let mut ends = text.split(|symbol: char| !symbol.is_ascii_digit()).filter_map(|number| number.parse().ok());
    let first = ends.next()?;
    Some(first..=ends.next().unwrap_or(first))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_second_port_is_taken_unless_it_is_reserved() {
        assert_eq!(unused_by_connect("32768\t32779\n", "32771,32774-32777\n"), [32769, 32773, 32779]);
        assert_eq!(unused_by_connect("1025\t1029\n", "\n"), [1026, 1028]);
        assert!(unused_by_connect("", "").is_empty());
    }

    #[test]
    fn dials_go_round_a_sixteenth_of_the_range_unless_it_is_taken() {
        let ports = SourcePorts::new(unused_by_connect("40000 43999", ""));
        let firsts: std::collections::HashSet<_> = (0..4000).flat_map(|_| ports.candidates().next()).collect();
        assert_eq!(firsts.len(), 250);
        assert_eq!(ports.candidates().filter(|port| !firsts.contains(port)).count(), ATTEMPTS);
        assert_eq!(SourcePorts::new(Vec::new()).candidates().next(), None);
    }

    #[test]
    fn only_a_rate_that_can_use_up_the_ports_is_told_of() {
        let told = |per_minute: u32| {
            let (ports, start) = (SourcePorts::new(unused_by_connect("40000 43999", "")), Instant::now());
            (0..3 * per_minute).filter(|number| ports.note_connection(start + TIME_WAIT * *number / per_minute)).count()
        };
        assert_eq!([1800, 1900, 9000].map(told), [0, 3, 3]);
    }
}
