//! Mirrors an app's volume as links, with the sidecar's CA bundle in place of one file.
//!
//! A file cannot be mounted inside a Secret's volume: the kubelet makes a directory of the mount point,
//! and each update swaps the files beneath it. So the app is given the mirror instead.

use std::collections::BTreeMap;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::config::Overlay;
use crate::telemetry::Health;
use crate::tls::on_change;

/// Where each link leads, by its path.
type Links = BTreeMap<PathBuf, PathBuf>;

/// The name of a mirror's folder, beside the bundle.
pub fn mirror_name(index: usize) -> String {
    format!("overlay-{index}")
}

pub fn keep_mirrored(overlays: &[Overlay], bundle: &Path, health: &Health) -> Result<(), String> {
    for (index, overlay) in overlays.iter().cloned().enumerate() {
        let problem =
            |error: io::Error| format!("--app-ca-overlays: {:?} cannot be mirrored: {error}", overlays[index].volume);
        let bundle = std::path::absolute(bundle).map_err(problem)?;
        let mirror = bundle.with_file_name(mirror_name(index));
        let plan = move || plan(&overlay, &mirror, &bundle);
        let links = plan().map_err(problem)?;
        apply(&links).map_err(problem)?;
        let follow = |links: &Option<Links>| {
            if let Some(Err(error)) = links.as_ref().map(apply) {
                tracing::error!(%error, "a volume's mirror cannot follow it, so the app will not see its new files");
            }
        };
        on_change(health, Some(links), move || plan().ok(), follow).map_err(problem)?;
    }
    Ok(())
}

fn plan(Overlay { volume, file }: &Overlay, mirror: &Path, bundle: &Path) -> io::Result<Links> {
    let mut links = Links::from([(mirror.join(file), bundle.to_owned())]);
    for folder in file.ancestors().skip(1) {
        let entries = match fs::read_dir(volume.join(folder)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && folder != "" => continue,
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
