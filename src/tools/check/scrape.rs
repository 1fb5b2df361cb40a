//! Checks a running sidecar by scraping its admin port through the API server.

use std::collections::BTreeMap;

use http::Method;
use serde_json::Value;

use super::api::{Api, ApiError, text, title};
use super::exposition::{label, series};
use super::pods::is_unready;
use crate::kubernetes::inject::sidecar_of;
use crate::pki::{format_time, unix_now};
use crate::telemetry::{Diagnosis, FleetProblem, Place, Problem, TlsReason};
use crate::tools::report::{Check, Status, Topic};

/// The same threshold as the alert on expiring certificates.
const SOON: i64 = 7 * 86_400;

pub async fn checks(api: &Api, pod: &Value) -> Result<Vec<Check>, ApiError> {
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
    if is_unready(pod) {
        let reply = get("readyz").await?;
        let check =
            Check::new(Topic::Pod, &title(pod), format!("its sidecar holds the app back: {}", reply.body.trim()));
        checks.extend((!reply.status.is_success()).then(|| check.failing(FleetProblem::NotReady.cause())));
    }
    Ok(checks)
}

pub fn unanswered(pod: &Value, problem: &str) -> Check {
    let check = |detail: &str| Check::new(Topic::Pod, &title(pod), detail);
    match is_unready(pod) {
        true => check(&format!("its sidecar is not ready, and its log says why: {problem}"))
            .failing(FleetProblem::NotReady.cause()),
        false => check(problem).failing(FleetProblem::Unanswered.cause()),
    }
}

/// What the sidecar says is failing now fails. Its other errors and findings only warn.
fn judge(pod: &str, metrics: &str, now: i64) -> Vec<Check> {
    let total = |family, name, value: &str| -> f64 {
        series(metrics, family).filter(|(labels, _)| label(labels, name) == value).map(|(_, count)| count).sum()
    };
    let counted = Problem::all().filter_map(|problem| {
        let (cause, check) = (problem.cause(), |detail: &str| Check::new(Topic::Pod, pod, detail));
        let count = match problem {
            Problem::Tls(_) => total("tls_errors_total", "reason", cause.label),
            Problem::Connect(_) => total("connect_errors_total", "reason", cause.label),
            Problem::Refused(_) => total("connections_refused_total", "reason", cause.label),
            Problem::Finding(_) => total("findings_total", "kind", cause.label),
            Problem::Etcd(_) => total("etcd_errors_total", "error", cause.label),
            Problem::Lost(_) => 0.0,
            Problem::Seen(diagnosis) => f64::from(diagnosis == Diagnosis::CallsFailed),
        };
        match problem {
            _ if count == 0.0 => None,
            _ if total("app_failing", "reason", cause.label) > 0.0 => {
                Some(check("its app's calls are failing now").because_in(Place::Pod, Status::Fail, cause))
            }
            Problem::Tls(_) | Problem::Finding(_) => {
                Some(check(&format!("{count} since its sidecar started")).because_in(Place::Pod, Status::Warn, cause))
            }
            _ => None,
        }
    });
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
    counted.chain(ending).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kubernetes::inject::SIDECAR;

    #[test]
    fn a_sidecar_that_cannot_be_asked_fails_and_says_whether_it_is_ready() {
        let pod = |ready| serde_json::json!({"status": {"initContainerStatuses": [{"name": SIDECAR, "ready": ready}]}});
        for (ready, reason) in [(true, "unanswered"), (false, "not_ready")] {
            let check = unanswered(&pod(ready), "");
            assert_eq!((check.status, &*check.problem.unwrap().reason), (Status::Fail, reason));
        }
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
