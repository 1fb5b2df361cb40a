//! Folds the keys that an app has used into the prefixes that a person would write, in bounded memory.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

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

/// What one app has needed.
#[derive(Default)]
pub struct Needs {
    /// No entry of a set lies within another.
    keyed: BTreeMap<Right, BTreeMap<Vec<u8>, bool>>,
    pub keyless: BTreeSet<Right>,
    /// Set if there were too many keys to fold by their folders alone.
    pub was_cut: bool,
    /// A range that no folder holds, and for which a wider prefix stands.
    pub widened: Option<Need>,
}

impl Needs {
    /// With a `depth`, keys are cut after that many folders, and are otherwise left as they are.
    pub fn add(&mut self, need: &Need, depth: Option<usize>) {
        if !need.op.has_keys() {
            self.keyless.insert(need.op);
            return;
        }
        // etcd refuses the empty key.
        if need.key.0.is_empty() && need.range_end.0.is_empty() {
            return;
        }
        let mut keys = Keys::covering(need);
        let is_exact = !keys.is_prefix || keys.bytes == need.key.0 || need.key.0 == [0] && need.end().is_none();
        // The later pages of a list start inside their folder.
        let is_later_page = need.op == Right::Read && folder_ends(&keys.bytes).last() == Some(keys.bytes.len());
        if !is_exact && !is_later_page {
            self.widened.get_or_insert_with(|| need.clone());
        }
        keys.cut(depth.map_or_else(
            // A wider range delete could wipe a whole folder.
            || generated_part(&keys.bytes).filter(|_| need.op != Right::DeleteRange),
            |depth| folder_ends(&keys.bytes).nth(depth.saturating_sub(1)),
        ));
        keys.cut(Some(MAX_KEY));
        if self.insert(need.op, keys) && self.len() > MAX_ENTRIES {
            self.make_room();
        }
    }

    /// The rights for each key or prefix.
    pub fn rules(&self) -> BTreeMap<Keys, Vec<Right>> {
        let mut rules = BTreeMap::<_, Vec<_>>::new();
        for (right, set) in &self.keyed {
            set.iter().for_each(|(bytes, is_prefix)| {
                rules.entry(Keys { bytes: bytes.clone(), is_prefix: *is_prefix }).or_default().push(*right)
            });
        }
        rules
    }

    /// Reading and changing are folded apart, so that an app which reads a whole folder does not get to change it.
    /// Range deletes are not folded at all.
    pub fn fold(&mut self) {
        for only_reads in [true, false] {
            let is_in_group =
                |right| right != Right::DeleteRange && matches!(right, Right::Read | Right::Watch) == only_reads;
            let mut children = BTreeMap::<Vec<u8>, (BTreeSet<&[u8]>, BTreeSet<&[u8]>)>::new();
            for (key, is_prefix) in self.keyed.iter().filter(|(right, _)| is_in_group(**right)).flat_map(|(_, set)| set)
            {
                let mut ends = folder_ends(key).peekable();
                while let Some(end) = ends.next().filter(|end| *end < key.len()) {
                    let (all, keys) = children.entry(key[..end].to_vec()).or_default();
                    // A key and a folder of one name are one child.
                    all.insert(&key[end..ends.peek().map_or(key.len(), |next| next - 1)]);
                    keys.extend((ends.peek().is_none() && !is_prefix).then_some(&key[end..]));
                }
            }
            children.retain(|_, (all, keys)| keys.len() >= KEYS_FOR_PREFIX || all.len() >= CHILDREN_FOR_PREFIX);
            let folders: BTreeSet<_> = children.into_keys().collect();
            self.cut_all(|right, key| {
                folder_ends(key).find(|end| is_in_group(right) && folders.contains(&key[..*end]))
            });
        }
    }

    fn make_room(&mut self) {
        self.fold();
        while self.len() > MAX_ENTRIES / 2 {
            let longest = self.keyed.values().flat_map(BTreeMap::keys).map(Vec::len).max().unwrap_or(0);
            self.cut_all(|_, _| Some(longest - longest.div_ceil(8)));
            self.was_cut = true;
        }
    }

    fn cut_all(&mut self, length: impl Fn(Right, &[u8]) -> Option<usize>) {
        for (right, set) in std::mem::take(&mut self.keyed) {
            for (bytes, is_prefix) in set {
                let mut keys = Keys { bytes, is_prefix };
                keys.cut(length(right, &keys.bytes));
                self.insert(right, keys);
            }
        }
    }

    /// False if it was there already.
    fn insert(&mut self, right: Right, Keys { bytes, is_prefix }: Keys) -> bool {
        let set = self.keyed.entry(right).or_default();
        let before = set.range::<[u8], _>((Bound::Unbounded, Bound::Included(&bytes[..]))).next_back();
        if before.is_some_and(
            |(known, covers)| if *covers { bytes.starts_with(known) } else { *known == bytes && !is_prefix },
        ) {
            return false;
        }
        let within = set
            .range(bytes.clone()..)
            .map(|(known, _)| known)
            .take_while(|known| is_prefix && known.starts_with(&bytes));
        Vec::from_iter(within.cloned()).iter().for_each(|known| _ = set.remove(known));
        set.insert(bytes, is_prefix);
        true
    }

    fn len(&self) -> usize {
        self.keyed.values().map(BTreeMap::len).sum()
    }
}

impl Keys {
    /// One key, or the longest prefix that holds the whole range.
    fn covering(need: &Need) -> Self {
        let (key, end) = (&need.key.0, need.end());
        // A rule's `key` is a lock's name, so one of a lock's own keys needs a prefix.
        if end.as_deref().and_then(|end| end.strip_suffix(&[0])) == Some(key) {
            return Self { bytes: key.clone(), is_prefix: need.op == Right::Lock };
        }
        let holds =
            |length: &usize| prefix_end(&key[..*length]).is_none_or(|own| end.as_ref().is_some_and(|end| *end <= own));
        let length = (0..=key.len().min(MAX_KEY)).rev().find(holds).unwrap_or(0);
        Self { bytes: key[..length].to_vec(), is_prefix: true }
    }

    fn cut(&mut self, length: Option<usize>) {
        if let Some(length) = length.filter(|length| *length < self.bytes.len()) {
            self.bytes.truncate(length);
            self.is_prefix = true;
        }
    }
}

/// The length of each folder that holds the key, outermost first. The root is none.
fn folder_ends(key: &[u8]) -> impl Iterator<Item = usize> {
    memchr::memchr_iter(b'/', key).map(|at| at + 1).filter(|end| *end > 1)
}

/// Where a name starts that will differ in the next run, such as a lease's id: one with four digits in a row, or
/// eight hexadecimal ones. A folder's name must have eight, since many hold a year. Outside any folder, only its last word is cut off.
fn generated_part(key: &[u8]) -> Option<usize> {
    let last_name = folder_ends(key).last().unwrap_or(0);
    let is_generated = |at: usize, word: &[u8]| {
        word.windows(if at < last_name { 8 } else { 4 }).any(|run| run.iter().all(u8::is_ascii_digit))
            || word.len() >= 8 && word.iter().all(u8::is_ascii_hexdigit) && word.iter().any(u8::is_ascii_digit)
    };
    let words = key.split(|byte| !byte.is_ascii_alphanumeric());
    let mut words = words.scan(0, |next, word| Some((std::mem::replace(next, *next + word.len() + 1), word)));
    let (start, _) = words.find(|(at, word)| is_generated(*at, word))?;
    folder_ends(&key[..start]).last().or(Some(start).filter(|start| *start > 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each entry is a right, a key and perhaps a range's end.
    fn folded(entries: &str, depth: Option<usize>) -> String {
        let mut needs = Needs::default();
        for entry in entries.split(", ") {
            let mut words = entry.split(' ');
            let mut next = || words.next().unwrap_or_default();
            needs.add(&Need::new(Right::named(next()).unwrap(), next().as_bytes(), next().as_bytes()), depth);
        }
        if depth.is_none() {
            needs.fold();
        }
        let rule = |(keys, rights): (Keys, Vec<Right>)| {
            format!("{rights:?} {}{}", keys.bytes.escape_ascii(), if keys.is_prefix { "*" } else { "" })
        };
        Vec::from_iter(needs.rules().into_iter().map(rule)).join(", ")
    }

    #[test]
    fn keys_are_folded_as_a_person_would() {
        for (entries, expected) in [
            ("read /config/a, read /config/b, write /config/status", "[Read] /config/*, [Write] /config/status"),
            ("write /pg/leader, delete /pg/sync, watch /pg/ /pg0", "[Watch, Write, Delete] /pg/*"),
            ("read /a, read /b, read c, read d", "[Read] /a, [Read] /b, [Read] c, [Read] d"),
            ("write /locks/x/694d9c1a2b, read job:20260101", "[Write] /locks/x/*, [Read] job:*"),
            ("read /pods/a/next\0 /pods0", "[Read] /pods/*"),
            ("read /from \0", "[Read] *"),
            ("deleteRange /jobs/tmp-1234 /jobs/tmp-1235", "[DeleteRange] /jobs/tmp-1234*"),
            ("write /pg/a, write /pg/b, deleteRange /pg/tmp/ /pg/tmp0", "[Write] /pg/*, [DeleteRange] /pg/tmp/*"),
            ("write /svc/prod-2024/leader, lock", "[Write] /svc/prod-2024/leader"),
            ("read /teams/a/x, read /teams/b/x", "[Read] /teams/a/x, [Read] /teams/b/x"),
        ] {
            assert_eq!(folded(entries, None), expected);
        }
        assert_eq!(
            folded("read /a/b/c/d, read /a/1234, read /a/y", Some(2)),
            "[Read] /a/1234, [Read] /a/b/*, [Read] /a/y"
        );
    }

    #[test]
    fn a_range_that_needs_a_wider_prefix_is_told_of() {
        for (key, end, is_told) in [("a", "c", true), ("/a/next", "/a0", false), ("\0", "\0", false), ("a", "b", false)]
        {
            let mut needs = Needs::default();
            needs.add(&Need::new(Right::Read, key.as_bytes(), end.as_bytes()), None);
            assert_eq!(needs.widened.is_some(), is_told, "{key}");
        }
        let mut needs = Needs::default();
        needs.add(&Need::new(Right::DeleteRange, b"/jobs/a", b"/jobs/c"), None);
        assert!(needs.widened.is_some());
    }

    #[test]
    fn any_number_of_keys_takes_bounded_memory_and_stays_covered() {
        let (mut rng, mut needs) = (fastrand::Rng::with_seed(1), Needs::default());
        let keys: Vec<String> = (0..20_000).map(|_| (0..12).map(|_| rng.lowercase()).collect()).collect();
        keys.iter().for_each(|key| needs.add(&Need::new(Right::Read, key.as_bytes(), &[]), None));
        assert!(needs.len() <= MAX_ENTRIES && needs.was_cut);
        assert!(
            keys.iter().all(|key| !needs.insert(Right::Read, Keys { bytes: key.clone().into(), is_prefix: false }))
        );
    }
}
