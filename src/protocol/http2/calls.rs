//! The open calls of an HTTP/2 connection, and what header blocks say about them.

use std::collections::VecDeque;
use std::time::Duration;

use super::frame::{DATA, END_STREAM, HEADERS, Head};
use crate::etcd::errors::EtcdError;
use crate::etcd::{Api, Method, Operation};
use crate::protocol::call::OpenCall;
use crate::protocol::gate::{Metadata, Opening};
use crate::protocol::grpc::MESSAGE_PREFIX;
use crate::protocol::list_body::Encoding;
use crate::protocol::{Code, Malformed, Report, Side, decimal, grpc, recycle};

const MAX_OPEN_CALLS: usize = 65_536;

/// The fields of one header block that matter here.
#[derive(Default)]
pub struct Fields {
    verb: Vec<u8>,
    path: Vec<u8>,
    grpc: bool,
    /// Whether the content type names another encoding than protobuf.
    is_other_grpc: bool,
    /// A bit for each field that has come, among those that say what a request is.
    seen: u8,
    /// Set if one of those has come twice. Servers differ in which one they take.
    is_ambiguous: bool,
    timeout: Option<Duration>,
    metadata: Metadata,
    pub status: Option<u16>,
    grpc_status: Option<u8>,
    error: Option<EtcdError>,
    pub encoding: Encoding,
}

impl Fields {
    pub fn reset(&mut self) {
        let (mut verb, mut path) = (std::mem::take(&mut self.verb), std::mem::take(&mut self.path));
        recycle(&mut verb);
        recycle(&mut path);
        *self = Self { verb, path, ..Self::default() };
    }

    pub fn note(&mut self, name: &[u8], value: &[u8]) {
        match name {
            b":method" => {
                self.expect_once(1);
                value.clone_into(&mut self.verb);
            }
            b":path" => {
                self.expect_once(2);
                value.clone_into(&mut self.path);
            }
            b":status" => self.status = decimal(value).and_then(|status| status.try_into().ok()),
            b"content-type" => {
                self.expect_once(4);
                let suffix = value.strip_prefix(b"application/grpc");
                self.grpc = suffix.is_some();
                self.is_other_grpc = suffix.is_some_and(|suffix| !matches!(suffix, b"" | b"+proto"));
            }
            b"grpc-timeout" => self.timeout = grpc::timeout(value),
            b"token" => self.note_metadata("token", value),
            b"authorization" => self.note_metadata("authorization", value),
            b"hasleader" => self.note_metadata("hasleader", value),
            b"grpc-status" => self.grpc_status = decimal(value).and_then(|code| code.try_into().ok()),
            b"grpc-message" => self.error = str::from_utf8(value).ok().and_then(EtcdError::of),
            b"grpc-encoding" | b"content-encoding" => self.encoding = Encoding::named(value),
            _ => {}
        }
    }

    /// For the gate, if these are the fields of a new request.
    pub fn opening(&self, head: Head, operation: Operation, is_cut: bool) -> Opening<'_> {
        let is_readable = matches!(self.encoding, Encoding::Identity | Encoding::Gzip) && !self.is_other_grpc;
        Opening {
            stream: head.stream,
            operation,
            verb: &self.verb,
            target: &self.path,
            is_plain: !self.is_ambiguous && (!self.grpc || is_readable && self.verb == b"POST"),
            is_gzipped: self.encoding == Encoding::Gzip,
            timeout: self.timeout,
            metadata: &self.metadata,
            ends_stream: head.has(END_STREAM),
            is_cut,
        }
    }

    /// Only a revoke's are needed. etcd reads the first field of each name.
    fn note_metadata(&mut self, name: &'static str, value: &[u8]) {
        let is_revoke = self.path == Method::LeaseRevoke.grpc_path().as_bytes();
        if is_revoke && self.metadata.iter().all(|(known, _)| *known != name) {
            self.metadata.push((name, value.to_vec()));
        }
    }

    fn expect_once(&mut self, bit: u8) {
        self.is_ambiguous |= self.seen & bit != 0;
        self.seen |= bit;
    }
}

/// Sorted by stream id, which only grows.
#[derive(Default)]
pub struct Calls {
    open: VecDeque<(u32, OpenCall)>,
    newest: u32,
}

impl Calls {
    /// Starts a call, unless the block was a request's trailers.
    pub fn start(
        &mut self,
        stream: u32,
        fields: &Fields,
        report: &mut Report,
    ) -> Result<Option<&mut OpenCall>, Malformed> {
        if stream <= self.newest {
            return Ok(None);
        }
        if self.open.len() == MAX_OPEN_CALLS {
            return Err(Malformed("more than 65,536 calls are open on one connection"));
        }
        self.newest = stream;
        let mut call = OpenCall::start(&fields.verb, &fields.path, fields.grpc, report);
        call.timeout = fields.timeout;
        self.open.push_back((stream, call));
        Ok(self.open.back_mut().map(|(_, call)| call))
    }

    pub fn get(&mut self, stream: u32) -> Option<&mut OpenCall> {
        let index = self.index(stream)?;
        Some(&mut self.open[index].1)
    }

    pub fn opaque(&self, stream: u32, from: Side) -> usize {
        self.index(stream).map_or(usize::MAX, |index| self.open[index].1.opaque(from))
    }

    /// See [`OpenCall::announce_if_old`].
    pub fn announce_old(&mut self, report: &mut Report) -> bool {
        let mut has_young = false;
        for (_, call) in &mut self.open {
            has_young |= call.announce_if_old(report);
        }
        has_young
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &OpenCall)> {
        self.open.iter().map(|(stream, call)| (*stream, call))
    }

    pub fn are_all_resumable(&self) -> bool {
        self.open.iter().rev().all(|(_, call)| call.operation().is_resumable())
    }

    /// Whether [`Self::awaits_trailers`] needs the start of this stream's next DATA frame.
    pub fn awaits_message(&self, stream: u32) -> bool {
        self.lone_unary(stream).is_some_and(|call| call.bytes.member == 0)
    }

    /// Whether a member's frame, given the start of its payload, opens a unary reply or holds its
    /// whole message. Part of a message does not count: the rest may wait for the app's window.
    pub fn awaits_trailers(&self, head: Head, payload: &[u8]) -> bool {
        let Some(call) = self.lone_unary(head.stream) else { return false };
        match (head.kind, payload) {
            (HEADERS, _) => !head.has(END_STREAM),
            (DATA, &[_, l0, l1, l2, l3, ..]) if head.flags == 0 && call.bytes.member == 0 => {
                u32::from_be_bytes([l0, l1, l2, l3]) as usize == head.length - MESSAGE_PREFIX
            }
            _ => false,
        }
    }

    /// The member has ended the stream, with trailers or without.
    pub fn finish(&mut self, stream: u32, trailers: Option<&Fields>, report: &mut Report) {
        let Some(call) = self.remove(stream) else { return };
        let code = match (call.operation().api(), trailers.and_then(|fields| fields.grpc_status), call.status()) {
            (Api::Grpc, Some(code), _) => Code::Grpc(code),
            (Api::Grpc, None, Some(200)) | (_, _, None) => Code::UNKNOWN,
            (_, _, Some(status)) => Code::Http(status),
        };
        call.finish(code, trailers.and_then(|fields| fields.error), report);
    }

    pub fn interrupt(&mut self, stream: u32, code: Code, report: &mut Report) {
        if let Some(call) = self.remove(stream) {
            call.interrupt(code, report);
        }
    }

    pub fn interrupt_above(&mut self, last_stream: u32, code: Code, report: &mut Report) {
        let first = self.open.partition_point(|(stream, _)| *stream <= last_stream);
        for (_, call) in self.open.drain(first..) {
            call.interrupt(code, report);
        }
    }

    /// The call whose trailers are worth waiting for: the newest, unless it overlaps another. Overlapping replies share
    /// packets anyway, so waiting would only make the reads smaller.
    fn lone_unary(&self, stream: u32) -> Option<&OpenCall> {
        let mut newest_first = self.open.iter().rev();
        let (newest, call) = newest_first.next()?;
        let alone = newest_first.next().is_none_or(|(_, before)| before.operation().is_long_lived());
        (*newest == stream && alone && call.operation().is_plain_unary()).then_some(call)
    }

    pub fn remove(&mut self, stream: u32) -> Option<OpenCall> {
        let (_, call) = self.open.remove(self.index(stream)?)?;
        if self.open.capacity() > 64.max(self.open.len() * 8) {
            self.open.shrink_to(32.max(self.open.len() * 2));
        }
        Some(call)
    }

    fn index(&self, stream: u32) -> Option<usize> {
        self.open.binary_search_by_key(&stream, |(stream, _)| *stream).ok()
    }
}
