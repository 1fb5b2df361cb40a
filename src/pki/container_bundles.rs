//! Fills the volume that injection mounts in the app: a bundle for each container's own CA file, and the mirrors that link to them.

use std::error::Error;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tokio::sync::watch;

use super::overlay::{keep_mirrored, mirror_name};
use super::{AppBundle, Identities};
use crate::config::RunSettings;
use crate::telemetry::{Health, Setting};

/// Where the sidecar puts its binary, from the top of the volume.
pub const COPIER_BINARY: &str = "bin/etcd-sidecar";

/// From the top of the volume. In a folder of their own, so that an app that trusts every file beside `ca.crt`
/// does not trust another container's CAs.
pub fn bundle_path(name: &str) -> String {
    format!("apps/{name}.crt")
}

#[derive(Debug, thiserror::Error)]
#[error("{path:?} cannot be made beside {}: {source}", Setting::AppCaFile)]
struct CreateError {
    path: PathBuf,
    source: io::Error,
}

/// `app_ca_file` is at the top of the volume.
pub fn keep_container_bundles(
    settings: &RunSettings,
    app_ca_file: &Path,
    local_ca: &str,
    identity: &watch::Receiver<Identities>,
    health: &Health,
) -> Result<(), Box<dyn Error>> {
    let app_ca_file = std::path::absolute(app_ca_file)?;
    let place = |name: &str| {
        let path = app_ca_file.with_file_name(name);
        match path.parent().map(fs::create_dir_all) {
            Some(Err(source)) => Err(CreateError { path, source }),
            _ => Ok(path),
        }
    };
    // `copy-ca` runs as the app's user. The app itself mounts the volume read-only.
    let mode = if settings.app_ca.app_ca_copier { 0o666 } else { 0o644 };
    let keep = |name: &str, original| -> Result<PathBuf, Box<dyn Error>> {
        let path = place(&bundle_path(name))?;
        AppBundle { path: path.clone(), original, mode }.keep(local_ca, identity, health)?;
        Ok(path)
    };
    for bundle in &settings.app_ca.app_ca_bundles {
        keep(&bundle.name, bundle.original.clone())?;
    }
    for (index, overlay) in settings.app_ca_overlays.iter().enumerate() {
        let bundle = keep(&mirror_name(index), Some(overlay.volume.join(&overlay.file)))?;
        keep_mirrored(overlay, app_ca_file.with_file_name(mirror_name(index)), bundle, health)?;
    }
    if settings.app_ca.app_ca_copier {
        let path = place(COPIER_BINARY)?;
        copy_own_binary(&path).map_err(|source| CreateError { path, source })?;
    }
    Ok(())
}

/// The `copy-ca` command. It runs in the app's image as the app's user, so it can read just what the app could.
pub fn copy_ca(original: &Path, bundle: &Path) -> Result<(), Box<dyn Error>> {
    match AppBundle::read_original(original) {
        Ok(text) => AppBundle::copy_original(&text, bundle)?,
        // Then the app could not read it either. Many containers have no such file, and never call etcd.
        Err(error) => _ = writeln!(io::stdout(), "nothing is copied from {original:?}: {error}"),
    }
    Ok(())
}

/// An init container never sees half of the file.
fn copy_own_binary(path: &Path) -> io::Result<()> {
    if path.exists() {
        return Ok(());
    }
    let partial = path.with_extension("new");
    fs::copy("/proc/self/exe", &partial)?;
    fs::rename(partial, path)
}
