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
pub use run::{
    AppIdentity, AppTls, Ktls, LogFormat, Mode, Output, Overlay, Prefer, RunSettings, Steer, Translate, timeout,
};
pub use shared::{Published, SharedSettings};

/// Injection sets this variable, so that messages give annotations in place of flags.
pub const INJECTED: &str = "ETCD_SIDECAR_INJECTED";

/// Holds the policy that a pod's annotation had at injection. It stands in for a policy file that is empty at the start.
pub const FIRST_POLICY: &str = "ETCD_SIDECAR_FIRST_POLICY";

/// The environment variable for a flag: `ETCD_SIDECAR_SOME_FLAG` for `some-flag`.
pub fn variable_name(flag: &str) -> String {
    format!("ETCD_SIDECAR_{}", flag.to_uppercase().replace('-', "_"))
}

#[cfg(test)]
pub fn parse<T: clap::Args + clap::FromArgMatches>(arguments: &str) -> T {
    let parser = T::augment_args(clap::Command::new("test").no_binary_name(true));
    T::from_arg_matches(&parser.get_matches_from(arguments.split_whitespace())).unwrap()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use clap::Args;

    use super::*;

    #[test]
    fn the_reference_has_a_row_for_every_flag_and_for_no_other() {
        let commands = [InitSettings::augment_args, RunSettings::augment_args].map(|add| add(clap::Command::new("")));
        let flags: BTreeSet<_> =
            commands.iter().flat_map(|command| command.get_arguments()).filter_map(|flag| flag.get_long()).collect();
        let first_cells = include_str!("../../docs/configuration.md")
            .lines()
            .filter_map(|line| line.strip_prefix("| ")?.split(" | ").next());
        let listed =
            first_cells.flat_map(|cell| cell.split("`--").skip(1)).filter_map(|rest| rest.split(['`', ' ']).next());
        assert_eq!(listed.collect::<BTreeSet<_>>(), flags);
    }
}
