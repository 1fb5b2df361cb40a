//! Capture with no privilege in the pod: the binary as a chained CNI plugin, and what installs it.

mod conflist;
mod daemon_set;
mod installer;
mod plugin;

pub use installer::{InstallSettings, install};
pub use plugin::{is_called, plugin};

/// Its `type`, and so its file's name.
const NAME: &str = "etcd-sidecar";
