//! The mounts that give an app the sidecar's CA bundle, and how they are taken out again.
//!
//! With `app-ca-path`, each container gets a bundle of its own, which starts with the certificates of the file that
//! it hides. The sidecar follows that file if it is in a volume. An init container copies it wherever the sidecar
//! may be unable to read it.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::annotations::AppCaPath;
use super::identity::read_only;
use super::known_ca_paths::{self, NamedPath};
use crate::kubernetes::json::{items, variable_of};
use crate::kubernetes::keys::PREFIX;
use crate::pki::{bundle_path, mirror_name};

pub const VOLUME: &str = "etcd-sidecar-ca";
pub const DIR: &str = "/var/run/etcd-sidecar";
pub const FILE: &str = "ca.crt";
/// Where a mount that `app-ca-path` displaces is put, and where the sidecar mounts the volumes that it follows.
const ORIGINALS_DIR: &str = "/var/run/etcd-sidecar-originals";
/// The volume types whose files are symlinks, which the kubelet swaps on each update.
const SWAPPED: [&str; 5] = ["secret", "configMap", "projected", "downwardAPI", "csi"];

/// What the sidecar needs to keep every container's bundle.
#[derive(Clone, Default)]
pub struct Bundles {
    /// The sidecar's mounts of the app's volumes.
    pub mounts: Vec<Value>,
    /// The entries of `--app-ca-overlays`.
    pub overlays: Vec<String>,
    /// The entries of `--app-ca-bundles`.
    pub files: Vec<String>,
    pub copies: usize,
    /// The names of the volumes that earlier containers mount.
    used_volumes: Vec<Value>,
}

/// A file that an init container must copy before the app's container starts.
pub struct FileCopy {
    pub number: usize,
    pub original: String,
    pub bundle: String,
    /// The app's mounts and variables that the copier needs to find the file.
    pub mounts: Vec<Value>,
    pub env: Vec<Value>,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "{PREFIX}app-ca-path cannot be laid over container {container}'s file: {obstacle}; have the app read {DIR}/{FILE}"
)]
pub struct MountError {
    container: String,
    obstacle: Obstacle,
}

#[derive(Debug, thiserror::Error)]
enum Obstacle {
    #[error("the mount at {0:?} has a subPathExpr")]
    SubPathExpr(PathBuf),
    #[error("{inner:?} is mounted inside {outer:?}")]
    Nested { inner: PathBuf, outer: PathBuf },
}

impl Bundles {
    /// Call it for the containers in the order in which they start.
    ///
    /// A path that was only found never gets the pod refused, since nobody asked for it.
    pub fn mount(
        &mut self,
        container: &mut Value,
        is_init: bool,
        volumes: &[Value],
        path: &AppCaPath,
        warnings: &mut Vec<String>,
    ) -> Result<Option<FileCopy>, MountError> {
        let name = container["name"].to_string();
        let found = match path {
            AppCaPath::Given(path) => return self.mount_at(container, is_init, volumes, Some(path)),
            AppCaPath::None => Ok(None),
            AppCaPath::Known => known_ca_paths::find(container),
        };
        match found {
            Ok(Some(NamedPath { source, path })) => {
                let mut trial = self.clone();
                match trial.mount_at(container, is_init, volumes, Some(&path)) {
                    Ok(copy) => {
                        *self = trial;
                        warnings.push(format!("the sidecar's CAs are added to {path:?} in container {name}, which names that file in {source}"));
                        return Ok(copy);
                    }
                    Err(error) => warnings.push(error.to_string()),
                }
            }
            Ok(None) => {}
            Err(unclear) => warnings.push(format!(
                "the CA file of container {name} is unclear, since {unclear}: name it in {PREFIX}app-ca-path"
            )),
        }
        self.mount_at(container, is_init, volumes, None)
    }

    fn mount_at(
        &mut self,
        container: &mut Value,
        is_init: bool,
        volumes: &[Value],
        path: Option<&str>,
    ) -> Result<Option<FileCopy>, MountError> {
        let mut mounts = items(&container["volumeMounts"]).to_vec();
        let runs_once = is_init && container["restartPolicy"].is_null();
        let file = path.map(|path| AppFile::find(path, &mounts, volumes));
        let file = file.filter(|file| !(runs_once && file.is_first_written_here(&self.used_volumes)));
        self.used_volumes.extend(mounts.iter().map(|mount| mount["name"].clone()));
        let mut copy = None;
        if let Some(file) = file {
            let refusal = |obstacle| MountError { container: container["name"].to_string(), obstacle };
            let bundle = self.mount_over(&file, &mut mounts).map_err(refusal)?;
            if !file.is_readable_by_all() {
                copy = Some(file.copy(self.copies, &bundle, container).map_err(refusal)?);
                self.copies += 1;
            }
        }
        mounts.push(read_only(VOLUME, DIR));
        container["volumeMounts"] = mounts.into();
        Ok(copy)
    }

    /// Returns the name of the bundle.
    fn mount_over(&mut self, file: &AppFile<'_>, mounts: &mut Vec<Value>) -> Result<String, Obstacle> {
        let own = |at: &Value, sub_path: &str| json!({"name": VOLUME, "mountPath": at, "subPath": sub_path, "readOnly": true});
        let is_own_mount = file.in_mount == Path::new("");
        let Some(index) = file.index.filter(|_| is_own_mount || file.is_swapped()) else {
            let name = self.follow(file);
            mounts.push(own(&file.path.into(), &bundle_path(&name)));
            return Ok(name);
        };
        let (name, aside, sub_path) = if is_own_mount {
            let name = self.follow(file);
            (name.clone(), format!("{ORIGINALS_DIR}/file"), bundle_path(&name))
        } else {
            let outer = mount_path(&file.mount).to_owned();
            if !file.mount["subPathExpr"].is_null() {
                return Err(Obstacle::SubPathExpr(outer));
            }
            if let Some(inner) =
                mounts.iter().find(|other| **other != file.mount && mount_path(other).starts_with(&outer))
            {
                return Err(Obstacle::Nested { inner: mount_path(inner).to_owned(), outer });
            }
            let (name, aside) = (mirror_name(self.overlays.len()), format!("{ORIGINALS_DIR}/{}", self.overlays.len()));
            self.mounts.push(file.sidecar_mount(&aside, true));
            self.overlays.push(format!("{aside}:{}", file.in_mount.display()));
            (name.clone(), aside, name)
        };
        let mut displaced = file.mount.clone();
        displaced["mountPath"] = aside.into();
        mounts.splice(index..=index, [displaced, own(&file.mount["mountPath"], &sub_path)]);
        Ok(name)
    }

    /// Adds a bundle that is mounted as a file, and returns its name.
    fn follow(&mut self, file: &AppFile<'_>) -> String {
        let name = format!("file-{}", self.files.len());
        let at = format!("{ORIGINALS_DIR}/{name}");
        // In an ordinary volume, the kubelet would make a folder of a subPath that an init container has yet to write.
        let sub_path = file.mount["subPath"].as_str().filter(|_| !file.is_swapped()).unwrap_or_default();
        let original: PathBuf = Path::new(&at).join(sub_path).join(&file.in_mount).components().collect();
        if file.index.is_some() && file.mount["subPathExpr"].is_null() && !sub_path.contains(',') {
            self.mounts.push(file.sidecar_mount(&at, file.is_swapped()));
            self.files.push(format!("{name}:{}", original.display()));
        } else {
            self.files.push(name.clone());
        }
        name
    }
}

/// Undoes [`Bundles::mount`]. A mount that was put aside comes just before the one that took its place.
pub fn unmount(container: &mut Value) {
    let mounts = items(&container["volumeMounts"]);
    if mounts.iter().all(|mount| mount["name"] != VOLUME) {
        return;
    }
    let mut kept: Vec<Value> = Vec::new();
    for mount in mounts {
        match kept.last_mut() {
            _ if mount["name"] != VOLUME => kept.push(mount.clone()),
            Some(last) if mount_path(last).starts_with(ORIGINALS_DIR) => last["mountPath"] = mount["mountPath"].clone(),
            _ => {}
        }
    }
    match container.as_object_mut() {
        Some(container) if kept.is_empty() => _ = container.shift_remove("volumeMounts"),
        _ => container["volumeMounts"] = kept.into(),
    }
}

/// Where one container has the file that `app-ca-path` names.
struct AppFile<'a> {
    path: &'a str,
    /// The index of the innermost mount that holds the file. If the file is in the image this is `None`, and `mount`
    /// and `volume` are null.
    index: Option<usize>,
    mount: Value,
    volume: &'a Value,
    /// The file's path inside that mount.
    in_mount: PathBuf,
}

impl<'a> AppFile<'a> {
    fn find(path: &'a str, mounts: &[Value], volumes: &'a [Value]) -> Self {
        let covering = mounts.iter().enumerate().filter(|(_, mount)| Path::new(path).starts_with(mount_path(mount)));
        let index = covering.max_by_key(|(_, mount)| mount_path(mount).components().count()).map(|(index, _)| index);
        let mount = index.map_or(Value::Null, |index| mounts[index].clone());
        let volume = index.and_then(|_| volumes.iter().find(|volume| volume["name"] == mount["name"]));
        let in_mount = Path::new(path).strip_prefix(mount_path(&mount)).unwrap_or(Path::new(path)).to_owned();
        Self { path, index, mount, volume: volume.unwrap_or(&Value::Null), in_mount }
    }

    fn is_swapped(&self) -> bool {
        SWAPPED.iter().any(|kind| !self.volume[kind].is_null())
    }

    /// A CSI driver picks its files' modes itself.
    fn is_readable_by_all(&self) -> bool {
        self.is_swapped()
            && self.volume["csi"].is_null()
            && self.mount["subPathExpr"].is_null()
            && has_open_modes(self.volume)
    }

    /// The first container to mount an `emptyDir` has no file to read there. It may be the one that writes the file,
    /// which it could not do through a read-only mount.
    fn is_first_written_here(&self, used_volumes: &[Value]) -> bool {
        !self.volume["emptyDir"].is_null()
            && self.mount["readOnly"] != true
            && !used_volumes.contains(&self.mount["name"])
    }

    fn sidecar_mount(&self, at: &str, with_sub_path: bool) -> Value {
        let mut mount = json!({"name": self.mount["name"], "mountPath": at, "readOnly": true});
        if with_sub_path && !self.mount["subPath"].is_null() {
            mount["subPath"] = self.mount["subPath"].clone();
        }
        mount
    }

    /// The copier gets the app's other mounts too, because the file may be a link into one of them.
    fn copy(&self, number: usize, bundle: &str, container: &Value) -> Result<FileCopy, Obstacle> {
        let is_needed = |mount: &&Value| mount["subPathExpr"].is_null() || **mount == self.mount;
        let mounts = items(&container["volumeMounts"]).iter().filter(is_needed).cloned().collect();
        let references = self.mount["subPathExpr"].as_str().unwrap_or_default().split("$(").skip(1);
        let mut env = Vec::new();
        for (name, _) in references.filter_map(|rest| rest.split_once(')')) {
            let variable = variable_of(container, name);
            let variable = variable.filter(|variable| !variable["value"].as_str().unwrap_or_default().contains("$("));
            let variable = variable.ok_or_else(|| Obstacle::SubPathExpr(mount_path(&self.mount).to_owned()))?;
            env.extend((!env.contains(variable)).then(|| variable.clone()));
        }
        Ok(FileCopy {
            number,
            original: self.path.to_owned(),
            bundle: format!("{DIR}/{}", bundle_path(bundle)),
            mounts,
            env,
        })
    }
}

/// Whether every file mode in a volume's definition lets other users read.
fn has_open_modes(definition: &Value) -> bool {
    match definition {
        Value::Object(fields) => fields.iter().all(|(name, value)| match name.as_str() {
            "mode" | "defaultMode" => value.as_u64().is_none_or(|mode| mode & 0o004 != 0),
            _ => has_open_modes(value),
        }),
        other => items(other).iter().all(has_open_modes),
    }
}

fn mount_path(mount: &Value) -> &Path {
    Path::new(mount["mountPath"].as_str().unwrap_or("(none)"))
}
