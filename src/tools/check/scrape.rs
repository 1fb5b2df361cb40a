//! Checks a running sidecar by scraping its admin port through the API server.

use std::collections::BTreeMap;

use http::Method;
use serde_json::Value;

use super::api::{Api, ApiError, text, title};
use super::exposition::{label, series};
use super::pods::is_unready;
use super::policies;
use crate::kubernetes::inject::sidecar_of;
use crate::pki::{format_time, unix_now};
use crate::telemetry::{Diagnosis, Finding, FleetProblem, MemberLabel, Place, Problem, ProblemState, TlsReason};
use crate::tools::report::{Check, Status, Topic};

/// The same threshold as the alert on expiring certificates.
const SOON: i64 = 7 * 86_400;

pub struct Scraped {
    pub checks: Vec<Check>,
    /// Whether a member has ever answered the pod's app.
    pub has_served: bool,
}

pub async fn examine(api: &Api, pod: &Value) -> Result<Scraped, ApiError> {
    let port = sidecar_of(pod).map_or(&Value::Null, |sidecar| &sidecar["ports"][0]["containerPort"]);
    let base = format!(
        "/api/v1/namespaces/{}/pods/{}:{port}/proxy",
        text(&pod["metadata"]["namespace"]),
        text(&pod["metadata"]["name"])
    );
    let get = async |path| api.request(Method::GET, &format!("{base}/{path}"), String::new()).await;
    let metrics = get("metrics").await?;
    if !metrics.status.is_success() {
        let status = serde_json::from_str::<Value>(&metrics.body);
        let message = status.map_or(metrics.status.to_string(), |status| text(&status["message"]).to_owned());
        return Err(ApiError::Refused(message));
    }
    let mut checks = judge(&title(pod), &metrics.body, unix_now());
    checks.extend(policies::loaded(pod, &metrics.body));
    if is_unready(pod) {
        let reply = get("readyz").await?;
        let check =
            Check::new(Topic::Pod, &title(pod), format!("its sidecar holds the app back: {}", reply.body.trim()));
        checks.extend((!reply.status.is_success()).then(|| check.failing(FleetProblem::NotReady.cause())));
    }
    Ok(Scraped { checks, has_served: has_served(&metrics.body) })
}

pub fn unanswered(pod: &Value, problem: &str) -> Check {
    let check = |detail: &str| Check::new(Topic::Pod, &title(pod), detail);
    match is_unready(pod) {
        true => check(&format!("its sidecar is not ready, and its log says why: {problem}"))
            .failing(FleetProblem::NotReady.cause()),
        false => check(problem).failing(FleetProblem::Unanswered.cause()),
    }
}

fn judge(pod: &str, metrics: &str, now: i64) -> Vec<Check> {
    let counted = Problem::all().filter_map(|problem| problem_check(pod, metrics, problem));
    let ends = series(metrics, "certificate_expiry_timestamp_seconds")
        .map(|(labels, end)| (["role", "identity", "member"].map(|name| label(labels, name)), end as i64));
    let ending =
        ends.collect::<BTreeMap<_, _>>().into_iter().filter(|(_, end)| *end < now + SOON).map(|(whose, end)| {
            let detail = format!(
                "the chain of its {} certificate ends on {}",
                whose.join(" ").split_whitespace().collect::<Vec<_>>().join(" "),
                format_time(end)
            );
            let is_over = end < now && whose[0] == "client";
            let cause =
                if is_over { TlsReason::ClientCertExpired.cause() } else { FleetProblem::CertificateEndsSoon.cause() };
            let status = if is_over { Status::Fail } else { Status::Warn };
            Check::new(Topic::Pod, pod, detail).because_in(Place::Pod, status, cause)
        });
    counted.chain(ending).chain(old_identity(pod, metrics)).collect()
}

fn old_identity(pod: &str, metrics: &str) -> Option<Check> {
    let (_, count) = series(metrics, "connections_old_identity").find(|(_, count)| *count > 0.0)?;
    let check = Check::new(Topic::Pod, pod, format!("connections with the old user: {count}"));
    Some(check.because_in(Place::Pod, Status::Warn, Diagnosis::OldIdentity.cause()))
}

fn has_served(metrics: &str) -> bool {
    series(metrics, "bytes_total")
        .any(|(labels, bytes)| bytes > 0.0 && label(labels, "direction") == "received" && concerns_etcd(labels))
}

fn concerns_etcd(labels: &str) -> bool {
    label(labels, "member") != MemberLabel::HttpProxy.as_str()
}

/// What hurts the app now fails, and so does what would stop a new pod. What a success has ended is left out.
fn problem_check(pod: &str, metrics: &str, problem: Problem) -> Option<Check> {
    let cause = problem.cause();
    let total = |family, name| -> f64 {
        series(metrics, family).filter(|(labels, _)| label(labels, name) == cause.label).map(|(_, count)| count).sum()
    };
    let count = match problem {
        Problem::Tls(_) => total("tls_errors_total", "reason"),
        Problem::Connect(_) => total("connect_errors_total", "reason"),
        Problem::Refused(_) => total("connections_refused_total", "reason"),
        Problem::Finding(_) => total("findings_total", "kind"),
        Problem::Etcd(_) => total("etcd_errors_total", "error"),
        Problem::Seen(Diagnosis::CallsFailed | Diagnosis::MemberGone | Diagnosis::IdentityNotReloaded) => 1.0,
        Problem::Lost(_) | Problem::Seen(_) => 0.0,
    };
    let own: Vec<_> = series(metrics, "problem_info")
        .map(|(labels, _)| labels)
        .filter(|labels| label(labels, "source") == problem.source() && label(labels, "reason") == cause.label)
        .collect();
    let is_in = |state: ProblemState, labels: &str| label(labels, "state") == state.label();
    let is_over = !own.is_empty() && own.iter().all(|labels| is_in(ProblemState::Over, labels));
    if count == 0.0 || is_over {
        return None;
    }
    let active = own.iter().filter(|labels| is_in(ProblemState::Active, labels) && concerns_etcd(labels));
    let members: Vec<_> = active.map(|labels| label(labels, "member")).collect();
    let is_active = !members.is_empty();
    let is_past = !own.is_empty() && !is_active;
    let check = |status, detail: &str| Check::new(Topic::Pod, pod, detail).because_in(Place::Pod, status, cause);
    let at_members = || check(Status::Warn, &format!("it cannot use {}", members.join(", ")));
    match problem {
        _ if !is_past && total("app_failing", "reason") > 0.0 => {
            Some(check(Status::Fail, "its app's calls are failing now"))
        }
        Problem::Finding(Finding::PolicyNotReloaded) | Problem::Seen(Diagnosis::IdentityNotReloaded) if is_active => {
            Some(check(Status::Fail, "its log names the file and the fault"))
        }
        Problem::Tls(_) | Problem::Connect(_) | Problem::Seen(Diagnosis::MemberGone) if is_active => {
            Some(Check { is_member_down: true, ..at_members() })
        }
        Problem::Tls(_) | Problem::Finding(_) => {
            Some(Check { is_past, ..check(Status::Warn, &format!("{count} since its sidecar started")) })
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::etcd::access::Verdict;
    use crate::kubernetes::inject::SIDECAR;
    use crate::telemetry::Telemetry;

    #[test]
    fn a_sidecar_that_cannot_be_asked_fails_and_says_whether_it_is_ready() {
        let pod = |ready| serde_json::json!({"status": {"initContainerStatuses": [{"name": SIDECAR, "ready": ready}]}});
        for (ready, reason) in [(true, "unanswered"), (false, "not_ready")] {
            let check = unanswered(&pod(ready), "");
            assert_eq!((check.status, &*check.problem.unwrap().reason), (Status::Fail, reason));
        }
    }

    #[test]
    fn a_pod_is_named_for_as_long_as_a_connection_has_the_old_user() {
        let telemetry = Telemetry::new(false, &[1.0]);
        let connection = telemetry.hold_old_identity();
        assert_eq!(judge("", &telemetry.render(), 0).remove(0).problem.unwrap().reason, "old_identity");
        drop(connection);
        assert!(judge("", &telemetry.render(), 0).is_empty());
    }

    #[test]
    fn a_count_fails_only_while_the_app_is_failing() {
        let status = |failing: u8| {
            let metrics = format!(
                "etcd_sidecar_findings_total{{kind=\"policy_denied\"}} 4\netcd_sidecar_app_failing{{reason=\"policy_denied\"}} {failing}"
            );
            judge("", &metrics, 0)[0].status
        };
        assert_eq!([status(0), status(1)], [Status::Warn, Status::Fail]);
    }

    #[test]
    fn a_real_sidecars_problems_show_until_a_success_ends_them() {
        let telemetry = Telemetry::new(false, &[1.0]);
        let told = || -> Vec<_> {
            let checks = judge("", &telemetry.render(), 0).into_iter();
            checks.map(|check| format!("{} {}", check.status.word(), check.problem.unwrap().reason)).collect()
        };
        telemetry.policy_decision("Put", Verdict::Denied);
        telemetry.finding(Finding::PolicyNotReloaded, "");
        telemetry.identity_reloaded("", false);
        telemetry.set_gone(vec!["etcd-2".into()]);
        telemetry.policy_decision("Range", Verdict::Allowed);
        telemetry.identity_reloaded("another", true);
        assert_eq!(
            told(),
            ["FAIL policy_denied", "FAIL policy_not_reloaded", "FAIL identity_not_reloaded", "WARN member_gone"]
        );
        telemetry.policy_decision("Put", Verdict::Allowed);
        telemetry.policy_reloaded(Some(true));
        telemetry.identity_reloaded("", true);
        telemetry.set_gone(Vec::new());
        assert_eq!(told(), [""; 0]);
    }

    #[test]
    fn only_a_members_bytes_show_that_an_app_was_served() {
        let bytes =
            |direction, member| format!(r#"etcd_sidecar_bytes_total{{direction="{direction}",member="{member}"}} 9"#);
        assert!(has_served(&bytes("received", "etcd-0")));
        assert!(!has_served(&bytes("sent", "etcd-0")) && !has_served(&bytes("received", "http-proxy")));
    }

    #[test]
    fn a_pods_fix_is_an_annotation_wherever_check_runs() {
        let checks = judge("", r#"etcd_sidecar_findings_total{kind="gateway_disabled"} 1"#, 0);
        let fix = &checks[0].problem.as_ref().unwrap().fix;
        assert!(fix.starts_with(r#"use the annotation etcd-sidecar/translate: "json", or"#), "{fix}");
    }

    #[test]
    fn errors_findings_and_dates_are_read_from_a_scrape() {
        let metrics = r#"etcd_sidecar_tls_errors_total{address="a",member="b",reason="server_expired"} 2
etcd_sidecar_tls_errors_total{address="c",member="d",reason="server_expired"} 3
etcd_sidecar_findings_total{kind="v2_disabled"} 0
etcd_sidecar_certificate_expiry_timestamp_seconds{member="",role="ca"} 9000000
etcd_sidecar_certificate_expiry_timestamp_seconds{identity="events",member="",role="client"} 99
etcd_sidecar_certificate_expiry_timestamp_seconds{member="b",role="server"} 5000"#;
        let told: Vec<_> = judge("", metrics, 100).into_iter().map(|check| (check.status, check.detail)).collect();
        assert_eq!(
            told.iter().map(|(status, _)| *status).collect::<Vec<_>>(),
            [Status::Warn, Status::Fail, Status::Warn]
        );
        assert!(told[0].1.starts_with("5 since") && told[1].1.contains("its client events certificate"), "{told:?}");
    }
}
