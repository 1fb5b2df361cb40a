//! Mirrors an app's volume as links, with a CA bundle in place of one file.
//!
//! A file cannot be mounted inside a Secret's volume: the kubelet makes a directory of the mount point,
//! and each update swaps the files beneath it. So the app is given the mirror instead.

use std::collections::BTreeMap;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::on_change;
use crate::config::Overlay;
use crate::telemetry::Health;

/// Where each link leads, by its path.
type Links = BTreeMap<PathBuf, PathBuf>;

/// The name of a mirror's folder, beside `--app-ca-file`.
pub fn mirror_name(index: usize) -> String {
    format!("overlay-{index}")
}

#[derive(Debug, thiserror::Error)]
#[error("--app-ca-overlays: {volume:?} cannot be mirrored: {source}")]
pub struct MirrorError {
    volume: PathBuf,
    source: io::Error,
}

pub fn keep_mirrored(overlay: &Overlay, mirror: PathBuf, bundle: PathBuf, health: &Health) -> Result<(), MirrorError> {
    let problem = |source| MirrorError { volume: overlay.volume.clone(), source };
    let overlay = overlay.clone();
    let plan = move || plan(&overlay, &mirror, &bundle);
    let links = plan().map_err(problem)?;
    apply(&links).map_err(problem)?;
    let follow = |links: &Option<Links>| {
        if let Some(Err(error)) = links.as_ref().map(apply) {
            tracing::error!(%error, "a volume's mirror cannot follow it, so the app will not see its new files");
        }
    };
    on_change(health, Some(links), move || plan().ok(), follow).map_err(problem)
}

fn plan(Overlay { volume, file }: &Overlay, mirror: &Path, bundle: &Path) -> io::Result<Links> {
    let mut links = Links::from([(mirror.join(file), bundle.to_owned())]);
    for folder in file.ancestors().skip(1) {
        let entries = match fs::read_dir(volume.join(folder)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && !folder.as_os_str().is_empty() => continue,
            entries => entries?,
        };
        for entry in entries {
            let path = folder.join(entry?.file_name());
            if !file.starts_with(&path) {
                links.insert(mirror.join(&path), volume.join(path));
            }
        }
    }
    Ok(links)
}

fn apply(links: &Links) -> io::Result<()> {
    for folder in links.keys().filter_map(|link| link.parent()).collect::<std::collections::BTreeSet<_>>() {
        fs::create_dir_all(folder)?;
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            if fs::read_link(&path).is_ok_and(|target| links.get(&path) != Some(&target)) {
                fs::remove_file(path)?;
            }
        }
    }
    links.iter().filter(|(link, _)| !link.is_symlink()).try_for_each(|(link, target)| symlink(target, link))
}
