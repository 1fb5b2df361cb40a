//! One call, from its request's head to its outcome, whichever HTTP carries it.

use std::time::{Duration, Instant};

use super::deframer::{Deframer, Follow};
use super::dialogue::Dialogue;
use super::json_needs::JsonNeeds;
use super::{Call, Code, Event, Fact, Phase, Report, Side, Sides, grpc};
use crate::etcd::access::{Access, Verdict};
use crate::etcd::errors::EtcdError;
use crate::etcd::{self, Api, Key, Method, Operation, RequestStart, needs};

/// Enough of a message for its header, and a lease's id and TTL.
const HEADER_START: u16 = 72;
/// Enough of a reply for a header and an error's text.
const LONG_START: u16 = 640;

/// A call that is still open after this long gets a line in the access log without waiting for its end.
const ANNOUNCE_AFTER: Duration = Duration::from_secs(1);

/// A call in flight. Finishing consumes it, so that it is reported exactly once.
pub struct OpenCall {
    pub(super) dialogue: Dialogue,
    pub timeout: Option<Duration>,
    /// By sender.
    pub bytes: Sides<u64>,
    /// Set with a policy or an access log.
    pub access: Option<Box<Access>>,
    /// Set where the relay reads a JSON request for the access log.
    json_needs: Option<Box<JsonNeeds>>,
    /// Whether the access log has been told that the call is open.
    is_announced: bool,
    delay: Delay,
    started: Instant,
    has_request_body: bool,
    deframers: Sides<Deframer>,
}

/// How the policy's limits have held a call back.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Delay {
    None,
    Since(Instant),
    /// It has been sent with less than half of its time left.
    MostOfItsTime,
}

impl OpenCall {
    pub fn start(verb: &[u8], target: &[u8], grpc: bool, report: &mut Report) -> Self {
        let operation = Operation::of(verb, target, grpc);
        let mut call = Self::new(operation, target, report);
        if let Some(verdict) = report.relayed_verdict {
            call.json_needs = JsonNeeds::of(operation, verb, verdict).map(Box::new);
            let operations =
                if call.json_needs.is_some() { Vec::new() } else { needs::of_path(operation, verb, target) };
            let verdict = if operations.is_empty() { Verdict::Allowed } else { verdict };
            call.access = Some(Access { operations, verdict }.into());
        }
        call
    }

    pub fn new(operation: Operation, target: &[u8], report: &mut Report) -> Self {
        Self::open(operation, target, operation.api() == Api::Grpc, report)
    }

    /// A JSON or v2 call that the gateway serves. Its bodies are only counted: see [`Self::read_message`].
    pub fn translated(operation: Operation, target: &[u8], report: &mut Report) -> Self {
        let mut call = Self::open(operation, target, true, report);
        let (keep, follow) = call.reply_reading();
        call.deframers.member = Deframer::grpc(keep, follow);
        call
    }

    fn open(operation: Operation, target: &[u8], is_protobuf: bool, report: &mut Report) -> Self {
        if operation.is_long_lived() {
            report.events.push(Event::StreamOpened(operation));
        }
        let mut dialogue = Dialogue::new(operation, is_protobuf);
        if let Some(key) = etcd::v2_key(target) {
            dialogue.key = Some(Key::folder(&Vec::from_iter(percent_encoding::percent_decode(key))).into());
        }
        let follow = match operation.method() {
            Some(Method::Watch | Method::LeaseKeepAlive) => Some(Follow::EveryMessage),
            Some(Method::LeaseRevoke) => Some(Follow::FirstMessage),
            method => method.filter(|_| report.wants_keys).map(|_| Follow::FirstMessage),
        };
        let requests = match (is_protobuf, follow.zip(operation.method().map(RequestStart::size))) {
            (true, Some((follow, size))) => Deframer::grpc(size, follow),
            (_, Some((follow, size))) => Deframer::json(size, follow),
            (_, None) => Deframer::default(),
        };
        let deframers = Sides { app: requests, member: Deframer::default() };
        Self {
            dialogue,
            timeout: None,
            bytes: Sides::default(),
            access: None,
            json_needs: None,
            is_announced: false,
            delay: Delay::None,
            started: report.now,
            has_request_body: false,
            deframers,
        }
    }

    pub fn operation(&self) -> Operation {
        self.dialogue.operation
    }

    pub fn status(&self) -> Option<u16> {
        self.dialogue.status
    }

    /// Since when it has waited for a reply that a healthy member gives at once.
    pub fn waiting_since(&self) -> Option<Instant> {
        if !self.operation().is_prompt() {
            return self.dialogue.unanswered_renewal();
        }
        (self.status().is_none() && !matches!(self.delay, Delay::Since(_))).then_some(self.started)
    }

    pub fn answered(&mut self, status: u16) {
        self.dialogue.status = Some(status);
        if self.is_translated() {
            return;
        }
        let (keep, follow) = self.reply_reading();
        self.deframers.member = match (self.operation().api(), status) {
            (Api::Grpc, 200) => Deframer::grpc(keep, follow),
            (Api::Json, 200..) | (Api::V2, 404) => Deframer::json(LONG_START, follow),
            _ => Deframer::default(),
        };
    }

    /// How many of the next bytes of a body need not be seen.
    pub fn opaque(&self, from: Side) -> usize {
        // The body's first bytes start the clock.
        if from == Side::App && (!self.has_request_body || self.json_needs.is_some()) {
            0
        } else {
            self.deframers[from].opaque()
        }
    }

    pub fn skip(&mut self, from: Side, count: usize) {
        self.deframers[from].skip(count);
    }

    pub fn read(&mut self, from: Side, data: &[u8], report: &mut Report) {
        if from == Side::App && !data.is_empty() && !self.has_request_body {
            self.start_at_body(report.now);
        }
        if from == Side::App && self.json_needs.is_some() {
            self.read_json_needs(data, report);
        }
        let dialogue = &mut self.dialogue;
        match from {
            Side::App => self.deframers.app.feed(data, |piece| dialogue.request(piece, report)),
            Side::Member => self.deframers.member.feed(data, |piece| dialogue.reply(piece, report)),
        }
    }

    /// Counts a piece of a body, and reads it unless the call is translated.
    pub fn read_body(&mut self, from: Side, data: &[u8], report: &mut Report) {
        self.bytes[from] += data.len() as u64;
        if !self.is_translated() {
            self.read(from, data, report);
        }
    }

    /// Reads one protobuf message of a translated call.
    pub fn read_message(&mut self, from: Side, message: &[u8], report: &mut Report) {
        self.start_message(from, message.len(), report);
        self.read(from, message, report);
    }

    /// The same, for a message whose bytes are then given to [`Self::read`].
    pub fn start_message(&mut self, from: Side, length: usize, report: &mut Report) {
        self.read(from, &grpc::prefix(false, length), report);
    }

    pub fn set_error(&mut self, error: Option<EtcdError>) {
        self.dialogue.error = error;
    }

    /// For a body whose bytes cannot all be read.
    pub fn stop_reading(&mut self, from: Side) {
        self.deframers[from] = Deframer::default();
    }

    pub fn finish(self, code: Code, error: Option<EtcdError>, report: &mut Report) {
        self.end(code, error, !code.is_error(), report);
    }

    /// Ends a call that was cut short, as `code` unless it had run out of time.
    pub fn interrupt(self, code: Code, report: &mut Report) {
        let (elapsed, by_app) = (report.now.saturating_duration_since(self.started), code == Code::CANCELED);
        // The app's clock started before the request got here, so its deadline falls a little early.
        let expired = self.timeout.is_some_and(|timeout| {
            elapsed + (timeout / 10).clamp(Duration::from_millis(5), Duration::from_millis(100)) >= timeout
        });
        let code = match self.status() {
            _ if expired => Code::DEADLINE_EXCEEDED,
            // Closing is the normal way to end a JSON or v2 stream, so the call keeps its status.
            Some(status) if self.operation().api() != Api::Grpc && by_app => Code::Http(status),
            _ => code,
        };
        self.end(code, None, by_app, report);
    }

    /// A call that stays open by design gets its line in the access log at once.
    pub fn judged(&mut self, access: Access, report: &mut Report) {
        let is_denied = access.verdict == Verdict::Denied;
        **self.access.get_or_insert_default() = access;
        if self.operation().is_long_lived() && !is_denied {
            self.announce(report);
        }
    }

    /// Gives the call a line in the access log if it has been open for a while. Returns true if it is too young yet.
    pub fn announce_if_old(&mut self, report: &mut Report) -> bool {
        if !self.lacks_line() {
            return false;
        }
        let is_young = report.now < self.started + ANNOUNCE_AFTER;
        if !is_young {
            self.announce(report);
        }
        is_young
    }

    /// The call waits for the policy's limits. That time is not the member's.
    pub fn hold(&mut self, access: Access, now: Instant) {
        **self.access.get_or_insert_default() = access;
        self.delay = Delay::Since(now);
    }

    pub fn resume(&mut self, now: Instant) {
        let Delay::Since(since) = self.delay else { return };
        let waited = now.saturating_duration_since(since);
        let took_most = self.timeout.is_some_and(|timeout| waited > timeout / 2);
        self.delay = if took_most { Delay::MostOfItsTime } else { Delay::None };
        self.timeout = self.timeout.map(|timeout| timeout.saturating_sub(waited));
        self.discount(waited, now);
    }

    /// Takes time that the sidecar spent on something else out of the call's duration.
    pub fn discount(&mut self, waited: Duration, now: Instant) {
        self.started = now.min(self.started + waited);
    }

    /// The member cannot work on a head alone, so the wait for the body is the app's. Nagle's algorithm makes it 40 ms.
    fn start_at_body(&mut self, now: Instant) {
        self.has_request_body = true;
        if self.status().is_none() && !self.operation().is_long_lived() {
            let waited = now.saturating_duration_since(self.started);
            (self.started, self.timeout) = (now, self.timeout.map(|timeout| timeout.saturating_sub(waited)));
        }
    }

    /// A Watch stream needs no line of its own, since each of its watches has one.
    fn lacks_line(&self) -> bool {
        self.access.is_some() && !self.is_announced && self.operation().method() != Some(Method::Watch)
    }

    fn announce(&mut self, report: &mut Report) {
        if self.lacks_line() {
            self.is_announced = true;
            let call = Call::inner(self.operation(), None, report.now.saturating_duration_since(self.started));
            let call =
                Call { phase: Phase::Opened, key: self.dialogue.key.clone(), access: self.access.clone(), ..call };
            report.fact(Fact::CallOpened(call.into()));
        }
    }

    fn read_json_needs(&mut self, data: &[u8], report: &mut Report) {
        let Some(reader) = &mut self.json_needs else { return };
        for access in reader.read(data) {
            if self.operation().method() != Some(Method::Watch) {
                self.json_needs = None;
                return self.judged(access, report);
            }
            if !access.operations.is_empty() {
                report.fact(Fact::WatchJudged(self.operation(), access.into()));
            }
        }
    }

    fn is_translated(&self) -> bool {
        self.dialogue.is_protobuf && self.operation().api() != Api::Grpc
    }

    /// How many bytes to read at the start of a reply message, and of which messages.
    fn reply_reading(&self) -> (u16, Follow) {
        match self.operation().method() {
            Some(Method::Watch) => (LONG_START, Follow::WatchReplies),
            Some(Method::LeaseKeepAlive | Method::Observe) => (HEADER_START, Follow::EveryMessage),
            _ => (HEADER_START, Follow::FirstMessage),
        }
    }

    fn end(self, code: Code, error: Option<EtcdError>, by_app: bool, report: &mut Report) {
        let Self { mut dialogue, mut deframers, bytes, started, mut access, json_needs, is_announced, delay, .. } =
            self;
        if let Some(of_empty_body) = json_needs.and_then(|reader| reader.finish()) {
            access = Some(of_empty_body.into());
        }
        let is_held_back = match delay {
            Delay::None => false,
            Delay::Since(_) => true,
            Delay::MostOfItsTime => matches!(code, Code::DEADLINE_EXCEEDED | Code::Http(504)),
        };
        deframers.member.finish(|piece| dialogue.reply(piece, report));
        dialogue.error = dialogue.error.or(error);
        dialogue.end(by_app, report);
        report.events.push(Event::Finished(Call {
            operation: dialogue.operation,
            code,
            error: dialogue.error,
            key: dialogue.key,
            access,
            phase: if is_announced { Phase::Closed } else { Phase::Whole },
            is_held_back,
            duration: report.now.saturating_duration_since(started),
            request_bytes: bytes.app,
            response_bytes: bytes.member,
        }));
    }
}
