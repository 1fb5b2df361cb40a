//! Finds the messages in a reply that the gate must read or change.

use std::borrow::Cow;
use std::io::Read;

use flate2::read::MultiGzDecoder;
use prost::Message;

use super::judge::Judge;
use crate::etcd::access::{Need, Right};
use crate::etcd::messages::TimeToLiveReply;
use crate::etcd::{Method, Operation};
use crate::protocol::grpc::{self, MESSAGE_PREFIX, Prefix};

/// Gathers the messages that are short enough, and lets longer ones go by.
pub struct ReplyReader {
    longest: usize,
    prefix: Prefix,
    state: State,
    /// The current message so far, with its prefix, unless it is a long one.
    gathered: Vec<u8>,
    /// Whether the app has been given none of the current message yet.
    is_withheld: bool,
}

#[derive(Clone, Copy)]
enum State {
    Prefix,
    Short { left: usize },
    Long { left: usize },
}

/// The next part of a reply.
pub enum Part<'a> {
    /// A whole short message, with its prefix. It can be changed only if all of it was withheld.
    Message { framed: Cow<'a, [u8]>, is_withheld: bool },
    /// Some of a long message.
    Long(Cow<'a, [u8]>),
    /// Some of a short message whose start the app has had already.
    Passing(&'a [u8]),
    /// These bytes are kept until the message is whole.
    Withheld,
}

impl ReplyReader {
    pub fn new(longest: usize) -> Self {
        Self { longest, prefix: Prefix::default(), state: State::Prefix, gathered: Vec::new(), is_withheld: false }
    }

    /// Takes bytes off `data`, which must not be empty. `withholds` is false if they reach the app anyway.
    pub fn read<'a>(&mut self, data: &mut &'a [u8], withholds: bool) -> Part<'a> {
        let all = *data;
        if matches!(self.state, State::Prefix) && self.prefix.is_empty() {
            self.is_withheld = withholds;
            if let Some(length) = grpc::message_length(all).filter(|length| *length <= self.longest)
                && let Some(framed) = data.split_off(..MESSAGE_PREFIX + length)
            {
                return Part::Message { framed: framed.into(), is_withheld: withholds };
            }
        }
        let state = self.state;
        self.state = match state {
            // The bytes of a message whose start has passed are handed on first, and the message after them.
            State::Short { left: 0 } => state,
            State::Prefix => match self.prefix.read(data) {
                Some((_, left)) if left <= self.longest => State::Short { left },
                Some((_, left)) => State::Long { left },
                None => State::Prefix,
            },
            State::Short { left } => State::Short { left: left - skip(data, left) },
            State::Long { left } => match left - skip(data, left) {
                0 => State::Prefix,
                left => State::Long { left },
            },
        };
        let taken = &all[..all.len() - data.len()];
        if matches!(state, State::Long { .. }) {
            return Part::Long(taken.into());
        }
        self.gathered.extend_from_slice(taken);
        match self.state {
            State::Long { .. } if self.is_withheld => Part::Long(std::mem::take(&mut self.gathered).into()),
            State::Long { .. } => {
                self.gathered = Vec::new();
                Part::Long(taken.into())
            }
            State::Short { left: 0 } if self.is_withheld || taken.is_empty() => {
                self.state = State::Prefix;
                Part::Message { framed: std::mem::take(&mut self.gathered).into(), is_withheld: self.is_withheld }
            }
            _ if self.is_withheld => Part::Withheld,
            _ => Part::Passing(taken),
        }
    }

    /// Whether [`Self::read`] has a message to give, even with no more data.
    pub fn has_message(&self) -> bool {
        matches!(self.state, State::Short { left: 0 })
    }

    pub fn withholds_bytes(&self) -> bool {
        self.is_withheld && !self.gathered.is_empty()
    }

    pub fn size(&self) -> usize {
        self.gathered.len()
    }

    pub fn opaque(&self) -> usize {
        match self.state {
            State::Long { left } => left,
            State::Prefix | State::Short { .. } => 0,
        }
    }

    pub fn skip(&mut self, count: usize) {
        self.state = match self.state {
            State::Long { left } if left > count => State::Long { left: left - count },
            State::Long { .. } => State::Prefix,
            state => state,
        };
    }
}

/// A message's content, unpacked. `None` if that fails, or gives more than `limit` bytes.
pub fn content(framed: &[u8], limit: usize) -> Option<Cow<'_, [u8]>> {
    let (is_compressed, message, _) = grpc::split_message(framed)?;
    if !is_compressed {
        return Some(message.into());
    }
    let mut plain = Vec::new();
    let length = MultiGzDecoder::new(message).take(limit as u64 + 1).read_to_end(&mut plain).ok()?;
    (length <= limit).then(|| plain.into())
}

/// A LeaseTimeToLive reply with only the keys that the app may read. `None` if it is no such reply.
pub fn without_hidden_keys(message: &[u8], judge: &dyn Judge) -> Option<Vec<u8>> {
    let mut reply = TimeToLiveReply::decode(message).ok()?;
    let read = Operation::Grpc(Some(Method::Range));
    reply.keys.retain(|key| !judge.is_enforcing() || judge.allows(read, &[Need::new(Right::Read, key, &[])]));
    Some(reply.encode_to_vec())
}

/// Returns how many bytes there were to skip.
fn skip(data: &mut &[u8], most: usize) -> usize {
    let count = most.min(data.len());
    *data = &data[count..];
    count
}
