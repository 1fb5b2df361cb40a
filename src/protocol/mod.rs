//! Sniffing, observing and rewriting: bytes in, events out. No sockets and no clock.

mod call;
mod http1;
mod http2;
mod lists;
mod route;
mod sniff;
mod tape;
#[cfg(test)]
mod tests;

use std::time::Instant;

pub use call::{Call, Code, Hint, Responder};
pub use http1::{Http1, ProxyLeg, ProxyRequest};
pub use http2::{Http2, PREFACE};
pub use lists::grpc::{frame as grpc_frame, unframe as grpc_unframe};
pub use lists::{ClientUrls, Member};
pub use route::{Api, Route};
pub use sniff::Protocol;
pub use tape::Tape;

/// The longest HTTP/1 head, HTTP/2 header block or HPACK table that is read.
pub const MAX_HEAD: usize = 64 * 1024;

/// Who sent some bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    App,
    Member,
}

/// Follows one connection in both directions.
pub enum Observer {
    Blind,
    Http1(Box<Http1>),
    Http2(Box<Http2>),
}

impl Observer {
    pub fn new(protocol: Protocol, rewrite: bool) -> Self {
        match protocol {
            Protocol::Http2 => Self::Http2(Box::new(Http2::new(rewrite))),
            Protocol::Http1 => Self::Http1(Box::new(Http1::new(rewrite, None))),
            Protocol::Tls | Protocol::Other => Self::Blind,
        }
    }

    /// Moves `tape` forward, to its end unless the answer is other than [`Flow::Open`].
    pub fn feed(&mut self, from: Side, tape: &mut Tape<'_>, report: &mut Report) -> Result<Flow, Malformed> {
        match self {
            Self::Blind => Ok(tape.pass_rest()),
            Self::Http1(observer) => observer.feed(from, tape, report),
            Self::Http2(observer) => observer.feed(from, tape, report),
        }
    }

    /// Whether feeding an empty tape would produce output.
    pub fn has_output(&self, from: Side) -> bool {
        match self {
            Self::Blind => false,
            Self::Http1(observer) => observer.has_output(from),
            Self::Http2(observer) => observer.has_output(from),
        }
    }

    /// Whether the last feed's output may wait for the next: the app can do nothing with it yet, and
    /// the member needs nothing from the app to send the rest.
    pub fn can_wait(&self) -> bool {
        matches!(self, Self::Http2(observer) if observer.can_wait())
    }

    /// How many of the next bytes need not be seen.
    pub fn opaque(&self, from: Side) -> usize {
        match self {
            Self::Blind => usize::MAX,
            Self::Http1(observer) => observer.opaque(from),
            Self::Http2(observer) => observer.opaque(from),
        }
    }

    /// Notes that `count` opaque bytes went by. Feed an empty tape next: they may have ended a call.
    pub fn skip(&mut self, from: Side, count: usize) {
        match self {
            Self::Blind => {}
            Self::Http1(observer) => observer.skip(from, count),
            Self::Http2(observer) => observer.skip(from, count),
        }
    }

    /// Answers [`Event::MemberList`].
    pub fn rewrite(&mut self, urls: &ClientUrls) {
        match self {
            Self::Blind => {}
            Self::Http1(observer) => observer.rewrite(urls),
            Self::Http2(observer) => observer.rewrite(urls),
        }
    }

    /// Ends the calls that are still open, because `gone` has left.
    pub fn abandon(&mut self, gone: Side, report: &mut Report) {
        match self {
            Self::Blind => {}
            Self::Http1(observer) => observer.abandon(gone, report),
            Self::Http2(observer) => observer.abandon(gone, report),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Open,
    /// Feed the rest again once the other direction has moved or a member list is answered.
    Paused,
    /// The rest starts with a proxy request that belongs to another upstream.
    Diverted,
}

/// Why bytes could not be followed. An observer returns it only if relaying blind would be wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub &'static str);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A stream, or a call that blocks by design, has begun.
    StreamOpened(Route),
    Finished(Call),
    /// A reply's header named the member. Reported once per connection.
    Identified(Responder),
    /// Replies wait until [`Observer::rewrite`] is called.
    MemberList(Vec<Member>),
    ListUnchanged(Malformed),
    /// The rest of the connection is relayed blind.
    Unparsed(Malformed),
    Hint(Hint),
}

/// Hands an observer the time and collects what it saw.
pub struct Report {
    pub now: Instant,
    pub events: Vec<Event>,
    identified: bool,
}

impl Report {
    pub fn new(now: Instant) -> Self {
        Self { now, events: Vec::new(), identified: false }
    }
}

/// Empties a buffer, and frees it if it has grown: an idle connection keeps nothing large.
fn recycle(buffer: &mut Vec<u8>) {
    buffer.clear();
    if buffer.capacity() > 1024 {
        *buffer = Vec::new();
    }
}

fn decimal(digits: &[u8]) -> Option<u64> {
    if digits.is_empty() {
        return None;
    }
    digits
        .iter()
        .try_fold(0_u64, |value, &digit| value.checked_mul(10)?.checked_add(char::from(digit).to_digit(10)?.into()))
}
