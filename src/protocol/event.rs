//! What an observer reports.

use std::time::{Duration, Instant};

use super::{Code, Malformed};
use crate::etcd::{MemberList, Operation, Responder};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A stream, or a call that blocks by design, has begun.
    StreamOpened(Operation),
    Finished(Call),
    Notice(Notice),
}

/// An event that asks for more than being counted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    /// A reply's header named the member. Reported once per connection.
    Identified(Responder),
    /// The reply waits for its URLs. Over HTTP/2, no other call does.
    MemberList(ListId, MemberList),
    ListUnchanged(Malformed),
    /// The rest of the connection is relayed blind.
    Unparsed(Malformed),
    /// The member ended the app's own handshake with an alert.
    AppTlsRefused,
    GatewayCommonName,
    V2Disabled,
    V2KeyNotFound(Vec<u8>),
}

/// Tells apart the member lists that wait on one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ListId(pub(super) u32);

/// A finished call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub operation: Operation,
    pub code: Code,
    pub duration: Duration,
    pub request_bytes: u64,
    pub response_bytes: u64,
}

/// Hands an observer the time and collects what it saw.
pub struct Report {
    pub now: Instant,
    pub events: Vec<Event>,
    pub(super) identified: bool,
}

impl Report {
    pub fn new(now: Instant) -> Self {
        Self { now, events: Vec::new(), identified: false }
    }

    pub(super) fn notice(&mut self, notice: Notice) {
        self.events.push(Event::Notice(notice));
    }
}
