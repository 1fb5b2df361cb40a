//! When a relay ends, and why. It has no socket and no clock: it is told what happened, and when.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use super::liveness::PathState;
use crate::protocol::{Malformed, Side, Sides};
use crate::telemetry::Failure;
use crate::tls::Fault;

/// A member that closes silently within this time is taken to have rejected the client certificate.
const HANDSHAKE_WINDOW: Duration = Duration::from_secs(2);
/// How long replies may still come after the app has closed, or the member's socket has failed.
const GRACE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub enum CloseReason {
    Closed,
    /// The next request belongs to another upstream. These bytes are what has come of it.
    Diverted(Vec<u8>),
    /// The member closed right after the handshake, and sent neither data nor an alert.
    ClosedAfterHandshake,
    /// Closed between calls, because a TLS key that cannot be updated is near its usage limit.
    KeyNearLimit,
    /// The key reached that limit while calls were in flight.
    KeyExhausted,
    Failed(Side, Fault),
    Malformed(Malformed),
    /// The gateway could not connect to the member, or the member refused its TLS.
    Unreachable(Box<Failure>),
    /// By [`super::DataPath::abort`].
    Aborted,
}

/// How far one direction has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    #[default]
    Open,
    /// The sender has closed, and the observer may still hold bytes.
    Draining,
    /// The close is being passed on to the receiver.
    Closing,
    Done,
}

#[derive(Default)]
pub struct Lifecycle {
    /// By sender.
    stages: Sides<Stage>,
    /// When the sidecar's handshake with the member ended, until the member's first byte.
    unanswered_since: Option<Instant>,
    first_closed: Option<(Side, Instant)>,
    /// The member's socket has failed. Reading goes on, because its alert or last reply may wait.
    member_fault: Option<(Fault, Instant)>,
}

/// What is left to do after a tick.
#[derive(Debug, PartialEq, Eq)]
pub struct Tick {
    pub again: bool,
    /// The app closed over a second ago. Count its open calls now, since a hung member would never end them.
    pub abandon_calls: bool,
}

impl Lifecycle {
    pub fn after_handshake(now: Instant) -> Self {
        Self { unanswered_since: Some(now), ..Self::default() }
    }

    pub fn stage(&self, from: Side) -> Stage {
        self.stages[from]
    }

    pub fn first_closed(&self) -> Option<(Side, Instant)> {
        self.first_closed
    }

    pub fn member_answered(&mut self) {
        self.unanswered_since = None;
    }

    pub fn sender_closed(&mut self, from: Side, now: Instant) -> Result<(), CloseReason> {
        if from == Side::Member {
            if self.is_just_after_handshake(now) {
                return Err(CloseReason::ClosedAfterHandshake);
            }
            if let Some((fault, _)) = self.member_fault.take() {
                return Err(CloseReason::Failed(from, fault));
            }
        }
        self.stages[from] = Stage::Draining;
        self.first_closed.get_or_insert((from, now));
        Ok(())
    }

    /// All that `from` sent has been passed on.
    pub fn drained(&mut self, from: Side) {
        self.stages[from] = Stage::Closing;
    }

    /// The other side has been told that `from` closed.
    pub fn close_passed_on(&mut self, from: Side) -> Result<(), CloseReason> {
        self.stages[from] = Stage::Done;
        if self.stages[from.other()] == Stage::Done { Err(CloseReason::Closed) } else { Ok(()) }
    }

    pub fn read_failed(&self, from: Side, fault: Fault, now: Instant) -> CloseReason {
        match fault {
            Fault::Io(_) if from == Side::Member && self.is_just_after_handshake(now) => {
                CloseReason::ClosedAfterHandshake
            }
            _ => CloseReason::Failed(from, fault),
        }
    }

    pub fn write_failed(&mut self, to: Side, fault: Fault, now: Instant) -> Result<(), CloseReason> {
        match (to, fault) {
            // Everything that this end sent has been passed on, and a reset could discard it.
            (_, Fault::Io(_)) if self.stages[to] == Stage::Done && self.member_fault.is_none() => {
                Err(CloseReason::Closed)
            }
            (Side::Member, fault @ (Fault::Io(_) | Fault::Tls(_))) => {
                self.stages.app = Stage::Done;
                self.member_fault.get_or_insert((fault, now));
                Ok(())
            }
            (_, fault) => Err(CloseReason::Failed(to, fault)),
        }
    }

    /// `errors` holds each socket's SO_ERROR, the only sign of a reset while that socket is not being read.
    pub fn tick(
        &mut self,
        path_state: PathState,
        errors: Sides<Option<io::Error>>,
        now: Instant,
    ) -> Result<Tick, CloseReason> {
        // Stop waiting for the member's last bytes: the app may be blocked in a write, and never read them.
        if let Some((fault, _)) = self.member_fault.take_if(|(_, at)| now >= *at + GRACE) {
            return Err(CloseReason::Failed(Side::Member, fault));
        }
        if path_state == PathState::Dead {
            return Err(CloseReason::Failed(Side::Member, Fault::Io(ErrorKind::TimedOut.into())));
        }
        if let Some(error) = errors.app {
            self.write_failed(Side::App, error.into(), now)?;
        }
        // EPIPE follows a FIN: that member has said all it had to, and a slow app must still get it.
        let is_over = self.stages.member == Stage::Done;
        if let Some(error) = errors.member.filter(|error| is_over || error.kind() != ErrorKind::BrokenPipe) {
            self.write_failed(Side::Member, error.into(), now)?;
        }
        Ok(Tick {
            again: path_state == PathState::InDoubt || self.first_closed.is_some() || self.member_fault.is_some(),
            abandon_calls: self.first_closed.is_some_and(|(side, at)| side == Side::App && now >= at + GRACE),
        })
    }

    /// Records which side is to blame for the calls that are still open.
    pub fn end(&mut self, reason: &CloseReason, now: Instant) {
        let gone = if matches!(reason, CloseReason::Failed(Side::App, _)) { Side::App } else { Side::Member };
        self.first_closed.get_or_insert((gone, now));
    }

    fn is_just_after_handshake(&self, now: Instant) -> bool {
        self.first_closed.is_none() && self.unanswered_since.is_some_and(|since| now < since + HANDSHAKE_WINDOW)
    }
}

#[cfg(test)]
mod tests {
    use CloseReason::{Closed, ClosedAfterHandshake, Failed};
    use Side::{App, Member};

    use super::*;

    fn reset() -> Fault {
        Fault::Io(ErrorKind::ConnectionReset.into())
    }

    fn error_on(side: Side, kind: ErrorKind) -> Sides<Option<io::Error>> {
        let mut errors = Sides::default();
        errors[side] = Some(kind.into());
        errors
    }

    fn close(life: &mut Lifecycle, from: Side, now: Instant) -> Result<(), CloseReason> {
        life.sender_closed(from, now)?;
        life.drained(from);
        life.close_passed_on(from)
    }

    #[test]
    fn a_connection_outlives_a_half_close_by_either_side() {
        for first in Side::BOTH {
            let (mut life, now) = (Lifecycle::default(), Instant::now());
            close(&mut life, first, now).unwrap();
            let tick = life.tick(PathState::Alive, Sides::default(), now + GRACE * 3600).unwrap();
            assert_eq!(tick, Tick { again: true, abandon_calls: first == App });
            assert!(matches!(close(&mut life, first.other(), now), Err(Closed)));
            assert_eq!(life.first_closed(), Some((first, now)));
        }
    }

    #[test]
    fn only_a_quick_and_silent_close_is_put_down_to_the_handshake() {
        let now = Instant::now();
        let fresh = || Lifecycle::after_handshake(now);
        assert!(matches!(fresh().sender_closed(Member, now), Err(ClosedAfterHandshake)));
        assert!(matches!(fresh().read_failed(Member, reset(), now), ClosedAfterHandshake));
        assert!(matches!(fresh().read_failed(App, reset(), now), Failed(App, _)));
        fresh().sender_closed(Member, now + HANDSHAKE_WINDOW).unwrap();
        Lifecycle::default().sender_closed(Member, now).unwrap();

        let (mut answered, mut left_by_app) = (fresh(), fresh());
        answered.member_answered();
        answered.sender_closed(Member, now).unwrap();
        left_by_app.sender_closed(App, now).unwrap();
        left_by_app.sender_closed(Member, now).unwrap();
    }

    #[test]
    fn after_a_failed_write_the_members_last_words_are_awaited_for_a_moment() {
        let (mut life, now) = (Lifecycle::default(), Instant::now());
        life.write_failed(Member, reset(), now).unwrap();
        assert!(life.tick(PathState::Alive, Sides::default(), now + GRACE / 2).unwrap().again);
        assert!(matches!(life.tick(PathState::Alive, Sides::default(), now + GRACE), Err(Failed(Member, _))));
    }

    #[test]
    fn a_reset_that_a_tick_took_is_not_mistaken_for_a_close() {
        let (mut life, now) = (Lifecycle::default(), Instant::now());
        life.tick(PathState::Alive, error_on(Member, ErrorKind::ConnectionReset), now).unwrap();
        assert!(matches!(life.sender_closed(Member, now), Err(Failed(Member, _))));
    }

    #[test]
    fn an_app_that_resets_while_it_is_not_being_read_ends_the_connection() {
        let (mut life, now) = (Lifecycle::default(), Instant::now());
        let reason = life.tick(PathState::InDoubt, error_on(App, ErrorKind::ConnectionReset), now).unwrap_err();
        life.end(&reason, now);
        assert!(matches!(reason, Failed(App, _)));
        assert_eq!(life.first_closed(), Some((App, now)));
    }

    #[test]
    fn a_member_that_has_closed_in_full_is_still_read_to_its_end() {
        let (mut life, now) = (Lifecycle::default(), Instant::now());
        life.tick(PathState::Alive, error_on(Member, ErrorKind::BrokenPipe), now).unwrap();
        life.tick(PathState::Alive, Sides::default(), now + GRACE * 60).unwrap();
        close(&mut life, Member, now).unwrap();
        assert!(matches!(life.write_failed(Member, reset(), now), Err(Closed)));
    }

    #[test]
    fn ticking_stops_with_the_doubt_and_a_dead_path_ends_the_connection() {
        let tick = |path_state| Lifecycle::default().tick(path_state, Sides::default(), Instant::now());
        assert!(!tick(PathState::Alive).unwrap().again && tick(PathState::InDoubt).unwrap().again);
        assert!(
            matches!(tick(PathState::Dead), Err(Failed(Member, Fault::Io(error))) if error.kind() == ErrorKind::TimedOut)
        );
    }
}
