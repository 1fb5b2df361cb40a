//! The relay's loop. In a round, each direction flushes, then reads once, then writes once. Spliced bytes
//! gather in the pipe over several rounds.

use std::pin::pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use super::lifecycle::{CloseReason, Lifecycle, Stage};
use super::link::Spliced;
use super::liveness::{Liveness, Patience, is_silent, probe_when_silent};
use super::read_strategy::{FULL_READ, ReadStrategy, Take, is_known_payload};
use super::scratch::{Output, SCRATCH, Scratch};
use super::{DataPath, EventSink, Link, Progress};
use crate::etcd::access::Verdict;
use crate::etcd::{Api, ClientUrls};
use crate::protocol::gate::Scheduler;
use crate::protocol::{FirstCall, Flow, FrameFilter, ListId, Observer, Report, Side, Sides, Streams, Takeover, Tape};
use crate::telemetry::Path;
use crate::tls::{BulkMeter, Fault, KeyState};

/// A connection yields to the others after moving this many bytes.
const TURN: usize = 64 * 1024;
/// Each round counts as at least this many bytes of a turn.
const ROUND: usize = 1024;
/// If calls cannot be observed, a silence this long is assumed to mean that none is in flight.
const SILENCE: Duration = Duration::from_secs(1);

pub struct Relay<'a, S> {
    sink: &'a mut S,
    links: Sides<&'a mut Link>,
    /// By sender.
    lanes: Sides<Lane>,
    /// Set until the app's first call may be sent.
    first_call: Option<Box<FirstCall>>,
    /// Set after a takeover, until the frames of both sides are in step.
    filters: Option<Box<Sides<FrameFilter>>>,
    observer: Observer,
    report: Report,
    lifecycle: Lifecycle,
    liveness: Liveness,
    bulk: BulkMeter,
    has_run: bool,
    closes_between_calls: bool,
    /// The bytes moved since this task last yielded.
    spent: usize,
    /// Set while the last events are being handed over.
    close_reason: Option<CloseReason>,
}

#[derive(Default)]
struct Lane {
    /// Read, but not yet taken by the observer.
    unread: Vec<u8>,
    /// The observer must be fed again before anything more is read.
    paused: bool,
    strategy: ReadStrategy,
    /// More bytes may be ready to splice, so the next step does not flush the pipe.
    is_gathering: bool,
}

/// Ready when something moved.
type Step = Poll<Result<(), CloseReason>>;

impl<'a, S: EventSink> Relay<'a, S> {
    /// `first_bytes` were already read from the app.
    pub fn new(links: Sides<&'a mut Link>, first_bytes: Vec<u8>, observer: Observer, sink: &'a mut S) -> Self {
        let now = Instant::now();
        let mut liveness = Liveness::default();
        liveness.ticker.start();
        Self {
            lifecycle: if links.member.is_encrypted() { Lifecycle::after_handshake(now) } else { Lifecycle::default() },
            sink,
            links,
            lanes: Sides { app: Lane { unread: first_bytes, ..Lane::default() }, member: Lane::default() },
            first_call: None,
            filters: None,
            observer,
            report: Report::new(now),
            liveness,
            bulk: BulkMeter::default(),
            has_run: false,
            closes_between_calls: false,
            spent: 0,
            close_reason: None,
        }
    }

    /// Has the gate judge an HTTP/2 connection's calls. Call it before the first run.
    pub fn judge_calls(&mut self, scheduler: Box<dyn Scheduler>) {
        self.observer.set_gate(Some(scheduler));
    }

    /// Has the calls only read, for the access log, where they get this verdict.
    pub fn log_calls(&mut self, verdict: Verdict) {
        self.observer.set_gate(None);
        self.report.relayed_verdict = Some(verdict);
    }

    /// Relays until there is a notice or both directions have ended. Cancelling it loses nothing.
    pub async fn run(&mut self) -> Progress {
        std::future::poll_fn(|cx| self.poll_run(cx)).await
    }

    /// Makes an HTTP/2 relay stop at [`Progress::FirstCall`]. Call it before the first run. `filters` are those of a
    /// takeover, whose replay is the first bytes.
    pub fn hold_first_call(&mut self, filters: Option<Sides<FrameFilter>>) {
        self.filters = filters.map(Box::new);
        let unread = &mut self.lanes.app.unread;
        *unread = self.first_call.insert(Box::default()).push(unread);
    }

    /// Answers [`Progress::FirstCall`]. It sends nothing, and returns false, if the app has cancelled a call that
    /// was held: the member could carry that out before it reads the cancellation.
    pub fn send_first_call(&mut self) -> bool {
        let Some(first_call) = self.take_first_call() else { return true };
        let is_wanted = !first_call.has_cancelled_call();
        if is_wanted {
            self.lanes.app.unread.extend(first_call.into_held());
            self.liveness.ticker.start();
        }
        is_wanted
    }

    /// `None` if no call is held, or it cannot be read.
    pub fn first_call_api(&self) -> Option<Api> {
        self.first_call.as_ref()?.api()
    }

    pub fn first_call_is_about_member(&self) -> bool {
        self.first_call.as_ref().is_some_and(|call| call.is_about_member())
    }

    /// Answers [`Progress::FirstCall`] by giving up the app's connection to another server.
    pub fn hand_over(&mut self) -> Option<Takeover> {
        self.take_first_call()?.into_takeover()
    }

    /// Whether nothing has been read from the member or sent to it.
    pub fn member_is_unused(&self) -> bool {
        !self.has_run
    }

    pub fn app(&self) -> &Link {
        self.links.app
    }

    /// Also reads what the app has sent while the call was held, which may cancel it.
    fn take_first_call(&mut self) -> Option<Box<FirstCall>> {
        let mut first_call = self.first_call.take()?;
        SCRATCH.with_borrow_mut(|scratch| {
            // One read is enough, unless the held call is large and the member has opened its window wide.
            let app = &self.links.app;
            if let Some(Ok(length)) = (!app.is_encrypted()).then(|| app.socket().try_read(&mut scratch.wire)) {
                let input = &scratch.wire[..length];
                match &mut self.filters {
                    Some(filters) => first_call.push(&filters.app.apply(input)),
                    None => first_call.push(input),
                };
            }
        });
        Some(first_call)
    }

    fn poll(&mut self, cx: &mut Context<'_>, scratch: &mut Scratch) -> Poll<Progress> {
        self.spent = 0;
        while self.spent < TURN {
            self.spent += ROUND;
            // Events are published after the writes, so that metrics add nothing to a call's latency.
            if let Some(notice) = self.sink.publish(&mut self.report.events) {
                return Poll::Ready(Progress::Notice(notice));
            }
            if let Some(reason) = self.close_reason.take() {
                return Poll::Ready(Progress::Ended(reason));
            }
            if let Some(authority) = self.first_call.as_ref().and_then(|first_call| first_call.authority()) {
                return Poll::Ready(Progress::FirstCall(authority));
            }
            self.has_run = true;
            match self.round(cx, scratch) {
                Poll::Ready(Err(reason)) => self.end(reason),
                Poll::Pending if self.report.events.is_empty() => return Poll::Pending,
                _ => {}
            }
        }
        // Unlike waking itself, this has the runtime look at the other sockets first.
        _ = pin!(tokio::task::yield_now()).poll(cx);
        Poll::Pending
    }

    fn round(&mut self, cx: &mut Context<'_>, scratch: &mut Scratch) -> Step {
        let mut moved = self.update_gate(cx)?;
        moved |= self.step(Side::App, cx, scratch)?.is_ready();
        moved |= self.step(Side::Member, cx, scratch)?.is_ready();
        // Reading can leave TLS records to send, even when it yields no data.
        for from in Side::BOTH {
            if !moved && self.links[from.other()].has_control() {
                moved = self.step(from, cx, scratch)?.is_ready();
            }
        }
        let key_state = self.links.app.key_state().max(self.links.member.key_state());
        if key_state == KeyState::NearLimit || self.closes_between_calls {
            self.liveness.ticker.start();
        }
        if self.liveness.ticker.poll_tick(cx) {
            self.tick()?;
            moved = true;
        }
        match key_state {
            KeyState::Exhausted => Poll::Ready(Err(CloseReason::KeyExhausted)),
            _ if moved => Poll::Ready(Ok(())),
            KeyState::NearLimit if self.is_quiet() => Poll::Ready(Err(CloseReason::KeyNearLimit)),
            _ if self.is_retired_and_idle() => Poll::Ready(Err(CloseReason::Diverted(Vec::new()))),
            _ if self.closes_between_calls && self.observer.is_between_calls().is_some() && self.is_quiet() => {
                Poll::Ready(Err(CloseReason::Closed))
            }
            _ => Poll::Pending,
        }
    }

    /// Returns whether there was any news for the gate.
    fn update_gate(&mut self, cx: &mut Context<'_>) -> Result<bool, CloseReason> {
        let mut has_news = false;
        while let Poll::Ready(update) = self.observer.poll_update(cx) {
            self.report.now = Instant::now();
            self.observer.apply(update, &mut self.report).map_err(CloseReason::Malformed)?;
            self.liveness.ticker.start();
            has_news = true;
        }
        Ok(has_news)
    }

    fn is_retired_and_idle(&self) -> bool {
        let is_idle = matches!(&self.observer, Observer::Http1(observer) if observer.is_retired_and_idle());
        is_idle && self.lifecycle.first_closed().is_none() && self.is_quiet()
    }

    fn is_quiet(&self) -> bool {
        let is_caught_up = |side| self.lanes[side].unread.is_empty() && self.links[side].has_sent_all();
        self.observer.is_between_calls().unwrap_or_else(|| self.report.now.elapsed() >= SILENCE)
            && Side::BOTH.into_iter().all(is_caught_up)
    }

    fn step(&mut self, from: Side, cx: &mut Context<'_>, scratch: &mut Scratch) -> Step {
        let (stage, lane, sink) = (self.lifecycle.stage(from), &mut self.lanes[from], &mut *self.links[from.other()]);
        let is_behind =
            lane.paused || stage == Stage::Draining || !lane.unread.is_empty() || self.observer.has_output(from);
        let is_gathering = std::mem::take(&mut lane.is_gathering) && !is_behind && sink.is_gathering();
        let flushed = match stage {
            Stage::Done => return Poll::Pending,
            Stage::Closing => sink.poll_close(cx),
            // When nothing more comes, one more round flushes.
            Stage::Open if is_gathering => {
                if let Poll::Ready(Err(reason)) = self.receive(from, cx, scratch) {
                    // What came before the failure may be a whole reply.
                    _ = self.links[from.other()].poll_flush(cx);
                    return Poll::Ready(Err(reason));
                }
                return Poll::Ready(Ok(()));
            }
            Stage::Open | Stage::Draining => sink.poll_flush(cx),
        };
        let step = match flushed {
            Poll::Pending => Poll::Pending,
            Poll::Ready(Err(fault)) => Poll::Ready(self.write_failed(from.other(), fault)),
            _ if stage == Stage::Closing => Poll::Ready(self.lifecycle.close_passed_on(from)),
            _ if is_behind => self.forward_unread(from, &mut scratch.output),
            _ => return self.receive(from, cx, scratch),
        };
        // The sender is not being read, so only a tick can notice its reset.
        if step.is_pending() {
            self.liveness.ticker.start();
        }
        step
    }

    fn receive(&mut self, from: Side, cx: &mut Context<'_>, scratch: &mut Scratch) -> Step {
        if from == Side::App && self.first_call.is_some() {
            return self.receive_before_first_call(cx, scratch);
        }
        let to_boundary = if self.bulk.is_bulk() { self.try_handover(from)? } else { None };
        let (source, sink) = self.links.starting_with(from);
        let (room, opaque) =
            (source.read_limit(cx, sink).min(to_boundary.unwrap_or(usize::MAX)), self.observer.opaque(from));
        let mut filter = self.filters.as_mut().map(|filters| &mut filters[from]).filter(|filter| !filter.is_done());
        let can_splice = source.can_splice() && sink.can_splice() && filter.is_none();
        let limit = match can_splice.then(|| self.lanes[from].strategy.next(opaque)) {
            None => room,
            Some(Take::Read(limit)) => limit.min(room),
            Some(Take::Splice) => match ready!(source.poll_splice(cx, sink, opaque.min(room))) {
                Ok(Spliced::Moved { count, may_go_on }) => return self.spliced(from, count, may_go_on, scratch),
                Ok(Spliced::NeedsFlush) => return Poll::Ready(Ok(())),
                Ok(Spliced::NeedsRead) => room.min(FULL_READ),
                Err(fault) => return Poll::Ready(Err(self.lifecycle.read_failed(from, fault, Instant::now()))),
            },
        };
        let input = match ready!(source.poll_read(cx, &mut scratch.wire, limit)) {
            Ok([]) => {
                self.liveness.ticker.start();
                return Poll::Ready(self.lifecycle.sender_closed(from, Instant::now()));
            }
            Ok(input) => input,
            Err(fault) => return Poll::Ready(Err(self.lifecycle.read_failed(from, fault, Instant::now()))),
        };
        let filtered = filter.take().map(|filter| filter.apply(input));
        let input = filtered.as_deref().unwrap_or(input);
        self.note_arrival(from, input.len());
        self.bulk.note_read(input.len());
        if let Some(first_call) = &mut self.first_call {
            first_call.note_member_bytes(input);
        }
        let taken = self.forward(from, input, &mut scratch.output)?.taken;
        self.lanes[from].unread = input[taken..].to_vec();
        Poll::Ready(Ok(()))
    }

    /// Moves both links to kernel TLS as each comes to rest, if splicing is possible then. Returns how much to read from
    /// `from`, so that it comes to rest.
    fn try_handover(&mut self, from: Side) -> Result<Option<usize>, CloseReason> {
        let could_splice = |link: &Link| link.can_splice() || link.awaits_handover();
        let mut to_boundary = None;
        for side in Side::BOTH {
            if self.links[side].awaits_handover() && could_splice(self.links[side.other()]) {
                let rest = self.links[side]
                    .try_handover()
                    .map_err(|fault| self.lifecycle.read_failed(side, fault, Instant::now()))?;
                to_boundary = to_boundary.or(rest.filter(|_| side == from));
            }
        }
        Ok(to_boundary)
    }

    #[cold]
    fn receive_before_first_call(&mut self, cx: &mut Context<'_>, scratch: &mut Scratch) -> Step {
        let read = ready!(self.links.app.poll_read(cx, &mut scratch.wire, FULL_READ));
        let input = read.map_err(|fault| self.lifecycle.read_failed(Side::App, fault, Instant::now()))?;
        self.note_arrival(Side::App, input.len());
        let Some(first_call) = &mut self.first_call else { return Poll::Pending };
        self.lanes.app.unread = first_call.push(input);
        // The app closed inside its first headers. The held bytes are no request.
        self.first_call.take_if(|_| input.is_empty());
        Poll::Ready(Ok(()))
    }

    fn spliced(&mut self, from: Side, count: usize, may_go_on: bool, scratch: &mut Scratch) -> Step {
        self.note_arrival(from, count);
        self.sink.moved(from, Path::Splice, count);
        self.observer.skip(from, count);
        self.forward(from, &[], &mut scratch.output)?;
        let lane = &mut self.lanes[from];
        (lane.strategy, lane.is_gathering) = (lane.strategy.after_splice(count), may_go_on);
        Poll::Ready(Ok(()))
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
        let lane = &mut self.lanes[from];
        if !input.is_empty() {
            lane.strategy = lane.strategy.after_read(tape.longest_pass(), self.observer.opaque(from));
        }
        lane.paused = matches!(flow, Flow::Paused | Flow::Yielded);
        let (bytes, rest) = tape.finish();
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
        let (source, sink) = self.links.starting_with(from);
        // etcd writes a unary reply in three pieces, and each would cost a write and wake the app.
        if self.observer.can_wait() && sink.hold(bytes) {
            self.liveness.ticker.start();
            return Ok(());
        }
        let can_splice = source.can_splice() && sink.can_splice();
        if (sink.is_gathering() || can_splice && is_known_payload(self.observer.opaque(from))) && sink.gather(bytes) {
            self.lanes[from].is_gathering = true;
            return Ok(());
        }
        sink.send(bytes, sealed)
    }

    fn note_arrival(&mut self, from: Side, count: usize) {
        self.spent += count;
        self.report.now = Instant::now();
        if from == Side::App {
            return self.liveness.ticker.start();
        }
        self.lifecycle.member_answered();
        if let Some(rtt) = self.liveness.sample_rtt(self.links.member.socket(), self.report.now) {
            self.sink.rtt(rtt);
        }
    }

    fn write_failed(&mut self, to: Side, fault: Fault) -> Result<(), CloseReason> {
        self.liveness.ticker.start();
        self.lifecycle.write_failed(to, fault, Instant::now())
    }

    fn tick(&mut self) -> Result<(), CloseReason> {
        // The member may have stalled halfway through a reply, and an idle connection keeps no buffer.
        self.links.app.release().or_else(|fault| self.write_failed(Side::App, fault))?;
        let [app, member] = Side::BOTH.map(|side| self.links[side].socket().take_error().unwrap_or_else(Some));
        let path_state = Liveness::path_state(self.links.member.socket(), Patience::Long);
        let tick = self.lifecycle.tick(path_state, Sides { app, member }, Instant::now())?;
        // Between ticks, the report's time is that of the last bytes, from which a silence is measured.
        let last_arrival = std::mem::replace(&mut self.report.now, Instant::now());
        let wants_tick = self.observer.tick(&mut self.report).map_err(CloseReason::Malformed)?;
        self.report.now = last_arrival;
        if tick.again || wants_tick {
            self.liveness.ticker.start();
        }
        if tick.abandon_calls {
            self.abandon_calls();
        }
        // Nothing reads from the app any more, and only probes can tell that it is gone for good.
        if self.lifecycle.stage(Side::App) == Stage::Done {
            _ = probe_when_silent(self.links.app.socket(), Patience::Short);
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
}

impl<S: EventSink> DataPath for Relay<'_, S> {
    type Sink = S;

    fn poll_run(&mut self, cx: &mut Context<'_>) -> Poll<Progress> {
        SCRATCH.with_borrow_mut(|scratch| self.poll(cx, scratch))
    }

    fn sink(&mut self) -> &mut S {
        self.sink
    }

    fn rewrite(&mut self, list: ListId, urls: ClientUrls) {
        self.observer.rewrite(list, &urls);
    }

    fn abort(&mut self) {
        self.end(CloseReason::Aborted);
    }

    fn member_is_silent(&self) -> bool {
        is_silent(self.links.member.socket())
    }

    fn longest_wait(&self) -> Option<Duration> {
        self.observer.waiting_since().map(|since| since.elapsed())
    }

    fn go_away(&mut self, reason: &'static str) -> bool {
        let Observer::Http2(observer) = &mut self.observer else { return false };
        observer.go_away(reason)
    }

    fn retire(&mut self, reason: &'static str) {
        match &mut self.observer {
            Observer::Http1(observer) => observer.divert_next_request(),
            Observer::Http2(observer) => _ = observer.go_away(reason),
            Observer::Blind | Observer::Tls(_) => {}
        }
    }

    fn close_between_calls(&mut self) {
        self.closes_between_calls = true;
    }

    fn end_streams(&mut self, streams: Streams, reason: &str) {
        if let Observer::Http2(observer) = &mut self.observer {
            observer.end_streams(streams, reason, Instant::now());
        }
    }

    fn first_closed(&self) -> Option<Side> {
        self.lifecycle.first_closed().map(|(side, _)| side)
    }
}

/// Byte counts.
struct Forwarded {
    taken: usize,
    sent: usize,
}
