//! Helpers for Kubernetes objects as untyped JSON.

use serde_json::Value;

/// The items of a list that may be absent.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Its init containers, then the others.
pub fn containers_of(pod: &Value) -> impl Iterator<Item = &Value> {
    items(&pod["spec"]["initContainers"]).iter().chain(items(&pod["spec"]["containers"]))
}

/// The container's `runAsUser`, or else the pod's.
pub fn run_as_user(spec: &Value, container: &Value) -> Option<u64> {
    [container, spec].iter().find_map(|holder| holder["securityContext"]["runAsUser"].as_u64())
}

/// Of several entries with one name, the container gets the last.
pub fn variable_of<'a>(container: &'a Value, name: &str) -> Option<&'a Value> {
    items(&container["env"]).iter().rfind(|variable| variable["name"] == name)
}

/// The names of the Secrets that a volume is made from.
pub fn secrets_in_volume(volume: &Value) -> Vec<&str> {
    let mut names = vec![&volume["secret"]["secretName"], &volume["csi"]["nodePublishSecretRef"]["name"]];
    names.extend(items(&volume["projected"]["sources"]).iter().map(|source| &source["secret"]["name"]));
    names.into_iter().filter_map(Value::as_str).collect()
}

/// The names of the Secrets that a container takes variables from.
pub fn secrets_in_variables(container: &Value) -> Vec<&str> {
    let single = items(&container["env"]).iter().map(|variable| &variable["valueFrom"]["secretKeyRef"]["name"]);
    let whole = items(&container["envFrom"]).iter().map(|source| &source["secretRef"]["name"]);
    single.chain(whole).filter_map(Value::as_str).collect()
}
