//! v2's indexes. v2 has one for each change, and v3 one revision for any number of changes.

use serde::Serialize;

/// So revision 42 ends with index 42000000.
const PER_REVISION: u64 = 1_000_000;
/// How many changes before a revision's last one get an index.
pub const MAX_NUMBERED: u64 = 900_000;

/// A revision's last change has the index `revision × 1,000,000`. The changes before it count up from the index of the
/// revision before. Only those that a wait asks for are counted, so one needs no right to see any others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Index(pub u64);

impl Index {
    pub fn end_of(revision: i64) -> Self {
        Self(revision.unsigned_abs().saturating_mul(PER_REVISION))
    }

    /// For a change that is not its revision's last. `position` counts from 1.
    pub fn inside(revision: i64, position: u64) -> Option<Self> {
        (position <= MAX_NUMBERED).then(|| Self(Self::end_of(revision).0.saturating_sub(PER_REVISION) + position))
    }

    pub fn revision(self) -> i64 {
        self.0.div_ceil(PER_REVISION) as i64
    }

    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }

    pub fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }

    /// Whether it is where a client goes on after the last change that gets an index.
    pub fn is_past_numbered(self) -> bool {
        self.0 % PER_REVISION == MAX_NUMBERED + 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn going_on_from_a_change_stays_in_its_revision_unless_it_was_the_last() {
        let [first, most] = [1, MAX_NUMBERED].map(|position| Index::inside(42, position).unwrap());
        assert_eq!((first, Index::end_of(42)), (Index(41_000_001), Index(42_000_000)));
        assert_eq!([first, first.next(), most.next(), Index::end_of(42)].map(Index::revision), [42; 4]);
        assert_eq!(Index::end_of(42).next().revision(), 43);
        assert!(most.next().is_past_numbered() && Index::inside(42, MAX_NUMBERED + 1).is_none());
    }
}
