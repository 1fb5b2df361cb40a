//! Ends a stream in the sidecar's own name: the member gets a reset, and the app a status.

use std::collections::VecDeque;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::frame::{self, CANCEL, END_STREAM, HEADERS, Head, NO_ERROR, REFUSED_STREAM};
use super::hpack;
use crate::etcd::Api;
use crate::protocol::{Code, OpenCall};

/// The member's frames for an ended stream stop within a round trip, so only the latest need be remembered.
const REMEMBERED: usize = 1024;
const ESCAPED_IN_STATUS: &AsciiSet = &CONTROLS.add(b'%');

/// What the app is told.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    Status {
        code: Code,
        message: String,
    },
    /// The call has not been processed, so the client may send it again, even if it is a write.
    Unprocessed,
}

#[derive(Default)]
pub struct Endings {
    /// Frames that wait for a gap between the app's own.
    pub to_member: Vec<u8>,
    to_app: VecDeque<Untold>,
    recent: VecDeque<u32>,
}

/// An ending that waits for a gap between the member's frames.
pub struct Untold {
    pub stream: u32,
    ending: Ending,
    request: RequestState,
}

/// How far a stream's request has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RequestState {
    Open,
    Ended,
}

impl Endings {
    /// For a stream that the member knows of.
    pub fn end(&mut self, stream: u32, ending: Ending, request: RequestState) {
        self.to_member.extend(frame::reset(stream, CANCEL));
        if self.recent.len() == REMEMBERED {
            self.recent.pop_front();
        }
        self.recent.push_back(stream);
        self.end_unsent(stream, ending, request);
    }

    /// For a stream whose headers were never sent on.
    pub fn end_unsent(&mut self, stream: u32, ending: Ending, request: RequestState) {
        self.to_app.push_back(Untold { stream, ending, request });
    }

    /// Whether the member's frames for this stream must be kept from the app, which would take them for an error.
    pub fn has_ended(&self, stream: u32) -> bool {
        self.recent.contains(&stream)
    }

    pub fn untold(&self) -> usize {
        self.to_app.len()
    }

    pub fn next_untold(&mut self) -> Option<Untold> {
        self.to_app.pop_front()
    }
}

impl Untold {
    pub fn code(&self, call: &OpenCall) -> Code {
        match self.ending {
            Ending::Status { .. } if call.operation().api() != Api::Grpc => Code::Http(403),
            Ending::Status { code, .. } => code,
            Ending::Unprocessed => Code::UNAVAILABLE,
        }
    }

    /// They use no HPACK table. With `empties_table`, they also tell the app to drop its own.
    pub fn frames(&self, call: &OpenCall, empties_table: bool) -> Vec<u8> {
        let Ending::Status { code, message } = &self.ending else { return frame::reset(self.stream, REFUSED_STREAM) };
        let mut block = if empties_table { hpack::stateless_block(&[]) } else { Vec::new() };
        if call.status().is_none() {
            let status = if call.operation().api() == Api::Grpc { b"200" } else { b"403" };
            hpack::encode_literal(b":status", status, &mut block);
            hpack::encode_literal(b"content-type", b"application/grpc", &mut block);
        }
        hpack::encode_literal(b"grpc-status", code.number().to_string().as_bytes(), &mut block);
        let message = utf8_percent_encode(message, ESCAPED_IN_STATUS).to_string();
        hpack::encode_literal(b"grpc-message", message.as_bytes(), &mut block);
        let head = Head { length: 0, kind: HEADERS, flags: END_STREAM, stream: self.stream };
        let mut frames = frame::header_frames(head, &block);
        if self.request == RequestState::Open {
            frames.extend(frame::reset(self.stream, NO_ERROR));
        }
        frames
    }
}
