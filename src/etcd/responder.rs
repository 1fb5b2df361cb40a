//! Who wrote a reply, read from its first bytes.

use memchr::memmem;
use prost::encoding::decode_varint;

use super::{ClusterId, MemberId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Responder {
    pub cluster: ClusterId,
    pub member: MemberId,
}

impl Responder {
    /// `None` for a server that has no ids.
    pub fn new(cluster: u64, member: u64) -> Option<Self> {
        (cluster != 0 && member != 0).then_some(Self { cluster: ClusterId(cluster), member: MemberId(member) })
    }

    /// Every reply starts with field 1, its header, which starts with the two ids.
    pub fn of_message(start: &[u8]) -> Option<Self> {
        let [0x0a, ..0x80, 0x08, rest @ ..] = start else { return None };
        let mut rest = rest;
        let cluster = decode_varint(&mut rest).ok()?;
        Self::new(cluster, decode_varint(&mut rest.strip_prefix(&[0x10])?).ok()?)
    }

    pub fn of_json(start: &[u8]) -> Option<Self> {
        Self::new(json_number(start, b"\"cluster_id\"")?, json_number(start, b"\"member_id\"")?)
    }
}

/// The gateway writes 64-bit numbers as strings.
fn json_number(body: &[u8], key: &[u8]) -> Option<u64> {
    let after_key = &body[memmem::find(body, key)? + key.len()..];
    let digits = after_key.trim_ascii_start().strip_prefix(b":")?.trim_ascii_start().strip_prefix(b"\"")?;
    std::str::from_utf8(&digits[..memchr::memchr(b'"', digits)?]).ok()?.parse().ok()
}
