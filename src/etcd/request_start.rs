//! What the first bytes of a request say: its keys or its lease, and never a value or a password.

use memchr::memmem;
use serde::{Deserialize, Serialize};

use super::access::{Need, Right};
use super::fields::{Json, Proto};
use super::{Method, needs};

/// Longer keys are truncated.
const MAX_KEY: usize = 256;

/// The key that a call is shown with. For a transaction, that is its first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Key {
    pub bytes: Box<[u8]>,
    pub scope: Scope,
    /// All the keys that the call touches. `None` if some could not be read.
    pub touched: Option<Box<[KeyRange]>>,
}

/// As in etcd: `end` is empty for one key, and a zero byte for all keys from `start` on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyRange {
    start: Box<[u8]>,
    end: Box<[u8]>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    #[default]
    Key,
    Prefix,
    Range,
}

#[derive(Debug, PartialEq, Eq)]
pub enum RequestStart {
    /// On a watch stream, only create requests have a key.
    Key(Key),
    Lease(i64),
    Other,
}

impl RequestStart {
    /// How many bytes of a request to read. A transaction's keys are spread among its values.
    pub fn size(method: Method) -> u16 {
        if method == Method::Txn { 16 * 1024 } else { 640 }
    }

    pub fn of_proto(method: Method, start: &[u8]) -> Self {
        use Method::*;
        let (message, range) = (Proto(start), |request: Proto<'_>| Some(Key::new(request.bytes(1)?, request.bytes(2))));
        let single = |request: Proto<'_>, field| Some(Key::new(request.bytes(field)?, None));
        let first_of_txn = || {
            message.message(1).and_then(|compare| single(compare, 3)).or_else(|| {
                let first = message.message(2).or(message.message(3))?;
                first
                    .message(2)
                    .and_then(|put| single(put, 1))
                    .or_else(|| range(first.message(1).or(first.message(3))?))
            })
        };
        let key = match method {
            Range | RangeStream | DeleteRange => range(message),
            Put | Unlock => single(message, 1),
            Lock | Campaign | Leader | Observe => message.bytes(1).map(Key::folder),
            Watch => message.message(1).map(|create| range(create).unwrap_or_else(|| Key::new(&[], None))),
            Txn => first_of_txn().map(|key| Key {
                touched: needs::read(Txn, start).ok().map(|all| KeyRange::all_in(&all.needs)),
                ..key
            }),
            LeaseKeepAlive | LeaseRevoke => return Self::Lease(message.number(1) as i64),
            _ => None,
        };
        Self::of_key(key, method, start)
    }

    pub fn of_json(method: Method, start: &[u8]) -> Self {
        use Method::*;
        let message = Json(start);
        let end = message.bytes("\"range_end\"").or_else(|| message.bytes("\"rangeEnd\""));
        let all_keys = || {
            let keys = memmem::find_iter(start, "\"key\"").map(|position| Json(&start[position..]).bytes("\"key\""));
            keys.map(|key| Some(KeyRange::new(&key?, &[]))).collect::<Option<_>>().filter(|_| end.is_none())
        };
        let key = match method {
            Range | DeleteRange | Watch => message.bytes("\"key\"").map(|key| Key::new(&key, end.as_deref())),
            Put | Unlock => message.bytes("\"key\"").map(|key| Key::new(&key, None)),
            Txn => message.bytes("\"key\"").map(|key| Key { touched: all_keys(), ..Key::new(&key, None) }),
            Lock | Campaign | Leader | Observe => message.bytes("\"name\"").map(|name| Key::folder(&name)),
            LeaseKeepAlive | LeaseRevoke => return Self::Lease(message.number("\"ID\"")),
            _ => None,
        };
        Self::of_key(key, method, start)
    }

    fn of_key(key: Option<Key>, method: Method, start: &[u8]) -> Self {
        let Some(mut key) = key else { return Self::Other };
        // The rest of a long put is its value.
        let has_all = start.len() < Self::size(method).into() || method == Method::Put && !key.is_cut();
        key.touched.take_if(|_| !has_all);
        Self::Key(key)
    }
}

impl Key {
    pub fn new(key: &[u8], range_end: Option<&[u8]>) -> Self {
        let is_prefix = |end: &[u8]| match (key.split_last(), end.split_last()) {
            (Some((last, start)), Some((next, same))) => start == same && last.checked_add(1) == Some(*next),
            _ => false,
        };
        let (shown, scope) = match range_end {
            None | Some([]) => (key, Scope::Key),
            Some([0]) if key == [0] => (&[][..], Scope::Prefix),
            Some(end) if is_prefix(end) => (key, Scope::Prefix),
            Some(_) => (key, Scope::Range),
        };
        let touched = Some([KeyRange::new(key, range_end.unwrap_or_default())].into());
        Self { bytes: shown[..shown.len().min(MAX_KEY)].into(), scope, touched }
    }

    /// The name of a lock or an election, or a v2 path. It stands for the keys below it too.
    pub fn folder(name: &[u8]) -> Self {
        let base = name.strip_suffix(b"/").unwrap_or(name);
        // `0` is the byte after `/`.
        let below = KeyRange::new(&[base, b"/"].concat(), &[base, b"0"].concat());
        Self { touched: Some([KeyRange::new(name, &[]), below].into()), ..Self::new(name, None) }
    }

    pub fn is_cut(&self) -> bool {
        self.bytes.len() == MAX_KEY
    }
}

impl KeyRange {
    fn new(start: &[u8], end: &[u8]) -> Self {
        Self { start: start.into(), end: end.into() }
    }

    pub fn all_in(needs: &[Need]) -> Box<[Self]> {
        needs.iter().filter(|need| need.op.has_keys()).map(|need| Self::new(&need.key.0, &need.range_end.0)).collect()
    }

    pub fn need(&self, right: Right) -> Need {
        Need::new(right, &self.start, &self.end)
    }

    /// Whether it holds any key that starts with `prefix`.
    pub fn meets(&self, prefix: &[u8]) -> bool {
        let reaches_it = *self.start < *prefix && (*self.end == [0] || *self.end > *prefix);
        self.start.starts_with(prefix) || reaches_it
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn meets_jobs(method: Method, json: &str) -> Option<bool> {
        let RequestStart::Key(key) = RequestStart::of_json(method, json.as_bytes()) else { panic!("{json}") };
        Some(key.touched?.iter().any(|range| range.meets(b"/jobs/")))
    }

    #[test]
    fn a_range_meets_a_prefix_wherever_they_overlap() {
        for (start, end, meets) in [
            ("/jobs/a", "", true),
            ("/", "0", true),
            ("\0", "\0", true),
            ("/a", "/jobs/", false),
            ("/j", "", false),
            ("/k", "\0", false),
        ] {
            assert_eq!(KeyRange::new(start.as_bytes(), end.as_bytes()).meets(b"/jobs/"), meets, "{start} to {end}");
        }
    }

    #[test]
    fn every_key_of_a_json_transaction_counts_and_unread_ones_are_not_ruled_out() {
        // The keys are /a, /jobs/ and /jobs.
        assert_eq!(
            meets_jobs(Method::Txn, r#"{"compare":[{"key":"L2E="}],"success":[{"key":"L2pvYnMv"}]}"#),
            Some(true)
        );
        assert_eq!(meets_jobs(Method::Txn, r#"{"compare":[{"key":"L2E="}]}"#), Some(false));
        assert_eq!(meets_jobs(Method::Txn, &format!(r#"{{"key":"L2E=","value":"{}"#, "A".repeat(20_000))), None);
        assert_eq!(meets_jobs(Method::Lock, r#"{"name":"L2pvYnM="}"#), Some(true));
    }
}
