//! Adds the plugin to the node's network configuration, and takes it out.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde_json::{Value, json};

use super::plugin::{ANNOTATIONS, VERSIONS};
use super::{InstallError, NAME};
use crate::state;

/// The network configurations, in the order in which a container runtime tries them. It uses the first.
pub fn all(folder: &Path) -> Result<Vec<PathBuf>, InstallError> {
    let entries = fs::read_dir(folder).map_err(|error| InstallError::ConfDir(folder.into(), error))?;
    let is_config = |path: &PathBuf| {
        path.extension().is_some_and(|kind| ["conf", "conflist", "json"].iter().any(|known| kind == *known))
    };
    let mut files: Vec<_> = entries.flatten().map(|entry| entry.path()).filter(is_config).collect();
    files.sort();
    Ok(files)
}

/// The configurations that mention the plugin. It searches their text, since one may be half written.
pub fn naming_plugin(folder: &Path) -> Result<Vec<PathBuf>, InstallError> {
    let mut files = all(folder)?;
    files.retain(|path| fs::read_to_string(path).is_ok_and(|text| text.contains(&format!("\"{NAME}\""))));
    Ok(files)
}

/// Refuses a configuration in which the runtime could not run the plugin, since that would stop every new pod.
pub fn check_joinable(path: &Path, bin_dir: &Path) -> Result<(), InstallError> {
    let (_, config) = read(path)?;
    let plugins = config["plugins"].as_array().ok_or_else(|| InstallError::NotAList(path.into()))?;
    if !VERSIONS.iter().any(|version| config["cniVersion"] == *version) {
        return Err(InstallError::Version(path.into(), config["cniVersion"].to_string()));
    }
    // One is enough, since a runtime may have several folders. A link may lead out of this container's sight.
    let mut others = plugins.iter().filter_map(|plugin| plugin["type"].as_str()).filter(|name| *name != NAME);
    match others.any(|name| bin_dir.join(name).symlink_metadata().is_ok()) {
        true => Ok(()),
        false => Err(InstallError::OtherBinDir(bin_dir.into(), path.into())),
    }
}

fn read(path: &Path) -> Result<(Vec<u8>, Value), InstallError> {
    let bytes = fs::read(path).map_err(|error| InstallError::File(path.into(), error))?;
    let config = serde_json::from_slice(&bytes).map_err(|error| InstallError::NotJson(path.into(), error))?;
    Ok((bytes, config))
}

/// A pending change that adds the plugin to one configuration, or removes it.
pub struct Edit {
    path: PathBuf,
    before: Vec<u8>,
    after: Value,
}

impl Edit {
    /// `None` if the file is as it should be.
    pub fn plan(path: &Path, wanted: bool) -> Result<Option<Self>, InstallError> {
        let (before, mut after) = read(path)?;
        let Some(Value::Array(plugins)) = after.get_mut("plugins") else {
            return Err(InstallError::NotAList(path.into()));
        };
        let own = json!({"type": NAME, "capabilities": {ANNOTATIONS: true}});
        // Its position in the list does not matter, and another installer may want to be last.
        if plugins.iter().filter(|plugin| plugin["type"] == NAME).eq(wanted.then_some(&own)) {
            return Ok(None);
        }
        plugins.retain(|plugin| plugin["type"] != NAME);
        plugins.extend(wanted.then_some(own));
        Ok(Some(Self { path: path.to_owned(), before, after }))
    }

    /// Replaces the file atomically, unless the primary CNI has rewritten it since `plan`.
    pub fn apply(self) -> Result<(), InstallError> {
        let replace = || {
            let target = self.path.canonicalize()?;
            if fs::read(&target)? == self.before {
                state::replace(
                    &target,
                    format!("{:#}\n", self.after).as_bytes(),
                    target.metadata()?.permissions().mode(),
                )?;
            }
            io::Result::Ok(())
        };
        replace().map_err(|error| InstallError::Replace(self.path, error))
    }
}
