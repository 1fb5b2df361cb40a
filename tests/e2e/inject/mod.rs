//! `inject`, `webhook` and the CNI plugin, as far as they can be shown with no cluster. See also tests/kubernetes.

mod app_ca;
mod cni;
mod fleet;
mod locks;
mod manifests;
mod pods;
mod proxies;
mod webhook;
mod writers;

use serde_json::{Value, json};

use crate::lab::{sh, write};

const INJECT: &str = "etcd-sidecar inject --image registry.example/sidecar:1";

fn pod() -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "web"},
        "spec": {"containers": [{"name": "app", "image": "app"}]},
    })
}

/// The keys are written without their prefix.
fn annotated(annotations: &[(&str, &str)]) -> Value {
    let mut pod = pod();
    for (key, value) in annotations {
        pod["metadata"]["annotations"][format!("etcd-sidecar/{key}")] = json!(value);
    }
    pod
}

#[track_caller]
fn inject(object: &Value) -> Value {
    inject_with("", object)
}

#[track_caller]
fn inject_with(flags: &str, object: &Value) -> Value {
    write("in.json", object.to_string());
    serde_json::from_str(&sh(&format!("{INJECT} {flags} in.json")).ok()).unwrap()
}

#[track_caller]
fn assert_refused(object: &Value, words: &[&str]) {
    write("in.json", object.to_string());
    sh(&format!("{INJECT} in.json")).fails_with_one_line(words);
}

fn names(list: &Value) -> Vec<&str> {
    list.as_array().into_iter().flatten().map(|item| item["name"].as_str().unwrap()).collect()
}

/// The variables of an added container, as `NAME=value` with no prefix. Those that every sidecar has are left out.
fn variables(pod: &Value, container: usize) -> Vec<String> {
    let env = pod["spec"]["initContainers"][container]["env"].as_array().unwrap().iter();
    let usual = ["ETCD_SIDECAR_RESTART_ON_CRASH", "ETCD_SIDECAR_INJECTED", "ETCD_SIDECAR_EXIT_UNLESS_READY"];
    env.filter(|entry| usual.iter().all(|name| entry["name"] != *name))
        .filter_map(|entry| {
            Some(format!("{}={}", entry["name"].as_str()?.strip_prefix("ETCD_SIDECAR_")?, entry["value"].as_str()?))
        })
        .collect()
}
