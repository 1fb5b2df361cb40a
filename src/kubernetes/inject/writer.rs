//! `identity-from`: starts the sidecar after the container that writes its identity. The other way round, each would
//! wait for the other.

use serde_json::{Value, json};

use super::containers::{SIDECAR, is_copier, setting};
use super::pod::{cni_policy, sidecar_of};
use super::{PodError, app_ca, proxies};
use crate::kubernetes::flags::entries;
use crate::kubernetes::json::{containers_of, items, run_as_user};
use crate::kubernetes::keys::PREFIX;

/// For an injected pod. Idempotent, because a later webhook such as Vault's may add the writer. Returns a warning.
pub fn start_after_writer(pod: &mut Value) -> Result<Option<String>, PodError> {
    let Some(name) = sidecar_of(pod).and_then(|sidecar| setting(sidecar, "identity-from")).map(str::to_owned) else {
        return Ok(None);
    };
    let Some(writer) = containers_of(pod).find(|container| container["name"] == name) else {
        return Ok(Some(format!(
            "{PREFIX}identity-from is {name:?}, and the pod will not start unless a later webhook adds that container"
        )));
    };
    if needs_the_sidecar(pod, writer) {
        return Err(PodError::WriterUsesProxy(name));
    }
    let (mut first, mut apps) =
        (items(&pod["spec"]["initContainers"]).to_vec(), items(&pod["spec"]["containers"]).to_vec());
    let position = |list: &[Value], name: &str| list.iter().position(|container| container["name"] == name);
    if let Some(index) = position(&apps, &name) {
        // An ordinary container starts only after the sidecar is ready, so the writer becomes a native sidecar.
        let mut writer = apps.remove(index);
        if apps.is_empty() {
            return Err(PodError::WriterIsTheApp(name));
        }
        writer["restartPolicy"] = json!("Always");
        first.insert(first.iter().rposition(|container| !is_copier(container)).map_or(0, |last| last + 1), writer);
    }
    if let (Some(sidecar), Some(writer)) = (position(&first, SIDECAR), position(&first, &name))
        && sidecar < writer
    {
        // The CA bundles and the copiers' binary come from the sidecar, so what starts before it does without.
        let mut moved: Vec<_> = first.drain(sidecar..=writer).filter(|container| !is_copier(container)).collect();
        moved[1..].iter_mut().for_each(app_ca::unmount);
        moved.rotate_left(1);
        first.splice(sidecar..sidecar, moved);
    }
    (pod["spec"]["initContainers"], pod["spec"]["containers"]) = (first.into(), apps.into());
    Ok(None)
}

/// The rules send an HTTP proxy's traffic through the sidecar, which is not running yet.
fn needs_the_sidecar(pod: &Value, writer: &Value) -> bool {
    let policy = cni_policy(pod);
    let rule = |flag: &str| match &policy {
        Some(policy) => policy.get(flag).map(String::as_str),
        None => containers_of(pod)
            .filter(|container| container["args"] == json!(["init"]))
            .find_map(|init| setting(init, flag)),
    };
    let lists = |flag: &str, value: &str| rule(flag).is_some_and(|list| entries(list).any(|entry| entry == value));
    let is_exempt = run_as_user(&pod["spec"], writer).is_some_and(|uid| lists("exempt-uids", &uid.to_string()));
    let used = proxies::find(&[writer], &mut Vec::new()).literal;
    !is_exempt && used.iter().any(|proxy| lists("http-proxy", &format!("http://{}", proxy.0)))
}
