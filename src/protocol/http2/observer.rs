//! Parses HTTP/2 in both directions, and never ends a stream or answers a frame. Only to rewrite a member list does it
//! edit DATA frames and flow-control credit, and sometimes encode headers again.

use std::time::{Duration, Instant};

use super::calls::{Calls, Fields};
use super::frame::{
    self, ACK, CONTINUATION, DATA, END_HEADERS, END_STREAM, Frame, GOAWAY, HEADERS, Head, PING, PREFACE, PUSH_PROMISE,
    Plan, RST_STREAM, Reader, SAFE_PAYLOAD, SETTINGS, WINDOW_UPDATE,
};
use super::hpack;
use super::rewriter::{Admission, Backlog, Rewriter, Trailers};
use crate::etcd::ClientUrls;
use crate::protocol::grpc::MESSAGE_PREFIX;
use crate::protocol::{Code, Flow, ListId, MAX_HEAD, Malformed, Notice, Report, Side, Sides, Tape, recycle};

const SETTINGS_INITIAL_WINDOW_SIZE: [u8; 2] = [0, 4];
const REFUSED_STREAM: u32 = 7;
const CANCEL: u32 = 8;
/// If an app closes after its ping has gone unanswered for this long, the member counts as unresponsive.
const PING_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Http2 {
    halves: Sides<Half>,
    preface_left: usize,
    calls: Calls,
    fields: Fields,
    rewriter: Rewriter,
    rewrite: bool,
    /// Dropping a `content-length`, or letting a header block overtake one that changes the HPACK table,
    /// puts the app's table out of step with the member's. From then on every reply's header block is
    /// encoded again without the table.
    recoding: bool,
    /// Whether the member's current header block is cut out.
    cutting_block: bool,
    unanswered_ping: Option<Instant>,
    /// Whether every frame of the last feed is useless to the app until its call's trailers come.
    only_unfinished_replies: bool,
    app_closed: bool,
    blind: bool,
}

#[derive(Default)]
struct Half {
    reader: Reader,
    decoder: hpack::Decoder,
    /// The HEADERS frame whose block has not ended yet.
    opening: Option<Head>,
    block: Vec<u8>,
    sent_settings: bool,
}

impl Http2 {
    pub fn new(rewrite: bool) -> Self {
        Self {
            halves: Default::default(),
            preface_left: PREFACE.len(),
            calls: Calls::default(),
            fields: Fields::default(),
            rewriter: Rewriter::default(),
            rewrite,
            recoding: false,
            cutting_block: false,
            unanswered_ping: None,
            only_unfinished_replies: false,
            app_closed: false,
            blind: false,
        }
    }

    pub fn feed(&mut self, from: Side, tape: &mut Tape<'_>, report: &mut Report) -> Result<Flow, Malformed> {
        self.only_unfinished_replies =
            from == Side::Member && self.is_between_frames(from) && self.rewriter.is_settled();
        if !self.blind {
            match self.follow(from, tape, report) {
                Ok(Flow::Open) if tape.at_eof() => self.app_closed |= from == Side::App,
                Ok(flow) => return Ok(flow),
                Err(problem) => self.go_blind(problem, report)?,
            }
        }
        self.halves[from].reader.release(tape);
        Ok(tape.pass_rest())
    }

    pub fn has_output(&self, from: Side) -> bool {
        if self.blind {
            return self.halves[from].reader.holds_bytes();
        }
        let waiting = match from {
            Side::App => !self.rewriter.window_updates.is_empty(),
            Side::Member => self.rewriter.can_deliver(),
        };
        waiting && self.is_between_frames(from)
    }

    pub fn can_wait(&self) -> bool {
        self.only_unfinished_replies && !self.blind && self.is_between_frames(Side::Member)
    }

    pub fn is_between_calls(&self) -> Option<bool> {
        let is_settled = self.is_between_frames(Side::App) && self.rewriter.is_settled();
        (!self.blind).then(|| is_settled && self.calls.are_all_resumable())
    }

    pub fn opaque(&self, from: Side) -> usize {
        match self.halves[from].reader.frame {
            _ if self.blind => usize::MAX,
            Some(Frame { forward: true, wanted: 0, left, head }) if head.kind == DATA => {
                left.min(self.calls.opaque(head.stream, from))
            }
            Some(Frame { forward: true, wanted: 0, left, .. }) => left,
            _ => 0,
        }
    }

    pub fn skip(&mut self, from: Side, count: usize) {
        if let Some(frame) = &mut self.halves[from].reader.frame {
            frame.left = frame.left.saturating_sub(count);
            if let Some(call) = self.calls.get(frame.head.stream).filter(|_| frame.head.kind == DATA) {
                call.skip(from, count);
            }
        }
    }

    pub fn rewrite(&mut self, ListId(stream): ListId, urls: &ClientUrls) {
        self.rewriter.rewrite(stream, urls);
    }

    pub fn abandon(&mut self, gone: Side, report: &mut Report) {
        let gave_up = self.unanswered_ping.is_some_and(|sent| report.now >= sent + PING_TIMEOUT);
        let code = if gone == Side::Member || gave_up { Code::UNAVAILABLE } else { Code::CANCELED };
        self.calls.interrupt_above(0, code, report);
    }

    fn follow(&mut self, from: Side, tape: &mut Tape<'_>, report: &mut Report) -> Result<Flow, Malformed> {
        if from == Side::App {
            self.preface_left -= tape.pass(self.preface_left).len();
        }
        loop {
            if self.halves[from].reader.frame.is_none() {
                if self.is_between_frames(from) {
                    match from {
                        Side::App => tape.insert(&std::mem::take(&mut self.rewriter.window_updates)),
                        Side::Member => {
                            self.recoding |= self.rewriter.drops_table_change();
                            self.rewriter.deliver(tape, self.recoding);
                        }
                    }
                }
                match if from == Side::Member { self.rewriter.backlog(tape.at_eof()) } else { Backlog::Clear } {
                    Backlog::Clear => {}
                    Backlog::NewList => return Ok(Flow::Yielded),
                    Backlog::AwaitsWindow if self.app_closed => {
                        return Err(Malformed("the app closed with its window too small for a member list"));
                    }
                    Backlog::AwaitsUrls | Backlog::AwaitsWindow => return Ok(Flow::Paused),
                }
                let Some(head) = self.halves[from].reader.peek(tape) else {
                    return Ok(Flow::Open);
                };
                self.halves[from].check(head)?;
                let Some(plan) = self.plan(from, head, report) else { continue };
                self.halves[from].reader.begin(head, plan, tape);
            }
            let reader = &mut self.halves[from].reader;
            let read = |head: Head, data: &[u8]| {
                if let Some(call) = head.is_plain_data().then(|| self.calls.get(head.stream)).flatten() {
                    call.read(from, data, report);
                }
            };
            let Some(frame) = reader.advance(tape, read) else { return Ok(Flow::Open) };
            let mut payload = std::mem::take(&mut reader.payload);
            self.on_frame(from, frame, &payload, tape, report)?;
            recycle(&mut payload);
            self.halves[from].reader.payload = payload;
        }
    }

    /// `None` if the frame must wait.
    fn plan(&mut self, from: Side, head: Head, report: &mut Report) -> Option<Plan> {
        let read = |wanted| Plan { forward: true, wanted };
        let cut_if = |cut: bool| Plan { forward: !cut, wanted: head.length };
        if from == Side::Member {
            match self.rewriter.admit(head, report) {
                Admission::Later => return None,
                Admission::Collect => return Some(cut_if(true)),
                Admission::Forward => {}
            }
        }
        Some(match (from, head.kind) {
            // etcd and its clients pad nothing, so such a frame is simply gathered.
            (_, DATA) if !head.is_plain_data() && head.length <= SAFE_PAYLOAD => read(head.length),
            (_, DATA) if !head.is_plain_data() => {
                self.calls.get(head.stream).into_iter().for_each(|call| call.stop_reading(from));
                read(0)
            }
            (Side::Member, DATA) if self.calls.awaits_message(head.stream) => read(MESSAGE_PREFIX),
            (_, DATA) => read(0),
            (Side::Member, HEADERS) => {
                self.recoding |= self.rewriter.may_state_length(head.stream) || self.rewriter.withholds_table_change();
                self.cutting_block = self.recoding || self.rewriter.is_delivering(head.stream);
                cut_if(self.cutting_block)
            }
            (Side::Member, CONTINUATION) => cut_if(self.cutting_block),
            // A server may reset a stream that it has answered in full. That must not overtake the answer.
            (Side::Member, RST_STREAM) if head.length == 4 => cut_if(self.rewriter.has_whole_reply(head.stream)),
            (Side::App, WINDOW_UPDATE) => Plan { forward: !self.rewriter.has_deficit(head.stream), wanted: 4 },
            (Side::App, HEADERS | CONTINUATION | SETTINGS) => read(head.length),
            _ => read(4),
        })
    }

    fn on_frame(
        &mut self,
        from: Side,
        Frame { head, forward, .. }: Frame,
        payload: &[u8],
        tape: &mut Tape<'_>,
        report: &mut Report,
    ) -> Result<(), Malformed> {
        self.only_unfinished_replies = self.only_unfinished_replies && self.calls.awaits_trailers(head, payload);
        match (from, head.kind) {
            (_, DATA) => self.on_data(from, head, forward, payload, report)?,
            (_, HEADERS | CONTINUATION) => {
                let half = &mut self.halves[from];
                half.block.extend_from_slice(head.content(payload)?);
                half.opening.get_or_insert(head);
                if let Some(opening) = half.opening.take_if(|_| head.has(END_HEADERS)) {
                    self.read_block(from, opening, forward, tape)?;
                    self.on_fields(from, opening, report)?;
                }
            }
            (_, RST_STREAM) if !forward => {
                self.rewriter.reset_after_reply(head.stream, [&head.encode(), payload].concat())
            }
            (_, RST_STREAM) => {
                let code = match (from, frame::leading_number(payload)?) {
                    (Side::App, _) | (_, CANCEL) => Code::CANCELED,
                    (_, REFUSED_STREAM) => Code::UNAVAILABLE,
                    _ => Code::INTERNAL,
                };
                self.calls.interrupt(head.stream, code, report);
                self.rewriter.reset(head.stream);
            }
            (Side::Member, GOAWAY) => {
                self.calls.interrupt_above(frame::leading_number(payload)?, Code::UNAVAILABLE, report);
            }
            (Side::App, SETTINGS) => {
                for setting in payload.chunks_exact(6) {
                    if let Some(size) = setting.strip_prefix(&SETTINGS_INITIAL_WINDOW_SIZE) {
                        self.rewriter.set_initial_window(frame::leading_number(size)?);
                    }
                }
            }
            (Side::App, WINDOW_UPDATE) => {
                self.rewriter.credit(head.stream, frame::leading_number(payload)?, !forward);
            }
            (Side::App, PING) if !head.has(ACK) => _ = self.unanswered_ping.get_or_insert(report.now),
            (Side::Member, PING) if head.has(ACK) => self.unanswered_ping = None,
            _ => {}
        }
        Ok(())
    }

    fn on_data(
        &mut self,
        from: Side,
        head: Head,
        forward: bool,
        payload: &[u8],
        report: &mut Report,
    ) -> Result<(), Malformed> {
        let data = if payload.is_empty() { payload } else { head.content(payload)? };
        if let Some(call) = self.calls.get(head.stream) {
            call.bytes[from] += head.length as u64;
            if !head.is_plain_data() {
                call.read(from, data, report);
            }
        }
        if from == Side::App {
            return Ok(());
        }
        if !forward {
            self.rewriter.collected(head, data, report);
        } else if head.has(END_STREAM) {
            self.rewriter.ended(head.stream);
        }
        if head.has(END_STREAM) {
            self.calls.finish(head.stream, None, report);
        }
        Ok(())
    }

    /// Decodes a complete block into `self.fields`, and encodes it again if it was cut out.
    fn read_block(&mut self, from: Side, opening: Head, forwarded: bool, tape: &mut Tape<'_>) -> Result<(), Malformed> {
        let half = &mut self.halves[from];
        let mut literals = (!forwarded).then(Vec::new);
        let drop_length = !forwarded && self.rewriter.may_state_length(opening.stream);
        self.fields.reset();
        let table = half.decoder.decode(&half.block, |name, value| {
            self.fields.note(name, value);
            if let Some(literals) = &mut literals
                && !(drop_length && name == b"content-length")
            {
                hpack::encode_literal(name, value, literals);
            }
        })?;
        if let Some(literals) = literals {
            let frames = |block: &[u8]| frame::header_frames(opening, block);
            let recoded = frames(&hpack::stateless_block(&literals));
            match self.rewriter.trailers_behind(opening.stream) {
                None => tape.insert(&recoded),
                Some(trailers) => {
                    // As literals, a block that left the table alone means the same whenever it arrives.
                    let changes_table = table == hpack::Table::Changed;
                    let in_step = frames(if changes_table { &half.block } else { &literals });
                    *trailers = Some(Trailers { in_step, recoded, changes_table });
                }
            }
        }
        recycle(&mut half.block);
        Ok(())
    }

    fn on_fields(&mut self, from: Side, opening: Head, report: &mut Report) -> Result<(), Malformed> {
        let stream = opening.stream;
        if from == Side::App {
            let list = self.calls.start(stream, &self.fields, report)?.and_then(|call| call.operation().list_format());
            if let Some(format) = list.filter(|_| self.rewrite) {
                self.rewriter.expect_list(stream, format);
            }
            return Ok(());
        }
        if let (Some(status @ 200..), Some(call)) = (self.fields.status, self.calls.get(stream)) {
            call.answered(status);
            self.rewriter.answered(stream, status, self.fields.encoding);
        }
        if opening.has(END_STREAM) {
            self.calls.finish(stream, Some(&self.fields), report);
            self.rewriter.ended(stream);
        }
        Ok(())
    }

    /// Whether the stream is between frames, so that the rewriter may insert one.
    fn is_between_frames(&self, from: Side) -> bool {
        let half = &self.halves[from];
        let closed = from == Side::App && self.app_closed;
        half.sent_settings && half.reader.frame.is_none() && half.opening.is_none() && !closed
    }

    /// Stops parsing and relays blindly. That is an error if the rewriter has already changed windows or HPACK state.
    fn go_blind(&mut self, problem: Malformed, report: &mut Report) -> Result<(), Malformed> {
        let cutting = Side::BOTH.iter().any(|side| self.halves[*side].reader.frame.is_some_and(|frame| !frame.forward));
        if cutting || self.recoding || !self.rewriter.is_settled() {
            return Err(problem);
        }
        self.blind = true;
        self.calls.interrupt_above(0, Code::UNKNOWN, report);
        report.notice(Notice::Unparsed(problem));
        Ok(())
    }
}

impl Half {
    fn check(&mut self, head: Head) -> Result<(), Malformed> {
        self.sent_settings |= head.kind == SETTINGS;
        let continued = self.opening.map(|opening| opening.stream);
        match head.kind {
            _ if !self.sent_settings => Err(Malformed("HTTP/2 does not start with SETTINGS")),
            _ if continued != (head.kind == CONTINUATION).then_some(head.stream) => {
                Err(Malformed("an HTTP/2 header block is interrupted"))
            }
            HEADERS | CONTINUATION | SETTINGS if self.block.len() + head.length > MAX_HEAD => Err(hpack::TOO_LARGE),
            PUSH_PROMISE => Err(Malformed("HTTP/2 server push is not followed")),
            _ => Ok(()),
        }
    }
}
