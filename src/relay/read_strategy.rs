//! Chooses between read and splice for the next bytes. Small calls are read whole. In a run of
//! large payloads, the payloads are spliced and only the framing between them is read.

/// A payload this long starts a run.
const LARGE: usize = 8 * 1024;
/// Below this, a splice costs more than a copy.
const MIN_SPLICE: usize = 2048;
/// Large enough for a hundred small calls, yet it copies only 3% of a 1 MiB reply.
pub const FULL_READ: usize = 32 * 1024;
/// An HTTP/2 frame's head, or a chunk's.
const HEAD_READ: usize = 9;
/// The small frames between two large messages.
const GAP_READ: usize = 256;
/// How many small splices end a run. With no observer, each small frame's TLS record is one splice.
const GAP_SPLICES: u8 = 6;

#[derive(Clone, Copy, Default)]
pub enum ReadStrategy {
    #[default]
    Small,
    /// A large payload is going by, or just has.
    Large,
    /// This many small steps have come since.
    Gap(u8),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Take {
    Splice,
    /// Up to this many bytes.
    Read(usize),
}

impl ReadStrategy {
    /// `opaque` is how many of the next bytes the observer need not see.
    pub fn next(self, opaque: usize) -> Take {
        match (self, opaque) {
            (Self::Small, _) => Take::Read(FULL_READ),
            (_, MIN_SPLICE..) => Take::Splice,
            // A full frame overhangs its TLS record by a few bytes, which are read with the next head.
            (Self::Large, _) => Take::Read(opaque + HEAD_READ),
            (Self::Gap(_), _) => Take::Read(opaque + GAP_READ),
        }
    }

    /// `longest` is the longest payload in the bytes just read, and `opaque` is as in [`Self::next`].
    pub fn after_read(self, longest: usize, opaque: usize) -> Self {
        self.after(longest >= LARGE || is_known_payload(opaque), 1)
    }

    pub fn after_splice(self, count: usize) -> Self {
        self.after(count >= MIN_SPLICE, GAP_SPLICES)
    }

    fn after(self, was_large: bool, longest_gap: u8) -> Self {
        match self {
            _ if was_large => Self::Large,
            Self::Large => Self::Gap(1),
            Self::Gap(steps) if steps < longest_gap => Self::Gap(steps + 1),
            Self::Gap(_) | Self::Small => Self::Small,
        }
    }
}

/// Whether bytes worth splicing are sure to come. An observer that is blind knows of none.
pub fn is_known_payload(opaque: usize) -> bool {
    (MIN_SPLICE..usize::MAX).contains(&opaque)
}

#[cfg(test)]
mod tests {
    use super::*;

    const BLIND: usize = usize::MAX;

    #[test]
    fn small_calls_are_read_whole_whether_observed_or_not() {
        for opaque in [0, 100, BLIND] {
            assert_eq!(ReadStrategy::default().after_read(300, opaque).next(opaque), Take::Read(FULL_READ));
        }
    }

    #[test]
    fn a_frame_in_two_records_takes_one_read_and_one_splice() {
        let mut strategy = ReadStrategy::default().after_read(16_384, 0);
        assert_eq!(strategy.next(0), Take::Read(9));
        for _ in 0..3 {
            strategy = strategy.after_read(9, 16_384);
            assert_eq!(strategy.next(16_384), Take::Splice);
            strategy = strategy.after_splice(16_375);
            assert_eq!(strategy.next(9), Take::Read(18));
        }
    }

    #[test]
    fn a_run_outlasts_one_small_read_or_a_few_small_splices() {
        let read_once = ReadStrategy::Large.after_read(9, 20);
        assert_eq!(read_once.next(20), Take::Read(20 + GAP_READ));
        assert_eq!(read_once.after_read(9, 20).next(20), Take::Read(FULL_READ));
        let spliced = (0..GAP_SPLICES).fold(ReadStrategy::Large, |strategy, _| strategy.after_splice(9));
        assert_eq!(spliced.next(BLIND), Take::Splice);
        assert_eq!(spliced.after_splice(9).next(BLIND), Take::Read(FULL_READ));
    }
}
