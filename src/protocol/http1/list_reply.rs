//! An HTTP/1 reply that is held back because it carries a member list.

use std::io::Write;
use std::time::Instant;

use super::body::{Body, Piece};
use super::head::{is_header, lines};
use crate::etcd::{ClientUrls, ListFormat};
use crate::protocol::list_body::{Encoding, ListBody, MAX_LIST};
use crate::protocol::{ListId, Notice, Report};

pub struct ListReply {
    format: ListFormat,
    encoding: Encoding,
    chunked: bool,
    head_length: usize,
    data: Vec<u8>,
    trailers: Vec<u8>,
    /// Set until the new URLs are known.
    awaiting: Option<ListBody>,
    /// When its last byte came.
    pub completed: Option<Instant>,
    /// The reply as it came, and after [`Self::rewrite`] as it leaves.
    pub wire: Vec<u8>,
}

impl ListReply {
    pub fn new(head: &[u8], body: Body, format: ListFormat, encoding: Encoding) -> Self {
        Self {
            format,
            encoding,
            chunked: body == Body::CHUNKED,
            head_length: head.len(),
            data: Vec::new(),
            trailers: Vec::new(),
            awaiting: None,
            completed: None,
            wire: head.to_vec(),
        }
    }

    pub fn has_room_for(&self, length: usize) -> bool {
        self.wire.len() - self.head_length + length <= MAX_LIST
    }

    pub fn push(&mut self, piece: Piece, bytes: &[u8]) {
        self.wire.extend_from_slice(bytes);
        match piece {
            Piece::Data => self.data.extend_from_slice(bytes),
            Piece::Trailers => self.trailers.extend_from_slice(bytes),
            Piece::Framing => {}
        }
    }

    /// The body has ended.
    pub fn complete(&mut self, report: &mut Report) {
        self.completed = Some(report.now);
        match ListBody::parse(self.format, self.encoding, &self.data) {
            Ok((list, members)) => {
                self.awaiting = Some(list);
                report.notice(Notice::MemberList(ListId(0), members));
            }
            Err(problem) => report.notice(Notice::ListUnchanged(problem)),
        }
    }

    pub fn awaits_urls(&self) -> bool {
        self.awaiting.is_some()
    }

    pub fn rewrite(&mut self, urls: &ClientUrls) {
        let Some(list) = self.awaiting.take() else { return };
        let body = list.rewritten(urls);
        let mut wire = Vec::new();
        for line in lines(&self.wire[..self.head_length]) {
            if is_header(line, "content-length") {
                wire.extend_from_slice(&line[.."content-length".len()]);
                _ = write!(wire, ": {}\r\n", body.len());
            } else {
                wire.extend_from_slice(line);
            }
        }
        if self.chunked {
            _ = write!(wire, "{:x}\r\n", body.len());
        }
        wire.extend_from_slice(&body);
        if self.chunked {
            wire.extend_from_slice(b"\r\n0\r\n");
            wire.extend_from_slice(&self.trailers);
        }
        self.wire = wire;
    }
}
