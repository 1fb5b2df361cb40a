//! The containers and volumes that a pod is given.

use serde_json::{Value, json};

use super::app_ca::{self, Bundles, FileCopy};
use super::identity::read_only;
use crate::config::{APP_PROXIES_FILE, INJECTED, variable_name};
use crate::kubernetes::flags::Flags;
use crate::kubernetes::json::items;
use crate::kubernetes::keys::{STATE_DIR, TOKEN_DIR};
use crate::pki::COPIER_BINARY;

pub const INIT: &str = "etcd-sidecar-init";
/// Also the name of its admin port, which the chart's PodMonitor scrapes.
pub const SIDECAR: &str = "etcd-sidecar";
/// Followed by a number.
pub const COPIER: &str = "etcd-sidecar-ca-";
pub const STATE_VOLUME: &str = "etcd-sidecar-state";
/// Empty. Kubernetes mounts no service-account token where a container has a mount already.
pub const NO_TOKEN_VOLUME: &str = "etcd-sidecar-no-token";

/// What the added containers have in common.
pub struct Common<'a> {
    pub image: &'a str,
    pub resources: Value,
    /// They name the app's proxies that are known only once the pod starts.
    pub proxy_variables: Vec<Value>,
}

impl Common<'_> {
    fn proxy_env(&self) -> impl Iterator<Item = Value> {
        let record = json!({"name": APP_PROXIES_FILE, "value": format!("{STATE_DIR}/app-proxies")});
        self.proxy_variables.iter().cloned().chain((!self.proxy_variables.is_empty()).then_some(record))
    }
}

pub struct Sidecar<'a> {
    pub flags: &'a Flags,
    /// `None` leaves it to the image, the pod or the platform.
    pub uid: Option<u32>,
    pub admin_port: u16,
    /// Of the identity and the policy.
    pub mounts: Vec<Value>,
    pub first_policy: Option<Value>,
    /// Set with `app-tls: terminate`.
    pub app_ca: Option<&'a Bundles>,
}

pub fn init(common: &Common<'_>, uid: u32, flags: &Flags) -> Value {
    let mut env = vec![variable("proxy-uid", &uid.to_string())];
    env.extend(variables(flags).chain(common.proxy_env()));
    env.push(injected());
    // The legacy backend needs this file to be writable, and NET_RAW.
    env.push(json!({"name": "XTABLES_LOCKFILE", "value": format!("{STATE_DIR}/xtables.lock")}));
    let mut security = security_context(Some(0));
    security["capabilities"]["add"] = json!(["NET_ADMIN", "NET_RAW"]);
    json!({
        "name": INIT,
        "image": common.image,
        "args": ["init"],
        "env": env,
        "resources": common.resources,
        "securityContext": security,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": own_mounts(),
    })
}

pub fn sidecar(common: &Common<'_>, sidecar: Sidecar<'_>) -> Value {
    let Sidecar { flags, uid, admin_port, mounts, first_policy, app_ca } = sidecar;
    let mut env = vec![variable("state-dir", STATE_DIR)];
    env.extend(variables(flags).chain(common.proxy_env()));
    env.extend(first_policy);
    env.extend([variable("restart-on-crash", "true"), injected()]);
    let mut mounts = [mounts, own_mounts().into()].concat();
    if let Some(bundles) = app_ca {
        env.push(variable("app-ca-file", &format!("{}/{}", app_ca::DIR, app_ca::FILE)));
        mounts.push(json!({"name": app_ca::VOLUME, "mountPath": app_ca::DIR}));
        mounts.extend(bundles.mounts.iter().cloned());
        for (flag, entries) in [("app-ca-overlays", &bundles.overlays), ("app-ca-bundles", &bundles.files)] {
            env.extend((!entries.is_empty()).then(|| variable(flag, &entries.join(","))));
        }
        env.extend((bundles.copies > 0).then(|| variable("app-ca-copier", "true")));
    }
    let probe = |path, period, failures| {
        json!({
            "httpGet": {"path": path, "port": admin_port},
            "periodSeconds": period,
            "timeoutSeconds": 3,
            "failureThreshold": failures,
        })
    };
    // A pod's worker in the kubelet does nothing else while a hook runs, not even restart the identity's writer.
    let waits_for_identity = flags.contains_key("identity-from");
    if !waits_for_identity {
        env.push(variable("exit-unless-ready", "true"));
    }
    let mut sidecar = json!({
        "name": SIDECAR,
        "image": common.image,
        "args": ["run"],
        "restartPolicy": "Always",
        "env": env,
        "ports": [{"name": SIDECAR, "containerPort": admin_port, "protocol": "TCP"}],
        "readinessProbe": probe("/readyz", 10, 3),
        "livenessProbe": probe("/healthz", 10, 6),
        "resources": common.resources,
        "securityContext": security_context(uid),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": mounts,
    });
    // Either holds the app back, its init containers too, until capture is seen to work. The hook takes one round of
    // the kubelet less. A kubelet that restarts forgets a hook, which is why a sidecar that is not ready also exits.
    if waits_for_identity {
        sidecar["startupProbe"] = probe("/readyz", 1, 120);
    } else {
        let command = json!(["etcd-sidecar", "probe", admin_port.to_string(), "/readyz"]);
        sidecar["lifecycle"] = json!({"postStart": {"exec": {"command": command}}});
    }
    sidecar
}

/// An init container that reads the app's CA file as `app` would. It runs the sidecar's static binary, because the
/// app's image may have no shell.
pub fn copier(
    common: &Common<'_>,
    app: &Value,
    FileCopy { number, original, bundle, mut mounts, env }: FileCopy,
) -> Value {
    if mounts.iter().all(|mount| mount["mountPath"] != TOKEN_DIR) && !original.starts_with(TOKEN_DIR) {
        mounts.push(read_only(NO_TOKEN_VOLUME, TOKEN_DIR));
    }
    mounts.push(json!({"name": app_ca::VOLUME, "mountPath": app_ca::DIR}));
    let mut copier = json!({
        "name": format!("{COPIER}{number}"),
        "command": [format!("{}/{COPIER_BINARY}", app_ca::DIR), "copy-ca", original.replace('$', "$$"), bundle],
        "resources": common.resources,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": mounts,
    });
    for field in ["image", "imagePullPolicy", "securityContext"].into_iter().filter(|field| !app[field].is_null()) {
        copier[field] = app[field].clone();
    }
    if !env.is_empty() {
        copier["env"] = env.into();
    }
    copier
}

pub fn admin_port(sidecar: &Value) -> Option<u64> {
    sidecar["ports"][0]["containerPort"].as_u64()
}

/// The value that one of the added containers has for a flag.
pub fn setting<'a>(container: &'a Value, flag: &str) -> Option<&'a str> {
    let name = variable_name(flag);
    items(&container["env"]).iter().find(|entry| entry["name"] == name)?["value"].as_str()
}

pub fn is_copier(container: &Value) -> bool {
    container["name"].as_str().is_some_and(|name| name.starts_with(COPIER))
}

/// It has room for the binary, and for a system bundle in each of many containers. Only what is used takes memory.
pub fn app_ca_volume() -> Value {
    let mut volume = empty_dir(app_ca::VOLUME);
    volume["emptyDir"]["sizeLimit"] = "64Mi".into();
    volume
}

/// In memory, because the cluster autoscaler does not move pods that have local storage.
pub fn empty_dir(name: &str) -> Value {
    json!({"name": name, "emptyDir": {"medium": "Memory", "sizeLimit": "4Mi"}})
}

fn injected() -> Value {
    json!({"name": INJECTED, "value": "true"})
}

fn own_mounts() -> [Value; 2] {
    [json!({"name": STATE_VOLUME, "mountPath": STATE_DIR}), read_only(NO_TOKEN_VOLUME, TOKEN_DIR)]
}

/// Sets every field explicitly, so that none is inherited from the pod's security context.
fn security_context(uid: Option<u32>) -> Value {
    let mut context = json!({
        "runAsNonRoot": uid != Some(0),
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    });
    if let Some(uid) = uid {
        (context["runAsUser"], context["runAsGroup"]) = (uid.into(), uid.into());
    }
    context
}

fn variables(flags: &Flags) -> impl Iterator<Item = Value> {
    flags.iter().map(|(flag, value)| variable(flag, value))
}

pub fn variable(flag: &str, value: &str) -> Value {
    // The kubelet expands `$(NAME)`, and reads `$$` as `$`.
    json!({"name": variable_name(flag), "value": value.replace('$', "$$")})
}
