//! The errors and findings that the running sidecar has counted.

use std::time::Duration;

use crate::net::HostPort;
use crate::telemetry::{Finding, Problem, ProblemCount};
use crate::tools::report::{self, Check, Status, Topic};

/// What is hurting an app now fails. The rest only warns.
pub fn checks(counted: Option<&[ProblemCount]>) -> Vec<Check> {
    let check = |counted: &ProblemCount| {
        let ProblemCount { problem, member, address, count, age, is_current, fix, .. } = counted;
        let times = if *count == 1 { "once".to_owned() } else { format!("{count} times") };
        let at = if address == member || address.is_empty() { String::new() } else { format!(" at {address}") };
        let is_etcds = counted.concerns_etcd();
        let status = if is_etcds && counted.hurts_now() { Status::Fail } else { Status::Warn };
        let subject = if member.is_empty() { "sidecar" } else { member };
        let check = Check::new(
            Topic::Counted,
            subject,
            format!(
                "{times}{at} since the sidecar started, last {} ago",
                humantime::format_duration(Duration::from_secs(age.as_secs()))
            ),
        );
        let check = check.because(status, problem.cause());
        let is_past = match problem {
            // These are counted once, and hold until they are fixed.
            Problem::Finding(Finding::SubpathMount | Finding::EtcdctlWouldRefuse | Finding::UnresolvableMember) => {
                false
            }
            // If it still holds, doctor's own check of that member says so.
            _ if is_etcds && counted.is_unreachable_now() => status == Status::Warn,
            _ => !is_current,
        };
        let problem = check.problem.map(|problem| report::Problem { fix: fix.clone(), ..problem });
        Check { problem, is_past, ..check }
    };
    match counted {
        None => vec![Check::new(Topic::Counted, "", "only a running sidecar has errors and findings").not_checked()],
        Some([]) => vec![Check::new(Topic::Counted, "sidecar", "no errors and no findings since it started")],
        Some(counted) => counted.iter().map(check).collect(),
    }
}

/// Whether the app is still running into this finding. One stray request in the past does not count.
pub fn is_current(counted: &[ProblemCount], finding: Finding) -> bool {
    counted.iter().any(|counted| counted.problem == Problem::Finding(finding) && counted.is_current)
}

/// Where the app has failed to reach etcd. An old failure counts only if no member is known, since members move.
pub fn failed_endpoints(counted: &[ProblemCount], knows_members: bool) -> impl Iterator<Item = HostPort> {
    let of_etcd = counted.iter().filter(|counted| counted.concerns_etcd());
    let of_etcd = of_etcd.filter(move |counted| counted.is_current || !knows_members);
    // `other` has no port.
    of_etcd
        .filter(|counted| counted.address.contains(':'))
        .filter_map(|counted| HostPort::endpoint(&counted.address).ok())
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
        let old = [ProblemCount { is_current: false, ..counted[0].clone() }];
        assert_eq!([true, false].map(|knows_members| failed_endpoints(&old, knows_members).count()), [0, 1]);
    }
}
