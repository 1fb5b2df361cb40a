//! The workloads whose pods are refused. Those pods never exist, so only events tell of them.

use std::collections::BTreeMap;

use http::Method;
use serde_json::Value;

use super::api::{Api, ApiError, text};
use crate::kubernetes::json::items;
use crate::telemetry::FleetProblem;
use crate::tools::report::{Check, Topic};

pub async fn checks(api: &Api, events: &[Value]) -> Vec<Check> {
    let mut refusals: Vec<_> = events.iter().filter(|event| event["reason"] == "FailedCreate").collect();
    refusals.sort_by_key(|event| text(&event["lastTimestamp"]));
    let latest: BTreeMap<_, _> =
        refusals.into_iter().map(|event| (text(&event["involvedObject"]["uid"]), event)).collect();
    let mut checks = Vec::new();
    for event in latest.into_values() {
        let (message, [version, kind, namespace, name]) = (
            text(&event["message"]),
            ["apiVersion", "kind", "namespace", "name"].map(|field| text(&event["involvedObject"][field])),
        );
        let root = if version.contains('/') { "apis" } else { "api" };
        let path = format!("/{root}/{version}/namespaces/{namespace}/{}s/{name}", kind.to_lowercase());
        let check = |detail: String| Check::new(Topic::Workload, &format!("{namespace}/{name}"), detail);
        let problem = match message {
            _ if message.contains("PodSecurity") => FleetProblem::PodSecurity,
            _ if message.contains("failed calling webhook") => FleetProblem::WebhookBroken,
            _ => FleetProblem::PodRefused,
        };
        checks.extend(match api.object(Method::GET, &path, String::new()).await {
            Ok(workload) => lacks_pods(&workload).then(|| check(format!("{kind}: {message}")).failing(problem.cause())),
            Err(ApiError::NotFound(_)) => None,
            Err(error) => Some(
                check(format!("the {kind} cannot be read ({error}), and its last event was: {message}"))
                    .failing(FleetProblem::NotVisible.cause()),
            ),
        });
    }
    checks
}

/// Whether the workload still lacks pods. An event is kept for an hour after its cause is fixed.
fn lacks_pods(workload: &Value) -> bool {
    let count = |part: &str, name: &str| workload[part][name].as_u64().unwrap_or(0);
    match text(&workload["kind"]) {
        "Job" => count("status", "active") == 0 && items(&workload["status"]["conditions"]).is_empty(),
        "DaemonSet" => count("status", "currentNumberScheduled") < count("status", "desiredNumberScheduled"),
        _ => count("status", "replicas") < count("spec", "replicas"),
    }
}
