//! What probes have last found at each address, and how long that is good for. Only the state machine changes it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::prober::Probe;
use crate::client::CallError;
use crate::etcd::MemberId;
use crate::net::NamedAddress;
use crate::telemetry::Failure;

/// How long an answer is good for where it decides a route.
pub const ANSWER_TTL: Duration = Duration::from_secs(2);
/// An older outcome is not even a hint.
const HINT_TTL: Duration = Duration::from_secs(300);
const STEADY_TTL: Duration = Duration::from_secs(300);
/// Past this many inquiries, the oldest outcome is forgotten.
const CAPACITY: usize = 512;

#[derive(Clone, Default)]
pub struct Occupants {
    probes: HashMap<Inquiry, Dated<Arc<ProbeOutcome>>>,
    /// Whether an address has led to the same member many times over.
    steadiness: HashMap<Inquiry, Dated<bool>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Inquiry {
    pub at: NamedAddress,
    /// The member that is thought to be there, whose names the server may prove.
    pub member: Option<MemberId>,
}

/// How one probe ended.
pub struct ProbeOutcome {
    pub probe: Probe,
    is_counted: AtomicBool,
}

/// What a series of new connections to an address has met.
#[derive(Clone, Copy)]
pub enum Sample {
    AlwaysTheMember,
    SomeoneElse,
    NoAnswer,
}

#[derive(Clone)]
struct Dated<T> {
    value: T,
    since: Instant,
}

impl Occupants {
    /// The outcome of a probe no older than `max_age`. One that got no answer says nothing about the server, so it is
    /// reused only to ration the next.
    pub fn fresh(&self, inquiry: &Inquiry, max_age: Duration, now: Instant) -> Option<&Arc<ProbeOutcome>> {
        let last = self.probes.get(inquiry)?;
        let max_age = match &last.value.probe {
            Err(error) if !error.is_answer() => max_age.min(ANSWER_TTL),
            _ => max_age,
        };
        last.unless_older(max_age, now)
    }

    /// The last outcome, as a hint while a new probe runs.
    pub fn last(&self, inquiry: &Inquiry, now: Instant) -> Option<&Arc<ProbeOutcome>> {
        self.probes.get(inquiry)?.unless_older(HINT_TTL, now)
    }

    /// `None` if it is time for a new sample.
    pub fn is_steady(&self, inquiry: &Inquiry, now: Instant) -> Option<bool> {
        let last = self.steadiness.get(inquiry)?;
        let max_age = if last.value { STEADY_TTL } else { ANSWER_TTL };
        last.unless_older(max_age, now).copied()
    }

    pub(super) fn add_outcome(&mut self, inquiry: Inquiry, outcome: Arc<ProbeOutcome>, now: Instant) {
        insert(&mut self.probes, inquiry, Dated { value: outcome, since: now });
    }

    pub(super) fn add_sample(&mut self, inquiry: Inquiry, sample: Sample, now: Instant) {
        let is_steady = match sample {
            Sample::AlwaysTheMember => true,
            Sample::SomeoneElse => false,
            Sample::NoAnswer => self.steadiness.get(&inquiry).is_some_and(|last| last.value),
        };
        insert(&mut self.steadiness, inquiry, Dated { value: is_steady, since: now });
    }
}

impl Inquiry {
    pub fn anyone_at(at: &NamedAddress) -> Self {
        Self { at: at.clone(), member: None }
    }
}

impl ProbeOutcome {
    pub fn new(probe: Probe) -> Arc<Self> {
        Arc::new(Self { probe, is_counted: AtomicBool::new(false) })
    }

    /// Why the server was out of reach. Many connections share one probe, and only the first to ask is told.
    pub fn failure_to_count(&self) -> Option<&Failure> {
        let Err(CallError::Unreachable(failure)) = &self.probe else { return None };
        let was_counted = self.is_counted.swap(true, Ordering::Relaxed);
        if was_counted { None } else { Some(failure) }
    }
}

impl<T> Dated<T> {
    fn unless_older(&self, max_age: Duration, now: Instant) -> Option<&T> {
        (now.saturating_duration_since(self.since) < max_age).then_some(&self.value)
    }
}

fn insert<T>(table: &mut HashMap<Inquiry, Dated<T>>, inquiry: Inquiry, entry: Dated<T>) {
    table.insert(inquiry, entry);
    if table.len() > CAPACITY
        && let Some((oldest, _)) = table.iter().min_by_key(|(_, entry)| entry.since)
    {
        let oldest = oldest.clone();
        table.remove(&oldest);
    }
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use super::*;
    use crate::telemetry::ConnectReason;

    const MINUTE: Duration = Duration::from_secs(60);

    fn inquiry(port: u16) -> Inquiry {
        Inquiry::anyone_at(&SocketAddr::from(([10, 0, 0, 1], port)).into())
    }

    fn unreachable() -> Arc<ProbeOutcome> {
        ProbeOutcome::new(Err(Failure::connect(ConnectReason::Timeout, "").into()))
    }

    #[test]
    fn a_probe_that_got_no_answer_only_rations_the_next() {
        let start = Instant::now();
        let not_grpc = ProbeOutcome::new(Err(CallError::Unreadable(String::new())));
        for (outcome, lifetime) in [(not_grpc, MINUTE), (unreachable(), ANSWER_TTL)] {
            let mut occupants = Occupants::default();
            occupants.add_outcome(inquiry(1), outcome, start);
            assert!(occupants.fresh(&inquiry(1), Duration::ZERO, start).is_none());
            assert!(occupants.fresh(&inquiry(1), MINUTE, start + lifetime / 2).is_some());
            assert!(occupants.fresh(&inquiry(1), MINUTE, start + lifetime).is_none());
            assert!(occupants.last(&inquiry(1), start + lifetime).is_some());
            assert!(occupants.last(&inquiry(1), start + HINT_TTL).is_none());
        }
    }

    #[test]
    fn a_sample_that_got_no_answer_keeps_the_last_verdict() {
        let mut occupants = Occupants::default();
        let mut now = Instant::now();
        for (sample, is_steady, lifetime) in [
            (Sample::NoAnswer, false, ANSWER_TTL),
            (Sample::AlwaysTheMember, true, STEADY_TTL),
            (Sample::NoAnswer, true, STEADY_TTL),
            (Sample::SomeoneElse, false, ANSWER_TTL),
            (Sample::NoAnswer, false, ANSWER_TTL),
        ] {
            assert_eq!(occupants.is_steady(&inquiry(1), now), None);
            occupants.add_sample(inquiry(1), sample, now);
            assert_eq!(occupants.is_steady(&inquiry(1), now + lifetime / 2), Some(is_steady));
            now += lifetime;
        }
    }

    #[test]
    fn a_failure_counts_once() {
        let outcome = unreachable();
        assert!(outcome.failure_to_count().is_some());
        assert!(outcome.failure_to_count().is_none());
    }

    #[test]
    fn the_oldest_outcome_makes_room() {
        let mut occupants = Occupants::default();
        let mut now = Instant::now();
        for port in 0..=CAPACITY as u16 {
            now += Duration::from_millis(1);
            occupants.add_outcome(inquiry(port), unreachable(), now);
        }
        assert!(occupants.last(&inquiry(0), now).is_none());
        assert!(occupants.last(&inquiry(1), now).is_some());
    }
}
