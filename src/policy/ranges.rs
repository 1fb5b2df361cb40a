//! A set of keys, as sorted ranges.

/// From the first key up to the second, which is left out. `None` is past every key.
pub type Range = (Vec<u8>, Option<Vec<u8>>);

/// No two of its ranges touch.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Ranges(Vec<Range>);

impl FromIterator<Range> for Ranges {
    fn from_iter<T: IntoIterator<Item = Range>>(ranges: T) -> Self {
        let mut ranges = Vec::from_iter(ranges);
        ranges.sort();
        ranges.dedup_by(|(start, end), (_, kept_end)| {
            let joins = kept_end.as_ref().is_none_or(|kept_end| *start <= *kept_end);
            if joins {
                *kept_end = kept_end.take().zip(end.take()).map(|(one, other)| one.max(other));
            }
            joins
        });
        ranges.shrink_to_fit();
        Self(ranges)
    }
}

/// Whether the sets together hold every key from `start` up to `end`.
pub fn cover<'a>(sets: impl Iterator<Item = &'a Ranges> + Clone, mut start: &'a [u8], end: Option<&[u8]>) -> bool {
    loop {
        match sets.clone().find_map(|set| set.end_of_range_with(start)) {
            Some(Some(reached)) if end.is_none_or(|end| reached < end) => start = reached,
            found => return found.is_some(),
        }
    }
}

impl Ranges {
    fn end_of_range_with(&self, key: &[u8]) -> Option<Option<&[u8]>> {
        let (_, end) = self.0[..self.0.partition_point(|(start, _)| **start <= *key)].last()?;
        Some(end.as_deref()).filter(|end| end.is_none_or(|end| key < end))
    }
}
