//! When a connection's keys go to the kernel. That saves copies of large payloads, but costs system calls on small ones.

use std::fmt;
use std::time::Duration;

/// A connection has proved to carry bulk once it has moved this much in reads of a full record or more.
const BULK: usize = 1024 * 1024;
const FULL_RECORD: usize = super::key_usage::MAX_RECORD;
/// Splice must cost at most this share of a copy. Keys cannot be taken back, and the small calls that follow cost more.
const CLEARLY_CHEAPER: f64 = 0.9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handover {
    Never,
    /// Right after the handshake.
    AtOnce,
    /// Once the connection has proved to carry bulk, if splice has proved to be cheaper on this node.
    AfterBulk,
}

/// Counts the bytes that a connection has moved in large reads. Small calls never add up to bulk, however many there are.
#[derive(Default)]
pub struct BulkMeter(usize);

/// The CPU time that relaying one MiB takes on this node, and the choice that follows from it.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct BulkCosts {
    /// With TLS in user space.
    pub copy: Duration,
    /// With kernel TLS.
    pub splice: Duration,
    pub chooses_splice: bool,
}

impl Handover {
    pub fn is_possible(self) -> bool {
        self != Self::Never
    }
}

impl BulkMeter {
    pub fn note_read(&mut self, length: usize) {
        if length >= FULL_RECORD {
            self.0 = self.0.saturating_add(length);
        }
    }

    pub fn is_bulk(&self) -> bool {
        self.0 >= BULK
    }
}

impl BulkCosts {
    /// Other work on the node can only add to a round's time, so each path counts with its best round. `None` if a path
    /// has no round, or the clock is too coarse to time one.
    pub fn from_rounds(copy: &[Duration], splice: &[Duration]) -> Option<Self> {
        let copy = *copy.iter().min()?;
        let splice = *splice.iter().min()?;
        if copy.is_zero() || splice.is_zero() {
            return None;
        }
        Some(Self { copy, splice, chooses_splice: splice <= copy.mul_f64(CLEARLY_CHEAPER) })
    }
}

impl fmt::Display for BulkCosts {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let choice = if self.chooses_splice { "in use for bulk transfers" } else { "not in use" };
        let splice = self.splice.as_micros();
        let copy = self.copy.as_micros();
        write!(out, "{choice}: a MiB takes {splice} µs of CPU with it, and {copy} µs without")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn costs(copy: &[u64], splice: &[u64]) -> Option<BulkCosts> {
        let rounds = |times: &[u64]| Vec::from_iter(times.iter().copied().map(Duration::from_micros));
        BulkCosts::from_rounds(&rounds(copy), &rounds(splice))
    }

    #[test]
    fn splice_is_chosen_only_if_it_is_clearly_cheaper() {
        for (splice, is_chosen) in [(500, true), (899, true), (901, false), (1000, false), (1380, false)] {
            assert_eq!(costs(&[1000], &[splice]).unwrap().chooses_splice, is_chosen, "{splice}");
        }
    }

    #[test]
    fn rounds_that_were_disturbed_do_not_decide() {
        assert!(!costs(&[9000, 1000, 9000], &[1000, 1000, 1000]).unwrap().chooses_splice);
        assert!(costs(&[1000, 1000, 1000], &[9000, 9000, 800]).unwrap().chooses_splice);
    }

    #[test]
    fn without_a_time_for_each_path_there_is_no_choice() {
        assert!(costs(&[], &[800]).is_none());
        assert!(costs(&[1000], &[]).is_none());
        assert!(costs(&[1000], &[0, 800]).is_none());
    }

    #[test]
    fn the_text_has_the_choice_and_both_figures() {
        let text = |splice| costs(&[1000], &[splice]).unwrap().to_string();
        assert_eq!(text(800), "in use for bulk transfers: a MiB takes 800 µs of CPU with it, and 1000 µs without");
        assert_eq!(text(1380), "not in use: a MiB takes 1380 µs of CPU with it, and 1000 µs without");
    }
}
