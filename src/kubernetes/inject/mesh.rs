//! Exempts a mesh's proxy from capture. Otherwise each of the two would capture the other's dials, for ever.

use serde_json::{Value, json};

use super::containers::{INIT, is_copier, variable};
use crate::config::variable_name;
use crate::kubernetes::flags::{Flags, entries};
use crate::kubernetes::json::{containers_of, run_as_user};
use crate::kubernetes::keys::CNI_POLICY;

const FLAG: &str = "exempt-uids";

struct Mesh {
    /// The prefix of its containers' names.
    prefix: &'static str,
    usual_uid: u64,
    /// The label or annotation that asks for its proxy, and the value that does.
    request: (&'static str, &'static str),
}

const MESHES: [Mesh; 2] = [
    Mesh { prefix: "istio-", usual_uid: 1337, request: ("sidecar.istio.io/inject", "true") },
    Mesh { prefix: "linkerd-", usual_uid: 2102, request: ("linkerd.io/inject", "enabled") },
];

/// Adds the proxy's uid to an injected pod's `--exempt-uids`. Idempotent. Returns warnings.
pub fn exempt_mesh_proxies(pod: &mut Value) -> Vec<String> {
    let (mut uids, mut warnings) = (Vec::new(), Vec::new());
    for (mesh, uid) in MESHES.iter().filter_map(|mesh| Some((mesh, mesh.uid_in(pod)?))) {
        // A copier has the uid of the container that it reads for, and makes no connections.
        let is_apps = |container: &&Value| {
            !is_copier(container) && !container["name"].as_str().is_some_and(|name| name.starts_with(mesh.prefix))
        };
        match containers_of(pod).filter(is_apps).find(|container| run_as_user(&pod["spec"], container) == Some(uid)) {
            Some(app) => warnings.push(format!(
                "uid {uid} of the mesh's proxy is not exempted, since container {} has it too and would escape capture: leave etcd's ports out of the mesh",
                app["name"]
            )),
            None => uids.push(uid.to_string()),
        }
    }
    if !uids.is_empty() {
        add_to_rules(pod, &uids);
    }
    warnings
}

fn add_to_rules(pod: &mut Value, uids: &[String]) {
    let extended = |list: &str| {
        let missing = uids.iter().map(String::as_str).filter(|uid| entries(list).all(|listed| listed != *uid));
        entries(list).chain(missing).collect::<Vec<_>>().join(",")
    };
    if let Some(Ok(mut policy)) = pod["metadata"]["annotations"][CNI_POLICY].as_str().map(serde_json::from_str::<Flags>)
    {
        let list = policy.entry(FLAG.to_owned()).or_default();
        *list = extended(list);
        pod["metadata"]["annotations"][CNI_POLICY] = json!(policy).to_string().into();
    }
    let containers = pod.pointer_mut("/spec/initContainers").and_then(Value::as_array_mut);
    let init = containers.and_then(|containers| containers.iter_mut().find(|container| container["name"] == INIT));
    if let Some(Value::Array(env)) = init.and_then(|init| init.get_mut("env")) {
        let name = variable_name(FLAG);
        match env.iter_mut().find(|entry| entry["name"] == name) {
            Some(entry) => entry["value"] = extended(entry["value"].as_str().unwrap_or_default()).into(),
            None => env.push(variable(FLAG, &extended(""))),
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
