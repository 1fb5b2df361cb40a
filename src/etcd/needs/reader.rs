//! Reads a protobuf request as its bytes pass. It keeps the keys, and skips the values.
//!
//! It must agree with etcd's decoder on every message that it accepts. So it accepts only what a protobuf library
//! writes: no unknown field, none twice, and no number that decoders may cut short in different ways.

use super::shape::Shape::{
    AlarmRequest, CampaignRequest, Compare, DeleteRequest, Election, Key, LeaderKey, LeaseId, LockRequest,
    ProclaimRequest, PutRequest, RangeRequest, ResignRequest, WatchCreateRequest, WatchId,
};
use super::shape::{self, Count, Kind, Shape};
use super::{Request, Unreadable, keyless};
use crate::etcd::Method;
use crate::etcd::access::{KeyText, Need, Right};

/// A field of two bytes can take a hundred in memory. etcd itself allows 128 operations in a transaction by default.
const MAX_FIELDS: usize = 100_000;
/// Each nested transaction takes two levels.
const MAX_DEPTH: usize = 100;
/// etcd itself takes a request of 1.5 MiB by default.
const MAX_KEY_BYTES: usize = 8 * 1024 * 1024;

const NUMBER: u64 = 0;
const LENGTH_DELIMITED: u64 = 2;

const MALFORMED: Unreadable = Unreadable("it is not valid protobuf");

pub struct NeedsReader {
    method: Method,
    state: State,
    /// How many bytes have been read.
    position: u64,
    level: Level,
    parents: Vec<Level>,
    leaf: Leaf,
    fields: usize,
    key_bytes: usize,
    request: Request,
}

#[derive(Clone, Copy)]
enum State {
    /// Inside a varint, of which this many bits have been read.
    Varint {
        of: Varint,
        value: u64,
        bits: u32,
    },
    Bytes {
        role: Role,
        left: u64,
    },
    Failed(Unreadable),
}

/// What a varint stands for.
#[derive(Clone, Copy)]
enum Varint {
    Tag,
    Value(Role),
    LengthOfBytes(Role),
    LengthOfMessage(Shape),
}

/// What a field says about the request's needs.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Key,
    RangeEnd,
    PrevKv,
    Lease,
    WatchId,
    LeaseId,
    AlarmAction,
    Other,
}

/// A message that has begun.
#[derive(Clone, Copy)]
struct Level {
    shape: Shape,
    /// The position at which it ends.
    end: u64,
    /// A bit for each field number that has come. Bit 0 stands for any field of a `oneof`.
    seen: u128,
}

/// The fields of the message that names keys. Such messages never contain each other.
#[derive(Default)]
struct Leaf {
    key: Vec<u8>,
    range_end: Vec<u8>,
    prev_kv: bool,
    has_lease: bool,
    watch_id: i64,
    lease_id: i64,
    changes_alarm: bool,
}

impl NeedsReader {
    pub fn new(method: Method) -> Self {
        Self {
            method,
            state: State::varint(Varint::Tag),
            position: 0,
            level: Level { shape: shape::of_request(method), end: u64::MAX, seen: 0 },
            parents: Vec::new(),
            leaf: Leaf::default(),
            fields: 0,
            key_bytes: 0,
            request: Request::default(),
        }
    }

    pub fn feed(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let stepped = match self.state {
                State::Failed(_) => return,
                State::Varint { of, value, bits } => self.read_varint(of, value, bits, &mut bytes),
                State::Bytes { role, left } => self.read_bytes(role, left, &mut bytes),
            };
            if let Err(problem) = stepped {
                self.give_up(problem);
            }
        }
    }

    /// How many of the next bytes need not be seen.
    pub fn opaque(&self) -> usize {
        match self.state {
            State::Bytes { role: Role::Other, left } => left.try_into().unwrap_or(usize::MAX),
            State::Failed(_) => usize::MAX,
            State::Bytes { .. } | State::Varint { .. } => 0,
        }
    }

    /// Notes that `count` opaque bytes went by.
    pub fn skip(&mut self, count: usize) {
        if let State::Bytes { role, left } = self.state {
            self.advance_in_bytes(role, left, count as u64);
        }
    }

    /// About how much memory it has taken so far.
    pub fn size(&self) -> usize {
        self.key_bytes + self.request.needs.len() * size_of::<Need>()
    }

    /// Drops what it holds. The request will count as unreadable.
    pub fn give_up(&mut self, problem: Unreadable) {
        if !matches!(self.state, State::Failed(_)) {
            *self = Self { state: State::Failed(problem), ..Self::new(self.method) };
        }
    }

    /// Call it at the end of the message.
    pub fn finish(mut self) -> Result<Request, Unreadable> {
        match self.state {
            State::Failed(problem) => return Err(problem),
            State::Varint { of: Varint::Tag, bits: 0, .. } if self.parents.is_empty() => {}
            State::Varint { .. } | State::Bytes { .. } => return Err(MALFORMED),
        }
        match self.method {
            method if method.has_keys() => self.add_needs(),
            // Health checks list the alarms, which Status shows too.
            Method::Alarm if !self.leaf.changes_alarm => {}
            method => self.request.needs.extend(keyless(method)),
        }
        if self.method == Method::LeaseRevoke {
            self.request.revokes = Some(self.leaf.lease_id);
        }
        self.request.needs.sort();
        self.request.needs.dedup();
        Ok(self.request)
    }

    fn read_varint(&mut self, of: Varint, mut value: u64, mut bits: u32, bytes: &mut &[u8]) -> Result<(), Unreadable> {
        while let Some(&byte) = bytes.split_off_first() {
            self.position += 1;
            // The tenth byte has room for one bit.
            if self.position > self.level.end || bits == 63 && byte > 1 {
                return Err(MALFORMED);
            }
            value |= u64::from(byte & 0x7f) << bits;
            bits += 7;
            if byte < 0x80 {
                return self.on_varint(of, value);
            }
        }
        self.state = State::Varint { of, value, bits };
        Ok(())
    }

    fn on_varint(&mut self, of: Varint, value: u64) -> Result<(), Unreadable> {
        match of {
            Varint::Tag => self.state = State::varint(self.begin_field(value >> 3, value & 7)?),
            Varint::Value(role) => {
                match role {
                    Role::PrevKv => self.leaf.prev_kv = value != 0,
                    Role::Lease => self.leaf.has_lease = value != 0,
                    Role::WatchId => self.leaf.watch_id = value as i64,
                    Role::LeaseId => self.leaf.lease_id = value as i64,
                    // Every decoder cuts an enum to 32 bits.
                    Role::AlarmAction => self.leaf.changes_alarm = value as i32 != 0,
                    Role::Key | Role::RangeEnd | Role::Other => {}
                }
                self.end_field();
            }
            Varint::LengthOfBytes(role) => {
                self.end_of(value)?;
                // In a read, etcd takes a `range_end` that is written out but empty for "to the end".
                if role == Role::RangeEnd && value == 0 && matches!(self.level.shape, RangeRequest | Compare) {
                    self.leaf.range_end.push(0);
                }
                self.advance_in_bytes(role, value, 0);
            }
            Varint::LengthOfMessage(shape) => {
                if self.parents.len() == MAX_DEPTH {
                    return Err(Unreadable("its transactions are nested too deeply"));
                }
                let inner = Level { shape, end: self.end_of(value)?, seen: 0 };
                self.parents.push(std::mem::replace(&mut self.level, inner));
                self.end_field();
            }
        }
        Ok(())
    }

    /// Returns what follows the field's tag.
    fn begin_field(&mut self, number: u64, wire_type: u64) -> Result<Varint, Unreadable> {
        let Some(field) = shape::field(self.level.shape, number) else {
            return Err(Unreadable("it has a field that the sidecar does not know"));
        };
        self.fields += 1;
        if self.fields > MAX_FIELDS {
            return Err(Unreadable("it has more than 100,000 fields"));
        }
        let bit = match field.count {
            Count::One => 1 << number,
            Count::OneOf => 1,
            Count::Many => 0,
        };
        if self.level.seen & bit != 0 {
            return Err(Unreadable("it gives a field twice"));
        }
        self.level.seen |= bit;
        let role = self.role(number);
        match (field.kind, wire_type, field.count) {
            (Kind::Number, NUMBER, _) => Ok(Varint::Value(role)),
            // A packed list.
            (Kind::Number, LENGTH_DELIMITED, Count::Many) => Ok(Varint::LengthOfBytes(Role::Other)),
            (Kind::Bytes, LENGTH_DELIMITED, _) => Ok(Varint::LengthOfBytes(role)),
            (Kind::Message(shape), LENGTH_DELIMITED, _) => Ok(Varint::LengthOfMessage(shape)),
            _ => Err(MALFORMED),
        }
    }

    /// The position after `length` more bytes, which must be inside the current message.
    fn end_of(&self, length: u64) -> Result<u64, Unreadable> {
        self.position.checked_add(length).filter(|end| *end <= self.level.end).ok_or(MALFORMED)
    }

    fn read_bytes(&mut self, role: Role, left: u64, bytes: &mut &[u8]) -> Result<(), Unreadable> {
        let (piece, rest) = bytes.split_at(left.min(bytes.len() as u64) as usize);
        *bytes = rest;
        if role != Role::Other {
            self.key_bytes += piece.len();
            if self.key_bytes > MAX_KEY_BYTES {
                return Err(Unreadable("its keys take more than 8 MiB"));
            }
            let kept = if role == Role::Key { &mut self.leaf.key } else { &mut self.leaf.range_end };
            kept.extend_from_slice(piece);
        }
        self.advance_in_bytes(role, left, piece.len() as u64);
        Ok(())
    }

    fn advance_in_bytes(&mut self, role: Role, left: u64, count: u64) {
        self.position += count;
        if count < left {
            self.state = State::Bytes { role, left: left - count };
        } else {
            self.end_field();
        }
    }

    /// Also ends the messages that end with this field.
    fn end_field(&mut self) {
        self.state = State::varint(Varint::Tag);
        while self.position == self.level.end
            && let Some(parent) = self.parents.pop()
        {
            if self.method.has_keys() {
                self.add_needs();
            }
            self.level = parent;
        }
    }

    fn role(&self, number: u64) -> Role {
        match (self.level.shape, number) {
            (RangeRequest | PutRequest | DeleteRequest | WatchCreateRequest, 1) => Role::Key,
            (LockRequest | CampaignRequest | Election | Key, 1) | (LeaderKey, 2) | (Compare, 3) => Role::Key,
            (RangeRequest | DeleteRequest | WatchCreateRequest, 2) | (Compare, 64) => Role::RangeEnd,
            (PutRequest, 4) | (DeleteRequest, 3) => Role::PrevKv,
            (PutRequest, 3) => Role::Lease,
            (WatchId, 1) => Role::WatchId,
            (LeaseId, 1) => Role::LeaseId,
            (AlarmRequest, 1) => Role::AlarmAction,
            _ => Role::Other,
        }
    }

    /// For the message that has just ended. Both branches of a transaction count, since either may run.
    fn add_needs(&mut self) {
        let shape = self.level.shape;
        // Its key belongs to the request around it.
        if shape == LeaderKey {
            return;
        }
        let Leaf { mut key, range_end, prev_kv, has_lease, watch_id, .. } = std::mem::take(&mut self.leaf);
        let needs = &mut self.request.needs;
        if prev_kv {
            needs.push(Need::new(Right::Read, &key, &range_end));
        }
        if has_lease {
            needs.push(Need::keyless(Right::Lease));
        }
        let op = match shape {
            // A comparison reveals what it compares.
            RangeRequest | Compare => Right::Read,
            PutRequest => Right::Write,
            DeleteRequest if range_end.is_empty() => Right::Delete,
            DeleteRequest => Right::DeleteRange,
            WatchCreateRequest => {
                // etcd takes an empty key for the lowest one.
                if key.is_empty() {
                    key.push(0);
                }
                Right::Watch
            }
            // These act on any key that they are given.
            Key | ProclaimRequest | ResignRequest => Right::Lock,
            LockRequest | CampaignRequest | Election => {
                key.push(b'/');
                needs.push(Need::prefix(Right::Lock, &key));
                return;
            }
            WatchId => {
                self.request.cancels = Some(watch_id);
                return;
            }
            _ => return,
        };
        needs.push(Need { op, key: KeyText(key), range_end: KeyText(range_end) });
    }
}

impl State {
    fn varint(of: Varint) -> Self {
        Self::Varint { of, value: 0, bits: 0 }
    }
}
