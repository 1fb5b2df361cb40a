//! Detects `subPath` mounts, which the kubelet does not update when a Secret is renewed.

use std::path::Path;

use procfs::process::Process;

/// The first of `paths` that is a mount of its own, or is in a folder that was mounted out of a Secret volume.
pub fn first_sub_path<'a>(mut paths: impl Iterator<Item = &'a Path>) -> Option<&'a Path> {
    let mounts = Process::myself().ok()?.mountinfo().ok()?;
    paths.find(|path| {
        let Ok(path) = path.canonicalize() else { return false };
        let covering = mounts.iter().filter(|mount| path.starts_with(&mount.mount_point));
        // The kubelet keeps each version of a volume in a folder such as `..2026_01_31_…`.
        let nearest = covering.max_by_key(|mount| mount.mount_point.as_os_str().len());
        nearest.is_some_and(|mount| mount.mount_point == path || mount.root.contains("/..2"))
    })
}
