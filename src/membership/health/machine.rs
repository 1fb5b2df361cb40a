//! The verdict on one member, and what to check next. It has no sockets and no clock.
//!
//! A member is avoided only if it fails a read between two reads that another member passes. So one slow query, an
//! election, a lost quorum or a cluster that is slow all over condemns nobody.

use std::time::{Duration, Instant};

use crate::telemetry::Sickness;

/// A member that answers this fast is left alone, and the others are not asked.
const GLANCE: Duration = Duration::from_millis(100);
/// The least time that a member gets to answer, once another has.
const MIN_GRACE: Duration = Duration::from_millis(400);
/// It also gets this many times as long as the other took, and as it usually takes.
const SLOWER_BY: u32 = 4;
const MIN_PAUSE: Duration = Duration::from_millis(125);
const MAX_PAUSE: Duration = Duration::from_secs(4);
/// After a false alarm. A real fault may follow, so the next check cannot wait long.
const MAX_PAUSE_WHEN_WELL: Duration = Duration::from_secs(1);
/// After this long without a check, the pauses start short again.
const CALM: Duration = Duration::from_secs(5);

/// A linearizable read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    /// On the member, which has this long to answer.
    Own(Duration),
    Others,
}

/// What came of a read on the member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    Served,
    NoLeader,
    TimedOut,
    /// Not even its kernel answers.
    HostSilent,
    /// It says nothing about the member's health. A member that is down refuses connections, which clients cope with.
    Unclear,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    /// Set while the member is avoided.
    pub sickness: Option<Sickness>,
    /// Its host is silent, while another member serves.
    pub is_unreachable: bool,
}

#[derive(Clone, Copy)]
enum Stage {
    Resting,
    Glance,
    /// The member has failed a glance. Can any other do better?
    Baseline(Reply),
    /// Another member serves, and this one must too, by this time.
    Trial(Instant),
    /// It has not. Does another still serve?
    Witness(Reply),
}

pub struct Health {
    verdict: Verdict,
    /// When the member was last condemned after being in use.
    condemned: Instant,
    has_leader: Option<bool>,
    stage: Stage,
    /// The next check comes no sooner.
    due: Instant,
    pause: Duration,
    usual_latency: Duration,
    /// How long the member was given for the read that the witness is compared with.
    allowance: Duration,
}

impl Health {
    pub fn new(now: Instant) -> Self {
        Self {
            verdict: Verdict::default(),
            condemned: now,
            has_leader: None,
            stage: Stage::Resting,
            due: now,
            pause: MIN_PAUSE,
            usual_latency: Duration::ZERO,
            allowance: MIN_GRACE,
        }
    }

    pub fn verdict(&self) -> Verdict {
        self.verdict
    }

    /// Only of use while the member is avoided.
    pub fn avoided_since(&self) -> Instant {
        self.condemned
    }

    pub fn has_leader(&self) -> Option<bool> {
        self.has_leader
    }

    /// When to make the next check. `None` while nothing is wrong.
    pub fn next_check(&self) -> Option<(Instant, Check)> {
        let check = match self.stage {
            Stage::Resting => return None,
            Stage::Glance if self.verdict.sickness.is_some() => Check::Own(self.grace(Duration::ZERO)),
            Stage::Glance => Check::Own(GLANCE.max(self.usual_latency * 2)),
            Stage::Trial(until) => Check::Own(until.saturating_duration_since(self.due).max(GLANCE)),
            Stage::Baseline(_) | Stage::Witness(_) => Check::Others,
        };
        Some((self.due, check))
    }

    /// A call or a handshake has waited too long.
    pub fn suspect(&mut self, now: Instant) {
        if !matches!(self.stage, Stage::Resting) {
            return;
        }
        if now > self.due + CALM {
            self.pause = MIN_PAUSE;
        }
        self.stage = Stage::Glance;
        self.due = self.due.max(now);
    }

    /// What the leader watch knows. `None` while it has no connection.
    pub fn note_leader(&mut self, has_leader: Option<bool>, now: Instant) {
        self.has_leader = has_leader;
        if has_leader == Some(false) {
            self.suspect(now);
        }
    }

    /// How long the member takes to answer when it is well, which is long if it is far away.
    pub fn note_usual_latency(&mut self, latency: Duration) {
        self.usual_latency = latency.min(MAX_PAUSE_WHEN_WELL);
    }

    /// Answers [`Check::Own`].
    pub fn note_own(&mut self, reply: Reply, now: Instant) {
        self.due = now;
        match (reply, self.stage) {
            (Reply::Served, _) => {
                self.has_leader = self.has_leader.map(|_| true);
                self.acquit(reply, now, MAX_PAUSE_WHEN_WELL);
            }
            (Reply::Unclear, _) => self.acquit(reply, now, MAX_PAUSE),
            // A follower hears of a new leader a moment after the others.
            (Reply::NoLeader, Stage::Trial(until)) if now < until => self.due = until,
            (_, Stage::Glance) if self.verdict.sickness.is_none() => self.stage = Stage::Baseline(reply),
            (_, Stage::Trial(_)) => self.stage = Stage::Witness(reply),
            _ => {
                self.allowance = self.grace(Duration::ZERO);
                self.stage = Stage::Witness(reply);
            }
        }
    }

    /// Answers [`Check::Others`] with how long the first read that passed took, if one did.
    pub fn note_others(&mut self, latency: Option<Duration>, now: Instant) {
        self.due = now;
        match (self.stage, latency) {
            (Stage::Baseline(_), Some(latency)) => self.start_trial(latency, now),
            // The others have become slow too, so the member was not given a fair time.
            (Stage::Witness(Reply::TimedOut), Some(latency)) if self.grace(latency) > self.allowance => {
                self.start_trial(latency, now);
            }
            (Stage::Witness(reply), Some(_)) => self.condemn(reply, now),
            (Stage::Baseline(reply) | Stage::Witness(reply), None) => self.acquit(reply, now, MAX_PAUSE),
            (Stage::Resting | Stage::Glance | Stage::Trial(_), _) => {}
        }
    }

    fn start_trial(&mut self, others_latency: Duration, now: Instant) {
        self.allowance = self.grace(others_latency);
        self.stage = Stage::Trial(now + self.allowance);
    }

    fn grace(&self, others_latency: Duration) -> Duration {
        MIN_GRACE.max(others_latency.max(self.usual_latency) * SLOWER_BY)
    }

    fn condemn(&mut self, reply: Reply, now: Instant) {
        if self.verdict.sickness.is_none() {
            self.pause = MIN_PAUSE * 2;
            self.condemned = now;
        }
        let sickness = if reply == Reply::NoLeader { Sickness::NoLeader } else { Sickness::NoReply };
        if sickness == Sickness::NoLeader {
            self.has_leader = self.has_leader.map(|_| false);
        }
        self.verdict = Verdict { sickness: Some(sickness), is_unreachable: reply == Reply::HostSilent };
        self.stage = Stage::Glance;
        self.back_off(now, MAX_PAUSE);
    }

    fn acquit(&mut self, reply: Reply, now: Instant, max_pause: Duration) {
        self.verdict = Verdict::default();
        // No call of the app's is needed to see these two, so none would start the next check.
        let is_unsettled = self.has_leader == Some(false) || reply == Reply::HostSilent;
        self.stage = if is_unsettled { Stage::Glance } else { Stage::Resting };
        self.back_off(now, max_pause);
    }

    fn back_off(&mut self, now: Instant, max_pause: Duration) {
        self.pause = max_pause.min(self.pause * 2);
        self.due = now + self.pause;
    }
}
