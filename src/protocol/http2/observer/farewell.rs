//! Sends a client elsewhere, in the way that a member does when it restarts.

use std::time::{Duration, Instant};

use super::Http2;
use crate::etcd::Method;
use crate::protocol::http2::endings::{Ending, RequestState};
use crate::protocol::http2::frame::{GOAWAY, Head, NO_ERROR};
use crate::protocol::{Code, OpenCall};

/// With a lower one, the client would send again what the member may have carried out.
const HIGHEST_STREAM: u32 = u32::MAX >> 1;

/// Whether the app has had a GOAWAY.
pub enum Farewell {
    None,
    /// The sidecar's own, which waits for a gap between the member's frames.
    Due(&'static str),
    /// The sidecar's may never follow the member's, whose stream id may be lower.
    Sent,
}

#[derive(Clone, Copy)]
pub enum Streams {
    /// The lease streams with a renewal that has waited this long.
    LeasesWaiting(Duration),
    /// All that a client opens again after a member's restart.
    Resumable,
}

impl Farewell {
    pub fn is_due(&self) -> bool {
        matches!(self, Self::Due(_))
    }

    pub fn take_frame(&mut self) -> Option<Vec<u8>> {
        let Self::Due(reason) = *self else { return None };
        *self = Self::Sent;
        let payload = [&HIGHEST_STREAM.to_be_bytes(), &NO_ERROR.to_be_bytes(), reason.as_bytes()].concat();
        let head = Head { length: payload.len(), kind: GOAWAY, flags: 0, stream: 0 };
        Some([&head.encode()[..], &payload].concat())
    }
}

impl Streams {
    fn has(self, call: &OpenCall, now: Instant) -> bool {
        match self {
            Self::LeasesWaiting(wait) => {
                call.operation().method() == Some(Method::LeaseKeepAlive)
                    && call.waiting_since().is_some_and(|since| now >= since + wait)
            }
            Self::Resumable => call.operation().is_resumable(),
        }
    }
}

impl Http2 {
    /// Has the client make its new calls on another connection. The open ones go on. False if it cannot be told, or has
    /// been already.
    pub fn go_away(&mut self, reason: &'static str) -> bool {
        let can_be_told = !self.blind && matches!(self.farewell, Farewell::None);
        if can_be_told {
            self.farewell = Farewell::Due(reason);
        }
        can_be_told
    }

    /// The app gets `Unavailable` for each.
    pub fn end_streams(&mut self, streams: Streams, reason: &str, now: Instant) {
        for (stream, call) in self.calls.iter() {
            if streams.has(call, now) && !self.endings.has_ended(stream) {
                let ending = Ending::Status { code: Code::UNAVAILABLE, message: reason.to_owned() };
                match &mut self.gate {
                    Some(gate) => gate.refuse(stream, ending, &mut self.endings),
                    None => self.endings.end(stream, ending, RequestState::Open),
                }
            }
        }
    }
}
