//! Whether the webhook works.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, stream};
use http::Method;
use serde_json::{Value, json};

use super::api::{Api, ApiError, text};
use crate::kubernetes::inject::{INIT, sidecar_of};
use crate::kubernetes::json::items;
use crate::kubernetes::keys::{CNI_POLICY, INJECT_LABEL, PREFIX};
use crate::telemetry::FleetProblem;
use crate::tools::report::{Check, Status, Topic};

const WEBHOOKS: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";
const WEBHOOK_SUFFIX: &str = ".inject.etcd-sidecar.internal";
const CONCURRENT_DRY_RUNS: usize = 16;

#[derive(Default)]
pub struct Installation {
    /// The sidecar image that new pods get.
    image: Option<String>,
    /// What a plain pod becomes, by namespace, since each may have settings of its own.
    new_pods: BTreeMap<String, Value>,
    has_working_webhook: bool,
    /// The webhook leaves these alone.
    pub excluded_namespaces: Vec<String>,
    /// Whether new pods rely on the CNI plugin.
    pub uses_cni: bool,
}

impl Installation {
    /// The webhook is tried with a dry run in `namespace`.
    pub async fn examine(api: &Api, namespace: &str) -> (Self, Vec<Check>) {
        let mut installation = Self::default();
        let is_own = |webhook: &Value| text(&webhook["name"]).ends_with(WEBHOOK_SUFFIX);
        let configurations =
            api.list(WEBHOOKS, "", |configuration| items(&configuration["webhooks"]).iter().any(is_own)).await;
        let expressions = configurations
            .iter()
            .flatten()
            .flat_map(|own| items(&own["webhooks"][0]["namespaceSelector"]["matchExpressions"]));
        let excluded = expressions
            .filter(|expression| expression["operator"] == "NotIn")
            .flat_map(|expression| items(&expression["values"]));
        installation.excluded_namespaces = excluded.map(|name| text(name).to_owned()).collect();

        let check = |detail: &str| Check::new(Topic::Webhook, "", detail);
        let has_none = configurations.as_ref().is_ok_and(Vec::is_empty);
        let webhook = match configurations {
            _ if has_none => check("none is installed, so only `inject` adds sidecars").not_checked(),
            _ if installation.excluded_namespaces.iter().any(|name| name == namespace) => {
                check(&format!("it leaves {namespace} alone")).not_checked()
            }
            _ => installation.try_webhook(api, namespace).await,
        };
        installation.has_working_webhook = !has_none && webhook.status != Status::Fail;
        let mut checks = vec![webhook];
        if installation.image.is_none() {
            checks.push(
                Check::new(Topic::Webhook, "image", "without a dry run, old images cannot be told").not_checked(),
            );
        }
        (installation, checks)
    }

    /// Learns what new pods get in these. A namespace that refuses the dry run stays unknown.
    pub async fn try_namespaces(&mut self, api: &Api, mut namespaces: BTreeSet<&str>) {
        namespaces
            .retain(|name| self.has_working_webhook && self.excluded_namespaces.iter().all(|other| other != name));
        let try_in = async |namespace: &str| (namespace.to_owned(), dry_run(api, namespace).await);
        let mut trying = stream::iter(namespaces).map(try_in).buffer_unordered(CONCURRENT_DRY_RUNS);
        while let Some((namespace, pod)) = trying.next().await {
            if let Ok(pod) = pod {
                self.uses_cni |= pod["metadata"]["annotations"][CNI_POLICY].is_string();
                self.new_pods.insert(namespace, pod);
            }
        }
    }

    pub fn new_pod_in(&self, namespace: &str) -> Option<&Value> {
        self.new_pods.get(namespace)
    }

    pub fn new_pods(&self) -> impl Iterator<Item = &Value> {
        self.new_pods.values()
    }

    pub fn image_in(&self, namespace: &str) -> Option<&str> {
        let own = self.new_pod_in(namespace).and_then(sidecar_of).map(|sidecar| text(&sidecar["image"]));
        own.or(self.image.as_deref())
    }

    async fn try_webhook(&mut self, api: &Api, namespace: &str) -> Check {
        let check = |detail: &str| Check::new(Topic::Webhook, "", detail);
        match dry_run(api, namespace).await {
            Ok(pod) => {
                self.image = sidecar_of(&pod).map(|sidecar| text(&sidecar["image"]).to_owned());
                self.uses_cni = pod["metadata"]["annotations"][CNI_POLICY].is_string();
                match &self.image {
                    Some(image) => check(&format!("injects {image}")),
                    None => check("a pod that opted in got no sidecar").failing(FleetProblem::WebhookBroken.cause()),
                }
            }
            Err(ApiError::Refused(problem)) if problem.contains("failed calling webhook") => {
                check(&problem).failing(FleetProblem::WebhookBroken.cause())
            }
            Err(ApiError::Refused(problem)) if problem.contains("identity-volume\" is not the pod's to set") => {
                check("it answers, and a plain pod lacks the locked identity-volume").not_checked()
            }
            Err(ApiError::Refused(problem)) if problem.contains(&format!("{WEBHOOK_SUFFIX}\" denied")) => {
                check(&format!("it refuses a plain pod, so correct the chart's sidecar.defaults: {problem}"))
                    .failing(FleetProblem::WebhookBroken.cause())
            }
            Err(ApiError::Refused(problem)) if problem.contains("PodSecurity") && problem.contains(INIT) => {
                check(&format!("injects, and {namespace} refuses its init container"))
                    .warning(FleetProblem::PodSecurity.cause())
            }
            Err(problem) => check(&format!("a dry run was refused: {problem}")).not_checked(),
        }
    }
}

async fn dry_run(api: &Api, namespace: &str) -> Result<Value, ApiError> {
    let pod = json!({
        "metadata": {
            "generateName": "etcd-sidecar-check-",
            "labels": {INJECT_LABEL: "true"},
            // This pod has no volume that a default could name.
            "annotations": {format!("{PREFIX}identity-volume"): ""},
        },
        "spec": {
            "securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [{
                "name": "app",
                "image": "none",
                "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            }],
        },
    });
    api.object(Method::POST, &format!("/api/v1/namespaces/{namespace}/pods?dryRun=All"), pod.to_string()).await
}
