//! Answers one AdmissionReview. The webhook's selectors have already chosen the pods.

use base64::Engine;
use json_patch::Patch;
use serde_json::{Value, json};

use super::namespaces::SettingsByNamespace;
use crate::kubernetes::inject::{self, PodError, SidecarSettings};

const VERSION: &str = "admission.k8s.io/v1";

#[derive(Debug, thiserror::Error)]
pub enum NotAReview {
    #[error("the body is not JSON: {0}")]
    Json(#[from] serde_json::Error),
    #[error("expected an AdmissionReview of {VERSION}, with a request.uid")]
    Shape,
}

/// Refusing a pod is not an error: the result is a review with `allowed: false`.
pub fn review(body: &[u8], settings: &SettingsByNamespace) -> Result<Value, NotAReview> {
    let review: Value = serde_json::from_slice(body)?;
    let request = &review["request"];
    if review["apiVersion"] != VERSION || review["kind"] != "AdmissionReview" || !request["uid"].is_string() {
        return Err(NotAReview::Shape);
    }
    let (namespace, metadata) = (request["namespace"].as_str(), &request["object"]["metadata"]);
    let pod = metadata["name"].as_str().or(metadata["generateName"].as_str());

    let mut response = json!({"uid": request["uid"], "allowed": true});
    match admit(request, settings.of(namespace.unwrap_or_default())) {
        Ok(Admitted { patch, warnings }) => {
            if !patch.is_empty() {
                tracing::info!(namespace, pod, dry_run = request["dryRun"].as_bool(), "injected");
                response["patchType"] = json!("JSONPatch");
                response["patch"] = json!(base64::engine::general_purpose::STANDARD.encode(json!(patch).to_string()));
            }
            // Logged too, since a controller shows its warnings to nobody.
            for warning in &warnings {
                tracing::warn!(namespace, pod, warning, "admitted");
            }
            if !warnings.is_empty() {
                response["warnings"] = warnings.iter().map(|warning| format!("etcd-sidecar: {warning}")).collect();
            }
        }
        Err(refusal) => {
            let reason = refusal.to_string();
            tracing::warn!(namespace, pod, reason, "refused");
            response["allowed"] = json!(false);
            response["status"] = json!({"code": 400, "message": reason});
        }
    }
    Ok(json!({"apiVersion": VERSION, "kind": "AdmissionReview", "response": response}))
}

#[derive(Default)]
struct Admitted {
    patch: Patch,
    warnings: Vec<String>,
}

fn admit(request: &Value, settings: &SidecarSettings) -> Result<Admitted, PodError> {
    let original = &request["object"];
    if request["operation"] != "CREATE" || request["kind"]["kind"] != "Pod" || request["kind"]["group"] != "" {
        return Ok(Admitted::default());
    }
    match (inject::opted_in(original)?, inject::unsupported_reason(original)) {
        (Some(false), _) => {
            inject::check_left_alone(original, settings)?;
            return Ok(Admitted::default());
        }
        // A namespace's label must not keep a node's agents from starting.
        (None, Some(reason)) => {
            inject::check_left_alone(original, settings)?;
            return Ok(Admitted { patch: Patch::default(), warnings: vec![format!("not injected: {reason}")] });
        }
        _ => {}
    }
    let mut injected = original.clone();
    let warnings = match inject::is_injected(original) && inject::unsupported_reason(original).is_none() {
        true => inject::follow_later_changes(&mut injected, settings),
        false => inject::inject(&mut injected, settings),
    }?;
    Ok(Admitted { patch: json_patch::diff(original, &injected), warnings })
}
