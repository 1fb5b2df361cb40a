//! Finds the pods in a Kubernetes object.

use serde_json::Value;

use super::keys::{INJECT_LABEL, PREFIX};
use super::pod;
use super::settings::SidecarSettings;

/// Injects every pod in `object` that has not opted out. Returns warnings.
pub fn inject(object: &mut Value, settings: &SidecarSettings) -> Result<Vec<String>, String> {
    inject_as(object, ("", ""), settings)
}

/// The items of a typed list, such as a PodList, may leave their type to be `implied`.
fn inject_as(object: &mut Value, implied: (&str, &str), settings: &SidecarSettings) -> Result<Vec<String>, String> {
    if !object.is_object() {
        return Err("expected a Kubernetes object, which is a mapping with apiVersion and kind".to_owned());
    }
    let version = object["apiVersion"].as_str().unwrap_or(implied.0).to_owned();
    let kind = object["kind"].as_str().unwrap_or(implied.1).to_owned();
    if let (Some(item_kind), Some(Value::Array(items))) = (kind.strip_suffix("List"), object.get_mut("items")) {
        let warnings = items.iter_mut().map(|item| inject_as(item, (&version, item_kind), settings));
        return Ok(warnings.collect::<Result<Vec<_>, _>>()?.concat());
    }
    // Custom resources reuse these kinds in groups of their own.
    let pointer = match (version.split_once('/').map_or("", |(group, _)| group), kind.as_str()) {
        ("", "Pod") => "",
        ("", "ReplicationController")
        | ("apps", "Deployment" | "StatefulSet" | "DaemonSet" | "ReplicaSet")
        | ("batch", "Job") => "/spec/template",
        ("batch", "CronJob") => "/spec/jobTemplate/spec/template",
        _ if contains_opted_in_pod(object) => {
            return Ok(vec![format!(
                "kind {kind:?} of {version:?} is left unchanged: only the webhook can inject its pods"
            )]);
        }
        _ => return Ok(Vec::new()),
    };
    let metadata = &object["metadata"];
    let name = metadata["name"].as_str().or(metadata["generateName"].as_str()).unwrap_or_default().to_owned();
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

fn contains_opted_in_pod(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(contains_opted_in_pod),
        Value::Object(fields) => {
            value["spec"]["containers"].is_array() && pod::opted_in(value) == Ok(Some(true))
                || fields.values().any(contains_opted_in_pod)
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
