//! Folds the keys that an app has used into the prefixes that a person would write, in bounded memory.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use super::generated;
use super::reason::{Reason, Widening};
use crate::etcd::access::{Need, Right, prefix_end};

/// A folder becomes a prefix once this many keys lie directly in it, or this many keys and folders together.
const KEYS_FOR_PREFIX: usize = 2;
const CHILDREN_FOR_PREFIX: usize = 8;
/// Past this many keys and prefixes, they are folded, and cut shorter if that is not enough.
const MAX_ENTRIES: usize = 4096;
const MAX_KEY: usize = 512;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Keys {
    pub bytes: Vec<u8>,
    pub is_prefix: bool,
}

/// The rights for one key or prefix.
#[derive(Default)]
pub struct Rule {
    pub rights: Vec<Right>,
    pub reasons: BTreeSet<Reason>,
}

/// The keys of each right.
pub struct KeySets {
    /// No entry of a set lies within another.
    sets: BTreeMap<Right, BTreeMap<Vec<u8>, Entry>>,
    depth: Option<usize>,
    /// Set if there were too many keys to fold by their folders alone.
    pub was_cut: bool,
    /// A range that no folder holds, and for which a wider prefix stands.
    pub widened: Option<Need>,
}

#[derive(Clone, Copy)]
struct Entry {
    is_prefix: bool,
    widening: Widening,
}

/// What lies directly in a folder.
#[derive(Default)]
struct Children<'a> {
    /// A key and a folder of one name are one child.
    all: BTreeSet<&'a [u8]>,
    keys: BTreeSet<&'a [u8]>,
}

impl KeySets {
    pub fn new(depth: Option<usize>) -> Self {
        Self { sets: BTreeMap::new(), depth, was_cut: false, widened: None }
    }

    /// `reason` is set if no call has had this need.
    pub fn add(&mut self, need: &Need, reason: Option<Reason>) {
        // etcd refuses the empty key.
        if need.key.0.is_empty() && need.range_end.0.is_empty() {
            return;
        }
        let Keys { mut bytes, is_prefix } = Keys::covering(need);
        let mut entry = Entry { is_prefix, widening: Widening { right: reason, keys: None } };
        let is_one_key = need.range_end.0.is_empty();
        let is_whole_prefix = need.end() == prefix_end(&bytes) && (bytes == need.key.0 || need.key.0 == [0]);
        if is_prefix && !is_one_key && !is_whole_prefix {
            entry.widening.keys = Some(Reason::Range);
            // The later pages of a list start inside their folder.
            let is_later_page = need.op == Right::Read && folder_ends(&bytes).last() == Some(bytes.len());
            if !is_later_page {
                self.widened.get_or_insert_with(|| need.clone());
            }
        }
        if let Some(length) = self.depth.and_then(|depth| folder_ends(&bytes).nth(depth - 1)) {
            entry.cut(&mut bytes, length, Reason::Depth);
        }
        entry.cut(&mut bytes, MAX_KEY, Reason::TooLong);
        self.insert(need.op, bytes, entry);
        if self.len() > MAX_ENTRIES {
            self.make_room();
        }
    }

    pub fn covers(&self, right: Right, keys: &Keys) -> bool {
        let Some(set) = self.sets.get(&right) else { return false };
        match set.range::<[u8], _>((Bound::Unbounded, Bound::Included(&keys.bytes[..]))).next_back() {
            Some((known, entry)) if entry.is_prefix => keys.bytes.starts_with(known),
            Some((known, _)) => *known == keys.bytes && !keys.is_prefix,
            None => false,
        }
    }

    pub fn rules(&self) -> BTreeMap<Keys, Rule> {
        let mut rules = BTreeMap::<Keys, Rule>::new();
        for (right, bytes, entry) in self.entries() {
            let rule = rules.entry(Keys { bytes: bytes.to_vec(), is_prefix: entry.is_prefix }).or_default();
            rule.rights.push(right);
            rule.reasons.extend(entry.widening.reasons());
        }
        rules
    }

    /// Does nothing if there is a depth.
    pub fn fold(&mut self) {
        if self.depth.is_none() {
            self.fold_anyway();
        }
    }

    /// Cuts off the generated end of each key's last part. A folder's name is never taken for generated, since the
    /// folders beside it are as likely to be other apps'. `is_own` says whether the app writes a key.
    pub fn widen_generated(&mut self, is_own: impl Fn(&[u8]) -> bool) {
        let mut lengths = BTreeMap::new();
        for (right, key, entry) in self.entries() {
            let name_start = key.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1);
            // One of a lock's own keys is kept as a prefix.
            if (!entry.is_prefix || right == Right::Lock)
                && let Some(start) = generated::start_in(&key[name_start..], is_own(key))
                && !matches!(&key[..name_start + start], b"" | b"/")
                && !self.has_folder(key)
            {
                lengths.insert(key.to_vec(), name_start + start);
            }
        }
        // A wider range delete could wipe a whole folder.
        self.cut_all(Reason::Generated, |right, key| lengths.get(key).copied().filter(|_| right != Right::DeleteRange));
    }

    /// Reading and changing are folded apart, so that an app which reads a whole folder does not get to change it.
    /// Range deletes are not folded at all.
    fn fold_anyway(&mut self) {
        let written = self.sets.get(&Right::Write).cloned().unwrap_or_default();
        self.widen_generated(|key| written.contains_key(key));
        self.fold_folders(&[Right::Read, Right::Watch]);
        self.fold_folders(&[Right::Write, Right::Delete, Right::Lock]);
    }

    fn fold_folders(&mut self, rights: &[Right]) {
        let mut folders = BTreeMap::<&[u8], Children<'_>>::new();
        for (_, key, entry) in self.entries().filter(|(right, ..)| rights.contains(right)) {
            let mut ends = folder_ends(key).peekable();
            while let Some(end) = ends.next().filter(|end| *end < key.len()) {
                let children = folders.entry(&key[..end]).or_default();
                children.all.insert(&key[end..ends.peek().map_or(key.len(), |next| next - 1)]);
                if ends.peek().is_none() && !entry.is_prefix {
                    children.keys.insert(&key[end..]);
                }
            }
        }
        folders
            .retain(|_, children| children.keys.len() >= KEYS_FOR_PREFIX || children.all.len() >= CHILDREN_FOR_PREFIX);
        let full: BTreeSet<Vec<u8>> = folders.into_keys().map(Vec::from).collect();
        self.cut_all(Reason::Folder, |right, key| {
            folder_ends(key).find(|end| rights.contains(&right) && full.contains(&key[..*end]))
        });
    }

    fn make_room(&mut self) {
        self.fold_anyway();
        while self.len() > MAX_ENTRIES / 2 {
            let longest = self.entries().map(|(_, key, _)| key.len()).max().unwrap_or(0);
            self.cut_all(Reason::TooMany, |_, _| Some(longest - longest.div_ceil(8)));
            self.was_cut = true;
        }
    }

    fn cut_all(&mut self, reason: Reason, length: impl Fn(Right, &[u8]) -> Option<usize>) {
        for (right, set) in std::mem::take(&mut self.sets) {
            for (mut bytes, mut entry) in set {
                if let Some(length) = length(right, &bytes) {
                    entry.cut(&mut bytes, length, reason);
                }
                self.insert(right, bytes, entry);
            }
        }
    }

    fn insert(&mut self, right: Right, bytes: Vec<u8>, entry: Entry) {
        let keys = Keys { bytes, is_prefix: entry.is_prefix };
        let is_covered = self.covers(right, &keys);
        let set = self.sets.entry(right).or_default();
        if is_covered {
            if let Some(same) = set.get_mut(&keys.bytes).filter(|same| same.is_prefix == entry.is_prefix) {
                same.widening.merge(entry.widening);
            }
            return;
        }
        while keys.is_prefix
            && let Some((within, _)) = set.range::<[u8], _>((Bound::Included(&keys.bytes[..]), Bound::Unbounded)).next()
            && within.starts_with(&keys.bytes)
        {
            set.remove(&within.clone());
        }
        set.insert(keys.bytes, entry);
    }

    /// Whether the app also uses this name for a folder.
    fn has_folder(&self, name: &[u8]) -> bool {
        let folder = [name, b"/"].concat();
        self.sets
            .values()
            .any(|set| set.range(folder.clone()..).next().is_some_and(|(key, _)| key.starts_with(&folder)))
    }

    fn entries(&self) -> impl Iterator<Item = (Right, &[u8], Entry)> {
        self.sets.iter().flat_map(|(right, set)| set.iter().map(|(bytes, entry)| (*right, &bytes[..], *entry)))
    }

    fn len(&self) -> usize {
        self.sets.values().map(BTreeMap::len).sum()
    }
}

impl Keys {
    /// One key, or the longest prefix that holds the whole range.
    fn covering(need: &Need) -> Self {
        let key = &need.key.0;
        let end = need.end();
        // A rule's `key` is a lock's name, so one of a lock's own keys needs a prefix.
        if end.as_deref().and_then(|end| end.strip_suffix(&[0])) == Some(key) {
            return Self { bytes: key.clone(), is_prefix: need.op == Right::Lock };
        }
        let holds =
            |length: &usize| prefix_end(&key[..*length]).is_none_or(|own| end.as_ref().is_some_and(|end| *end <= own));
        let length = (0..=key.len().min(MAX_KEY)).rev().find(holds).unwrap_or(0);
        Self { bytes: key[..length].to_vec(), is_prefix: true }
    }

    /// Whether a folder on the way to it has a name that may differ next time.
    pub fn has_generated_folder(&self) -> bool {
        self.bytes.rsplit(|byte| *byte == b'/').skip(1).any(|name| generated::start_in(name, false).is_some())
    }
}

impl Entry {
    fn cut(&mut self, bytes: &mut Vec<u8>, length: usize, reason: Reason) {
        if length < bytes.len() {
            bytes.truncate(length);
            self.is_prefix = true;
            self.widening.keys = Some(reason);
        }
    }
}

/// The length of each folder that holds the key, outermost first. The root is none.
fn folder_ends(key: &[u8]) -> impl Iterator<Item = usize> {
    memchr::memchr_iter(b'/', key).map(|at| at + 1).filter(|end| *end > 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each entry is a right, a key and perhaps a range's end.
    fn folded(entries: &str, depth: Option<usize>) -> String {
        let mut sets = KeySets::new(depth);
        for entry in entries.split(", ") {
            let mut words = entry.split(' ');
            let mut next = || words.next().unwrap_or_default();
            sets.add(&Need::new(Right::named(next()).unwrap(), next().as_bytes(), next().as_bytes()), None);
        }
        sets.fold();
        let rule = |(keys, rule): (Keys, Rule)| {
            let reasons: String = rule.reasons.iter().map(|reason| format!(" {reason:?}")).collect();
            format!("{:?} {}{}{reasons}", rule.rights, keys.bytes.escape_ascii(), if keys.is_prefix { "*" } else { "" })
        };
        Vec::from_iter(sets.rules().into_iter().map(rule)).join(", ")
    }

    #[test]
    fn keys_are_folded_as_a_person_would() {
        for (entries, expected) in [
            ("read /config/a, read /config/b, write /config/status", "[Read] /config/* Folder, [Write] /config/status"),
            ("write /pg/leader, delete /pg/sync, watch /pg/ /pg0", "[Watch, Write, Delete] /pg/* Folder"),
            ("read /a, read /b, read c, read d", "[Read] /a, [Read] /b, [Read] c, [Read] d"),
            ("write /locks/x/694d9c1a2b, read job:20260101", "[Write] /locks/x/* Generated, [Read] job:* Generated"),
            ("read /pods/a/next\0 /pods0", "[Read] /pods/* Range"),
            ("read /pods/a/next\0 /pods0, read /pods/ /pods0", "[Read] /pods/*"),
            ("read /from \0", "[Read] * Range"),
            ("read \0 \0", "[Read] *"),
            (
                "write /pg/a, write /pg/b, deleteRange /pg/tmp/ /pg/tmp0",
                "[Write] /pg/* Folder, [DeleteRange] /pg/tmp/*",
            ),
            ("read /teams/a/x, read /teams/b/x", "[Read] /teams/a/x, [Read] /teams/b/x"),
            ("write /m/web-0, read /m/web-0, read /c/shard-1", "[Read] /c/shard-1, [Read, Write] /m/web-* Generated"),
            ("lock /l/694d9c1a2b", "[Lock] /l/* Generated"),
        ] {
            assert_eq!(folded(entries, None), expected);
        }
        assert_eq!(
            folded("read /a/b/c/d, read /a/1234, read /a/y", Some(2)),
            "[Read] /a/1234, [Read] /a/b/* Depth, [Read] /a/y"
        );
    }

    #[test]
    fn a_name_that_looks_generated_opens_no_neighbours_folder() {
        for (entries, expected) in [
            ("write /service/pg-20240101/leader", "[Write] /service/pg-20240101/leader"),
            ("write /service/pg-20240101/web-x2k9p", "[Write] /service/pg-20240101/web-* Generated"),
            ("read /service/pg-2024 /service/pg-2025", "[Read] /service/pg-2024*"),
            ("read /s/pg-2024, write /s/pg-2024/leader", "[Read] /s/pg-2024, [Write] /s/pg-2024/leader"),
            ("deleteRange /jobs/tmp-1234 /jobs/tmp-1235", "[DeleteRange] /jobs/tmp-1234*"),
            ("write /694d9c1a2b, write 10.0.0.1", "[Write] /694d9c1a2b, [Write] 10.0.0.1"),
        ] {
            assert_eq!(folded(entries, None), expected);
        }
    }

    #[test]
    fn a_range_that_needs_a_wider_prefix_is_told_of() {
        for (right, key, end, is_told) in [
            (Right::Read, "a", "c", true),
            (Right::Read, "/a/next", "/a0", false),
            (Right::Read, "\0", "\0", false),
            (Right::Read, "a", "b", false),
            (Right::DeleteRange, "/jobs/a", "/jobs/c", true),
        ] {
            let mut sets = KeySets::new(None);
            sets.add(&Need::new(right, key.as_bytes(), end.as_bytes()), None);
            assert_eq!(sets.widened.is_some(), is_told, "{key}");
        }
    }

    #[test]
    fn any_number_of_keys_takes_bounded_memory_and_stays_covered() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut sets = KeySets::new(None);
        let keys: Vec<String> = (0..20_000).map(|_| (0..12).map(|_| rng.lowercase()).collect()).collect();
        for key in &keys {
            sets.add(&Need::new(Right::Read, key.as_bytes(), &[]), None);
        }
        assert!(sets.len() <= MAX_ENTRIES && sets.was_cut);
        assert!(keys.into_iter().all(|key| sets.covers(Right::Read, &Keys { bytes: key.into(), is_prefix: false })));
    }
}
