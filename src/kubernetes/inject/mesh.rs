//! Lets the sidecar and a mesh's proxy share a pod. The proxy is exempted from capture, since otherwise each of the
//! two would capture the other's dials, for ever.

use serde_json::{Value, json};

use super::SidecarSettings;
use super::containers::{INIT, SIDECAR, admin_port, is_copier, variable};
use super::pod::cni_policy;
use crate::config::variable_name;
use crate::kubernetes::flags::entries;
use crate::kubernetes::json::{containers_of, run_as_user};
use crate::kubernetes::keys::CNI_POLICY;

/// In Istio's ambient mode the node's proxy dials from inside the pod, as root, and marks its sockets.
const AMBIENT_MARK: &str = "0x539/0xfff";

struct Mesh {
    /// The prefix of its containers' names.
    prefix: &'static str,
    usual_uid: u64,
    /// The label or annotation that asks for its proxy, and the value that does.
    request: (&'static str, &'static str),
}

const ISTIO: Mesh = Mesh { prefix: "istio-", usual_uid: 1337, request: ("sidecar.istio.io/inject", "true") };
const LINKERD: Mesh = Mesh { prefix: "linkerd-", usual_uid: 2102, request: ("linkerd.io/inject", "enabled") };

/// For an injected pod. Idempotent. Returns warnings.
///
/// Any pod can claim to have a mesh's proxy, so where the exemptions are locked it gets only the platform's own.
pub fn make_room_for_meshes(pod: &mut Value, settings: &SidecarSettings) -> Vec<String> {
    if ISTIO.uid_in(pod).is_some() {
        probe_from_inside(pod);
    }
    let mut warnings = Vec::new();
    if pod["metadata"]["labels"]["istio.io/dataplane-mode"] == "ambient" {
        warnings.extend(exempt(pod, "exempt-marks", AMBIENT_MARK, settings));
    }
    for uid in proxies_uids(pod, &mut warnings) {
        warnings.extend(exempt(pod, "exempt-uids", &uid, settings));
    }
    warnings
}

/// Returns a warning if a lock forbids it.
fn exempt(pod: &mut Value, flag: &str, value: &str, settings: &SidecarSettings) -> Option<String> {
    let Some(lock) = settings.lock_on(flag) else {
        add_to_rules(pod, flag, &[value.to_owned()]);
        return None;
    };
    if entries(settings.default_for(flag).unwrap_or_default()).any(|listed| listed == value) {
        return None;
    }
    Some(format!(
        "the mesh's proxy is not exempted, since the platform locks {lock}: leave etcd's ports out of the mesh, or have {value} added to the default of {flag}"
    ))
}

/// Istio sends HTTP probes through its proxy, which may start only once the sidecar has passed its own.
fn probe_from_inside(pod: &mut Value) {
    let containers = pod.pointer_mut("/spec/initContainers").and_then(Value::as_array_mut);
    let sidecar = containers.and_then(|all| all.iter_mut().find(|container| container["name"] == SIDECAR));
    let Some((port, sidecar)) = sidecar.and_then(|sidecar| Some((admin_port(sidecar)?, sidecar))) else { return };
    for (name, path) in [("startupProbe", "/readyz"), ("readinessProbe", "/readyz"), ("livenessProbe", "/healthz")] {
        if let Some(Value::Object(probe)) = sidecar.get_mut(name) {
            probe.shift_remove("httpGet");
            probe.insert("exec".to_owned(), json!({"command": ["etcd-sidecar", "probe", port.to_string(), path]}));
        }
    }
}

/// Those that no app shares.
fn proxies_uids(pod: &Value, warnings: &mut Vec<String>) -> Vec<String> {
    let mut uids = Vec::new();
    for (mesh, uid) in [ISTIO, LINKERD].iter().filter_map(|mesh| Some((mesh, mesh.uid_in(pod)?))) {
        // A copier has the uid of the container that it reads for, and makes no connections.
        let is_apps = |container: &&Value| {
            !is_copier(container) && !container["name"].as_str().is_some_and(|name| name.starts_with(mesh.prefix))
        };
        match containers_of(pod).filter(is_apps).find(|container| run_as_user(&pod["spec"], container) == Some(uid)) {
            Some(app) => warnings.push(format!(
                "uid {uid} of the mesh's proxy is not exempted, since container {} has it too and would escape capture: leave etcd's ports out of the mesh",
                app["name"]
            )),
            // An image's own user cannot be seen here, and is often root.
            None if uid == 0 => warnings.push(
                "the mesh's proxy is not exempted, since it runs as root and any app that does would escape capture: leave etcd's ports out of the mesh".to_owned(),
            ),
            None => uids.push(uid.to_string()),
        }
    }
    uids
}

/// Adds values to one of `init`'s lists.
fn add_to_rules(pod: &mut Value, flag: &str, values: &[String]) {
    let extended = |list: &str| {
        let missing = values.iter().map(String::as_str).filter(|value| entries(list).all(|listed| listed != *value));
        entries(list).chain(missing).collect::<Vec<_>>().join(",")
    };
    if let Some(mut policy) = cni_policy(pod) {
        let list = policy.entry(flag.to_owned()).or_default();
        *list = extended(list);
        pod["metadata"]["annotations"][CNI_POLICY] = json!(policy).to_string().into();
    }
    let containers = pod.pointer_mut("/spec/initContainers").and_then(Value::as_array_mut);
    let init = containers.and_then(|containers| containers.iter_mut().find(|container| container["name"] == INIT));
    if let Some(Value::Array(env)) = init.and_then(|init| init.get_mut("env")) {
        let name = variable_name(flag);
        match env.iter_mut().find(|entry| entry["name"] == name) {
            Some(entry) => entry["value"] = extended(entry["value"].as_str().unwrap_or_default()).into(),
            None => env.push(variable(flag, &extended(""))),
        }
    }
}

impl Mesh {
    fn uid_in(&self, pod: &Value) -> Option<u64> {
        let (key, value) = self.request;
        match containers_of(pod).find(|container| container["name"] == format!("{}proxy", self.prefix)) {
            Some(proxy) => run_as_user(&pod["spec"], proxy).or(Some(self.usual_uid)),
            None => ["labels", "annotations"]
                .iter()
                .any(|part| pod["metadata"][part][key] == value)
                .then_some(self.usual_uid),
        }
    }
}
