//! Checks a pod by its status and its events.

use std::collections::HashMap;

use serde_json::Value;

use super::api::{text, title};
use super::installation::Installation;
use crate::kubernetes::inject::{INIT, SIDECAR, opted_in, sidecar_of, unsupported_reason};
use crate::kubernetes::json::items;
use crate::kubernetes::keys::{INJECT_LABEL, PREFIX};
use crate::telemetry::FleetProblem;
use crate::tools::report::{Check, Topic};

pub struct Fleet<'a> {
    /// The value of each namespace's opt-in label.
    pub namespace_labels: &'a HashMap<String, String>,
    pub installation: &'a Installation,
    pub events: &'a [Value],
}

/// Whether the pod has a sidecar, or has labels or annotations that suggest it should.
pub fn is_of_interest(pod: &Value, namespace_labels: &HashMap<String, String>) -> bool {
    let metadata = &pod["metadata"];
    let is_over =
        matches!(text(&pod["status"]["phase"]), "Succeeded" | "Failed") || !metadata["deletionTimestamp"].is_null();
    let has_own_key =
        |part: &str| metadata[part].as_object().is_some_and(|keys| keys.keys().any(|key| key.starts_with(PREFIX)));
    let by_namespace = namespace_labels.get(text(&metadata["namespace"])).is_some_and(|value| value != "false");
    let is_meant =
        has_own_key("labels") || has_own_key("annotations") || by_namespace && unsupported_reason(pod).is_none();
    !is_over && (sidecar_of(pod).is_some() || is_meant && opted_in(pod) != Ok(Some(false)))
}

pub fn runs_sidecar(pod: &Value) -> bool {
    status_of(pod, SIDECAR).is_some_and(|status| status["state"]["running"].is_object())
}

pub fn is_unready(pod: &Value) -> bool {
    status_of(pod, SIDECAR).is_some_and(|status| status["ready"] == false)
}

/// Only a warning, since each pod that it leaves without a sidecar fails by itself.
pub fn misspelt_namespace(namespace: &Value) -> Option<Check> {
    let metadata = &namespace["metadata"];
    let problem = match metadata["labels"][INJECT_LABEL].as_str() {
        Some("true" | "false") => return None,
        Some(value) => format!("its label {INJECT_LABEL} is {value:?}"),
        None => {
            metadata["annotations"][INJECT_LABEL].as_str().map(|_| format!("it has {INJECT_LABEL} as an annotation"))?
        }
    };
    Some(
        Check::new(Topic::Workload, &format!("namespace {}", text(&metadata["name"])), problem)
            .warning(FleetProblem::OptedInWrongly.cause()),
    )
}

/// Other injectors read a namespace's annotations, so these are easily taken for defaults.
pub fn annotated_namespace(namespace: &Value) -> Option<Check> {
    let metadata = &namespace["metadata"];
    let keys = metadata["annotations"].as_object()?.keys().map(String::as_str);
    let own: Vec<_> = keys.filter(|key| key.starts_with(PREFIX) && *key != INJECT_LABEL).collect();
    if own.is_empty() {
        return None;
    }
    let subject = format!("namespace {}", text(&metadata["name"]));
    let check = Check::new(Topic::Workload, &subject, format!("it has {}", own.join(", ")));
    Some(check.warning(FleetProblem::NamespaceAnnotated.cause()))
}

impl Fleet<'_> {
    pub fn checks(&self, pod: &Value) -> Vec<Check> {
        let check = |detail: &str| Check::new(Topic::Pod, &title(pod), detail);
        let Some(sidecar) = sidecar_of(pod) else {
            let (problem, detail) = self.why_none(pod);
            return vec![check(&detail).failing(problem.cause())];
        };
        let mut checks = Vec::new();
        let has_started = [INIT, SIDECAR]
            .iter()
            .filter_map(|name| status_of(pod, name))
            .any(|status| status["containerID"].is_string());
        let mut own_events =
            self.events.iter().filter(|event| !has_started && event["involvedObject"]["uid"] == pod["metadata"]["uid"]);
        let is_sidecars = |event: &Value| {
            items(&sidecar["volumeMounts"])
                .iter()
                .any(|mount| text(&event["message"]).contains(&mount["name"].to_string()))
        };
        checks.extend(own_events.find_map(|event| match text(&event["reason"]) {
            "FailedMount" if is_sidecars(event) => {
                Some(check(text(&event["message"])).failing(FleetProblem::IdentityMissing.cause()))
            }
            "FailedCreatePodSandBox" => {
                Some(check(text(&event["message"])).failing(FleetProblem::SidecarFailing.cause()))
            }
            _ => None,
        }));
        for status in [INIT, SIDECAR].iter().filter_map(|name| status_of(pod, name)) {
            let (waiting, ended) = (&status["state"]["waiting"], &status["state"]["terminated"]);
            let is_stuck = !matches!(text(&waiting["reason"]), "" | "PodInitializing" | "ContainerCreating");
            if is_stuck || ended["exitCode"].as_i64().is_some_and(|code| code != 0) {
                let words =
                    [&ended["message"], &status["lastState"]["terminated"]["message"], &waiting["message"]].map(text);
                let last = words.iter().find_map(|words| words.lines().next_back()).unwrap_or_default();
                checks.push(
                    check(&format!("{}: {last}", text(&status["name"]))).failing(FleetProblem::SidecarFailing.cause()),
                );
            }
        }
        let image = self.installation.image_in(text(&pod["metadata"]["namespace"]));
        if let Some(image) = image.filter(|image| sidecar["image"] != *image) {
            checks.push(
                check(&format!("it runs {}, and new pods get {image}", text(&sidecar["image"])))
                    .warning(FleetProblem::OldImage.cause()),
            );
        }
        if checks.is_empty() && !runs_sidecar(pod) {
            checks.push(check("its sidecar has not started yet").not_checked());
        }
        checks
    }

    fn why_none(&self, pod: &Value) -> (FleetProblem, String) {
        let (metadata, wrongly) = (&pod["metadata"], FleetProblem::OptedInWrongly);
        let namespace = text(&metadata["namespace"]);
        match (opted_in(pod), self.namespace_labels.get(namespace).map(String::as_str)) {
            (Err(problem), _) => (wrongly, problem.to_string()),
            (Ok(Some(_)), _) | (_, Some("true"))
                if self.installation.excluded_namespaces.iter().any(|name| name == namespace) =>
            {
                (wrongly, format!("the webhook leaves {namespace} alone"))
            }
            (Ok(Some(_)), _) | (_, Some("true")) => {
                (FleetProblem::NotInjected, "it opted in, and has no sidecar".to_owned())
            }
            _ if !metadata["annotations"][INJECT_LABEL].is_null() => {
                (wrongly, format!("{INJECT_LABEL} is an annotation here"))
            }
            (_, Some(value)) if value != "false" => (wrongly, format!("its namespace's label is {value:?}")),
            _ => (wrongly, format!("it has {PREFIX} settings, and no label {INJECT_LABEL}")),
        }
    }
}

fn status_of<'a>(pod: &'a Value, name: &str) -> Option<&'a Value> {
    items(&pod["status"]["initContainerStatuses"]).iter().find(|status| status["name"] == name)
}
