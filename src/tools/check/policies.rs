//! Which pods use the identity, and under which policy.

use std::collections::{BTreeSet, HashMap};

use base64::Engine;
use http::Method;
use serde_json::Value;

use super::api::{Api, ApiError, text, title};
use super::exposition::{label, series};
use super::installation::Installation;
use crate::kubernetes::inject::{SIDECAR, has_policy, identity_secrets, policy_configmap, sidecar_of};
use crate::kubernetes::json::{containers_of, items, secrets_in_variables, secrets_in_volume};
use crate::policy::Policy;
use crate::telemetry::{FleetProblem, PolicyInfo, policy_digest};
use crate::tools::report::{Check, Topic};

/// The Secrets that containers other than a sidecar can read. It keeps no pods, since it sees all of a cluster's.
#[derive(Default)]
pub struct SecretReaders(Vec<SecretReader>);

struct SecretReader {
    namespace: String,
    pod: String,
    secrets: BTreeSet<String>,
}

impl SecretReaders {
    pub fn note(&mut self, pod: &Value) {
        if matches!(text(&pod["status"]["phase"]), "Succeeded" | "Failed") {
            return;
        }
        let mut secrets = BTreeSet::new();
        for container in containers_of(pod).chain(items(&pod["spec"]["ephemeralContainers"])) {
            if container["name"] == SIDECAR && sidecar_of(pod).is_some() {
                continue;
            }
            secrets.extend(secrets_in_variables(container));
            for volume in items(&pod["spec"]["volumes"]) {
                // One that nothing mounts is within an ephemeral container's reach, but is not in use.
                if items(&container["volumeMounts"]).iter().any(|mount| mount["name"] == volume["name"]) {
                    secrets.extend(secrets_in_volume(volume));
                }
            }
        }
        if !secrets.is_empty() {
            let secrets = secrets.into_iter().map(str::to_owned).collect();
            self.0.push(SecretReader { namespace: namespace_of(pod).to_owned(), pod: title(pod), secrets });
        }
    }

    pub fn namespaces(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|reader| reader.namespace.as_str())
    }
}

/// What a running sidecar says of its policy.
pub fn loaded(pod: &Value, metrics: &str) -> Option<Check> {
    if !has_policy(pod) {
        return None;
    }
    let detail = match series(metrics, "policy_info").next() {
        Some((labels, _)) => {
            PolicyInfo { mode: label(labels, "mode").to_owned(), digest: label(labels, "digest").to_owned() }
                .to_string()
        }
        None => "its sidecar is too old to tell the mode and the digest".to_owned(),
    };
    Some(Check::new(Topic::Policy, &title(pod), detail))
}

/// The pods that use the identity with no policy. That warns only where new pods get one by default.
pub fn missing(pods: &[Value], readers: &SecretReaders, installation: &Installation) -> Vec<Check> {
    let unguarded = |namespace: &str, pod: &str, detail: &str| {
        let check = Check::new(Topic::Policy, pod, detail);
        if installation.new_pod_in(namespace).is_some_and(has_policy) {
            return check.warning(FleetProblem::NoPolicy.cause());
        }
        check
    };
    let mut checks = Vec::new();
    let bare: Vec<_> = pods.iter().filter(|pod| sidecar_of(pod).is_some() && !has_policy(pod)).collect();
    if pods.iter().chain(installation.new_pods()).any(has_policy) {
        for pod in bare {
            checks.push(unguarded(namespace_of(pod), &title(pod), "its sidecar has no policy"));
        }
    } else if !bare.is_empty() {
        checks.push(Check::new(Topic::Policy, "", "no sidecar has a policy"));
    }

    let mut identities: HashMap<&str, BTreeSet<&str>> = HashMap::new();
    for pod in pods.iter().chain(installation.new_pods()) {
        identities.entry(namespace_of(pod)).or_default().extend(identity_secrets(pod));
    }
    for reader in &readers.0 {
        let Some(identities) = identities.get(reader.namespace.as_str()) else { continue };
        if let Some(secret) = reader.secrets.iter().find(|secret| identities.contains(secret.as_str())) {
            let detail = format!("it reads the Secret {secret} itself, so no policy holds it");
            checks.push(unguarded(&reader.namespace, &reader.pod, &detail));
        }
    }
    checks
}

/// A running sidecar keeps its last good policy, so a mistake in a ConfigMap stops only the next one to start.
pub async fn configmaps(api: &Api, pods: &[Value], installation: &Installation) -> Vec<Check> {
    let in_use: BTreeSet<_> = pods.iter().map(namespace_of).collect();
    let next = installation.new_pods().filter(|pod| in_use.contains(namespace_of(pod)));
    let named: BTreeSet<_> =
        pods.iter().chain(next).filter_map(|pod| Some((namespace_of(pod), policy_configmap(pod)?))).collect();
    let mut checks = Vec::new();
    for (namespace, name) in named {
        let path = format!("/api/v1/namespaces/{namespace}/configmaps/{name}");
        let configmap = api.object(Method::GET, &path, String::new()).await;
        checks.push(judge_configmap(&format!("configmap {namespace}/{name}"), configmap));
    }
    checks
}

fn judge_configmap(subject: &str, configmap: Result<Value, ApiError>) -> Check {
    let check = |detail: &str| Check::new(Topic::Policy, subject, detail);
    let unusable = |detail: &str| check(detail).failing(FleetProblem::PolicyUnusable.cause());
    let configmap = match configmap {
        Ok(configmap) => configmap,
        Err(ApiError::NotFound(problem)) => return unusable(&problem),
        Err(problem) => return check(&problem.to_string()).not_checked(),
    };
    let Some(bytes) = file_in(&configmap) else { return unusable("it has no key policy.yaml") };
    match Policy::parse(&bytes) {
        Ok(parsed) if !parsed.warnings.is_empty() => {
            check(&parsed.warnings.join("; ")).warning(FleetProblem::PolicyMisleading.cause())
        }
        Ok(parsed) => {
            check(&PolicyInfo { mode: parsed.mode.label().to_owned(), digest: policy_digest(&bytes) }.to_string())
        }
        Err(problem) => unusable(&problem.to_string()),
    }
}

/// kubectl stores a file that is not UTF-8, as one from PowerShell, in `binaryData`.
fn file_in(configmap: &Value) -> Option<Vec<u8>> {
    match configmap["data"]["policy.yaml"].as_str() {
        Some(text) => Some(text.into()),
        None => base64::engine::general_purpose::STANDARD.decode(configmap["binaryData"]["policy.yaml"].as_str()?).ok(),
    }
}

pub fn namespace_of(object: &Value) -> &str {
    text(&object["metadata"]["namespace"])
}
