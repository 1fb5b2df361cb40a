//! The relay's loop. Each direction flushes, then reads once, then writes once.

use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use super::Link;
use super::lifecycle::{CloseReason, Lifecycle, Stage};
use super::liveness::{Liveness, probe_when_silent};
use super::scratch::{Output, READ_SIZE, SCRATCH, Scratch};
use crate::etcd::{ClientUrls, Operation};
use crate::protocol::{Call, Event, Fact, Flow, ListId, Notice, Observer, Report, Side, Sides, Tape};
use crate::telemetry::Path;
use crate::tls::Fault;

/// Where splicing is possible, reads are short so that they stop near the start of a large payload.
const SHORT_READ: usize = 4096;
/// After a spliced payload, another is likely: read its frame or chunk header alone.
const HEADER_READ: usize = 9;
/// Below this, two splices cost more than a read and a write.
const MIN_SPLICE: usize = 2048;
/// Then other connections get their turn.
const ROUNDS_PER_TURN: usize = 16;

/// Is told what a relay sees. It has no say in what the relay does.
pub trait EventSink {
    fn stream_opened(&mut self, operation: Operation);
    fn finished(&mut self, call: Call);
    fn learned(&mut self, fact: Fact);
    /// Asked whenever the app has sent something.
    fn wants_keys(&mut self) -> bool;
    fn moved(&mut self, from: Side, path: Path, count: usize);
    fn rtt(&mut self, rtt: Duration);
}

/// Why a relay hands control back.
pub enum Progress {
    /// The events that came after it are held back until the relay goes on.
    Notice(Notice),
    Ended(CloseReason),
}

pub struct Relay<'a, S> {
    pub sink: &'a mut S,
    links: Sides<&'a mut Link>,
    /// By sender.
    lanes: Sides<Lane>,
    observer: Observer,
    report: Report,
    lifecycle: Lifecycle,
    liveness: Liveness,
    /// Set while the last events are being handed over.
    close_reason: Option<CloseReason>,
}

#[derive(Default)]
struct Lane {
    /// Read, but not yet taken by the observer.
    unread: Vec<u8>,
    /// The observer must be fed again before anything more is read.
    paused: bool,
    just_spliced: bool,
}

/// Ready when something moved.
type Step = Poll<Result<(), CloseReason>>;

impl<'a, S: EventSink> Relay<'a, S> {
    /// `first_bytes` were already read from the app.
    pub fn new(links: Sides<&'a mut Link>, first_bytes: Vec<u8>, observer: Observer, sink: &'a mut S) -> Self {
        let now = Instant::now();
        let mut liveness = Liveness::default();
        liveness.start_ticking();
        Self {
            lifecycle: if links.member.is_encrypted() { Lifecycle::after_handshake(now) } else { Lifecycle::default() },
            sink,
            links,
            lanes: Sides { app: Lane { unread: first_bytes, ..Lane::default() }, member: Lane::default() },
            observer,
            report: Report::new(now),
            liveness,
            close_reason: None,
        }
    }

    /// Relays until there is a notice or both directions have ended. Cancelling it loses nothing.
    pub async fn run(&mut self) -> Progress {
        std::future::poll_fn(|cx| SCRATCH.with_borrow_mut(|scratch| self.poll(cx, scratch))).await
    }

    /// Answers [`Notice::MemberList`].
    pub fn rewrite(&mut self, list: ListId, urls: &ClientUrls) {
        self.observer.rewrite(list, urls);
    }

    /// For a translator that has lost its member. What it wrote before is passed on first.
    pub fn member_failed(&mut self, fault: Fault) {
        self.write_failed(Side::Member, fault).unwrap_or_else(|reason| self.end(reason));
    }

    /// Ends it at the next run. The open calls are put down to the member.
    pub fn abort(&mut self) {
        self.end(CloseReason::Aborted);
    }

    pub fn first_closed(&self) -> Option<Side> {
        self.lifecycle.first_closed().map(|(side, _)| side)
    }

    fn poll(&mut self, cx: &mut Context<'_>, scratch: &mut Scratch) -> Poll<Progress> {
        for _ in 0..ROUNDS_PER_TURN {
            // After the writes, so that counting adds nothing to a call's latency.
            if let Some(notice) = self.publish() {
                return Poll::Ready(Progress::Notice(notice));
            }
            if let Some(reason) = self.close_reason.take() {
                return Poll::Ready(Progress::Ended(reason));
            }
            match self.round(cx, scratch) {
                Poll::Ready(Err(reason)) => self.end(reason),
                Poll::Pending if self.report.events.is_empty() => return Poll::Pending,
                _ => {}
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn round(&mut self, cx: &mut Context<'_>, scratch: &mut Scratch) -> Step {
        let mut moved = self.step(Side::App, cx, scratch)?.is_ready();
        moved |= self.step(Side::Member, cx, scratch)?.is_ready();
        // Reading can leave TLS records to send, even when it yields no data.
        for from in Side::BOTH {
            if !moved && self.links[from.other()].has_control() {
                moved = self.step(from, cx, scratch)?.is_ready();
            }
        }
        if self.liveness.poll_tick(cx) {
            self.tick()?;
            moved = true;
        }
        if moved { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn step(&mut self, from: Side, cx: &mut Context<'_>, scratch: &mut Scratch) -> Step {
        let (stage, lane, sink) = (self.lifecycle.stage(from), &self.lanes[from], &mut *self.links[from.other()]);
        let flushed = match stage {
            Stage::Done => return Poll::Pending,
            Stage::Closing => sink.poll_close(cx),
            Stage::Open | Stage::Draining => sink.poll_flush(cx),
        };
        let is_behind = lane.paused || stage == Stage::Draining || !lane.unread.is_empty();
        let step = match flushed {
            Poll::Pending => Poll::Pending,
            Poll::Ready(Err(fault)) => Poll::Ready(self.write_failed(from.other(), fault)),
            _ if stage == Stage::Closing => Poll::Ready(self.lifecycle.close_passed_on(from)),
            _ if is_behind || self.observer.has_output(from) => self.forward_unread(from, &mut scratch.output),
            _ => return self.receive(from, cx, scratch),
        };
        // The sender is not being read, so only a tick can notice its reset.
        if step.is_pending() {
            self.liveness.start_ticking();
        }
        step
    }

    fn receive(&mut self, from: Side, cx: &mut Context<'_>, scratch: &mut Scratch) -> Step {
        let (source, sink) = self.links.starting_with(from);
        let lane = &mut self.lanes[from];
        let mut limit = READ_SIZE;
        if source.can_splice() && sink.can_splice() {
            let opaque = self.observer.opaque(from);
            if opaque >= MIN_SPLICE || lane.just_spliced && opaque > 0 {
                match ready!(source.poll_splice(cx, sink, opaque)) {
                    Ok(Some(count)) => {
                        self.spliced(from, count);
                        return Poll::Ready(Ok(()));
                    }
                    Ok(None) => {}
                    Err(fault) => return Poll::Ready(Err(self.lifecycle.read_failed(from, fault, Instant::now()))),
                }
            }
            limit = if lane.just_spliced && opaque == 0 { HEADER_READ } else { SHORT_READ };
        }
        let input = match ready!(source.poll_read(cx, &mut scratch.wire[..limit])) {
            Ok([]) => {
                self.liveness.start_ticking();
                return Poll::Ready(self.lifecycle.sender_closed(from, Instant::now()));
            }
            Ok(input) => input,
            Err(fault) => return Poll::Ready(Err(self.lifecycle.read_failed(from, fault, Instant::now()))),
        };
        lane.just_spliced = false;
        self.note_arrival(from);
        let taken = self.forward(from, input, &mut scratch.output)?.taken;
        self.lanes[from].unread = input[taken..].to_vec();
        Poll::Ready(Ok(()))
    }

    fn spliced(&mut self, from: Side, count: usize) {
        self.lanes[from].just_spliced = true;
        self.note_arrival(from);
        self.sink.moved(from, Path::Splice, count);
        self.observer.skip(from, count);
        // Has the observer fed again once the pipe has drained: any output of its own comes after.
        self.lanes[from].paused = true;
    }

    fn forward_unread(&mut self, from: Side, output: &mut Output) -> Step {
        self.report.now = Instant::now();
        let mut unread = std::mem::take(&mut self.lanes[from].unread);
        let Forwarded { taken, sent } = self.forward(from, &unread, output)?;
        unread.drain(..taken);
        let lane = &mut self.lanes[from];
        if !unread.is_empty() {
            lane.unread = unread;
        }
        if lane.paused {
            return if taken + sent > 0 { Poll::Ready(Ok(())) } else { Poll::Pending };
        }
        if self.lifecycle.stage(from) == Stage::Draining {
            self.lifecycle.drained(from);
            if from == Side::Member {
                self.abandon_calls();
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Shows `input` to the observer and sends what comes out.
    fn forward(&mut self, from: Side, input: &[u8], output: &mut Output) -> Result<Forwarded, CloseReason> {
        if from == Side::App {
            self.report.wants_keys = self.sink.wants_keys();
        }
        let mut tape = Tape::new(input, self.lifecycle.stage(from) == Stage::Draining, &mut output.edited);
        let flow = self.observer.feed(from, &mut tape, &mut self.report).map_err(CloseReason::Malformed)?;
        let (bytes, rest) = tape.finish();
        self.lanes[from].paused = matches!(flow, Flow::Paused | Flow::Yielded);
        if !bytes.is_empty() {
            match self.deliver(from, bytes, &mut output.sealed) {
                Ok(()) => self.sink.moved(from, Path::Copy, bytes.len()),
                Err(fault) => self.write_failed(from.other(), fault)?,
            }
        }
        match (flow, &mut self.observer) {
            (Flow::Diverted, Observer::Http1(observer)) => {
                Err(CloseReason::Diverted([&observer.diverted(), rest].concat()))
            }
            _ => Ok(Forwarded { taken: input.len() - rest.len(), sent: bytes.len() }),
        }
    }

    fn deliver(&mut self, from: Side, bytes: &[u8], sealed: &mut Vec<u8>) -> Result<(), Fault> {
        let sink = &mut *self.links[from.other()];
        // etcd writes a unary reply in three pieces, and each would cost a write and wake the app.
        if self.observer.can_wait() && sink.hold(bytes) {
            self.liveness.start_ticking();
            return Ok(());
        }
        let splice_follows = bytes.len() <= HEADER_READ
            && sink.can_splice()
            && (MIN_SPLICE..usize::MAX).contains(&self.observer.opaque(from));
        sink.send(bytes, splice_follows, sealed)
    }

    fn note_arrival(&mut self, from: Side) {
        self.report.now = Instant::now();
        if from == Side::App {
            return self.liveness.start_ticking();
        }
        self.lifecycle.member_answered();
        if let Some(rtt) = self.liveness.heard(self.links.member.socket(), self.report.now) {
            self.sink.rtt(rtt);
        }
    }

    fn write_failed(&mut self, to: Side, fault: Fault) -> Result<(), CloseReason> {
        self.liveness.start_ticking();
        self.lifecycle.write_failed(to, fault, Instant::now())
    }

    fn tick(&mut self) -> Result<(), CloseReason> {
        // The member may have stalled halfway through a reply, and an idle connection keeps no buffer.
        self.links.app.release().or_else(|fault| self.write_failed(Side::App, fault))?;
        let [app, member] = Side::BOTH.map(|side| self.links[side].socket().take_error().unwrap_or_else(Some));
        let pulse = Liveness::pulse(self.links.member.socket());
        let tick = self.lifecycle.tick(pulse, Sides { app, member }, Instant::now())?;
        if tick.again {
            self.liveness.start_ticking();
        }
        if tick.abandon_calls {
            self.abandon_calls();
        }
        // Nothing reads from the app any more, and only probes can tell that it is gone for good.
        if self.lifecycle.stage(Side::App) == Stage::Done {
            _ = probe_when_silent(self.links.app.socket());
        }
        Ok(())
    }

    fn end(&mut self, reason: CloseReason) {
        self.lifecycle.end(&reason, Instant::now());
        self.abandon_calls();
        self.close_reason = Some(reason);
    }

    fn abandon_calls(&mut self) {
        if let Some((gone, at)) = self.lifecycle.first_closed() {
            self.report.now = at;
            self.observer.abandon(gone, &mut self.report);
        }
    }

    /// Hands the sink the events up to the first notice, and returns that.
    fn publish(&mut self) -> Option<Notice> {
        let events = &mut self.report.events;
        let end = events.iter().position(|event| matches!(event, Event::Notice(_))).map_or(events.len(), |at| at + 1);
        let mut first_notice = None;
        for event in events.drain(..end) {
            match event {
                Event::StreamOpened(operation) => self.sink.stream_opened(operation),
                Event::Finished(call) => self.sink.finished(call),
                Event::Fact(fact) => self.sink.learned(fact),
                Event::Notice(notice) => first_notice = Some(notice),
            }
        }
        if events.is_empty() && events.capacity() > 64 {
            *events = Vec::new();
        }
        first_notice
    }
}

/// Byte counts.
struct Forwarded {
    taken: usize,
    sent: usize,
}
