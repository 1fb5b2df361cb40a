//! The gate's part in one call.

use std::task::Poll;
use std::time::Duration;

use super::judge::{Applicant, LeaseCheck, Metadata, Ruling};
use super::messages::{Message, Messages};
use super::replies::{self, Part, ReplyReader};
use super::watch_book::{Chores, Fate, WatchBook};
use super::{MAX_HELD, Scene, Shared};
use crate::etcd::access::{Access, Need, Verdict};
use crate::etcd::needs::{self, Request, Unreadable};
use crate::etcd::{Method, Operation, WatchStart};
use crate::protocol::http2::RequestState;
use crate::protocol::http2::frame::{DATA, END_STREAM, Head, SAFE_PAYLOAD};
use crate::protocol::{Code, Ending, Fact, Side, Tape, grpc};

/// A longer reply holds events, so it neither creates nor cancels a watch.
const MAX_WATCH_NOTICE: usize = 2048;
/// The limit on a lease's list of keys, which is held whole. It is also gRPC's default limit on a reply.
const MAX_LEASE_REPLY: usize = 4 * 1024 * 1024;

const TOO_MUCH: Unreadable = Unreadable("the open requests of its connection have more than 16 MiB of keys");
const HALF_SENT: Unreadable = Unreadable("it was half sent when the policy came into force");
/// `etcdctl endpoint health` takes exactly these words for a sign of health.
const ETCDS_DENIAL: &str = "etcdserver: permission denied";

/// What a call's headers say.
pub struct Opening<'a> {
    pub stream: u32,
    pub operation: Operation,
    pub verb: &'a [u8],
    pub target: &'a [u8],
    /// Whether every server would take it for this operation, with messages in protobuf that are plain or gzipped.
    pub is_plain: bool,
    pub is_gzipped: bool,
    pub timeout: Option<Duration>,
    /// Empty unless the call revokes a lease.
    pub metadata: &'a Metadata,
    pub ends_stream: bool,
    /// False if the headers are on their way to the member already.
    pub is_cut: bool,
}

pub(super) struct Stream {
    id: u32,
    operation: Operation,
    timeout: Option<Duration>,
    /// `None` for a body that is not read.
    messages: Option<Messages>,
    kind: Kind,
    /// Kept while the call waits, and while it stays open by design, so that it can be judged again.
    needs: Vec<Need>,
    /// The memory that the call's keys take, here and in its line of the access log.
    key_bytes: usize,
    is_waiting: bool,
    revoke: Option<Box<Revoke>>,
    /// Set for a health probe that may not read its key. etcd gets the call, so that a sick member fails it as usual.
    /// The app gets a denial in place of the reply.
    hides_reply: bool,
    /// Bytes of the request that have been cut out, and are to be sent.
    queue: Vec<u8>,
    end: End,
    /// This stream's share of [`Shared::held`].
    counted: usize,
}

enum Kind {
    /// One request. A reply that lists a lease's keys is read too.
    Unary {
        has_request: bool,
        replies: Option<Box<ReplyReader>>,
    },
    /// The stream is judged as a whole, by its headers.
    Renewals,
    Watches(Box<Watches>),
    /// It is judged by its path alone.
    Unread,
}

/// What it takes to ask etcd for a lease's keys.
struct Revoke {
    /// Known once the request has been read.
    lease: i64,
    metadata: Metadata,
}

struct Watches {
    book: WatchBook,
    replies: ReplyReader,
    /// The current request so far, if the member has had none of it. It may have to be replaced.
    request: Option<Vec<u8>>,
    /// The sidecar's own requests, which wait for the end of the app's current one.
    cancels: Vec<u8>,
}

/// Whether the request's END_STREAM has come, and has gone on.
#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    Open,
    Due,
    Sent,
}

impl Stream {
    pub fn new(opening: &Opening<'_>) -> Self {
        let method = match opening.operation {
            Operation::Grpc(method) if opening.is_plain => method,
            _ => None,
        };
        let kind = match method {
            None => Kind::Unread,
            Some(Method::LeaseKeepAlive) => Kind::Renewals,
            Some(Method::Watch) => Kind::Watches(Box::new(Watches {
                book: WatchBook::new(opening.operation),
                replies: ReplyReader::new(MAX_WATCH_NOTICE),
                request: None,
                cancels: Vec::new(),
            })),
            Some(Method::LeaseTimeToLive) => {
                Kind::Unary { has_request: false, replies: Some(ReplyReader::new(MAX_LEASE_REPLY).into()) }
            }
            Some(_) => Kind::Unary { has_request: false, replies: None },
        };
        let revoke = || Box::new(Revoke { lease: 0, metadata: opening.metadata.clone() });
        Self {
            id: opening.stream,
            operation: opening.operation,
            timeout: opening.timeout,
            messages: method.map(|method| Messages::new(method, opening.is_gzipped)),
            kind,
            needs: Vec::new(),
            key_bytes: 0,
            is_waiting: false,
            revoke: (method == Some(Method::LeaseRevoke)).then(revoke),
            hides_reply: false,
            queue: Vec::new(),
            end: if opening.ends_stream { End::Sent } else { End::Open },
            counted: 0,
        }
    }

    pub fn judge_headers(
        &mut self,
        opening: &Opening<'_>,
        shared: &mut Shared,
        scene: &mut Scene<'_>,
    ) -> Result<(), Ending> {
        match self.kind {
            Kind::Unary { .. } => Ok(()),
            Kind::Renewals => self.rule(needs::keyless(Method::LeaseKeepAlive).into_iter().collect(), shared, scene),
            Kind::Watches(_) if shared.is_editing => self.apply_for_turn(Vec::new(), 0, shared, scene),
            Kind::Watches(_) => self.rule(Vec::new(), shared, scene),
            Kind::Unread if opening.is_plain => {
                self.rule(needs::of_path(self.operation, opening.verb, opening.target), shared, scene)
            }
            Kind::Unread => self.rule(needs::unknown(), shared, scene),
        }
    }

    /// With `is_cut`, the bytes that may go on are queued.
    pub fn read_request(
        &mut self,
        mut data: &[u8],
        is_cut: bool,
        shared: &mut Shared,
        scene: &mut Scene<'_>,
    ) -> Result<(), Ending> {
        while !data.is_empty() {
            if matches!(self.kind, Kind::Unary { has_request: true, .. }) && self.messages.take().is_some() {
                self.rule_on_unreadable(Unreadable("a second message follows it"), shared, scene)?;
            }
            let all = data;
            let Some(messages) = &mut self.messages else {
                self.enqueue(all, is_cut);
                return Ok(());
            };
            if let Kind::Watches(watches) = &mut self.kind
                && messages.is_between_messages()
            {
                watches.request = is_cut.then(Vec::new);
            }
            let message = messages.read(&mut data);
            self.enqueue(&all[..all.len() - data.len()], is_cut);
            match message {
                Some(message) => self.on_message(message, is_cut, shared, scene)?,
                None if shared.held - self.counted + self.size() > MAX_HELD => self.give_up_on_message(),
                None => {}
            }
        }
        Ok(())
    }

    /// The call has waited for its turn, and the policy may have changed meanwhile.
    pub fn take_turn(&mut self, shared: &mut Shared, scene: &mut Scene<'_>) -> Result<(), Ending> {
        let Some(needs) = self.stop_waiting(scene) else { return Ok(()) };
        self.rule_or_check_lease(needs, shared, scene)
    }

    /// The call has waited for its lease's keys.
    pub fn rule_on_revoke(&mut self, check: LeaseCheck, shared: &Shared, scene: &mut Scene<'_>) -> Result<(), Ending> {
        let Some(mut needs) = self.stop_waiting(scene) else { return Ok(()) };
        match check {
            LeaseCheck::Clear => {}
            LeaseCheck::Barred(need) => needs.push(need),
            LeaseCheck::Unknown(problem) => return self.rule_on_unreadable(problem, shared, scene),
            LeaseCheck::Failed(ending) => return Err(ending),
        }
        self.rule(needs, shared, scene)
    }

    /// After a change of policy.
    pub fn check_again(&mut self, shared: &mut Shared, scene: &mut Scene<'_>) -> Result<(), Ending> {
        let judge = shared.scheduler.judge();
        if let Kind::Watches(watches) = &mut self.kind {
            let mut chores = Chores::default();
            let fate = watches.book.check_again(judge, &mut chores);
            return self.follow_book(fate, chores, scene).map(drop);
        }
        if self.is_waiting || !judge.is_enforcing() || judge.allows(self.operation, &self.needs) {
            return Ok(());
        }
        let needs = std::mem::take(&mut self.needs);
        self.rule(needs, shared, scene)
    }

    /// Sends as much of the queue as the verdict and the member's windows allow.
    pub fn send(&mut self, tape: &mut Tape<'_>, shared: &mut Shared) {
        if self.can_queue_cancels()
            && let Kind::Watches(watches) = &mut self.kind
        {
            shared.windows.replace(self.id, 0, watches.cancels.len());
            self.queue.extend(std::mem::take(&mut watches.cancels));
        }
        let mut sent = 0;
        loop {
            let length = (self.sendable() - sent).min(self.room(shared));
            let is_last = self.is_end_due() && sent + length == self.queue.len();
            if length == 0 && !is_last {
                break;
            }
            let flags = if is_last { END_STREAM } else { 0 };
            tape.insert(&Head { length, kind: DATA, flags, stream: self.id }.encode());
            tape.insert(&self.queue[sent..sent + length]);
            shared.windows.spend(self.id, length);
            sent += length;
            if is_last {
                self.end = End::Sent;
            }
        }
        // This also frees the memory of what has been sent.
        self.queue = self.queue[sent..].to_vec();
    }

    /// With `edited`, the bytes were cut out, and what the app gets in their place is appended there.
    pub fn read_reply(
        &mut self,
        mut data: &[u8],
        mut edited: Option<&mut Vec<u8>>,
        shared: &mut Shared,
        scene: &mut Scene<'_>,
    ) -> Result<(), Ending> {
        if self.hides_reply {
            return Err(Ending::denial(ETCDS_DENIAL.to_owned()));
        }
        let hides_keys = self.is_unary() && edited.is_some() && shared.scheduler.judge().is_enforcing();
        while let Some(reader) = self.reply_reader_mut().filter(|reader| !data.is_empty() || reader.has_message()) {
            let output = match reader.read(&mut data, edited.is_some()) {
                Part::Withheld if shared.held > MAX_HELD => return Err(too_many_keys()),
                Part::Withheld => continue,
                Part::Long(_) if hides_keys => return Err(too_many_keys()),
                Part::Long(bytes) => bytes,
                Part::Passing(bytes) => bytes.into(),
                Part::Message { framed, is_withheld } => match self.on_reply(&framed, shared, scene)? {
                    _ if !is_withheld => continue,
                    Some(replacement) => grpc::frame(false, &replacement).into(),
                    None => framed,
                },
            };
            if let Some(edited) = &mut edited {
                edited.extend_from_slice(&output);
            }
        }
        Ok(())
    }

    /// How many of the request's next bytes may go on unjudged. `None` if earlier ones are held.
    pub fn harmless(&self) -> Option<usize> {
        let holds_request = matches!(&self.kind, Kind::Watches(watches) if watches.request.is_some());
        if !self.queue.is_empty() || holds_request {
            return None;
        }
        Some(self.messages.as_ref().map_or(usize::MAX, Messages::harmless))
    }

    pub fn opaque(&self, from: Side) -> usize {
        match from {
            Side::App => self.messages.as_ref().map_or(usize::MAX, Messages::opaque),
            Side::Member => self.reply_reader().map_or(usize::MAX, ReplyReader::opaque),
        }
    }

    pub fn skip(&mut self, from: Side, count: usize) {
        if from == Side::Member {
            if let Some(reader) = self.reply_reader_mut() {
                reader.skip(count);
            }
        } else if let Some(messages) = &mut self.messages {
            messages.skip(count);
        }
    }

    /// Brings the connection's count of held memory up to date.
    pub fn account(&mut self, shared: &mut Shared) {
        let size = self.size();
        shared.held = shared.held - self.counted + size;
        self.counted = size;
    }

    pub fn counted(&self) -> usize {
        self.counted
    }

    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    pub fn note_end(&mut self) {
        if self.end == End::Open {
            self.end = End::Due;
        }
    }

    pub fn note_end_was_sent(&mut self) {
        self.end = End::Sent;
    }

    pub fn request_state(&self) -> RequestState {
        if self.end == End::Open { RequestState::Open } else { RequestState::Ended }
    }

    pub fn is_read(&self) -> bool {
        !matches!(self.kind, Kind::Unread)
    }

    pub fn is_watch(&self) -> bool {
        matches!(self.kind, Kind::Watches(_))
    }

    pub fn is_waiting(&self) -> bool {
        self.is_waiting
    }

    pub fn reads_replies(&self) -> bool {
        self.hides_reply || self.reply_reader().is_some()
    }

    pub fn edits_reply(&self) -> bool {
        match &self.kind {
            Kind::Watches(watches) => watches.book.awaits_reply() || watches.replies.withholds_bytes(),
            _ => self.reads_replies(),
        }
    }

    pub fn has_cancels(&self) -> bool {
        matches!(&self.kind, Kind::Watches(watches) if !watches.cancels.is_empty())
    }

    /// Whether something waits only for the member's window, or for a gap between the app's frames or messages.
    pub fn has_unsent(&self) -> bool {
        self.sendable() > 0 || self.is_end_due() || self.has_cancels()
    }

    pub fn can_send(&self, shared: &Shared) -> bool {
        let only_end_is_left = self.is_end_due() && self.queue.is_empty();
        only_end_is_left || self.can_queue_cancels() || self.sendable().min(self.room(shared)) > 0
    }

    fn on_message(
        &mut self,
        message: Message,
        is_cut: bool,
        shared: &mut Shared,
        scene: &mut Scene<'_>,
    ) -> Result<(), Ending> {
        let mut request = message.request;
        let key_bytes = request.as_ref().map_or(0, |request| request.needs.iter().map(Need::size).sum());
        // Other calls' keys must not stop a lease's renewals.
        let has_keys = self.operation.method().is_some_and(Method::has_keys);
        if has_keys && key_bytes > 0 && shared.held - self.counted + self.size() + key_bytes > MAX_HELD {
            request = Err(TOO_MUCH);
        }
        if let Kind::Unary { has_request, .. } = &mut self.kind {
            *has_request = true;
        }
        match (&self.kind, request) {
            (Kind::Watches(_), request) => self.on_watch_request(request, shared, scene),
            (_, Err(problem)) => self.rule_on_unreadable(problem, shared, scene),
            (Kind::Renewals | Kind::Unread, Ok(_)) => Ok(()),
            (Kind::Unary { .. }, Ok(request)) => {
                self.key_bytes = key_bytes;
                let needs = self.take_unary_request(request, shared);
                if is_cut {
                    self.apply_for_turn(needs, message.length, shared, scene)
                } else if self.revoke.is_some() && shared.scheduler.judge().checks_revokes() {
                    self.rule_on_unreadable(HALF_SENT, shared, scene)
                } else {
                    self.rule(needs, shared, scene)
                }
            }
        }
    }

    /// Returns the needs that the call is judged by.
    fn take_unary_request(&mut self, request: Request, shared: &Shared) -> Vec<Need> {
        if let (Some(revoke), Some(lease)) = (&mut self.revoke, request.revokes) {
            revoke.lease = lease;
        }
        let judge = shared.scheduler.judge();
        let is_probe = needs::is_health_probe(self.operation.method(), &request.needs);
        if !is_probe || judge.allows(self.operation, &request.needs) {
            return request.needs;
        }
        if judge.is_enforcing() {
            if !shared.is_editing {
                return request.needs;
            }
            self.hides_reply = true;
        }
        Vec::new()
    }

    fn on_watch_request(
        &mut self,
        request: Result<Request, Unreadable>,
        shared: &mut Shared,
        scene: &mut Scene<'_>,
    ) -> Result<(), Ending> {
        let Kind::Watches(watches) = &mut self.kind else { return Ok(()) };
        let mut chores = Chores::default();
        let fate = watches.book.request(request, shared.scheduler.judge(), &mut chores);
        match (watches.request.take(), self.follow_book(fate, chores, scene)?) {
            (Some(_), Some(replacement)) => self.queue.extend(grpc::frame(false, &replacement)),
            (Some(original), None) => self.queue.extend(original),
            (None, Some(_)) => {
                return Err(Ending::denial("etcd-sidecar: the policy denies a watch that was half sent".to_owned()));
            }
            (None, None) => {}
        }
        Ok(())
    }

    /// Returns what replaces a short reply, if anything does.
    fn on_reply(
        &mut self,
        framed: &[u8],
        shared: &mut Shared,
        scene: &mut Scene<'_>,
    ) -> Result<Option<Vec<u8>>, Ending> {
        let judge = shared.scheduler.judge();
        match &mut self.kind {
            Kind::Watches(watches) => {
                let Some(content) = replies::content(framed, MAX_WATCH_NOTICE) else { return Ok(None) };
                let mut chores = Chores::default();
                let fate = watches.book.reply(&WatchStart::of(&content), judge, &mut chores);
                self.follow_book(fate, chores, scene)
            }
            _ if judge.is_enforcing() => {
                let content = replies::content(framed, MAX_LEASE_REPLY).ok_or_else(too_many_keys)?;
                replies::without_hidden_keys(&content, judge).map(Some).ok_or_else(too_many_keys)
            }
            _ => Ok(None),
        }
    }

    /// Does what the watch book asks. Returns the message's replacement, if it has one.
    fn follow_book(&mut self, fate: Fate, chores: Chores, scene: &mut Scene<'_>) -> Result<Option<Vec<u8>>, Ending> {
        for access in chores.verdicts {
            scene.report.fact(Fact::WatchJudged(self.operation, access.into()));
        }
        if let Kind::Watches(watches) = &mut self.kind {
            for cancel in chores.cancels {
                if self.end != End::Open {
                    let message =
                        "etcd-sidecar: the policy denies a watch on this stream, which takes no more requests";
                    return Err(Ending::denial(message.to_owned()));
                }
                watches.cancels.extend(grpc::frame(false, &cancel));
            }
        }
        match fate {
            Fate::Pass => Ok(None),
            Fate::Replace(replacement) => Ok(Some(replacement)),
            Fate::EndStream(message) => Err(Ending::denial(message)),
        }
    }

    /// Judges the call, or makes it wait first if the policy allows it and has limits.
    fn apply_for_turn(
        &mut self,
        needs: Vec<Need>,
        size: usize,
        shared: &mut Shared,
        scene: &mut Scene<'_>,
    ) -> Result<(), Ending> {
        let operation = self.operation;
        if !shared.scheduler.limits(operation) || !shared.scheduler.judge().allows(operation, &needs) {
            return self.rule_or_check_lease(needs, shared, scene);
        }
        let applicant = Applicant { stream: self.id, operation, size, timeout: self.timeout };
        let turn = shared.scheduler.ask_for_turn(applicant);
        if turn == Poll::Ready(Ok(())) {
            return self.rule_or_check_lease(needs, shared, scene);
        }
        if let Some(call) = scene.calls.get(self.id) {
            // The access log has a line also for a call that is given up while it waits.
            call.hold(Access { operations: needs.clone(), verdict: Verdict::Allowed }, scene.report.now);
        }
        if let Poll::Ready(refused) = turn {
            return refused;
        }
        if let Err(ending) = shared.check_room_to_wait() {
            shared.scheduler.forget(self.id);
            return Err(ending);
        }
        self.is_waiting = true;
        self.needs = needs;
        Ok(())
    }

    /// A lease is looked up after the call's turn has come, so that its keys have the least time to change.
    fn rule_or_check_lease(
        &mut self,
        needs: Vec<Need>,
        shared: &mut Shared,
        scene: &mut Scene<'_>,
    ) -> Result<(), Ending> {
        let Some(revoke) = self.revoke.take() else { return self.rule(needs, shared, scene) };
        let judge = shared.scheduler.judge();
        if !judge.checks_revokes() || !judge.allows(self.operation, &needs) {
            return self.rule(needs, shared, scene);
        }
        if let Some(call) = scene.calls.get(self.id) {
            call.hold(Access { operations: needs.clone(), verdict: Verdict::Allowed }, scene.report.now);
        }
        if shared.is_going_away {
            return Err(Ending::Unprocessed);
        }
        shared.scheduler.check_lease(self.id, revoke.lease, revoke.metadata);
        self.is_waiting = true;
        self.needs = needs;
        Ok(())
    }

    /// Returns the call's needs, unless it was not waiting.
    fn stop_waiting(&mut self, scene: &mut Scene<'_>) -> Option<Vec<Need>> {
        if !std::mem::take(&mut self.is_waiting) {
            return None;
        }
        if let Some(call) = scene.calls.get(self.id) {
            call.resume(scene.report.now);
        }
        Some(std::mem::take(&mut self.needs))
    }

    fn rule(&mut self, needs: Vec<Need>, shared: &Shared, scene: &mut Scene<'_>) -> Result<(), Ending> {
        let ruling = shared.scheduler.judge().rule(self.operation, &needs);
        if self.operation.is_long_lived() || !self.is_read() {
            self.needs.clone_from(&needs);
        }
        if let Some(call) = scene.calls.get(self.id) {
            call.judged(Access { operations: needs, verdict: ruling.verdict() }, scene.report);
        }
        match ruling {
            Ruling::Denied(message) => Err(Ending::denial(message)),
            Ruling::Allowed | Ruling::WouldDeny => Ok(()),
        }
    }

    fn rule_on_unreadable(
        &mut self,
        problem: Unreadable,
        shared: &Shared,
        scene: &mut Scene<'_>,
    ) -> Result<(), Ending> {
        match self.rule(needs::unknown(), shared, scene) {
            Err(Ending::Status { code, message }) => {
                Err(Ending::Status { code, message: format!("{message}: {problem}") })
            }
            ruled => ruled,
        }
    }

    fn enqueue(&mut self, bytes: &[u8], is_cut: bool) {
        if let Kind::Watches(watches) = &mut self.kind
            && let Some(request) = &mut watches.request
        {
            request.extend_from_slice(bytes);
        } else if is_cut {
            self.queue.extend_from_slice(bytes);
        }
    }

    /// The message goes on unread, and is denied at its last byte.
    fn give_up_on_message(&mut self) {
        if !self.operation.method().is_some_and(Method::has_keys) {
            return;
        }
        if let Some(messages) = &mut self.messages {
            messages.give_up(TOO_MUCH);
        }
        if let Kind::Watches(watches) = &mut self.kind {
            self.queue.extend(watches.request.take().unwrap_or_default());
        }
    }

    /// A waiting call keeps its last byte, and a waiting Watch stream all its requests.
    fn sendable(&self) -> usize {
        match (self.is_waiting, self.is_watch()) {
            (false, _) => self.queue.len(),
            (true, false) => self.queue.len().saturating_sub(1),
            (true, true) => 0,
        }
    }

    fn room(&self, shared: &Shared) -> usize {
        if shared.windows.is_short(self.id) { shared.windows.room(self.id) } else { SAFE_PAYLOAD }
    }

    fn is_end_due(&self) -> bool {
        self.end == End::Due && !self.is_waiting
    }

    /// Whether there are cancels, and the member is not in the middle of one of the app's requests.
    fn can_queue_cancels(&self) -> bool {
        let Kind::Watches(watches) = &self.kind else { return false };
        let is_between = watches.request.is_some() || self.messages.as_ref().is_some_and(Messages::is_between_messages);
        !watches.cancels.is_empty() && is_between && self.end != End::Sent
    }

    fn is_unary(&self) -> bool {
        matches!(self.kind, Kind::Unary { .. })
    }

    fn reply_reader(&self) -> Option<&ReplyReader> {
        match &self.kind {
            Kind::Unary { replies, .. } => replies.as_deref(),
            Kind::Watches(watches) => Some(&watches.replies),
            Kind::Renewals | Kind::Unread => None,
        }
    }

    fn reply_reader_mut(&mut self) -> Option<&mut ReplyReader> {
        match &mut self.kind {
            Kind::Unary { replies, .. } => replies.as_deref_mut(),
            Kind::Watches(watches) => Some(&mut watches.replies),
            Kind::Renewals | Kind::Unread => None,
        }
    }

    fn size(&self) -> usize {
        let of_watches = match &self.kind {
            Kind::Watches(watches) => watches.book.size() + watches.request.as_ref().map_or(0, Vec::len),
            _ => 0,
        };
        let of_readers =
            self.messages.as_ref().map_or(0, Messages::size) + self.reply_reader().map_or(0, ReplyReader::size);
        self.key_bytes + self.queue.len() + of_watches + of_readers
    }
}

pub fn too_many_keys() -> Ending {
    let message = "etcd-sidecar: the policy cannot be applied to the lease's keys, since they take more than 4 MiB";
    Ending::Status { code: Code::RESOURCE_EXHAUSTED, message: message.to_owned() }
}
