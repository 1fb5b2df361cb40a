//! Judges the gRPC calls of a relayed HTTP/2 connection, without ending HTTP/2. It has no sockets and no clock.
//!
//! gRPC never acts on half a message. So the gate lets a request pass as it reads it, and needs a verdict only before
//! the last byte. To deny the call it drops that byte and resets the stream, and to delay the call it keeps the byte.
//!
//! Until a policy is enforced, the gate only reads. From then on it is *editing*: the observer cuts out each frame that
//! may end a message, and the gate sends on what it allows.

mod judge;
mod messages;
mod replies;
mod stream;
mod watch_book;

use std::collections::BTreeMap;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

pub use judge::{Applicant, Judge, LeaseCheck, Metadata, Ruling, Scheduler, Update, WatchCount, WatchPlace};
pub use replies::without_hidden_keys;
pub use stream::{Opening, too_many_keys};
pub use watch_book::{Chores, Fate, WatchBook};

use super::http2::frame::{END_STREAM, Head, SAFE_PAYLOAD};
use super::http2::{CONNECTION, Calls, Endings, RequestState, Windows};
use super::{Code, Ending, Malformed, Report, Side, Tape};
use stream::Stream;

/// The limit on the memory that one connection's keys and held messages take.
const MAX_HELD: usize = 16 * 1024 * 1024;
/// How many of the member's streams waiting calls leave free, so that a lease can always be renewed.
const RESERVED_STREAMS: usize = 8;
/// An app could keep a denied watch alive by never finishing a frame, so its cancellation may wait only this long.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(5);
/// A large frame is split, so that only this much of it is cut out at each end of a message.
const EDGE: usize = 2048;

const TOO_LATE: Malformed = Malformed("the policy denies a call whose last bytes were already on their way");

pub struct Gate {
    streams: BTreeMap<u32, Stream>,
    shared: Shared,
    /// The streams that have something to send.
    unsent: Vec<u32>,
    /// When a new policy last had watches cancelled, until those requests have been sent.
    cancelling_since: Option<Instant>,
}

/// What all streams of the connection use.
struct Shared {
    scheduler: Box<dyn Scheduler>,
    /// The member's.
    windows: Windows,
    is_editing: bool,
    held: usize,
    open_streams: usize,
    stream_limit: usize,
    /// Set once the member has sent GOAWAY.
    is_going_away: bool,
}

/// The parts of the observer that the gate acts on.
pub struct Scene<'a> {
    pub calls: &'a mut Calls,
    pub endings: &'a mut Endings,
    pub report: &'a mut Report,
}

/// What becomes of a DATA frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Passage {
    Forward,
    Cut,
    /// Make two frames of it, the first of this length, and ask again.
    Split(usize),
}

/// A piece of a DATA frame that has been cut out.
pub struct Slice<'a> {
    pub stream: u32,
    pub data: &'a [u8],
    /// What it took of the sender's windows, padding included.
    pub cost: usize,
    pub ends_stream: bool,
}

impl Gate {
    pub fn new(scheduler: Box<dyn Scheduler>) -> Self {
        let shared = Shared {
            is_editing: scheduler.judge().is_enforcing(),
            scheduler,
            windows: Windows::default(),
            held: 0,
            open_streams: 0,
            stream_limit: usize::MAX,
            is_going_away: false,
        };
        Self { streams: BTreeMap::new(), shared, unsent: Vec::new(), cancelling_since: None }
    }

    /// Once true it stays so, since bytes may be held back whatever the next policy says.
    pub fn is_editing(&self) -> bool {
        self.shared.is_editing
    }

    pub fn is_open(&self, stream: u32) -> bool {
        self.streams.contains_key(&stream)
    }

    /// The member's windows.
    pub fn windows(&mut self) -> &mut Windows {
        &mut self.shared.windows
    }

    pub fn has_output(&self, from: Side) -> bool {
        match from {
            Side::App => {
                let can_send = |id: &u32| self.streams.get(id).is_some_and(|stream| stream.can_send(&self.shared));
                self.unsent.iter().any(can_send)
            }
            Side::Member => !self.shared.windows.updates.is_empty(),
        }
    }

    /// Whether a watch that a new policy denies has gone on for too long.
    pub fn is_overdue(&self, now: Instant) -> bool {
        self.cancelling_since.is_some_and(|since| now >= since + CANCEL_TIMEOUT)
    }

    pub fn is_cancelling(&self) -> bool {
        self.cancelling_since.is_some()
    }

    /// Takes a new call's headers. Returns false if the member must not get them.
    pub fn open(&mut self, opening: &Opening<'_>, scene: &mut Scene<'_>) -> Result<bool, Malformed> {
        let id = opening.stream;
        let mut stream = Stream::new(opening);
        self.shared.open_streams = self.streams.len() + 1;
        let judged = stream.judge_headers(opening, &mut self.shared, scene);
        let request = stream.request_state();
        match judged {
            // Such a request may be whole with its headers alone.
            Err(_) if !stream.is_read() && !opening.is_cut => return Err(TOO_LATE),
            Err(ending) if !stream.is_read() => {
                scene.endings.end_unsent(id, ending, request);
                return Ok(false);
            }
            Err(ending) => scene.endings.end(id, ending, request),
            Ok(()) => {
                if stream.is_watch() && self.shared.scheduler.judge().has_policy() {
                    self.shared.windows.follow(id);
                }
                self.streams.insert(id, stream);
            }
        }
        Ok(true)
    }

    /// Whether the replies on this stream may have to be changed.
    pub fn may_edit_replies(&self, stream: u32) -> bool {
        self.shared.scheduler.judge().has_policy() && self.streams.get(&stream).is_some_and(Stream::reads_replies)
    }

    /// Decides on a DATA frame of the app's, by its head.
    pub fn admit_request(&mut self, head: Head) -> Result<Passage, Malformed> {
        let mut stream = self.streams.get_mut(&head.stream);
        if !head.is_plain_data() && head.length > SAFE_PAYLOAD {
            return Err(Malformed("a padded HTTP/2 frame is larger than 16 KiB"));
        }
        if self.shared.is_editing {
            let harmless = stream.as_ref().and_then(|stream| stream.harmless());
            let is_harmless = harmless.is_some_and(|harmless| head.length <= harmless);
            if !is_harmless || !head.is_plain_data() || self.shared.windows.is_overrun_by(head) {
                return Ok(match harmless {
                    _ if head.length <= SAFE_PAYLOAD => Passage::Cut,
                    Some(harmless @ EDGE..) if harmless < head.length => Passage::Split(harmless),
                    _ => Passage::Split(EDGE),
                });
            }
        }
        self.shared.windows.spend(head.stream, head.length);
        if let Some(stream) = &mut stream
            && head.has(END_STREAM)
        {
            stream.note_end_was_sent();
        }
        Ok(Passage::Forward)
    }

    /// Reads bytes of a request that are being forwarded.
    pub fn see_request(&mut self, id: u32, data: &[u8], scene: &mut Scene<'_>) -> Result<(), Malformed> {
        let Some(stream) = self.streams.get_mut(&id) else { return Ok(()) };
        let read = stream.read_request(data, false, &mut self.shared, scene);
        stream.account(&mut self.shared);
        read.map_err(|_| TOO_LATE)
    }

    /// Reads bytes of a request that have been cut out, and sends on those that may go.
    pub fn take_request(
        &mut self,
        slice: &Slice<'_>,
        tape: &mut Tape<'_>,
        scene: &mut Scene<'_>,
    ) -> Result<(), Malformed> {
        let id = slice.stream;
        let Some(stream) = self.streams.get_mut(&id) else {
            self.shared.windows.give_back(CONNECTION, slice.cost);
            return Ok(());
        };
        let queued = stream.queued();
        let read = stream.read_request(slice.data, true, &mut self.shared, scene);
        self.shared.windows.replace(id, slice.cost, stream.queued() - queued);
        if slice.ends_stream {
            stream.note_end();
        }
        if read.is_ok() {
            stream.send(tape, &mut self.shared);
        }
        self.conclude(id, read, scene);
        // Only an app that ignores flow control can get here.
        if self.shared.held > 2 * MAX_HELD {
            return Err(Malformed("the app sends more than the member's window allows"));
        }
        Ok(())
    }

    /// Sends what has been waiting. Call it between two frames of the app's.
    pub fn send_waiting(&mut self, tape: &mut Tape<'_>) {
        self.unsent.retain(|id| {
            let Some(stream) = self.streams.get_mut(id) else { return false };
            stream.send(tape, &mut self.shared);
            stream.account(&mut self.shared);
            stream.has_unsent()
        });
        if self.unsent.is_empty() {
            self.cancelling_since = None;
        }
    }

    /// Whether the member's next DATA frame on this stream must be cut out, for [`Self::read_reply`].
    pub fn edits_reply(&self, stream: u32) -> bool {
        self.shared.is_editing && self.streams.get(&stream).is_some_and(Stream::edits_reply)
    }

    /// Reads bytes of a reply. If they were cut out, it returns what the app gets in their place.
    pub fn read_reply(&mut self, id: u32, data: &[u8], is_cut: bool, scene: &mut Scene<'_>) -> Option<Vec<u8>> {
        let stream = self.streams.get_mut(&id).filter(|stream| stream.reads_replies())?;
        let mut edited = is_cut.then(Vec::new);
        let read = stream.read_reply(data, edited.as_mut(), &mut self.shared, scene);
        self.conclude(id, read, scene);
        edited
    }

    /// The member has begun its reply.
    pub fn answered(&mut self, stream: u32) {
        if self.streams.get(&stream).is_some_and(|stream| !stream.is_waiting()) {
            self.shared.scheduler.forget(stream);
        }
    }

    /// The stream has been ended or reset.
    pub fn close(&mut self, id: u32) {
        let Some(stream) = self.streams.remove(&id) else { return };
        self.shared.open_streams = self.streams.len();
        self.shared.held -= stream.counted();
        self.shared.scheduler.forget(id);
        self.shared.windows.forget(id);
        self.shared.windows.give_back(CONNECTION, stream.queued());
    }

    /// Ends a stream in the sidecar's own name.
    pub fn refuse(&mut self, id: u32, ending: Ending, endings: &mut Endings) {
        let request = self.streams.get(&id).map_or(RequestState::Ended, Stream::request_state);
        endings.end(id, ending, request);
        self.close(id);
    }

    pub fn set_stream_limit(&mut self, limit: u32) {
        self.shared.stream_limit = limit as usize;
    }

    /// The member is shutting down, and may not last until a waiting call has its turn. The client sends such calls
    /// again, since the member has had none of them whole.
    pub fn member_goes_away(&mut self, last_stream: u32, endings: &mut Endings) {
        self.shared.is_going_away = true;
        for id in self.ids() {
            if id > last_stream {
                self.close(id);
            } else if self.streams[&id].is_waiting() {
                self.refuse(id, Ending::Unprocessed, endings);
            }
        }
    }

    /// The member is about to answer or reset a stream. If that call still waits, the member is giving up on it, as etcd
    /// does when it shuts down. It is then refused as unprocessed, and this returns true.
    pub fn refuse_if_waiting(&mut self, id: u32, endings: &mut Endings) -> bool {
        let is_waiting = self.streams.get(&id).is_some_and(|stream| stream.is_waiting() && !stream.is_watch());
        if is_waiting {
            self.refuse(id, Ending::Unprocessed, endings);
        }
        is_waiting
    }

    pub fn poll_update(&mut self, cx: &mut Context<'_>) -> Poll<Update> {
        self.shared.scheduler.poll_update(cx)
    }

    pub fn apply(&mut self, update: Update, scene: &mut Scene<'_>) {
        match update {
            Update::Turn(id, turn) => {
                let Some(stream) = self.streams.get_mut(&id) else { return };
                let taken = turn.and_then(|()| stream.take_turn(&mut self.shared, scene));
                self.conclude(id, taken, scene);
            }
            Update::Lease(id, check) => {
                let Some(stream) = self.streams.get_mut(&id) else { return };
                let ruled = stream.rule_on_revoke(check, &self.shared, scene);
                self.conclude(id, ruled, scene);
            }
            Update::PolicyChanged => {
                self.shared.is_editing |= self.shared.scheduler.judge().is_enforcing();
                for id in self.ids() {
                    let Some(stream) = self.streams.get_mut(&id) else { continue };
                    let checked = stream.check_again(&mut self.shared, scene);
                    self.conclude(id, checked, scene);
                }
            }
        }
    }

    /// How many of a stream's next bytes need not be seen.
    pub fn opaque(&self, stream: u32, from: Side) -> usize {
        self.streams.get(&stream).map_or(usize::MAX, |stream| stream.opaque(from))
    }

    pub fn skip(&mut self, stream: u32, from: Side, count: usize) {
        if let Some(stream) = self.streams.get_mut(&stream) {
            stream.skip(from, count);
        }
    }

    /// Follows up on what a stream has just done.
    fn conclude(&mut self, id: u32, outcome: Result<(), Ending>, scene: &mut Scene<'_>) {
        if let Err(ending) = outcome {
            return self.refuse(id, ending, scene.endings);
        }
        let Some(stream) = self.streams.get_mut(&id) else { return };
        stream.account(&mut self.shared);
        if stream.has_unsent() && !self.unsent.contains(&id) {
            self.unsent.push(id);
        }
        if stream.has_cancels() {
            self.cancelling_since.get_or_insert(scene.report.now);
        }
    }

    fn ids(&self) -> Vec<u32> {
        self.streams.keys().copied().collect()
    }
}

impl Shared {
    /// Whether one more call may wait. If not, this is how it ends.
    fn check_room_to_wait(&self) -> Result<(), Ending> {
        if self.is_going_away {
            return Err(Ending::Unprocessed);
        }
        if self.open_streams + RESERVED_STREAMS > self.stream_limit {
            let message = "etcd-sidecar: too many calls on this connection are waiting for the policy's limits";
            return Err(Ending::Status { code: Code::RESOURCE_EXHAUSTED, message: message.to_owned() });
        }
        Ok(())
    }
}
