//! Checks a running sidecar by scraping its admin port through the API server.

use std::collections::BTreeMap;

use http::Method;
use serde_json::Value;

use super::api::{Api, ApiError, text, title};
use super::exposition::{label, series};
use super::pods::is_unready;
use crate::kubernetes::inject::sidecar_of;
use crate::pki::{format_time, unix_now};
use crate::telemetry::{Finding, FleetProblem, TlsReason};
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
        false => check(problem).warning(FleetProblem::Unanswered.cause()),
    }
}

/// Counters only warn, since their cause may have been fixed.
fn judge(pod: &str, metrics: &str, now: i64) -> Vec<Check> {
    let tls = TlsReason::ALL.iter().map(|reason| ("tls_errors_total", "reason", reason.cause()));
    let counted = tls.chain(Finding::ALL.iter().map(|kind| ("findings_total", "kind", kind.cause()))).filter_map(
        |(family, name, cause)| {
            let count: f64 = series(metrics, family)
                .filter(|(labels, _)| label(labels, name) == cause.label)
                .map(|(_, count)| count)
                .sum();
            (count > 0.0)
                .then(|| Check::new(Topic::Pod, pod, format!("{count} since its sidecar started")).warning(cause))
        },
    );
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
            Check::new(Topic::Pod, pod, detail).because(if is_over { Status::Fail } else { Status::Warn }, cause)
        });
    counted.chain(ending).map(Check::in_pod).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kubernetes::inject::SIDECAR;

    #[test]
    fn a_sidecar_that_cannot_be_asked_fails_if_it_is_not_ready() {
        let pod = |ready| serde_json::json!({"status": {"initContainerStatuses": [{"name": SIDECAR, "ready": ready}]}});
        assert_eq!([true, false].map(|ready| unanswered(&pod(ready), "").status), [Status::Warn, Status::Fail]);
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
