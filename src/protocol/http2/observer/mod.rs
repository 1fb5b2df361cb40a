//! Parses HTTP/2 in both directions. The app and the member settle pings, windows and GOAWAY between themselves.
//!
//! Frames are changed only to rewrite a member list, for the gate, or to send the app elsewhere. `requests` has what is particular to the app's
//! frames, and `replies` to the member's.

mod farewell;
mod replies;
mod requests;

use std::task::{Context, Poll};
use std::time::{Duration, Instant};

pub use farewell::Streams;

use self::farewell::Farewell;
use super::calls::{Calls, Fields};
use super::endings::Endings;
use super::frame::{
    self, CONTINUATION, DATA, END_HEADERS, Frame, HEADERS, Head, PREFACE, PUSH_PROMISE, Reader, SETTINGS,
};
use super::hpack;
use super::rewriter::{Backlog, Rewriter};
use crate::etcd::ClientUrls;
use crate::protocol::gate::{Gate, Scene, Scheduler, Update};
use crate::protocol::{Code, Flow, ListId, MAX_HEAD, Malformed, Notice, Report, Side, Sides, Tape, recycle};

const HEADER_TABLE_SIZE: u16 = 1;
const MAX_CONCURRENT_STREAMS: u16 = 3;
const INITIAL_WINDOW_SIZE: u16 = 4;
/// If an app closes after its ping has gone unanswered for this long, the member counts as unresponsive.
const PING_TIMEOUT: Duration = Duration::from_secs(1);
/// An app that reads nothing is not read either, once the sidecar has this much of its own to tell it.
const MAX_UNTOLD: usize = 4096;
const MAX_UNSENT_UPDATES: usize = 64 * 1024;

pub struct Http2 {
    halves: Sides<Half>,
    preface_left: usize,
    calls: Calls,
    fields: Fields,
    rewriter: Rewriter,
    rewrite: bool,
    /// Set with a policy or an access log.
    gate: Option<Box<Gate>>,
    endings: Endings,
    farewell: Farewell,
    /// Whether the app's HPACK table is smaller than the default. Its next header block must then say so.
    has_small_table: bool,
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
    /// Whether the current header block is cut out.
    is_cutting_block: bool,
    /// Leaving out a field or a header block, or letting a block overtake one that changes the HPACK table, puts the
    /// receiver's table out of step with the sender's. From then on every block is encoded again without the table.
    is_recoding: bool,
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
            gate: None,
            endings: Endings::default(),
            farewell: Farewell::None,
            has_small_table: false,
            unanswered_ping: None,
            only_unfinished_replies: false,
            app_closed: false,
            blind: false,
        }
    }

    /// Has every call judged, or none. A gate must be set before the first feed, and can be removed until the first call.
    pub fn set_gate(&mut self, scheduler: Option<Box<dyn Scheduler>>) {
        self.gate = scheduler.map(|scheduler| Gate::new(scheduler).into());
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
        // What the gate has not judged is dropped.
        if from == Side::App && self.is_gate_editing() {
            return Ok(Flow::Open);
        }
        self.halves[from].reader.release(tape);
        Ok(tape.pass_rest())
    }

    pub fn has_output(&self, from: Side) -> bool {
        if self.blind {
            return self.halves[from].reader.holds_bytes();
        }
        let waiting = match from {
            Side::App => !self.rewriter.windows.updates.is_empty() || !self.endings.to_member.is_empty(),
            Side::Member => self.rewriter.can_deliver() || self.endings.untold() > 0 || self.farewell.is_due(),
        };
        (waiting || self.gate.as_ref().is_some_and(|gate| gate.has_output(from))) && self.is_between_frames(from)
    }

    pub fn can_wait(&self) -> bool {
        self.only_unfinished_replies && !self.blind && self.is_between_frames(Side::Member)
    }

    pub fn is_between_calls(&self) -> Option<bool> {
        let is_settled = self.is_between_frames(Side::App) && self.rewriter.is_settled();
        (!self.blind).then(|| is_settled && self.calls.are_all_resumable())
    }

    /// See [`OpenCall::waiting_since`](crate::protocol::OpenCall::waiting_since).
    pub fn waiting_since(&self) -> Option<Instant> {
        self.calls.iter().filter_map(|(_, call)| call.waiting_since()).min()
    }

    pub fn opaque(&self, from: Side) -> usize {
        match self.halves[from].reader.frame {
            _ if self.blind => usize::MAX,
            Some(Frame { forward: true, wanted: 0, left, head }) if head.kind == DATA => {
                let of_gate = self.gate.as_ref().map_or(usize::MAX, |gate| gate.opaque(head.stream, from));
                left.min(self.calls.opaque(head.stream, from)).min(of_gate)
            }
            Some(Frame { forward: true, wanted: 0, left, .. }) => left,
            _ => 0,
        }
    }

    pub fn skip(&mut self, from: Side, count: usize) {
        let Some(frame) = &mut self.halves[from].reader.frame else { return };
        frame.left = frame.left.saturating_sub(count);
        if frame.head.kind != DATA || self.blind {
            return;
        }
        if let Some(call) = self.calls.get(frame.head.stream) {
            call.skip(from, count);
        }
        if let Some(gate) = &mut self.gate {
            gate.skip(frame.head.stream, from, count);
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

    pub fn poll_update(&mut self, cx: &mut Context<'_>) -> Poll<Update> {
        self.gate.as_mut().map_or(Poll::Pending, |gate| gate.poll_update(cx))
    }

    pub fn apply(&mut self, update: Update, report: &mut Report) -> Result<(), Malformed> {
        if let Some((gate, mut scene)) = self.gate_and_scene(report) {
            gate.apply(update, &mut scene);
        }
        if self.blind && self.is_gate_editing() {
            return Err(Malformed("a policy is now enforced, and this connection's calls cannot be followed"));
        }
        Ok(())
    }

    /// Returns whether another tick is wanted.
    pub fn tick(&mut self, report: &mut Report) -> Result<bool, Malformed> {
        let Some(gate) = &self.gate else {
            return Ok(report.relayed_verdict.is_some() && self.calls.announce_old(report));
        };
        if gate.is_overdue(report.now) {
            return Err(Malformed(
                "a watch that the policy denies cannot be cancelled, since the app's frames have stalled",
            ));
        }
        Ok(self.calls.announce_old(report) || gate.is_cancelling())
    }

    fn follow(&mut self, from: Side, tape: &mut Tape<'_>, report: &mut Report) -> Result<Flow, Malformed> {
        if from == Side::App {
            let expected = &PREFACE[PREFACE.len() - self.preface_left..];
            let is_preface = tape.rest().iter().zip(expected).all(|(byte, expected)| byte == expected);
            if !is_preface && self.is_gate_editing() {
                return Err(Malformed("HTTP/2 does not start with its preface"));
            }
            self.preface_left -= tape.pass(self.preface_left).len();
        }
        loop {
            if self.halves[from].reader.frame.is_none() {
                if self.is_between_frames(from) {
                    match from {
                        Side::App => self.add_to_requests(tape),
                        Side::Member => self.add_to_replies(tape, report),
                    }
                }
                if let Some(flow) = self.must_wait(from, tape.at_eof())? {
                    return Ok(flow);
                }
                let Some(head) = self.halves[from].reader.peek(tape) else { return Ok(Flow::Open) };
                self.halves[from].check(head)?;
                let plan = match from {
                    Side::App => self.plan_request(head, tape)?,
                    Side::Member => self.plan_reply(head, report),
                };
                let Some(plan) = plan else { continue };
                self.halves[from].reader.begin(head, plan, tape);
            }
            let Some((frame, bytes)) = self.halves[from].reader.advance(tape) else { return Ok(Flow::Open) };
            if frame.head.is_plain_data() {
                match from {
                    Side::App => self.on_request_data(frame, bytes, tape, report)?,
                    Side::Member if frame.forward => self.on_reply_data(frame.head.stream, bytes, report),
                    Side::Member => {}
                }
            }
            if frame.left > 0 {
                return Ok(Flow::Open);
            }
            let mut payload = std::mem::take(&mut self.halves[from].reader.payload);
            self.only_unfinished_replies =
                self.only_unfinished_replies && self.calls.awaits_trailers(frame.head, &payload);
            match from {
                Side::App => self.on_request_frame(frame, &payload, tape, report)?,
                Side::Member => self.on_reply_frame(frame, &payload, tape, report)?,
            }
            recycle(&mut payload);
            self.halves[from].reader.payload = payload;
        }
    }

    /// Why this side's next frame cannot be taken yet, if it cannot.
    fn must_wait(&mut self, from: Side, at_eof: bool) -> Result<Option<Flow>, Malformed> {
        if from == Side::App {
            let updates = self.gate.as_mut().map_or(0, |gate| gate.windows().updates.len());
            let is_behind = self.endings.untold() > MAX_UNTOLD || updates > MAX_UNSENT_UPDATES;
            return Ok(is_behind.then_some(Flow::Paused));
        }
        match self.rewriter.backlog(at_eof) {
            Backlog::Clear => Ok(None),
            Backlog::NewList => Ok(Some(Flow::Yielded)),
            Backlog::AwaitsWindow if self.app_closed => {
                Err(Malformed("the app closed with its window too small for a reply that was changed"))
            }
            Backlog::AwaitsUrls | Backlog::AwaitsWindow => Ok(Some(Flow::Paused)),
        }
    }

    /// The stream has been reset, by either side or by the sidecar.
    fn on_reset(&mut self, stream: u32, code: Code, report: &mut Report) {
        self.calls.interrupt(stream, code, report);
        self.rewriter.reset(stream);
        if let Some(gate) = &mut self.gate {
            gate.close(stream);
        }
    }

    fn gate_and_scene<'a>(&'a mut self, report: &'a mut Report) -> Option<(&'a mut Gate, Scene<'a>)> {
        Some((self.gate.as_deref_mut()?, Scene { calls: &mut self.calls, endings: &mut self.endings, report }))
    }

    fn is_gate_editing(&self) -> bool {
        self.gate.as_ref().is_some_and(|gate| gate.is_editing())
    }

    /// Whether the stream is between frames, so that the sidecar may insert one.
    fn is_between_frames(&self, from: Side) -> bool {
        let half = &self.halves[from];
        let closed = from == Side::App && self.app_closed;
        half.sent_settings && half.reader.frame.is_none() && half.opening.is_none() && !closed
    }

    /// Stops parsing and relays blindly. That is an error under an enforced policy, or if windows or HPACK state have
    /// been changed already.
    fn go_blind(&mut self, problem: Malformed, report: &mut Report) -> Result<(), Malformed> {
        let is_changing = |half: &Half| half.is_recoding || half.reader.frame.is_some_and(|frame| !frame.forward);
        let has_changes =
            is_changing(&self.halves.app) || is_changing(&self.halves.member) || !self.rewriter.is_settled();
        if has_changes || self.is_gate_editing() {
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

    /// Adds a HEADERS or CONTINUATION frame to the block. Once that is whole, it returns the head of its first frame.
    fn add_to_block(&mut self, head: Head, payload: &[u8]) -> Result<Option<Head>, Malformed> {
        self.block.extend_from_slice(head.content(payload)?);
        self.opening.get_or_insert(head);
        Ok(self.opening.take_if(|_| head.has(END_HEADERS)))
    }
}

/// The identifiers and values in a SETTINGS frame.
fn settings(payload: &[u8]) -> impl Iterator<Item = (u16, u32)> {
    let (entries, _) = payload.as_chunks::<6>();
    entries
        .iter()
        .map(|[i0, i1, value @ ..]| (u16::from_be_bytes([*i0, *i1]), frame::leading_number(value).unwrap_or(0)))
}
