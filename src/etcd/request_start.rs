//! What the first bytes of a request say: its key or its lease, and never a value or a password.

use serde::{Deserialize, Serialize};

use super::Method;
use super::fields::{Json, Proto};

/// Longer keys are truncated.
const MAX_KEY: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Key {
    pub bytes: Box<[u8]>,
    pub scope: Scope,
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
    /// For a transaction, its first key. On a watch stream, only create requests have a key.
    Key(Key),
    Lease(i64),
    Other,
}

impl RequestStart {
    pub fn of_proto(method: Method, start: &[u8]) -> Self {
        use Method::*;
        let (message, range) = (Proto(start), |request: Proto<'_>| Some(Key::new(request.bytes(1)?, request.bytes(2))));
        let single = |request: Proto<'_>, field| Some(Key::new(request.bytes(field)?, None));
        let key = match method {
            Range | RangeStream | DeleteRange => range(message),
            Put | Lock | Unlock | Campaign | Leader | Observe => single(message, 1),
            Watch => message.message(1).map(|create| range(create).unwrap_or_else(|| Key::new(&[], None))),
            Txn => message.message(1).and_then(|compare| single(compare, 3)).or_else(|| {
                let first = message.message(2).or(message.message(3))?;
                first
                    .message(2)
                    .and_then(|put| single(put, 1))
                    .or_else(|| range(first.message(1).or(first.message(3))?))
            }),
            LeaseKeepAlive | LeaseRevoke => return Self::Lease(message.number(1) as i64),
            _ => None,
        };
        key.map_or(Self::Other, Self::Key)
    }

    pub fn of_json(method: Method, start: &[u8]) -> Self {
        use Method::*;
        let message = Json(start);
        let end = || message.bytes("\"range_end\"").or_else(|| message.bytes("\"rangeEnd\""));
        let key = match method {
            Range | DeleteRange | Watch => message.bytes("\"key\"").map(|key| Key::new(&key, end().as_deref())),
            Put | Txn | Unlock => message.bytes("\"key\"").map(|key| Key::new(&key, None)),
            Lock | Campaign | Leader | Observe => message.bytes("\"name\"").map(|name| Key::new(&name, None)),
            LeaseKeepAlive | LeaseRevoke => return Self::Lease(message.number("\"ID\"")),
            _ => None,
        };
        key.map_or(Self::Other, Self::Key)
    }
}

impl Key {
    pub fn new(key: &[u8], range_end: Option<&[u8]>) -> Self {
        let is_prefix = |end: &[u8]| match (key.split_last(), end.split_last()) {
            (Some((last, start)), Some((next, same))) => start == same && last.checked_add(1) == Some(*next),
            _ => false,
        };
        let scope = match range_end {
            None | Some([]) => Scope::Key,
            Some([0]) if key == [0] => return Self { bytes: [].into(), scope: Scope::Prefix },
            Some(end) if is_prefix(end) => Scope::Prefix,
            Some(_) => Scope::Range,
        };
        Self { bytes: key[..key.len().min(MAX_KEY)].into(), scope }
    }

    pub fn is_cut(&self) -> bool {
        self.bytes.len() == MAX_KEY
    }
}
