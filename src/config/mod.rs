//! Settings, as types that cannot be wrong.

mod app_ca;
mod app_proxies;
mod capture;
mod cluster;
mod error;
mod run;
mod shared;

pub use app_ca::AppCaSettings;
pub use app_proxies::{APP_PROXIES_FILE, APP_PROXY_PREFIX, UncapturedProxy};
pub use capture::{Backend, CaptureSettings, DEFAULT_PROXY_UID, InitSettings, loopback_for};
pub use cluster::{ClusterSettings, IdentitySource};
pub use error::{Conflict, SettingError};
pub use run::{AppIdentity, AppTls, Ktls, LogFormat, Mode, Output, Overlay, RunSettings, Translate, timeout};
pub use shared::{Published, SharedSettings};

#[cfg(test)]
pub fn parse<T: clap::Args + clap::FromArgMatches>(arguments: &str) -> T {
    let parser = T::augment_args(clap::Command::new("test").no_binary_name(true));
    T::from_arg_matches(&parser.get_matches_from(arguments.split_whitespace())).unwrap()
}
