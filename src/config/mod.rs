//! Each command's flags, parsed into typed settings.

mod app_ca;
mod app_proxies;
mod capture;
mod cluster;
mod error;
mod run;
mod shared;

pub use app_ca::AppCaSettings;
pub use app_proxies::{APP_PROXIES_FILE, APP_PROXY_PREFIX, UncapturedProxy};
pub use capture::{Backend, CaptureSettings, DEFAULT_PROXY_UID, InitSettings, Mark, loopback_for};
pub use cluster::{ClusterSettings, IdentitySource, RequiredName};
pub use error::{Conflict, SettingError};
pub use run::{AppIdentity, AppTls, Ktls, LogFormat, Mode, Output, Overlay, RunSettings, Translate, timeout};
pub use shared::{Published, SharedSettings};

/// Injection sets this variable, so that messages give annotations in place of flags.
pub const INJECTED: &str = "ETCD_SIDECAR_INJECTED";

/// The environment variable for a flag: `ETCD_SIDECAR_SOME_FLAG` for `some-flag`.
pub fn variable_name(flag: &str) -> String {
    format!("ETCD_SIDECAR_{}", flag.to_uppercase().replace('-', "_"))
}

#[cfg(test)]
pub fn parse<T: clap::Args + clap::FromArgMatches>(arguments: &str) -> T {
    let parser = T::augment_args(clap::Command::new("test").no_binary_name(true));
    T::from_arg_matches(&parser.get_matches_from(arguments.split_whitespace())).unwrap()
}
