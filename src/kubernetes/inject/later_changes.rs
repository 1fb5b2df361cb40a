//! A pod that comes to the webhook with its sidecar already: `inject` has added that, or the webhook is being called
//! again because a later one has changed the pod.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::containers::{INIT, SIDECAR, is_copier};
use super::pod::{check_sidecars_uid, inject, sidecar_of};
use super::{PodError, SidecarSettings, locks, mesh, pod_resources, writer};
use crate::kubernetes::cni::select_nodes_with_plugin;
use crate::kubernetes::flags::entries;
use crate::kubernetes::json::{containers_of, items};
use crate::kubernetes::keys::CNI_POLICY;

/// The sidecar's variables that depend on the app's containers start with one of these.
const FROM_THE_APP: [&str; 3] = ["ETCD_SIDECAR_HTTP_PROXY", "ETCD_SIDECAR_APP_PROX", "ETCD_SIDECAR_APP_CA_"];

/// Treats containers that were added since as if they had been there at first. Returns warnings.
pub fn follow_later_changes(pod: &mut Value, settings: &SidecarSettings) -> Result<Vec<String>, PodError> {
    let mut warnings =
        if settings.locked.is_empty() { keep_sidecar(pod, settings)? } else { replace_sidecar(pod, settings)? };
    warnings.extend(pod_resources::cover_requests(pod));
    if settings.select_cni_nodes {
        select_nodes_with_plugin(pod);
    }
    Ok(warnings)
}

/// The pod is injected anew only if that adds something for the later containers. Otherwise it would lose the choices
/// of an earlier `inject`, and the changes that other webhooks have made to the sidecar.
fn keep_sidecar(pod: &mut Value, settings: &SidecarSettings) -> Result<Vec<String>, PodError> {
    check_sidecars_uid(pod)?;
    let image = sidecar_of(pod).and_then(|sidecar| sidecar["image"].as_str()).unwrap_or(&settings.image).to_owned();
    let mut again = pod.clone();
    match inject(&mut again, &SidecarSettings { image, ..settings.clone() }) {
        Ok(warnings) if only_adds_for_the_app(pod, &again) => {
            keep_what_others_set(pod, &mut again);
            *pod = again;
            Ok(warnings)
        }
        _ => {
            let mut warnings = mesh::make_room_for_meshes(pod, settings);
            warnings.extend(writer::start_after_writer(pod)?);
            Ok(warnings)
        }
    }
}

/// Nothing tells a second call from a pod whose author wrote the sidecar, so under a lock none is taken on trust.
fn replace_sidecar(pod: &mut Value, settings: &SidecarSettings) -> Result<Vec<String>, PodError> {
    let mut genuine = pod.clone();
    let warnings = inject(&mut genuine, settings)?;
    locks::check_sidecar(pod, &genuine, settings)?;
    keep_what_is_harmless(pod, &mut genuine);
    *pod = genuine;
    Ok(warnings)
}

/// The API server's own plugins, such as LimitRange and AlwaysPullImages, fill in the added containers between the
/// webhook's two calls. They do not run a third time, and refuse a pod that has lost what they set.
fn keep_what_others_set(before: &Value, after: &mut Value) {
    for container in added_containers(after) {
        let earlier = earlier_self(before, container);
        let fields: &[&str] =
            if is_copier(container) { &["resources"] } else { &["resources", "imagePullPolicy", "securityContext"] };
        for field in fields {
            if !earlier[field].is_null() {
                container[field] = earlier[field].clone();
            }
        }
    }
}

/// The same under a lock, where the pod's author may have written any of it. So it only fills gaps.
fn keep_what_is_harmless(before: &Value, after: &mut Value) {
    for container in added_containers(after) {
        let earlier = earlier_self(before, container);
        for bound in ["requests", "limits"] {
            for (name, amount) in earlier["resources"][bound].as_object().into_iter().flatten() {
                if container["resources"][bound][name].is_null() {
                    container["resources"][bound][name] = amount.clone();
                }
            }
        }
        if is_copier(container) {
            continue;
        }
        if !earlier["imagePullPolicy"].is_null() {
            container["imagePullPolicy"] = earlier["imagePullPolicy"].clone();
        }
        // OpenShift gives one to a sidecar with no capture.
        let uid = &earlier["securityContext"]["runAsUser"];
        if !uid.is_null() && container["securityContext"]["runAsUser"].is_null() {
            container["securityContext"]["runAsUser"] = uid.clone();
        }
    }
}

fn added_containers(pod: &mut Value) -> impl Iterator<Item = &mut Value> {
    let all = pod["spec"]["initContainers"].as_array_mut().into_iter().flatten();
    all.filter(|container| container["name"] == INIT || container["name"] == SIDECAR || is_copier(container))
}

/// A copier that is new takes after the sidecar, since both start out with the same resources.
fn earlier_self<'a>(before: &'a Value, container: &Value) -> &'a Value {
    let same = items(&before["spec"]["initContainers"]).iter().find(|earlier| earlier["name"] == container["name"]);
    same.or(sidecar_of(before)).unwrap_or(&Value::Null)
}

fn only_adds_for_the_app(before: &Value, after: &Value) -> bool {
    let (old, new) = (variables(before), variables(after));
    let is_from_the_app = |name: &str| FROM_THE_APP.iter().any(|start| name.starts_with(start));
    let adds = new != old || mount_count(after) > mount_count(before);
    adds && choices(before) == choices(after)
        && old.iter().all(|(name, entries)| new.get(name).is_some_and(|new| new.is_superset(entries)))
        && new.iter().all(|(name, entries)| is_from_the_app(name) || old.get(name) == Some(entries))
}

/// The entries in each of the sidecar's own variables.
fn variables(pod: &Value) -> BTreeMap<&str, BTreeSet<&str>> {
    let env = sidecar_of(pod).map_or(&[][..], |sidecar| items(&sidecar["env"]));
    let own = env.iter().filter_map(|entry| {
        let name = entry["name"].as_str().filter(|name| name.starts_with("ETCD_SIDECAR_"))?;
        // It is no choice of the pod's, and manifests that release 0.3.0 injected lack it.
        if name == "ETCD_SIDECAR_EXIT_UNLESS_READY" {
            return None;
        }
        Some((name, entries(entry["value"].as_str().unwrap_or_default()).collect()))
    });
    own.collect()
}

fn mount_count(pod: &Value) -> usize {
    let mounts = containers_of(pod).flat_map(|container| items(&container["volumeMounts"]));
    mounts.filter(|mount| mount["name"] == super::app_ca::VOLUME).count()
}

/// What `inject`'s flags decide besides variables: the uid, who installs the rules, and the Secrets and ConfigMaps.
fn choices(pod: &Value) -> (Option<&Value>, bool, BTreeSet<&str>) {
    let sources = items(&pod["spec"]["volumes"]).iter().flat_map(|volume| {
        let projected = items(&volume["projected"]["sources"]).iter();
        [volume].into_iter().chain(projected).flat_map(|source| {
            [&source["secret"]["secretName"], &source["secret"]["name"], &source["configMap"]["name"]]
        })
    });
    (
        sidecar_of(pod).map(|sidecar| &sidecar["securityContext"]["runAsUser"]),
        pod["metadata"]["annotations"][CNI_POLICY].is_null(),
        sources.filter_map(Value::as_str).collect(),
    )
}
