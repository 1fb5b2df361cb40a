//! Adds the plugin to the node's network configuration, and takes it out.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde_json::{Value, json};

use super::plugin::ANNOTATIONS;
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

/// A pending change that adds the plugin to one configuration, or removes it.
pub struct Edit {
    path: PathBuf,
    before: Vec<u8>,
    after: Value,
}

impl Edit {
    /// `None` if the file is as it should be.
    pub fn plan(path: &Path, wanted: bool) -> Result<Option<Self>, InstallError> {
        let before = fs::read(path).map_err(|error| InstallError::File(path.into(), error))?;
        let mut after: Value =
            serde_json::from_slice(&before).map_err(|error| InstallError::NotJson(path.into(), error))?;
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
