//! The settings that `doctor` shares with `run`, and the form in which a sidecar tells them.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use clap::{Args, FromArgMatches};
use serde_json::{Map, Value, json};

use super::{CaptureSettings, ClusterSettings, RunSettings, Translate};

#[derive(Clone, Debug, clap::Args)]
pub struct SharedSettings {
    #[command(flatten)]
    pub capture: CaptureSettings,

    #[command(flatten)]
    pub cluster: ClusterSettings,
}

/// What `/settings` shows. It is made from parsed settings, which have dropped any URL's credentials.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Published {
    pub version: String,
    pub uid: u32,
    pub no_capture: bool,
    pub listen: Vec<SocketAddr>,
    /// Set if apps' TLS is ended here.
    pub app_ca_file: Option<PathBuf>,
    pub translate: Vec<Translate>,
    /// The capture and cluster flags, by name.
    pub flags: Map<String, Value>,
}

impl Published {
    pub fn of(settings: &RunSettings) -> Self {
        let shared = SharedSettings { capture: settings.capture.clone(), cluster: settings.cluster.clone() };
        Self {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            uid: nix::unistd::geteuid().as_raw(),
            no_capture: settings.no_capture,
            listen: settings.listen.clone(),
            app_ca_file: settings.app_ca_path().and_then(|path| std::path::absolute(path).ok()),
            translate: settings.translate.clone(),
            flags: shared.flags(),
        }
    }

    /// Whether the sidecar reaches etcd with just these settings.
    pub fn uses(&self, cluster: &ClusterSettings) -> bool {
        cluster_flags(cluster).iter().all(|(name, value)| self.flags.get(*name) == Some(value))
    }

    pub fn has_endpoints_of(&self, cluster: &ClusterSettings) -> bool {
        self.flags.get("endpoints") == Some(&texts(&cluster.endpoints))
    }
}

impl SharedSettings {
    /// These settings, with the sidecar's value for every flag that is not among the `given`.
    pub fn filled_from(&self, sidecar: &Published, given: &[String]) -> Result<Self, String> {
        let mut arguments = Vec::new();
        for (name, own) in &self.flags() {
            match sidecar.flags.get(name).filter(|_| !given.contains(name)).unwrap_or(own) {
                Value::Bool(on) => arguments.extend(on.then(|| format!("--{name}"))),
                Value::Array(values) => arguments.extend(values.iter().map(|value| argument(name, value))),
                value => arguments.push(argument(name, value)),
            }
        }
        let parser = Self::augment_args(clap::Command::new("settings").no_binary_name(true));
        let parsed = parser.try_get_matches_from(arguments).and_then(|matches| Self::from_arg_matches(&matches));
        parsed.map_err(|error| error.to_string().lines().next().unwrap_or_default().to_owned())
    }

    fn flags(&self) -> Map<String, Value> {
        let capture = &self.capture;
        let capture_flags = [
            ("etcd-ports", json!(capture.etcd_ports)),
            ("include-cidrs", texts(&capture.include_cidrs)),
            ("exclude-cidrs", texts(&capture.exclude_cidrs)),
            ("capture-port", json!(capture.capture_port)),
            ("capture-local", json!(capture.capture_local)),
            ("http-proxy", texts(capture.http_proxy.iter().map(|proxy| &proxy.0))),
        ];
        let flags = capture_flags.into_iter().chain(cluster_flags(&self.cluster));
        flags.map(|(name, value)| (name.to_owned(), value)).collect()
    }
}

fn cluster_flags(cluster: &ClusterSettings) -> [(&'static str, Value); 8] {
    // Absolute, since the reader has a working directory of its own.
    let file = |path: &Path| json!(std::path::absolute(path).as_deref().unwrap_or(path).to_string_lossy());
    [
        ("cacert", file(&cluster.files.cacert)),
        ("cert", file(&cluster.files.cert)),
        ("key", file(&cluster.files.key)),
        ("no-client-cert", json!(cluster.no_client_cert)),
        ("extra-identities", cluster.extra_identities.iter().map(|folder| file(folder)).collect()),
        ("endpoints", texts(&cluster.endpoints)),
        ("server-name", texts(cluster.server_name.iter().map(|name| name.to_str()))),
        ("no-dns-names", json!(cluster.no_dns_names)),
    ]
}

fn texts(values: impl IntoIterator<Item: ToString>) -> Value {
    values.into_iter().map(|value| value.to_string()).collect()
}

fn argument(name: &str, value: &Value) -> String {
    format!("--{name}={}", value.as_str().map_or_else(|| value.to_string(), str::to_owned))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::parse;

    #[test]
    fn every_shared_flag_is_published() {
        let parser = SharedSettings::augment_args(clap::Command::new("test"));
        let declared: Vec<_> = parser.get_arguments().filter_map(|flag| flag.get_long()).collect();
        assert_eq!(parse::<SharedSettings>("").flags().keys().collect::<Vec<_>>(), declared);
    }

    #[test]
    fn a_sidecars_settings_fill_in_all_that_was_not_given() {
        let sidecar = Published::of(&parse(
            "--etcd-ports 1,2 --include-cidrs fd00::/8 --exclude-cidrs 10.0.0.1 --capture-port 9 --capture-local \
             --http-proxy http://me:hunter2@proxy:3128 --key a.key --endpoints a,[fd00::1]:7 --server-name b --no-dns-names",
        ));
        assert!(!serde_json::to_string(&sidecar).unwrap().contains("hunter2"));
        let filled = parse::<SharedSettings>("").filled_from(&sidecar, &[]).unwrap();
        assert_eq!(filled.flags(), sidecar.flags);
        assert!(sidecar.uses(&filled.cluster));

        let own = parse::<SharedSettings>("--endpoints c").filled_from(&sidecar, &["endpoints".into()]).unwrap();
        assert_eq!((own.cluster.endpoints[0].host.as_str(), own.capture.capture_port), ("c", 9));
        assert!(!sidecar.uses(&own.cluster));
    }
}
