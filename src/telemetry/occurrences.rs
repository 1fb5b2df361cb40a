//! How often and how lately each problem has occurred, and whether that means that an app is being hurt now.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::proof::Proof;
use super::{Diagnosis, Finding, MemberLabel, Phrase, Problem, Refusal, TlsReason};
use crate::etcd::errors::EtcdError;

/// With no success to end it, a problem is taken to go on for at least this long after it last occurred.
const MIN_WINDOW: Duration = Duration::from_secs(10);
/// Longer than a gRPC client waits between tries, and as long as a crashing container does.
const MAX_WINDOW: Duration = Duration::from_secs(300);
/// Occurrences that are closer than this are one event, such as the calls that one lost connection ends.
const ONE_EVENT: Duration = Duration::from_secs(1);
/// After more successes in a row than this, the next occurrence is a new problem.
const MAX_RUN: u32 = 20;

pub(super) struct Occurrences {
    count: u64,
    last: Instant,
    fix: Phrase,
    /// One for each kind of thing that has failed, since a read that works says nothing about writes.
    spells: Vec<Spell>,
}

/// The latest occurrences that one kind of success would end.
struct Spell {
    proof: Proof,
    first: Instant,
    last: Instant,
    longest_gap: Duration,
    /// Since `last`.
    successes: u32,
    /// The most successes that the problem has come back after.
    longest_run: u32,
}

/// The worst is the greatest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ProblemState {
    /// What had failed has since succeeded.
    Over,
    /// It has stopped, but nothing shows that it would not happen again.
    Quiet,
    Active,
}

/// How often a problem has occurred since the sidecar started.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct ProblemCount {
    pub problem: Problem,
    /// These two are the metric's labels, and empty where it has none.
    pub member: String,
    pub address: String,
    /// The calls that have met it, where that is known.
    pub methods: Vec<String>,
    pub count: u64,
    /// The time since it last occurred.
    pub age: Duration,
    pub state: ProblemState,
    /// Whether it is active, and more than one event.
    pub is_repeated: bool,
    /// The fix that was logged with its last occurrence.
    pub fix: String,
}

impl Occurrences {
    pub fn none(now: Instant) -> Self {
        Self { count: 0, last: now, fix: Phrase::Words(""), spells: Vec::new() }
    }

    pub fn add(&mut self, proof: Proof, fix: Phrase, now: Instant) {
        self.count += 1;
        self.last = now;
        self.fix = fix;
        match self.spells.iter_mut().find(|spell| spell.proof == proof) {
            Some(spell) => spell.add(now),
            None => self.spells.push(Spell::new(proof, now)),
        }
    }

    pub fn succeeded(&mut self, proofs: &[Proof]) {
        for spell in self.spells.iter_mut().filter(|spell| proofs.contains(&spell.proof)) {
            spell.successes = spell.successes.saturating_add(1);
        }
    }

    /// Whether one more successful call could change what is said of it, now or at its next occurrence.
    pub fn awaits_calls(&self) -> bool {
        self.spells.iter().any(|spell| spell.proof.is_a_call() && spell.successes <= 2 * MAX_RUN)
    }

    pub fn summary(&self, key: &ProblemKey, now: Instant) -> ProblemCount {
        let mut active = self.spells.iter().filter(|spell| spell.state(now) == ProblemState::Active);
        ProblemCount {
            problem: key.problem,
            member: key.member.clone(),
            address: key.address.clone(),
            methods: self.spells.iter().filter_map(|spell| spell.proof.method()).map(str::to_owned).collect(),
            count: self.count,
            age: now.saturating_duration_since(self.last),
            state: self.spells.iter().map(|spell| spell.state(now)).max().unwrap_or(ProblemState::Over),
            is_repeated: active.any(|spell| spell.last - spell.first > ONE_EVENT),
            fix: self.fix.to_string(),
        }
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ProblemKey {
    pub problem: Problem,
    pub member: String,
    pub address: String,
}

impl Spell {
    fn new(proof: Proof, now: Instant) -> Self {
        Self { proof, first: now, last: now, longest_gap: Duration::ZERO, successes: 0, longest_run: 0 }
    }

    fn add(&mut self, now: Instant) {
        let gap = now.saturating_duration_since(self.last);
        if gap > MAX_WINDOW || self.successes > MAX_RUN {
            *self = Self::new(self.proof.clone(), now);
            return;
        }
        if !self.proof.is_conclusive() {
            self.longest_run = self.longest_run.max(self.successes);
        }
        self.longest_gap = self.longest_gap.max(gap);
        self.successes = 0;
        self.last = now;
    }

    fn state(&self, now: Instant) -> ProblemState {
        // An app that is denied one key of three has successes all along, and they must not end its problem.
        if self.successes > 2 * self.longest_run {
            return ProblemState::Over;
        }
        // Clients double their wait between tries.
        let window = (3 * self.longest_gap).clamp(MIN_WINDOW, MAX_WINDOW);
        if self.proof.is_for_a_state() || now.saturating_duration_since(self.last) < window {
            ProblemState::Active
        } else {
            ProblemState::Quiet
        }
    }
}

impl ProblemState {
    pub fn label(self) -> &'static str {
        match self {
            Self::Over => "over",
            Self::Quiet => "quiet",
            Self::Active => "active",
        }
    }
}

impl ProblemCount {
    pub fn is_active(&self) -> bool {
        self.state == ProblemState::Active
    }

    /// False for a problem with the app's HTTP proxy, which carries other traffic too.
    pub fn concerns_etcd(&self) -> bool {
        self.member != MemberLabel::HttpProxy.as_str()
    }

    /// Whether it shows by itself that an app's calls are failing now.
    ///
    /// A failure to reach a member does not, since the app may be using another. Neither do the errors that clients
    /// handle as a matter of course, such as a compacted revision or an expired token.
    pub fn hurts_now(&self) -> bool {
        use {EtcdError::*, Finding::*, Refusal::*, TlsReason::*};
        self.is_active()
            && match self.problem {
                Problem::Tls(AppDistrustsCa | AppNameMismatch | OtherCluster)
                | Problem::Refused(MaxConnections | FileDescriptors | CannotBeJudged | OtherUser | UserNotCaptured)
                | Problem::Finding(AppTlsRefused | PolicyDenied | V2Disabled | GrpcOnlyPort)
                | Problem::Finding(GatewayCommonName | GatewayDisabled | GatewayBroken)
                | Problem::Etcd(PermissionDenied | NoUser | AuthFailed | TooLarge | NoSpace | Corrupt) => true,
                Problem::Tls(AppHandshakeFailed)
                | Problem::Etcd(NoLeader | Timeout | TooManyRequests | Learner)
                | Problem::Seen(Diagnosis::CallsFailed) => self.is_repeated,
                _ => false,
            }
    }

    /// Whether the app has lately failed to reach the member at `address`.
    pub fn is_unreachable_now(&self) -> bool {
        self.is_active() && matches!(self.problem, Problem::Tls(_) | Problem::Connect(_))
    }
}

/// For each reason that has been counted, whether an app's calls are failing for it now.
///
/// A member that cannot be reached counts only if no other has served the app since. `unserved_for` is zero while the
/// app has a connection to one.
pub(super) fn failing_by_reason(counted: &[ProblemCount], unserved_for: Duration) -> BTreeMap<&'static str, bool> {
    let mut failing = BTreeMap::new();
    for counted in counted.iter().filter(|counted| counted.concerns_etcd()) {
        let is_failing = counted.hurts_now() || (counted.is_unreachable_now() && counted.age < unserved_for);
        *failing.entry(counted.problem.cause().label).or_default() |= is_failing;
    }
    failing
}

#[cfg(test)]
mod tests {
    use super::ProblemState::{Active, Over, Quiet};
    use super::*;

    const DENIED: Problem = Problem::Etcd(EtcdError::PermissionDenied);

    fn key(problem: Problem) -> ProblemKey {
        ProblemKey { problem, member: String::new(), address: String::new() }
    }

    fn hurts(problem: Problem, seconds: &[u64], now: u64) -> bool {
        let start = Instant::now();
        let at = |second| start + Duration::from_secs(second);
        let mut occurrences = Occurrences::none(at(seconds[0]));
        for second in seconds {
            occurrences.add(Proof::None, "".into(), at(*second));
        }
        occurrences.summary(&key(problem), at(now)).hurts_now()
    }

    /// `P` is a Put that fails and `p` one that works. So it is with `R` for Range, and `L` for a load of the policy.
    fn state_after(history: &str, seconds: u64) -> ProblemState {
        let start = Instant::now();
        let mut occurrences = Occurrences::none(start);
        for letter in history.chars() {
            let proof = match letter.to_ascii_lowercase() {
                'p' => Proof::Call("Put"),
                'r' => Proof::Call("Range"),
                _ => Proof::PolicyLoaded,
            };
            if letter.is_uppercase() {
                occurrences.add(proof, "".into(), start);
            } else {
                occurrences.succeeded(&[proof]);
            }
        }
        occurrences.summary(&key(DENIED), start + Duration::from_secs(seconds)).state
    }

    #[test]
    fn a_success_of_the_same_kind_ends_a_problem() {
        for (history, seconds, state) in [
            ("PPP", 0, Active),
            ("PPPp", 0, Over),
            ("PPPrrr", 0, Active),
            ("PPPrrr", 60, Quiet),
            ("PRp", 0, Active),
            ("PRpr", 0, Over),
            ("PpP", 0, Active),
            ("PppPpp", 0, Active),
            ("PppPppppp", 0, Over),
            (&format!("P{}Pp", "p".repeat(21)), 0, Over),
            ("L", 86_400, Active),
            ("LllLl", 0, Over),
        ] {
            assert_eq!(state_after(history, seconds), state, "{history} and {seconds} s");
        }
    }

    #[test]
    fn a_problem_stops_once_the_app_would_have_met_it_again() {
        assert!(hurts(DENIED, &[0, 1, 2], 11) && !hurts(DENIED, &[0, 1, 2], 12));
        assert!(hurts(DENIED, &[0, 10, 30, 70], 150) && !hurts(DENIED, &[0, 10, 30, 70], 200));
        assert!(!hurts(DENIED, &[0, 200, 1000], 1020));
    }

    #[test]
    fn one_lost_connection_and_routine_errors_hurt_nobody() {
        let failed = Problem::Seen(Diagnosis::CallsFailed);
        assert!(!hurts(failed, &[0, 0, 0], 1) && hurts(failed, &[0, 2], 3));
        assert!(!hurts(Problem::Etcd(EtcdError::Compacted), &[0, 2], 3));
    }
}
