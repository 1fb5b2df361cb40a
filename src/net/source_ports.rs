//! Source ports that an app will not draw.
//!
//! The app and the sidecar dial the same members from the same address, and the kernel goes on
//! tracking a connection for a while after a reset or a timeout. Whoever draws its port in that time
//! inherits its NAT decision: the app is refused by the guard, or the sidecar is redirected to
//! itself. Linux gives `connect` every second port of the ephemeral range for as long as those
//! last, so the sidecar takes the others.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicUsize, Ordering};

pub struct SourcePorts {
    ports: Vec<u16>,
    next: AtomicUsize,
}

impl Default for SourcePorts {
    fn default() -> Self {
        let setting = |name| std::fs::read_to_string(format!("/proc/sys/net/ipv4/{name}")).unwrap_or_default();
        let ports = unused_by_connect(&setting("ip_local_port_range"), &setting("ip_local_reserved_ports"));
        // A restarted sidecar must not begin among its predecessor's ports.
        Self { ports, next: AtomicUsize::new(fastrand::usize(..)) }
    }
}

impl SourcePorts {
    /// The port that was used longest ago. `None` where the range is not known.
    pub fn next(&self) -> Option<u16> {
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
}
