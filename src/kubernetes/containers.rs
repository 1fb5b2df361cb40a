//! The containers and volumes that a pod is given.

use serde_json::{Value, json};

use super::annotations::{Annotations, Flags};
use super::app_ca::{self, Mirrored};
use super::keys::STATE_DIR;
use super::settings::SidecarSettings;

pub const INIT: &str = "etcd-sidecar-init";
/// Also the name of its admin port, which the chart's PodMonitor scrapes.
pub const SIDECAR: &str = "etcd-sidecar";
pub const TLS_VOLUME: &str = "etcd-sidecar-tls";
pub const STATE_VOLUME: &str = "etcd-sidecar-state";

/// Where `run` looks for its identity by default.
const TLS_DIR: &str = "/etc/etcd-sidecar/tls";

pub fn init(settings: &SidecarSettings, annotations: &Annotations) -> Value {
    let mut env = vec![variable("proxy-uid", &settings.proxy_uid.to_string())];
    env.extend(variables(&annotations.capture_flags));
    // The legacy backend needs this file to be writable, and NET_RAW.
    env.push(json!({"name": "XTABLES_LOCKFILE", "value": format!("{STATE_DIR}/xtables.lock")}));
    let mut security = security_context(0);
    security["capabilities"]["add"] = json!(["NET_ADMIN", "NET_RAW"]);
    json!({
        "name": INIT,
        "image": settings.image,
        "args": ["init"],
        "env": env,
        "resources": annotations.resources.to_json(),
        "securityContext": security,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": STATE_VOLUME, "mountPath": STATE_DIR}],
    })
}

/// `app_ca` is given if apps' TLS is ended here.
pub fn sidecar(
    settings: &SidecarSettings,
    annotations: &Annotations,
    admin_port: u16,
    app_ca: Option<&[Mirrored]>,
) -> Value {
    let mut env = vec![variable("state-dir", STATE_DIR)];
    env.extend(variables(&annotations.capture_flags).chain(variables(&annotations.run_flags)));
    let mut mounts = vec![
        json!({"name": TLS_VOLUME, "mountPath": TLS_DIR, "readOnly": true}),
        json!({"name": STATE_VOLUME, "mountPath": STATE_DIR}),
    ];
    if let Some(mirrored) = app_ca {
        env.push(variable("app-ca-file", &format!("{}/{}", app_ca::DIR, app_ca::FILE)));
        mounts.push(json!({"name": app_ca::VOLUME, "mountPath": app_ca::DIR}));
        mounts.extend(mirrored.iter().map(|volume| volume.mount.clone()));
        let overlays: Vec<_> = mirrored.iter().map(|volume| volume.flag.as_str()).collect();
        env.extend((!overlays.is_empty()).then(|| variable("app-ca-overlays", &overlays.join(","))));
    }
    let probe = |path, period, failures| {
        json!({
            "httpGet": {"path": path, "port": admin_port},
            "periodSeconds": period,
            "timeoutSeconds": 3,
            "failureThreshold": failures,
        })
    };
    json!({
        "name": SIDECAR,
        "image": settings.image,
        "args": ["run"],
        "restartPolicy": "Always",
        "env": env,
        "ports": [{"name": SIDECAR, "containerPort": admin_port, "protocol": "TCP"}],
        // Holds the app back, its init containers too, until capture is seen to work.
        "startupProbe": probe("/readyz", 1, 120),
        "readinessProbe": probe("/readyz", 10, 3),
        "livenessProbe": probe("/healthz", 10, 6),
        "resources": annotations.resources.to_json(),
        "securityContext": security_context(settings.proxy_uid),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": mounts,
    })
}

pub fn volumes(settings: &SidecarSettings, annotations: &Annotations) -> [Value; 2] {
    let files = [
        (&annotations.secret_cacert, "ca.crt"),
        (&annotations.secret_cert, "tls.crt"),
        (&annotations.secret_key, "tls.key"),
    ];
    let secret = json!({
        "secretName": annotations.secret.as_ref().unwrap_or(&settings.secret),
        // The files are root's, and an fsGroup would change the app's volumes too.
        "defaultMode": 0o444,
        "items": files.map(|(key, path)| json!({"key": key.as_deref().unwrap_or(path), "path": path})),
    });
    [json!({"name": TLS_VOLUME, "secret": secret}), empty_dir(STATE_VOLUME)]
}

/// In memory, because the cluster autoscaler does not move pods that have local storage.
pub fn empty_dir(name: &str) -> Value {
    json!({"name": name, "emptyDir": {"medium": "Memory", "sizeLimit": "4Mi"}})
}

/// Spells everything out, so that nothing is inherited from the pod's context.
fn security_context(uid: u32) -> Value {
    json!({
        "runAsUser": uid,
        "runAsGroup": uid,
        "runAsNonRoot": uid != 0,
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    })
}

fn variables(flags: &Flags) -> impl Iterator<Item = Value> {
    flags.iter().map(|(flag, value)| variable(flag, value))
}

fn variable(flag: &str, value: &str) -> Value {
    // The kubelet expands `$(NAME)`, and reads `$$` as `$`.
    json!({"name": format!("ETCD_SIDECAR_{}", flag.to_uppercase().replace('-', "_")), "value": value.replace('$', "$$")})
}
