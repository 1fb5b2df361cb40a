//! Delivers replies that the sidecar has changed, within the app's flow-control windows.
//!
//! A member list is held whole. The member gets a window update for every byte of it, so it can always finish the reply.

use std::collections::BTreeMap;

use super::frame::{DATA, END_STREAM, HEADERS, Head};
use super::windows::{CONNECTION, Windows};
use crate::etcd::{ClientUrls, ListFormat};
use crate::protocol::list_body::{Encoding, ListBody, MAX_LIST, TOO_LARGE};
use crate::protocol::{ListId, Malformed, Notice, Report, Tape};

/// The limit on the bytes of all the lists that one connection holds at a time.
const MAX_HELD: usize = 4 * MAX_LIST;
const MAX_DELIVERIES: usize = 256;
/// When this many lists are waiting for their URLs, the connection pauses, so that none passes without being rewritten.
const MAX_AWAITING: usize = 128;

#[derive(Default)]
pub struct Rewriter {
    pub windows: Windows,
    replies: BTreeMap<u32, Reply>,
    held_bytes: usize,
    deliveries: Vec<Delivery>,
    new_list: bool,
}

/// What to do with a frame from the member.
pub enum Admission {
    Forward,
    /// Cut it out, and hand it to [`Rewriter::collected`].
    Collect,
    /// Deliver first, then ask again.
    Later,
}

pub enum Backlog {
    Clear,
    /// Returned once for each list. If its URLs are ready at once, the list keeps its place among the frames.
    NewList,
    AwaitsUrls,
    AwaitsWindow,
}

/// The frames of a header block that came while its reply's body waited, and must follow it.
pub struct Trailers {
    /// The frames as they came, which are sent if the app's HPACK table still matches the member's.
    pub in_step: Vec<u8>,
    pub recoded: Vec<u8>,
    pub changes_table: bool,
}

struct Reply {
    format: ListFormat,
    encoding: Encoding,
    /// `None` once the reply is known to go through as it is.
    held: Option<Vec<u8>>,
}

struct Delivery {
    stream: u32,
    /// Set until the new URLs are known.
    awaiting: Option<ListBody>,
    body: Vec<u8>,
    sent: usize,
    end_stream: bool,
    origin: Origin,
    trailers: Option<Trailers>,
    /// The member's RST_STREAM, if that came after the end of the reply.
    late_reset: Vec<u8>,
    reset: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    /// All of a reply's data. Other streams go on while it waits for its URLs or for window.
    WholeReply,
    /// The start of a reply that is too large. The member's next frames wait behind it.
    StartOfReply,
    /// One frame that overran a window. The member's next frames wait behind it, and it gets no credit back.
    Overrun,
    /// The next bytes of a stream that the gate may edit. Other streams go on while they wait for window. The member
    /// gets no credit back, so it stops once the app does.
    Edited,
}

impl Rewriter {
    pub fn expect_list(&mut self, stream: u32, format: ListFormat) {
        self.windows.follow(stream);
        let reply = Reply { format, encoding: Encoding::Identity, held: Some(Vec::new()) };
        self.replies.insert(stream, reply);
    }

    pub fn answered(&mut self, stream: u32, status: u16, encoding: Encoding) {
        let Some(reply) = self.replies.get_mut(&stream) else { return };
        reply.encoding = encoding;
        if status >= 300 {
            reply.held.take_if(|held| held.is_empty());
        }
    }

    /// Whether the stream's reply is a list that may state its length in a header.
    pub fn may_state_length(&self, stream: u32) -> bool {
        self.replies.get(&stream).is_some_and(|reply| reply.format != ListFormat::Grpc)
    }

    pub fn reset(&mut self, stream: u32) {
        self.forget(stream);
        if let Some(delivery) = self.delivery(stream) {
            (delivery.reset, delivery.awaiting) = (true, None);
        }
    }

    /// The member has ended the stream.
    pub fn ended(&mut self, stream: u32) {
        if self.delivery(stream).is_none() {
            self.forget(stream);
        }
    }

    /// Where the stream's trailers must wait, if its body is still being delivered.
    pub fn trailers_behind(&mut self, stream: u32) -> Option<&mut Option<Trailers>> {
        self.delivery(stream).map(|delivery| &mut delivery.trailers)
    }

    pub fn is_delivering(&mut self, stream: u32) -> bool {
        self.delivery(stream).is_some()
    }

    pub fn has_whole_reply(&mut self, stream: u32) -> bool {
        self.delivery(stream).is_some_and(|delivery| delivery.ends_stream())
    }

    pub fn reset_after_reply(&mut self, stream: u32, frame: Vec<u8>) {
        if let Some(delivery) = self.delivery(stream) {
            delivery.late_reset = frame;
        }
    }

    /// Whether held trailers change the HPACK table, so that the member's later header blocks may depend on them.
    pub fn withholds_table_change(&self) -> bool {
        self.deliveries.iter().any(Delivery::changes_table)
    }

    /// Whether such trailers will never be sent, since their stream was reset.
    pub fn drops_table_change(&self) -> bool {
        self.deliveries.iter().any(|delivery| delivery.reset && delivery.changes_table())
    }

    pub fn admit(&mut self, head: Head, report: &mut Report) -> Admission {
        let full = self.replies.contains_key(&head.stream) && self.is_full(head.length);
        let held = self.replies.get(&head.stream).and_then(|reply| reply.held.as_ref()).map(Vec::len);
        match (head.kind, held) {
            (DATA, Some(held)) if held + head.length > MAX_LIST || full => {
                self.release(head.stream, false, Some(TOO_LARGE), report);
                Admission::Later
            }
            (DATA, Some(_)) => Admission::Collect,
            (DATA, None) if self.windows.is_overrun_by(head) || self.is_delivering(head.stream) => Admission::Collect,
            (DATA, None) => {
                self.windows.spend(head.stream, head.length);
                Admission::Forward
            }
            (HEADERS, Some(1..)) => {
                self.release(head.stream, false, None, report);
                Admission::Later
            }
            _ => Admission::Forward,
        }
    }

    /// Takes the content of a DATA frame that was cut out, or what the gate has made of it.
    pub fn collected(&mut self, head: Head, data: &[u8], report: &mut Report) {
        let stream = head.stream;
        let end_stream = head.has(END_STREAM);
        let is_list = self.replies.contains_key(&stream);
        if let Some(held) = self.replies.get_mut(&stream).and_then(|reply| reply.held.as_mut()) {
            held.extend_from_slice(data);
            self.held_bytes += data.len();
            if end_stream {
                self.windows.give_back(CONNECTION, head.length);
                self.release(stream, true, None, report);
            } else {
                self.windows.replace(stream, head.length, 0);
            }
            return;
        }
        self.windows.replace(stream, head.length, data.len());
        let origin = if !is_list && self.windows.follows(stream) { Origin::Edited } else { Origin::Overrun };
        match self.delivery(stream) {
            Some(delivery) if delivery.origin == Origin::Edited => {
                delivery.body.drain(..std::mem::take(&mut delivery.sent));
                delivery.body.extend_from_slice(data);
                delivery.end_stream = end_stream;
            }
            _ => self.deliveries.push(Delivery::new(stream, data.to_vec(), end_stream, origin)),
        }
    }

    pub fn rewrite(&mut self, stream: u32, urls: &ClientUrls) {
        if let Some(delivery) = self.delivery(stream)
            && let Some(list) = delivery.awaiting.take()
        {
            delivery.body = list.rewritten(urls);
        }
    }

    /// Sends as much as the windows allow. `recoding` says that the app's HPACK table is out of step.
    pub fn deliver(&mut self, tape: &mut Tape<'_>, recoding: bool) {
        if !self.deliveries.is_empty() {
            let mut deliveries = std::mem::take(&mut self.deliveries);
            deliveries.retain_mut(|delivery| delivery.awaiting.is_some() || !self.send(delivery, tape, recoding));
            self.deliveries = deliveries;
        }
    }

    pub fn can_deliver(&self) -> bool {
        self.deliveries.iter().any(|delivery| delivery.awaiting.is_none() && self.windows.room(delivery.stream) > 0)
    }

    /// Whether the member's next frame must wait for a delivery. The rule is stricter at the end of the connection.
    pub fn backlog(&mut self, at_eof: bool) -> Backlog {
        let Some(last) = self.deliveries.last() else { return Backlog::Clear };
        let awaiting = self.deliveries.iter().filter(|delivery| delivery.awaiting.is_some());
        let (lists, bytes) = awaiting.fold((0, 0), |(lists, bytes), delivery| (lists + 1, bytes + delivery.body.len()));
        match lists {
            _ if std::mem::take(&mut self.new_list) => Backlog::NewList,
            1.. if at_eof || lists >= MAX_AWAITING || bytes >= MAX_LIST => Backlog::AwaitsUrls,
            _ if at_eof || matches!(last.origin, Origin::StartOfReply | Origin::Overrun) => Backlog::AwaitsWindow,
            _ => Backlog::Clear,
        }
    }

    /// Whether both ends see the same bytes and windows as they would without the rewriter.
    pub fn is_settled(&self) -> bool {
        self.windows.is_settled() && self.held_bytes == 0 && self.deliveries.is_empty()
    }

    /// True once nothing of the delivery is left.
    fn send(&mut self, delivery: &mut Delivery, tape: &mut Tape<'_>, recoding: bool) -> bool {
        let stream = delivery.stream;
        let is_credited = matches!(delivery.origin, Origin::WholeReply | Origin::StartOfReply);
        if delivery.reset {
            if !is_credited {
                self.windows.give_back(CONNECTION, delivery.body.len() - delivery.sent);
            }
            return true;
        }
        loop {
            let rest = &delivery.body[delivery.sent..];
            let length = rest.len().min(self.windows.room(stream));
            let last = length == rest.len();
            if length == 0 && !last {
                return false;
            }
            let flags = if last && delivery.end_stream { END_STREAM } else { 0 };
            if length > 0 || flags != 0 {
                tape.insert(&Head { length, kind: DATA, flags, stream }.encode());
                tape.insert(&rest[..length]);
            }
            delivery.sent += length;
            self.windows.spend(stream, length);
            if is_credited {
                self.windows.replace(stream, 0, length);
            }
            if last {
                if let Some(trailers) = &delivery.trailers {
                    tape.insert(if recoding { &trailers.recoded } else { &trailers.in_step });
                }
                tape.insert(&delivery.late_reset);
                if delivery.ends_stream() {
                    self.forget(stream);
                }
                return true;
            }
        }
    }

    /// Stops holding a reply: it is rewritten, unless there is a `problem` or it cannot be read.
    fn release(&mut self, stream: u32, end_stream: bool, problem: Option<Malformed>, report: &mut Report) {
        let Some(reply) = self.replies.get_mut(&stream) else { return };
        let origin = if problem.is_some() { Origin::StartOfReply } else { Origin::WholeReply };
        let mut delivery = Delivery::new(stream, reply.held.take().unwrap_or_default(), end_stream, origin);
        self.held_bytes -= delivery.body.len();
        match problem.map_or_else(|| ListBody::parse(reply.format, reply.encoding, &delivery.body), Err) {
            Ok((list, members)) => {
                delivery.awaiting = Some(list);
                self.new_list = true;
                report.notice(Notice::MemberList(ListId(stream), members));
            }
            Err(problem) => report.notice(Notice::ListUnchanged(problem)),
        }
        self.deliveries.push(delivery);
    }

    pub fn is_full(&self, more: usize) -> bool {
        let waiting: usize = self.deliveries.iter().map(|delivery| delivery.body.len()).sum();
        self.held_bytes + waiting + more > MAX_HELD || self.deliveries.len() >= MAX_DELIVERIES
    }

    fn forget(&mut self, stream: u32) {
        self.windows.forget(stream);
        if let Some(reply) = self.replies.remove(&stream) {
            self.held_bytes -= reply.held.map_or(0, |held| held.len());
        }
    }

    fn delivery(&mut self, stream: u32) -> Option<&mut Delivery> {
        self.deliveries.iter_mut().find(|delivery| delivery.stream == stream)
    }
}

impl Delivery {
    fn new(stream: u32, body: Vec<u8>, end_stream: bool, origin: Origin) -> Self {
        Self {
            stream,
            awaiting: None,
            body,
            sent: 0,
            end_stream,
            origin,
            trailers: None,
            late_reset: Vec::new(),
            reset: false,
        }
    }

    fn changes_table(&self) -> bool {
        self.trailers.as_ref().is_some_and(|trailers| trailers.changes_table)
    }

    fn ends_stream(&self) -> bool {
        self.end_stream || self.trailers.is_some()
    }
}
