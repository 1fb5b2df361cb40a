//! A pod that comes to the webhook with its sidecar already: `inject` has added that, or the webhook is being called
//! again because a later one has changed the pod.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::pod::{check_sidecars_uid, inject, sidecar_of};
use super::{PodError, SidecarSettings, locks, mesh, writer};
use crate::kubernetes::flags::entries;
use crate::kubernetes::json::{containers_of, items};
use crate::kubernetes::keys::CNI_POLICY;

/// The sidecar's variables that depend on the app's containers start with one of these.
const FROM_THE_APP: [&str; 3] = ["ETCD_SIDECAR_HTTP_PROXY", "ETCD_SIDECAR_APP_PROX", "ETCD_SIDECAR_APP_CA_"];

/// Treats containers that were added since as if they had been there at first. Returns warnings.
///
/// The pod is injected anew only if that adds something for them. Otherwise it would lose the choices of an earlier
/// `inject`, and the changes that other webhooks have made to the sidecar.
pub fn follow_later_changes(pod: &mut Value, settings: &SidecarSettings) -> Result<Vec<String>, PodError> {
    if !settings.locked.is_empty() {
        return replace_sidecar(pod, settings);
    }
    check_sidecars_uid(pod)?;
    let image = sidecar_of(pod).and_then(|sidecar| sidecar["image"].as_str()).unwrap_or(&settings.image).to_owned();
    let mut again = pod.clone();
    match inject(&mut again, &SidecarSettings { image, ..settings.clone() }) {
        Ok(warnings) if only_adds_for_the_app(pod, &again) => {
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
    *pod = genuine;
    Ok(warnings)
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
