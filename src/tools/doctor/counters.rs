//! The errors and findings that the running sidecar has counted.

use std::time::Duration;

use crate::etcd::errors::EtcdError;
use crate::net::HostPort;
use crate::telemetry::{Diagnosis, Finding, Problem, ProblemCount, ProblemState};
use crate::tools::report::{Check, Status, Topic};

pub fn checks(counted: Option<&[ProblemCount]>) -> Vec<Check> {
    match counted {
        None => vec![Check::new(Topic::Counted, "", "only a running sidecar has errors and findings").not_checked()],
        Some([]) => vec![Check::new(Topic::Counted, "sidecar", "no errors and no findings since it started")],
        Some(counted) => counted.iter().map(check).collect(),
    }
}

/// The members that the sidecar has found to be gone.
pub fn gone_members(counted: &[ProblemCount]) -> impl Iterator<Item = &str> {
    let is_gone =
        |counted: &&ProblemCount| counted.problem == Problem::Seen(Diagnosis::MemberGone) && counted.is_active();
    counted.iter().filter(is_gone).map(|counted| counted.member.as_str())
}

/// Whether the app is still running into this finding. One stray request in the past does not count.
pub fn is_current(counted: &[ProblemCount], finding: Finding) -> bool {
    counted.iter().any(|counted| counted.problem == Problem::Finding(finding) && counted.is_active())
}

/// Where the app has failed to reach etcd. An old failure counts only if no member is known, since members move.
pub fn failed_endpoints(counted: &[ProblemCount], knows_members: bool) -> impl Iterator<Item = HostPort> {
    let of_etcd = counted.iter().filter(|counted| counted.concerns_etcd());
    let of_etcd = of_etcd.filter(move |counted| counted.is_active() || !knows_members);
    // `other` has no port.
    of_etcd
        .filter(|counted| counted.address.contains(':'))
        .filter_map(|counted| HostPort::endpoint(&counted.address).ok())
}

/// What is hurting an app now fails, and what a success has ended is fine. The rest only warns.
fn check(counted: &ProblemCount) -> Check {
    let subject = if counted.member.is_empty() { "sidecar" } else { &counted.member };
    let check = |detail: String| Check::new(Topic::Counted, subject, detail);
    let cause = counted.problem.cause();
    let history = history(counted);
    if counted.problem == Problem::Etcd(EtcdError::Other) {
        return check(format!("etcd turned down calls for reasons that are the app's to handle: {history}"));
    }
    if counted.state == ProblemState::Over {
        return check(format!("{} is over: {history}", cause.label));
    }
    let is_etcds = counted.concerns_etcd();
    let status = if is_etcds && counted.hurts_now() { Status::Fail } else { Status::Warn };
    let mut check = check(history).because(status, cause);
    // If a member is still out of reach, doctor's own check of it says so.
    check.is_past = !counted.is_active() || (is_etcds && counted.is_unreachable_now() && status == Status::Warn);
    check.is_member_down = counted.problem == Problem::Seen(Diagnosis::MemberGone);
    if let Some(problem) = &mut check.problem {
        problem.fix.clone_from(&counted.fix);
    }
    check
}

fn history(ProblemCount { member, address, methods, count, age, .. }: &ProblemCount) -> String {
    let mut text = if *count == 1 { "once".to_owned() } else { format!("{count} times") };
    if !methods.is_empty() {
        text += &format!(" in {}", methods.join(", "));
    }
    if address != member && !address.is_empty() {
        text += &format!(" at {address}");
    }
    let age = humantime::format_duration(Duration::from_secs(age.as_secs()));
    format!("{text} since the sidecar started, last {age} ago")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::telemetry::{ConnectReason, Failure, MemberLabel, Telemetry};

    #[test]
    fn a_failure_at_the_http_proxy_is_shown_and_is_no_member_to_check() {
        let (telemetry, refused) = (Telemetry::new(true, &[1.0]), Failure::connect(ConnectReason::Refused, ""));
        telemetry.failure(&MemberLabel::Name("a".into()), "[fd00::1]:2379", &refused);
        telemetry.failure(&MemberLabel::HttpProxy, "10.0.0.9:3128", &refused);
        let counted = telemetry.counted();
        assert_eq!(checks(Some(&counted)).iter().map(|check| &check.subject).collect::<Vec<_>>(), ["a", "http-proxy"]);
        assert_eq!(failed_endpoints(&counted, true).map(|at| at.to_string()).collect::<Vec<_>>(), ["[fd00::1]:2379"]);
        let old = [ProblemCount { state: ProblemState::Quiet, ..counted[0].clone() }];
        assert_eq!([true, false].map(|knows_members| failed_endpoints(&old, knows_members).count()), [0, 1]);
    }
}
