//! Finds the pods in a Kubernetes object.

use serde_json::Value;

use super::pod;
use super::settings::SidecarSettings;
use crate::kubernetes::json::items;
use crate::kubernetes::keys::{INJECT_LABEL, PREFIX};

/// The `apiVersion` and `kind` of an object that states none, as the items of a PodList may.
pub type Implied = (String, String);

/// What its items imply, if `object` is a list.
pub fn list_type(object: &Value) -> Option<Implied> {
    // A custom kind may end so too.
    let kind = object["kind"].as_str()?.strip_suffix("List").filter(|_| object["spec"].is_null())?;
    Some((object["apiVersion"].as_str().unwrap_or_default().to_owned(), kind.to_owned()))
}

/// Injects every pod in `object` that has not opted out. Returns warnings.
pub fn inject(object: &mut Value, implied: &Implied, settings: &SidecarSettings) -> Result<Vec<String>, String> {
    // As kubectl does.
    if object.is_null() {
        return Ok(Vec::new());
    }
    if !object.is_object() {
        return Err("expected a Kubernetes object, which is a mapping with apiVersion and kind".to_owned());
    }
    let version = object["apiVersion"].as_str().unwrap_or(&implied.0).to_owned();
    let kind = object["kind"].as_str().unwrap_or(&implied.1).to_owned();
    if let (Some(implied), Some(Value::Array(items))) = (list_type(object), object.get_mut("items")) {
        let warnings = items.iter_mut().map(|item| inject(item, &implied, settings));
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
    let named = |text: String| format!("{kind} {name:?}: {text}");
    Ok(inject_at(object, pointer, settings).map_err(named)?.into_iter().map(named).collect())
}

fn inject_at(object: &mut Value, pointer: &str, settings: &SidecarSettings) -> Result<Vec<String>, String> {
    let path = pointer.trim_start_matches('/').replace('/', ".");
    let metadata = object["metadata"].clone();
    let pod = object.pointer_mut(pointer).ok_or_else(|| format!("there is no {path}"))?;
    if pod::opted_in(pod)? == Some(false) {
        pod::remove(pod);
        return Ok(Vec::new());
    }
    if let Some(key) = misplaced(&metadata, &pod["metadata"]) {
        return Err(format!("{key:?} has no effect on the workload itself: move it to {path}.metadata"));
    }
    pod::inject(pod, settings)
}

/// One that has not opted out, wherever the kind keeps it.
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
