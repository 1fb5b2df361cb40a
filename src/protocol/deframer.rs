//! Finds the messages in one direction of a call. It keeps the start of each, and skips the rest.

use super::grpc::{self, MESSAGE_PREFIX};

/// The field of a watch reply that holds an event, with its wire type.
const EVENT_KEY: u64 = 11 << 3 | 2;
/// In `{"result":{"header":{…},"events":[{…}]}}`, the header and the events.
const EVENT_DEPTH: u32 = 3;

#[derive(Default)]
pub struct Deframer {
    state: State,
    follow: Follow,
    keep: u16,
    /// The first bytes of a message, while they arrive in pieces.
    kept: Vec<u8>,
    events: u32,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Follow {
    #[default]
    FirstMessage,
    EveryMessage,
    /// Every message, counting the watch events in each.
    WatchReplies,
}

pub enum Piece<'a> {
    Start(&'a [u8]),
    /// Reported at the end of a watch reply that held events.
    Events(u32),
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Done,
    Prefix,
    Start {
        length: usize,
    },
    Rest {
        left: usize,
        field: Field,
    },
    /// Braces are counted even inside strings. That is safe because keys and values are base64.
    Json {
        depth: u32,
        is_past_start: bool,
    },
}

/// The position among a protobuf message's top-level fields.
#[derive(Clone, Copy)]
enum Field {
    /// Inside a varint, of which this many bits have been read.
    Key(u64, u8),
    Length(u64, u8),
    Number,
    Skipping(usize),
}

impl Deframer {
    pub fn grpc(keep: u16, follow: Follow) -> Self {
        Self { state: State::Prefix, follow, keep, ..Self::default() }
    }

    pub fn json(keep: u16, follow: Follow) -> Self {
        Self { state: State::Json { depth: 0, is_past_start: false }, follow, keep, ..Self::default() }
    }

    /// How many of the next bytes need not be seen.
    pub fn opaque(&self) -> usize {
        match self.state {
            State::Done => usize::MAX,
            State::Rest { left, field: Field::Skipping(field) } => left.min(field),
            _ => 0,
        }
    }

    /// Call [`Self::feed`] next, even with no data, since the skipped bytes may have ended a message.
    pub fn skip(&mut self, count: usize) {
        if let State::Rest { left, field: Field::Skipping(field) } = &mut self.state {
            (*left, *field) = (left.saturating_sub(count), field.saturating_sub(count));
        }
    }

    pub fn feed(&mut self, mut data: &[u8], mut found: impl FnMut(Piece<'_>)) {
        loop {
            self.state = match self.state {
                State::Done => return,
                State::Prefix => {
                    let Some(prefix) = gather(&mut self.kept, &mut data, MESSAGE_PREFIX) else { return };
                    // Compressed messages are not read, and neither is anything after one.
                    grpc::message_length(prefix)
                        .filter(|_| prefix[0] == 0)
                        .map_or(State::Done, |length| State::Start { length })
                }
                State::Start { length } => {
                    let Some(start) = gather(&mut self.kept, &mut data, length.min(self.keep.into())) else { return };
                    found(Piece::Start(start));
                    let left = length - start.len();
                    match self.follow {
                        Follow::FirstMessage => State::Done,
                        Follow::EveryMessage => State::Rest { left, field: Field::Skipping(left) },
                        Follow::WatchReplies => {
                            State::Rest { left, field: Field::Key(0, 0).walk(start, &mut self.events) }
                        }
                    }
                }
                State::Rest { left, field } => {
                    let (own, rest) = data.split_at(left.min(data.len()));
                    let field = field.walk(own, &mut self.events);
                    if own.len() < left {
                        self.state = State::Rest { left: left - own.len(), field };
                        return;
                    }
                    data = rest;
                    self.end_message(0, &mut found);
                    State::Prefix
                }
                State::Json { .. } if data.is_empty() => return,
                State::Json { depth, is_past_start } => {
                    self.state = self.json_step(&mut data, depth, is_past_start, &mut found);
                    continue;
                }
            };
            self.kept = Vec::new();
        }
    }

    /// Call at the end of the body. Reports a body that was plain text, and so had no closing brace.
    pub fn finish(&mut self, mut found: impl FnMut(Piece<'_>)) {
        if let (State::Json { .. }, false) = (std::mem::take(&mut self.state), self.kept.trim_ascii().is_empty()) {
            found(Piece::Start(&self.kept));
        }
    }

    /// Moves over the next brace.
    fn json_step(
        &mut self,
        data: &mut &[u8],
        depth: u32,
        is_past_start: bool,
        found: &mut impl FnMut(Piece<'_>),
    ) -> State {
        let (piece, rest) = data.split_at(memchr::memchr2(b'{', b'}', data).map_or(data.len(), |brace| brace + 1));
        *data = rest;
        let (depth, has_ended) = match piece.last() {
            Some(b'{') => {
                self.events = self.events.saturating_add((depth + 1 == EVENT_DEPTH).into());
                (depth.saturating_add(1).min(u32::MAX - 1), false)
            }
            Some(b'}') => (depth.saturating_sub(1), depth <= 1),
            _ => (depth, false),
        };
        let room = usize::from(self.keep) - self.kept.len();
        let is_whole = has_ended || piece.len() >= room;
        if !is_past_start {
            self.kept.reserve_exact(room);
            self.kept.extend_from_slice(&piece[..piece.len().min(room)]);
            if is_whole {
                found(Piece::Start(&std::mem::take(&mut self.kept)));
            }
        }
        match self.follow {
            Follow::FirstMessage if is_whole => return State::Done,
            _ if has_ended => self.end_message(1, found),
            _ => {}
        }
        State::Json { depth, is_past_start: (is_past_start || is_whole) && !has_ended }
    }

    fn end_message(&mut self, not_events: u32, found: &mut impl FnMut(Piece<'_>)) {
        let events = std::mem::take(&mut self.events).saturating_sub(not_events);
        if events > 0 && self.follow == Follow::WatchReplies {
            found(Piece::Events(events));
        }
    }
}

impl Field {
    fn walk(mut self, mut data: &[u8], events: &mut u32) -> Self {
        while let Some((&byte, rest)) = data.split_first() {
            let add = |value: u64, bits: u8| value | u64::from(byte & 0x7f).checked_shl(bits.into()).unwrap_or(0);
            self = match (self, byte < 0x80) {
                (Self::Skipping(left), _) => {
                    let count = left.min(data.len());
                    data = &data[count..];
                    self = if left == count { Self::Key(0, 0) } else { Self::Skipping(left - count) };
                    continue;
                }
                (Self::Key(key, bits), false) => Self::Key(add(key, bits), bits.saturating_add(7)),
                (Self::Key(key, bits), true) => {
                    *events = events.saturating_add((add(key, bits) == EVENT_KEY).into());
                    if add(key, bits) & 7 == 2 { Self::Length(0, 0) } else { Self::Number }
                }
                (Self::Length(length, bits), false) => Self::Length(add(length, bits), bits.saturating_add(7)),
                (Self::Length(length, bits), true) => {
                    Self::Skipping(add(length, bits).try_into().unwrap_or(usize::MAX))
                }
                (Self::Number, false) => Self::Number,
                (Self::Number, true) => Self::Key(0, 0),
            };
            data = rest;
        }
        self
    }
}

/// The next `count` bytes, once they have come. They are copied only if they come in pieces.
fn gather<'a, 'd: 'a>(kept: &'a mut Vec<u8>, data: &mut &'d [u8], count: usize) -> Option<&'a [u8]> {
    if kept.is_empty() && data.len() >= count {
        return data.split_off(..count);
    }
    kept.extend_from_slice(data.split_off(..data.len().min(count - kept.len()))?);
    (kept.len() == count).then_some(kept)
}
