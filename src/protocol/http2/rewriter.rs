//! Holds member lists back, and delivers them again within the app's flow-control windows.
//!
//! The member gets a window update for every byte that is held, so it can always finish the reply.
//! What is delivered in its place is a deficit: the member believes the window to be that much
//! larger than it is. The deficit is withheld from the app's next WINDOW_UPDATEs, and until it is
//! gone, a DATA frame that would overrun the real window is split.

use std::collections::BTreeMap;

use super::frame::{self, DATA, END_STREAM, HEADERS, Head, SAFE_PAYLOAD};
use crate::etcd::{ClientUrls, ListFormat};
use crate::protocol::list_body::{Encoding, ListBody, MAX_LIST, TOO_LARGE};
use crate::protocol::{ListId, Malformed, Notice, Report, Tape};

const DEFAULT_WINDOW: i64 = 65_535;
/// The limit on the bytes of all the lists that one connection holds at a time.
const MAX_HELD: usize = 4 * MAX_LIST;
const MAX_DELIVERIES: usize = 256;
/// When this many lists are waiting for their URLs, the connection pauses, so that none passes without being rewritten.
const MAX_AWAITING: usize = 128;

pub struct Rewriter {
    connection: Window,
    initial_stream_window: i64,
    replies: BTreeMap<u32, Reply>,
    held_bytes: usize,
    deliveries: Vec<Delivery>,
    new_list: bool,
    /// WINDOW_UPDATE frames that wait for a gap between the app's own.
    pub window_updates: Vec<u8>,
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

#[derive(Clone, Copy)]
struct Window {
    /// The app's real flow-control window.
    open: i64,
    deficit: usize,
}

struct Reply {
    format: ListFormat,
    encoding: Encoding,
    window: Window,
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
}

impl Default for Rewriter {
    fn default() -> Self {
        Self {
            connection: Window { open: DEFAULT_WINDOW, deficit: 0 },
            initial_stream_window: DEFAULT_WINDOW,
            replies: BTreeMap::new(),
            held_bytes: 0,
            deliveries: Vec::new(),
            new_list: false,
            window_updates: Vec::new(),
        }
    }
}

impl Rewriter {
    pub fn expect_list(&mut self, stream: u32, format: ListFormat) {
        let window = Window { open: self.initial_stream_window, deficit: 0 };
        let reply = Reply { format, encoding: Encoding::Identity, window, held: Some(Vec::new()) };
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

    pub fn set_initial_window(&mut self, size: u32) {
        let change = i64::from(size) - self.initial_stream_window;
        self.initial_stream_window = size.into();
        for reply in self.replies.values_mut() {
            reply.window.open += change;
        }
    }

    /// Whether the app's next WINDOW_UPDATE for `stream` must be cut out and issued again.
    pub fn has_deficit(&mut self, stream: u32) -> bool {
        self.window(stream).is_some_and(|window| window.deficit > 0)
    }

    /// Records the app's WINDOW_UPDATE. If it was `cut` from the stream, the credit that exceeds the deficit is sent
    /// on.
    pub fn credit(&mut self, stream: u32, increment: u32, cut: bool) {
        let Some(window) = self.window(stream) else { return };
        window.open = window.open.saturating_add(increment.into());
        if cut {
            let withheld = window.deficit.min(increment as usize);
            window.deficit -= withheld;
            self.update_window(stream, increment as usize - withheld);
        }
    }

    pub fn admit(&mut self, head: Head, report: &mut Report) -> Admission {
        let full = self.replies.contains_key(&head.stream) && self.is_full(head.length);
        let mut reply = self.replies.get_mut(&head.stream);
        let held = reply.as_ref().and_then(|reply| reply.held.as_ref()).map(Vec::len);
        match (head.kind, held) {
            (DATA, Some(held)) if held + head.length > MAX_LIST || full => {
                self.release(head.stream, false, Some(TOO_LARGE), report);
                Admission::Later
            }
            (DATA, Some(_)) => Admission::Collect,
            (DATA, None) => {
                let windows = [Some(self.connection), reply.as_ref().map(|reply| reply.window)];
                if windows.iter().flatten().any(|window| window.deficit > 0 && head.length as i64 > window.open) {
                    return Admission::Collect;
                }
                self.connection.open -= head.length as i64;
                if let Some(reply) = &mut reply {
                    reply.window.open -= head.length as i64;
                }
                Admission::Forward
            }
            (HEADERS, Some(1..)) => {
                self.release(head.stream, false, None, report);
                Admission::Later
            }
            _ => Admission::Forward,
        }
    }

    /// Takes the content of a DATA frame that was cut out.
    pub fn collected(&mut self, head: Head, data: &[u8], report: &mut Report) {
        let end_stream = head.has(END_STREAM);
        let credit = match self.replies.get_mut(&head.stream).and_then(|reply| reply.held.as_mut()) {
            Some(held) => {
                held.extend_from_slice(data);
                self.held_bytes += data.len();
                if end_stream {
                    self.release(head.stream, true, None, report);
                }
                head.length
            }
            None => {
                self.deliveries.push(Delivery::new(head.stream, data.to_vec(), end_stream, Origin::Overrun));
                head.length - data.len()
            }
        };
        self.update_window(0, credit);
        if !end_stream {
            self.update_window(head.stream, credit);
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
        self.deliveries.iter().any(|delivery| delivery.awaiting.is_none() && self.room(delivery.stream) > 0)
    }

    /// Whether the member's next frame must wait for a delivery. The rule is stricter at the end of the connection.
    pub fn backlog(&mut self, at_eof: bool) -> Backlog {
        let Some(last) = self.deliveries.last() else { return Backlog::Clear };
        let awaiting = self.deliveries.iter().filter(|delivery| delivery.awaiting.is_some());
        let (lists, bytes) = awaiting.fold((0, 0), |(lists, bytes), delivery| (lists + 1, bytes + delivery.body.len()));
        match lists {
            _ if std::mem::take(&mut self.new_list) => Backlog::NewList,
            1.. if at_eof || lists >= MAX_AWAITING || bytes >= MAX_LIST => Backlog::AwaitsUrls,
            _ if at_eof || last.origin != Origin::WholeReply => Backlog::AwaitsWindow,
            _ => Backlog::Clear,
        }
    }

    /// Whether both ends see the same bytes and windows as they would without the rewriter.
    pub fn is_settled(&self) -> bool {
        self.connection.deficit == 0
            && self.held_bytes == 0
            && self.deliveries.is_empty()
            && self.window_updates.is_empty()
            && self.replies.values().all(|reply| reply.window.deficit == 0)
    }

    /// True once nothing of the delivery is left.
    fn send(&mut self, delivery: &mut Delivery, tape: &mut Tape<'_>, recoding: bool) -> bool {
        let (stream, credited) = (delivery.stream, delivery.origin != Origin::Overrun);
        if delivery.reset {
            self.update_window(0, if credited { 0 } else { delivery.body.len() - delivery.sent });
            return true;
        }
        loop {
            let rest = &delivery.body[delivery.sent..];
            let length = rest.len().min(self.room(stream));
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
            let of_stream = self.replies.get_mut(&stream).map(|reply| &mut reply.window);
            for window in [&mut self.connection].into_iter().chain(of_stream) {
                window.open -= length as i64;
                window.deficit += if credited { length } else { 0 };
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

    /// How much the next DATA frame of a stream may hold.
    fn room(&self, stream: u32) -> usize {
        let of_stream = self.replies.get(&stream).map_or(i64::MAX, |reply| reply.window.open);
        self.connection.open.min(of_stream).clamp(0, SAFE_PAYLOAD as i64) as usize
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

    fn is_full(&self, more: usize) -> bool {
        let waiting: usize = self.deliveries.iter().map(|delivery| delivery.body.len()).sum();
        self.held_bytes + waiting + more > MAX_HELD || self.deliveries.len() >= MAX_DELIVERIES
    }

    fn forget(&mut self, stream: u32) {
        if let Some(reply) = self.replies.remove(&stream) {
            self.held_bytes -= reply.held.map_or(0, |held| held.len());
        }
    }

    fn delivery(&mut self, stream: u32) -> Option<&mut Delivery> {
        self.deliveries.iter_mut().find(|delivery| delivery.stream == stream)
    }

    fn update_window(&mut self, stream: u32, amount: usize) {
        self.window_updates.extend(frame::window_update(stream, amount));
    }

    fn window(&mut self, stream: u32) -> Option<&mut Window> {
        match stream {
            0 => Some(&mut self.connection),
            _ => self.replies.get_mut(&stream).map(|reply| &mut reply.window),
        }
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
