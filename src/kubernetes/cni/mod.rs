//! Capture with no privilege in the pod: the binary as a chained CNI plugin, and what installs it.

mod api;
mod conflist;
mod installer;
mod node_label;
mod plugin;
mod repair;

use std::io;
use std::path::PathBuf;

pub use installer::{InstallSettings, install};
pub use node_label::select_nodes_with_plugin;
pub use plugin::{is_called, plugin};

/// The plugin's `type` in a network configuration, which is also the name of its binary.
const NAME: &str = "etcd-sidecar";

#[derive(Debug, thiserror::Error)]
enum InstallError {
    #[error("the plugin is not installed on this node")]
    NotInstalled,
    #[error("--bin-dir {0:?} cannot be written: {1}")]
    BinDir(PathBuf, io::Error),
    #[error("--conf-dir {0:?}: {1}")]
    ConfDir(PathBuf, io::Error),
    #[error("the primary CNI has written nothing to {0:?} yet")]
    NoConfig(PathBuf),
    #[error("{0:?}: {1}")]
    File(PathBuf, io::Error),
    #[error("{0:?} is not JSON: {1}")]
    NotJson(PathBuf, serde_json::Error),
    #[error("{0:?} has no list of plugins to join: have the primary CNI write a .conflist")]
    NotAList(PathBuf),
    #[error("{0:?} cannot be replaced: {1}")]
    Replace(PathBuf, io::Error),
    #[error("{0:?} has cniVersion {1}, and the plugin needs 0.3.0 to 1.1.0")]
    Version(PathBuf, String),
    #[error(
        "--bin-dir {0:?} has none of the plugins in {1:?}, so it is not the runtime's folder: in the chart, set cni.binDir"
    )]
    OtherBinDir(PathBuf, PathBuf),
}
