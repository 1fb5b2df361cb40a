//! The relay's loop. Each direction flushes, then reads once, then writes once.

use std::cell::RefCell;
use std::io;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use super::liveness::{Liveness, Pulse, probe_when_silent};
use super::{Ending, Link, Watcher};
use crate::protocol::{Flow, Observer, Report, Side, Tape};
use crate::telemetry::Path;
use crate::tls::Fault;

/// One read, and so also what a stalled direction can hold. With TLS in user space, it must exceed
/// 16 KiB of headroom, the 64 KiB handshake message that rustls may leave unfinished, and a record.
const READ_SIZE: usize = 256 * 1024;
/// Where splicing is possible, reads are short so that they stop near the start of a large payload.
const SHORT_READ: usize = 4096;
/// After a spliced payload, another is likely: read its frame or chunk header alone.
const HEADER_READ: usize = 9;
/// Below this, two splices cost more than a read and a write.
const MIN_SPLICE: usize = 2048;
/// Then other connections get their turn.
const ROUNDS_PER_TURN: usize = 16;
/// A member that closes later than this is not turning the certificate down.
const DISMISSAL_WINDOW: Duration = Duration::from_secs(2);
/// How long replies may still come after the app has closed, or a write to the member has failed.
const GRACE: Duration = Duration::from_secs(1);

/// The buffers of whichever connection is running on this thread.
#[derive(Default)]
struct Scratch {
    wire: Vec<u8>,
    output: Output,
}

#[derive(Default)]
struct Output {
    edited: Vec<u8>,
    sealed: Vec<u8>,
}

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::new(Scratch { wire: vec![0; READ_SIZE], ..Scratch::default() });
}

/// Relays until both directions have ended. `first_bytes` were already read from the app.
pub async fn relay(
    app: &mut Link,
    member: &mut Link,
    first_bytes: Vec<u8>,
    observer: Observer,
    watcher: &mut impl Watcher,
) -> Ending {
    let now = Instant::now();
    let mut pump = Pump {
        links: [app, member],
        lanes: [Lane { unread: first_bytes, ..Lane::default() }, Lane::default()],
        observer,
        report: Report::new(now),
        watcher,
        liveness: Liveness::default(),
        unanswered_since: Some(now),
        first_closed: None,
        write_fault: None,
    };
    pump.liveness.start_ticking();
    let ending = std::future::poll_fn(|cx| SCRATCH.with_borrow_mut(|scratch| pump.poll(cx, scratch))).await;
    let gone = if matches!(ending, Ending::Failed(Side::App, _)) { Side::App } else { Side::Member };
    pump.first_closed.get_or_insert((gone, Instant::now()));
    pump.abandon_calls();
    ending
}

struct Pump<'a, W> {
    /// Indexed by [`Side`], like `lanes`, which go by their sender.
    links: [&'a mut Link; 2],
    lanes: [Lane; 2],
    observer: Observer,
    report: Report,
    watcher: &'a mut W,
    liveness: Liveness,
    /// Set until the member's first byte.
    unanswered_since: Option<Instant>,
    first_closed: Option<(Side, Instant)>,
    /// A write to the member failed. Reading goes on, because its alert or last reply may wait.
    write_fault: Option<(Fault, Instant)>,
}

#[derive(Default)]
struct Lane {
    stage: Stage,
    /// Read, but not yet taken by the observer.
    unread: Vec<u8>,
    paused: bool,
    just_spliced: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Open,
    /// The sender has closed, and the observer may still hold bytes.
    Draining,
    Closing,
    Done,
}

/// Ready when something moved.
type Step = Poll<Result<(), Ending>>;

impl<W: Watcher> Pump<'_, W> {
    fn poll(&mut self, cx: &mut Context<'_>, scratch: &mut Scratch) -> Poll<Ending> {
        for _ in 0..ROUNDS_PER_TURN {
            match ready!(self.round(cx, scratch)) {
                Err(ending) => return Poll::Ready(ending),
                Ok(()) if self.lanes.iter().all(|lane| lane.stage == Stage::Done) => {
                    return Poll::Ready(Ending::Closed);
                }
                Ok(()) => {}
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn round(&mut self, cx: &mut Context<'_>, scratch: &mut Scratch) -> Step {
        let mut moved = self.step(Side::App, cx, scratch)?.is_ready();
        moved |= self.step(Side::Member, cx, scratch)?.is_ready();
        if let Poll::Ready(urls) = self.watcher.poll_urls(cx) {
            self.observer.rewrite(&urls);
            moved = true;
        }
        if self.liveness.poll_tick(cx) {
            self.tick()?;
            moved = true;
        }
        // Reading from the member can leave TLS records to send, even when it yields no data.
        if !moved
            && self.lanes[Side::App as usize].stage != Stage::Done
            && self.links[Side::Member as usize].has_control()
        {
            moved = self.step(Side::App, cx, scratch)?.is_ready();
        }
        if moved { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn step(&mut self, from: Side, cx: &mut Context<'_>, scratch: &mut Scratch) -> Step {
        let (lane, sink) = (&mut self.lanes[from as usize], &mut *self.links[1 - from as usize]);
        let flushed = match lane.stage {
            Stage::Done => return Poll::Pending,
            Stage::Closing => ready!(sink.poll_close(cx)),
            Stage::Open | Stage::Draining => ready!(sink.poll_flush(cx)),
        };
        if let Err(fault) = flushed {
            return Poll::Ready(self.write_failed(from, fault));
        }
        if lane.stage == Stage::Closing {
            lane.stage = Stage::Done;
            return Poll::Ready(Ok(()));
        }
        if lane.paused || lane.stage == Stage::Draining || !lane.unread.is_empty() || self.observer.has_output(from) {
            return self.forward_unread(from, &mut scratch.output);
        }
        self.receive(from, cx, scratch)
    }

    fn receive(&mut self, from: Side, cx: &mut Context<'_>, scratch: &mut Scratch) -> Step {
        let [app, member] = &mut self.links;
        let (source, sink) = if from == Side::App { (app, member) } else { (member, app) };
        let lane = &mut self.lanes[from as usize];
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
                    Err(fault) => return Poll::Ready(Err(self.read_failed(from, fault))),
                }
            }
            limit = if lane.just_spliced && opaque == 0 { HEADER_READ } else { SHORT_READ };
        }
        let input = match ready!(source.poll_read(cx, &mut scratch.wire[..limit])) {
            Ok([]) => return Poll::Ready(self.sender_closed(from)),
            Ok(input) => input,
            Err(fault) => return Poll::Ready(Err(self.read_failed(from, fault))),
        };
        lane.just_spliced = false;
        self.note_arrival(from);
        let taken = self.forward(from, input, &mut scratch.output)?.0;
        self.lanes[from as usize].unread = input[taken..].to_vec();
        Poll::Ready(Ok(()))
    }

    fn spliced(&mut self, from: Side, count: usize) {
        self.lanes[from as usize].just_spliced = true;
        self.note_arrival(from);
        self.watcher.moved(from, Path::Splice, count);
        self.observer.skip(from, count);
        // Has the observer fed again once the pipe has drained: any output of its own comes after.
        self.lanes[from as usize].paused = true;
    }

    fn forward_unread(&mut self, from: Side, output: &mut Output) -> Step {
        self.report.now = Instant::now();
        let mut unread = std::mem::take(&mut self.lanes[from as usize].unread);
        let (taken, sent) = self.forward(from, &unread, output)?;
        unread.drain(..taken);
        let lane = &mut self.lanes[from as usize];
        if !unread.is_empty() {
            lane.unread = unread;
        }
        if lane.paused {
            return if taken + sent > 0 { Poll::Ready(Ok(())) } else { Poll::Pending };
        }
        if lane.stage == Stage::Draining {
            lane.stage = Stage::Closing;
            if from == Side::Member {
                self.abandon_calls();
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Shows `input` to the observer and sends what comes out. Returns the bytes taken and sent.
    fn forward(&mut self, from: Side, input: &[u8], output: &mut Output) -> Result<(usize, usize), Ending> {
        let lane = &mut self.lanes[from as usize];
        let mut tape = Tape::new(input, lane.stage == Stage::Draining, &mut output.edited);
        let flow = self.observer.feed(from, &mut tape, &mut self.report);
        let (bytes, rest) = tape.finish();
        lane.paused = flow == Ok(Flow::Paused);
        if flow.is_ok() && !bytes.is_empty() {
            match self.deliver(from, bytes, &mut output.sealed) {
                Ok(()) => self.watcher.moved(from, Path::Copy, bytes.len()),
                Err(fault) => self.write_failed(from, fault)?,
            }
        }
        // After the write, so that counting adds nothing to a call's latency.
        self.publish();
        match (flow.map_err(Ending::Malformed)?, &mut self.observer) {
            (Flow::Diverted, Observer::Http1(observer)) => Err(Ending::Diverted([&observer.diverted(), rest].concat())),
            _ => Ok((input.len() - rest.len(), bytes.len())),
        }
    }

    fn deliver(&mut self, from: Side, bytes: &[u8], sealed: &mut Vec<u8>) -> Result<(), Fault> {
        let sink = &mut *self.links[1 - from as usize];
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
        self.unanswered_since = None;
        if let Some(rtt) = self.liveness.heard(self.links[Side::Member as usize].socket(), self.report.now) {
            self.watcher.rtt(rtt);
        }
    }

    fn sender_closed(&mut self, from: Side) -> Result<(), Ending> {
        if from == Side::Member {
            if self.was_dismissed() {
                return Err(Ending::Dismissed);
            }
            if let Some((fault, _)) = self.write_fault.take() {
                return Err(Ending::Failed(from, fault));
            }
        }
        self.lanes[from as usize].stage = Stage::Draining;
        self.first_closed.get_or_insert((from, Instant::now()));
        self.liveness.start_ticking();
        Ok(())
    }

    fn read_failed(&self, from: Side, fault: Fault) -> Ending {
        match fault {
            Fault::Io(_) if from == Side::Member && self.was_dismissed() => Ending::Dismissed,
            _ => Ending::Failed(from, fault),
        }
    }

    fn write_failed(&mut self, from: Side, fault: Fault) -> Result<(), Ending> {
        match (from, fault) {
            // Everything that the other end sent has been passed on, and a reset could discard it.
            (_, Fault::Io(_)) if self.lanes[1 - from as usize].stage == Stage::Done => Err(Ending::Closed),
            (Side::Member, fault) => Err(Ending::Failed(Side::App, fault)),
            (Side::App, fault @ (Fault::Io(_) | Fault::Tls(_))) => {
                self.lanes[Side::App as usize].stage = Stage::Done;
                self.write_fault = Some((fault, Instant::now()));
                self.liveness.start_ticking();
                Ok(())
            }
            (Side::App, fault) => Err(Ending::Failed(Side::Member, fault)),
        }
    }

    fn was_dismissed(&self) -> bool {
        self.links[Side::Member as usize].is_encrypted()
            && self.first_closed.is_none()
            && self.unanswered_since.is_some_and(|since| since.elapsed() < DISMISSAL_WINDOW)
    }

    fn tick(&mut self) -> Result<(), Ending> {
        // The member may have stalled halfway through a reply, and an idle connection keeps no buffer.
        self.links[Side::App as usize].release();
        // The member's last words may be stuck behind an app that is itself waiting to be read.
        if let Some((fault, _)) = self.write_fault.take_if(|(_, at)| at.elapsed() >= GRACE) {
            return Err(Ending::Failed(Side::Member, fault));
        }
        let pulse = Liveness::pulse(self.links[Side::Member as usize].socket());
        if pulse == Pulse::Dead {
            return Err(Ending::Failed(Side::Member, Fault::Io(io::ErrorKind::TimedOut.into())));
        }
        if pulse == Pulse::InDoubt || self.first_closed.is_some() || self.write_fault.is_some() {
            self.liveness.start_ticking();
        }
        // An app that half-closed has had a moment for its replies; a hung member must not hide its calls.
        if self.first_closed.is_some_and(|(side, at)| side == Side::App && at.elapsed() >= GRACE) {
            self.abandon_calls();
        }
        for (link, lane) in self.links.iter().zip(&self.lanes) {
            // Nothing reads from this side any more, and only probes can tell that it is gone for good.
            if lane.stage == Stage::Done && self.write_fault.is_none() {
                if !matches!(link.socket().take_error(), Ok(None)) {
                    return Err(Ending::Closed);
                }
                _ = probe_when_silent(link.socket());
            }
        }
        Ok(())
    }

    fn abandon_calls(&mut self) {
        if let Some((gone, at)) = self.first_closed {
            self.report.now = at;
            self.observer.abandon(gone, &mut self.report);
            self.publish();
        }
    }

    fn publish(&mut self) {
        for event in self.report.events.drain(..) {
            self.watcher.event(event);
        }
        if self.report.events.capacity() > 64 {
            self.report.events = Vec::new();
        }
    }
}
