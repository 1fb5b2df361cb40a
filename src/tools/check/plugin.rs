//! Whether the CNI plugin is on the nodes, and for the pods that rely on it.

use serde_json::Value;

use super::api::{Api, ApiError, text, title};
use crate::kubernetes::json::items;
use crate::kubernetes::keys::CNI_POLICY;
use crate::telemetry::FleetProblem;
use crate::tools::report::{Check, Topic};

const SELECTOR: &str = "labelSelector=app.kubernetes.io%2Fname%3Detcd-sidecar-cni&";

/// `is_needed` says whether new pods rely on the plugin. `pods` are those that exist.
pub async fn checks(api: &Api, is_needed: bool, pods: &[Value]) -> Vec<Check> {
    let daemon_sets = match api.list("/apis/apps/v1/daemonsets", SELECTOR, |_| true).await {
        Ok(daemon_sets) => daemon_sets,
        Err(problem) => return vec![Check::new(Topic::Cni, "", problem.to_string()).not_checked()],
    };
    if daemon_sets.is_empty() {
        return without_installer(is_needed, pods);
    }
    let mut checks = Vec::new();
    for daemon_set in &daemon_sets {
        checks.extend(of_daemon_set(api, daemon_set).await);
    }
    checks
}

fn without_installer(is_needed: bool, pods: &[Value]) -> Vec<Check> {
    let mut checks = Vec::new();
    if is_needed {
        let check = Check::new(Topic::Cni, "", "new pods rely on it, and it has no installer");
        checks.push(check.failing(FleetProblem::CniNotStarted.cause()));
    }
    for pod in pods {
        if pod["metadata"]["annotations"][CNI_POLICY].is_string() {
            let check = Check::new(Topic::Cni, &title(pod), "its rules come from the plugin");
            checks.push(check.warning(FleetProblem::CniUninstalled.cause()));
        }
    }
    if checks.is_empty() {
        checks.push(Check::new(Topic::Cni, "", "not installed: init containers make the rules"));
    }
    checks
}

async fn of_daemon_set(api: &Api, daemon_set: &Value) -> Vec<Check> {
    let ready = daemon_set["status"]["numberReady"].as_u64().unwrap_or(0);
    let wanted = daemon_set["status"]["desiredNumberScheduled"].as_u64().unwrap_or(0);
    let summary = format!("is in place on {ready} of {wanted} nodes");
    let check = |detail: &str| Check::new(Topic::Cni, &title(daemon_set), detail);
    if ready >= wanted.max(1) {
        return vec![check(&summary)];
    }
    match of_unready_installers(api, daemon_set).await {
        Ok(checks) if checks.is_empty() => {
            vec![check(&format!("{summary}, and installers are missing")).failing(FleetProblem::CniNotStarted.cause())]
        }
        Ok(checks) => checks,
        Err(problem) => {
            let detail = format!("{summary}, and its pods cannot be read: {problem}");
            vec![check(&detail).failing(FleetProblem::NotVisible.cause())]
        }
    }
}

async fn of_unready_installers(api: &Api, daemon_set: &Value) -> Result<Vec<Check>, ApiError> {
    let scope = format!("/api/v1/namespaces/{}", text(&daemon_set["metadata"]["namespace"]));
    let is_own_and_unready = |pod: &Value| {
        pod["metadata"]["ownerReferences"][0]["uid"] == daemon_set["metadata"]["uid"]
            && pod["status"]["containerStatuses"][0]["ready"] != true
    };
    let installers = api.list(&format!("{scope}/pods"), SELECTOR, is_own_and_unready).await?;
    // Without events, the pod's own status is all there is to show.
    let events = api.list(&format!("{scope}/events"), "fieldSelector=type%3DWarning&", |_| true).await;
    let events = events.unwrap_or_default();
    Ok(installers.iter().map(|installer| of_installer(installer, &events)).collect())
}

fn of_installer(pod: &Value, events: &[Value]) -> Check {
    let check = |detail: &str| Check::new(Topic::Cni, &title(pod), detail);
    let status = &pod["status"]["containerStatuses"][0];
    let node = pod["spec"]["nodeName"].as_str().unwrap_or("its node");
    // Only a container that has been made has a log.
    if status["containerID"].is_string() {
        return check(&format!("is not ready on {node}")).failing(FleetProblem::CniMissing.cause());
    }
    let event = events.iter().rfind(|event| event["involvedObject"]["uid"] == pod["metadata"]["uid"]);
    let condition = items(&pod["status"]["conditions"]).iter().find(|condition| condition["type"] == "PodScheduled");
    let sources = [Some(&status["state"]["waiting"]), event, condition];
    let reason = sources.into_iter().flatten().find_map(|source| source["message"].as_str());
    let detail = format!("has not started on {node}: {}", reason.unwrap_or("no reason is given yet"));
    check(&detail).failing(FleetProblem::CniNotStarted.cause())
}
