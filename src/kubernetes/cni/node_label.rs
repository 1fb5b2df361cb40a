//! Keeps pods off nodes that lack the plugin: the installer labels its node, and the webhook makes pods select that.

use std::time::Duration;

use serde_json::Value;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::api;
use crate::kubernetes::keys::{CNI_NODE_LABEL, CNI_POLICY};

/// A kubelet that restarts ends the pods whose selector its node no longer matches. So the label outlasts the moment
/// in which a primary CNI rewrites its file.
const GRACE: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// Someone may have taken the label off.
const REFRESH_INTERVAL: Duration = Duration::from_secs(300);

/// For an injected pod. It changes only one whose rules the plugin installs.
pub fn select_nodes_with_plugin(pod: &mut Value) {
    // A pod that names its node does not wait for the label: the kubelet would fail it.
    let is_bound = pod["spec"]["nodeName"].as_str().is_some_and(|name| !name.is_empty());
    if is_bound || pod["metadata"]["annotations"][CNI_POLICY].is_null() {
        return;
    }
    if let Some(Value::Object(spec)) = pod.get_mut("spec")
        && let selector @ (Value::Null | Value::Object(_)) = spec.entry("nodeSelector").or_insert(Value::Null)
    {
        selector[CNI_NODE_LABEL] = "true".into();
    }
}

/// Makes the label follow `has_plugin`, and never returns.
pub(super) async fn keep_current(node: &str, mut has_plugin: watch::Receiver<bool>) {
    let mut last_problem = None;
    loop {
        _ = timeout(GRACE, has_plugin.wait_for(|has_plugin| *has_plugin)).await;
        let wanted = *has_plugin.borrow_and_update();
        match api::label_node(node, wanted).await {
            Ok(()) => {
                last_problem = None;
                _ = timeout(REFRESH_INTERVAL, has_plugin.changed()).await;
            }
            Err(error) => {
                let problem = error.to_string();
                if last_problem.as_ref() != Some(&problem) {
                    tracing::warn!(problem, label = CNI_NODE_LABEL, "the node's label cannot be changed");
                }
                last_problem = Some(problem);
                sleep(RETRY_INTERVAL).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_an_unbound_pod_that_needs_the_plugin_selects_its_nodes() {
        let cases = [
            (Some("{}"), json!({}), json!({CNI_NODE_LABEL: "true"})),
            (Some("{}"), json!({"nodeSelector": {"pool": "a"}}), json!({"pool": "a", CNI_NODE_LABEL: "true"})),
            (Some("{}"), json!({"nodeName": "a"}), Value::Null),
            (Some("{}"), json!({"nodeSelector": 7}), json!(7)),
            (None, json!({}), Value::Null),
        ];
        for (policy, spec, expected) in cases {
            let mut pod = json!({"metadata": {"annotations": {CNI_POLICY: policy}}, "spec": spec});
            select_nodes_with_plugin(&mut pod);
            assert_eq!(pod["spec"]["nodeSelector"], expected, "{spec}");
        }
    }
}
