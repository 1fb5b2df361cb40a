//! The mounts that give an app the sidecar's CA bundle, and how they are taken out again.

use std::path::Path;

use serde_json::{Value, json};

use super::json::items;
use super::keys::PREFIX;
use super::overlay::mirror_name;

pub const VOLUME: &str = "etcd-sidecar-ca";
pub const DIR: &str = "/var/run/etcd-sidecar";
pub const FILE: &str = "ca.crt";
/// Where a mount that `app-ca-path` displaces is put.
const ASIDE: &str = "/var/run/etcd-sidecar-originals";
/// The volumes whose files are links that each update swaps.
const SWAPPED: [&str; 5] = ["secret", "configMap", "projected", "downwardAPI", "csi"];

/// A mount of the app's that the sidecar mirrors.
pub struct Mirrored {
    /// As the sidecar mounts it.
    pub mount: Value,
    /// Its entry in `--app-ca-overlays`.
    pub flag: String,
}

/// `mirrored` collects what the sidecar must mirror, over all containers.
pub fn mount(
    container: &mut Value,
    volumes: &[Value],
    path: Option<&str>,
    mirrored: &mut Vec<Mirrored>,
) -> Result<(), String> {
    let mut mounts = items(&container["volumeMounts"]).to_vec();
    if let Some(path) = path {
        lay_over(&mut mounts, volumes, path, mirrored).map_err(|problem| {
            format!("{PREFIX}app-ca-path cannot be laid over container {}'s file: {problem}", container["name"])
        })?;
    }
    mounts.push(json!({"name": VOLUME, "mountPath": DIR, "readOnly": true}));
    container["volumeMounts"] = mounts.into();
    Ok(())
}

/// Undoes [`mount`]. A mount that was put aside comes just before the one that took its place.
pub fn unmount(container: &mut Value) {
    let mounts = items(&container["volumeMounts"]);
    if mounts.iter().all(|mount| mount["name"] != VOLUME) {
        return;
    }
    let mut kept: Vec<Value> = Vec::new();
    for mount in mounts {
        match kept.last_mut() {
            _ if mount["name"] != VOLUME => kept.push(mount.clone()),
            Some(last) if mount_path(last).starts_with(ASIDE) => last["mountPath"] = mount["mountPath"].clone(),
            _ => {}
        }
    }
    match container.as_object_mut() {
        Some(container) if kept.is_empty() => _ = container.shift_remove("volumeMounts"),
        _ => container["volumeMounts"] = kept.into(),
    }
}

fn lay_over(
    mounts: &mut Vec<Value>,
    volumes: &[Value],
    path: &str,
    mirrored: &mut Vec<Mirrored>,
) -> Result<(), String> {
    let own =
        |at: &Value, sub_path: &str| json!({"name": VOLUME, "mountPath": at, "subPath": sub_path, "readOnly": true});
    let covering = mounts.iter().enumerate().filter(|(_, mount)| Path::new(path).starts_with(mount_path(mount)));
    let is_swapped = |mount: &Value| {
        volumes
            .iter()
            .any(|volume| volume["name"] == mount["name"] && SWAPPED.iter().any(|kind| !volume[kind].is_null()))
    };
    let displaced = covering.max_by_key(|(_, mount)| mount_path(mount).components().count());
    let Some((index, mount)) = displaced.filter(|(_, mount)| mount_path(mount) == path || is_swapped(mount)) else {
        mounts.push(own(&path.into(), FILE));
        return Ok(());
    };
    let (mut mount, mut sub_path) = (mount.clone(), FILE.to_owned());
    let (at, file) = (
        mount["mountPath"].clone(),
        Path::new(path).strip_prefix(mount_path(&mount)).unwrap_or(Path::new("")).to_owned(),
    );
    if file == Path::new("") {
        mount["mountPath"] = format!("{ASIDE}/file").into();
    } else {
        if !mount["subPathExpr"].is_null() {
            return Err(format!("the mount at {at} has a subPathExpr; have the app read {DIR}/{FILE}"));
        }
        if let Some(inner) =
            mounts.iter().find(|other| **other != mount && mount_path(other).starts_with(mount_path(&mount)))
        {
            return Err(format!("{} is mounted inside {at}; have the app read {DIR}/{FILE}", inner["mountPath"]));
        }
        let aside = format!("{ASIDE}/{}", mirrored.len());
        (mount["mountPath"], sub_path) = (aside.clone().into(), mirror_name(mirrored.len()));
        let mut for_sidecar = mount.clone();
        for_sidecar["readOnly"] = true.into();
        mirrored.push(Mirrored { mount: for_sidecar, flag: format!("{aside}:{}", file.display()) });
    }
    mounts.splice(index..=index, [mount, own(&at, &sub_path)]);
    Ok(())
}

fn mount_path(mount: &Value) -> &Path {
    Path::new(mount["mountPath"].as_str().unwrap_or("(none)"))
}
