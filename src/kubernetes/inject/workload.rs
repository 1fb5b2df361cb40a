//! Finds the pods in a Kubernetes object.

use serde_json::Value;

use super::settings::SidecarSettings;
use super::{PodError, pod, ways_round};
use crate::kubernetes::json::items;
use crate::kubernetes::keys::{INJECT_LABEL, PREFIX};

/// The `apiVersion` and `kind` of an object that states none, as the items of a PodList may.
pub type DefaultType = (String, String);

#[derive(Debug, thiserror::Error)]
pub enum WorkloadError {
    #[error("expected a Kubernetes object, which is a mapping with apiVersion and kind")]
    NotAnObject,
    #[error("{kind} {name:?}: {problem}")]
    In { kind: String, name: String, problem: Box<Self> },
    #[error("there is no {0}")]
    NoTemplate(String),
    #[error("{key:?} has no effect on the workload itself: move it to {path}.metadata")]
    Misplaced { key: String, path: String },
    #[error(transparent)]
    Pod(#[from] PodError),
}

/// If `object` is a list, the type that its items have by default.
pub fn list_type(object: &Value) -> Option<DefaultType> {
    // A custom resource's kind may end in `List` too, but it has a `spec`.
    let kind = object["kind"].as_str()?.strip_suffix("List").filter(|_| object["spec"].is_null())?;
    Some((object["apiVersion"].as_str().unwrap_or_default().to_owned(), kind.to_owned()))
}

/// Injects every pod in `object` that has not opted out. Returns warnings.
pub fn inject(
    object: &mut Value,
    default_type: &DefaultType,
    settings: &SidecarSettings,
) -> Result<Vec<String>, WorkloadError> {
    // kubectl skips empty documents too.
    if object.is_null() {
        return Ok(Vec::new());
    }
    if !object.is_object() {
        return Err(WorkloadError::NotAnObject);
    }
    let version = object["apiVersion"].as_str().unwrap_or(&default_type.0).to_owned();
    let kind = object["kind"].as_str().unwrap_or(&default_type.1).to_owned();
    if let (Some(default_type), Some(Value::Array(items))) = (list_type(object), object.get_mut("items")) {
        let warnings = items.iter_mut().map(|item| inject(item, &default_type, settings));
        return Ok(warnings.collect::<Result<Vec<_>, _>>()?.concat());
    }
    let metadata = &object["metadata"];
    let name = metadata["name"].as_str().or(metadata["generateName"].as_str()).unwrap_or_default().to_owned();
    // Custom resources reuse these kinds in groups of their own.
    let pointer = match (version.split_once('/').map_or("", |(group, _)| group), kind.as_str()) {
        ("", "Pod") => "",
        ("", "PodTemplate") => "/template",
        ("", "ReplicationController")
        | ("apps", "Deployment" | "StatefulSet" | "DaemonSet" | "ReplicaSet")
        | ("batch", "Job") => "/spec/template",
        ("batch", "CronJob") => "/spec/jobTemplate/spec/template",
        _ if holds_pod(object) => {
            return Ok(vec![format!(
                "kind {kind:?} of {version:?} is left unchanged, though {name:?} holds a pod template: only the webhook can inject its pods"
            )]);
        }
        _ => return Ok(Vec::new()),
    };
    match inject_at(object, pointer, settings) {
        Ok(warnings) => Ok(warnings.iter().map(|warning| format!("{kind} {name:?}: {warning}")).collect()),
        Err(problem) => Err(WorkloadError::In { kind, name, problem: problem.into() }),
    }
}

fn inject_at(object: &mut Value, pointer: &str, settings: &SidecarSettings) -> Result<Vec<String>, WorkloadError> {
    let path = pointer.trim_start_matches('/').replace('/', ".");
    let metadata = object["metadata"].clone();
    let pod = object.pointer_mut(pointer).ok_or_else(|| WorkloadError::NoTemplate(path.clone()))?;
    if pod::opted_in(pod).map_err(PodError::from)? == Some(false) {
        pod::remove(pod);
        ways_round::check_left_alone(pod, settings).map_err(PodError::from)?;
        return Ok(Vec::new());
    }
    if let Some(key) = misplaced(&metadata, &pod["metadata"]) {
        return Err(WorkloadError::Misplaced { key: key.to_owned(), path });
    }
    Ok(pod::inject(pod, settings)?)
}

/// Whether `value` holds, at any depth, a pod spec that has not opted out.
fn holds_pod(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(holds_pod),
        Value::Object(_) if pod::opted_in(value) == Ok(Some(false)) => false,
        Value::Object(fields) => {
            items(&value["containers"]).iter().any(Value::is_object) || fields.values().any(holds_pod)
        }
        _ => false,
    }
}

/// A setting in a workload's metadata that its pods do not have.
fn misplaced<'a>(workload: &'a Value, pod: &Value) -> Option<&'a str> {
    if workload["labels"][INJECT_LABEL] == "false" && pod["labels"][INJECT_LABEL].is_null() {
        return Some(INJECT_LABEL);
    }
    let mut keys = workload["annotations"].as_object()?.keys().map(String::as_str);
    keys.find(|key| key.starts_with(PREFIX) && pod["annotations"].get(key).is_none())
}
