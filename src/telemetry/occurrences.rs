//! How often and how lately each problem has occurred, and whether that means that an app is being hurt now.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::{Diagnosis, Finding, MemberLabel, Phrase, Problem, Refusal, TlsReason};
use crate::etcd::errors::EtcdError;

/// A problem is taken to go on for at least this long after it last occurred.
const MIN_WINDOW: Duration = Duration::from_secs(10);
/// Longer than a gRPC client waits between tries, and as long as a crashing container does.
const MAX_WINDOW: Duration = Duration::from_secs(300);
/// Occurrences that are closer than this are one event, such as the calls that one lost connection ends.
const ONE_EVENT: Duration = Duration::from_secs(1);

pub(super) struct Occurrences {
    count: u64,
    last: Instant,
    /// These two start anew once the problem has stayed away for `MAX_WINDOW`.
    first: Instant,
    longest_gap: Duration,
    fix: Phrase,
}

/// How often a problem has occurred since the sidecar started.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct ProblemCount {
    pub problem: Problem,
    /// These two are the metric's labels, and empty where it has none.
    pub member: String,
    pub address: String,
    pub count: u64,
    /// The time since it last occurred.
    pub age: Duration,
    /// Whether it seems to go on, judging by how often the app has met it.
    pub is_current: bool,
    /// Whether it was more than one event.
    pub is_repeated: bool,
    /// The fix that was logged with its last occurrence.
    pub fix: String,
}

impl Occurrences {
    pub fn none(now: Instant) -> Self {
        Self { count: 0, last: now, first: now, longest_gap: Duration::ZERO, fix: Phrase::Words("") }
    }

    pub fn add(&mut self, fix: Phrase, now: Instant) {
        match now.saturating_duration_since(self.last) {
            gap if gap > MAX_WINDOW => (self.first, self.longest_gap) = (now, Duration::ZERO),
            gap => self.longest_gap = self.longest_gap.max(gap),
        }
        (self.count, self.last, self.fix) = (self.count + 1, now, fix);
    }

    pub fn summary(&self, (problem, member, address): (Problem, String, String), now: Instant) -> ProblemCount {
        let age = now.saturating_duration_since(self.last);
        // Clients double their wait between tries.
        let is_current = age < (3 * self.longest_gap).clamp(MIN_WINDOW, MAX_WINDOW);
        let is_repeated = self.last - self.first > ONE_EVENT;
        ProblemCount {
            problem,
            member,
            address,
            count: self.count,
            age,
            is_current,
            is_repeated,
            fix: self.fix.to_string(),
        }
    }
}

impl ProblemCount {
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
        self.is_current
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
        self.is_current && matches!(self.problem, Problem::Tls(_) | Problem::Connect(_))
    }
}

/// For each reason that has been counted, whether an app's calls are failing for it now.
///
/// A member that cannot be reached counts only while the app `is_cut_off`, with no connection to any.
pub(super) fn failing_by_reason(counted: &[ProblemCount], is_cut_off: bool) -> BTreeMap<&'static str, bool> {
    let mut failing = BTreeMap::new();
    for counted in counted.iter().filter(|counted| counted.concerns_etcd()) {
        let is_failing = counted.hurts_now() || (is_cut_off && counted.is_unreachable_now());
        *failing.entry(counted.problem.cause().label).or_default() |= is_failing;
    }
    failing
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hurts(problem: Problem, seconds: &[u64], now: u64) -> bool {
        let start = Instant::now();
        let at = |second| start + Duration::from_secs(second);
        let mut occurrences = Occurrences::none(at(seconds[0]));
        seconds.iter().for_each(|second| occurrences.add("".into(), at(*second)));
        occurrences.summary((problem, String::new(), String::new()), at(now)).hurts_now()
    }

    #[test]
    fn a_problem_is_over_once_the_app_would_have_met_it_again() {
        let denied = Problem::Etcd(EtcdError::PermissionDenied);
        assert!(hurts(denied, &[0, 1, 2], 11) && !hurts(denied, &[0, 1, 2], 12));
        assert!(hurts(denied, &[0, 10, 30, 70], 150) && !hurts(denied, &[0, 10, 30, 70], 200));
        assert!(!hurts(denied, &[0, 200, 1000], 1020));
    }

    #[test]
    fn one_lost_connection_and_routine_errors_hurt_nobody() {
        let failed = Problem::Seen(Diagnosis::CallsFailed);
        assert!(!hurts(failed, &[0, 0, 0], 1) && hurts(failed, &[0, 2], 3));
        assert!(!hurts(Problem::Etcd(EtcdError::Compacted), &[0, 2], 3));
    }
}
