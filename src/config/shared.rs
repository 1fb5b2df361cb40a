//! The settings that `doctor` shares with `run`, and the JSON in which a sidecar publishes them.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::cluster::IdentityFiles;
use super::{CaptureSettings, ClusterSettings, RunSettings, Translate};

/// In JSON, each field has its flag's name.
#[derive(Clone, Debug, PartialEq, clap::Args, Serialize, Deserialize)]
pub struct SharedSettings {
    #[command(flatten)]
    #[serde(flatten)]
    pub capture: CaptureSettings,

    #[command(flatten)]
    #[serde(flatten)]
    pub cluster: ClusterSettings,
}

/// What `/settings` shows. It holds no credentials, because parsing a URL drops them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Published {
    pub version: String,
    pub uid: u32,
    pub no_capture: bool,
    pub listen: Vec<SocketAddr>,
    /// Set with `--app-tls terminate`.
    pub app_ca_file: Option<PathBuf>,
    pub translate: Vec<Translate>,
    pub flags: SharedSettings,
}

impl Published {
    pub fn of(settings: &RunSettings) -> Self {
        Self {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            uid: nix::unistd::geteuid().as_raw(),
            no_capture: settings.no_capture,
            listen: settings.listen.clone(),
            app_ca_file: settings.app_ca_path().as_deref().map(absolute),
            translate: [Translate::Auto, Translate::Json, Translate::V2]
                .into_iter()
                .filter(|api| settings.translates(*api))
                .collect(),
            flags: SharedSettings {
                capture: settings.capture.clone(),
                cluster: with_absolute_paths(&settings.cluster),
            },
        }
    }

    /// Whether the sidecar reaches etcd with exactly these settings.
    pub fn uses(&self, cluster: &ClusterSettings) -> bool {
        self.flags.cluster == with_absolute_paths(cluster)
    }

    pub fn has_endpoints_of(&self, cluster: &ClusterSettings) -> bool {
        self.flags.cluster.endpoints == cluster.endpoints
    }
}

impl SharedSettings {
    /// These settings, with the sidecar's value for every field that is not named in `given`.
    pub fn filled_from(&self, sidecar: &Published, given: &[String]) -> Self {
        // A struct literal, so that a new field cannot be forgotten here.
        macro_rules! merge {
            ($kind:ident, $own:expr, $theirs:expr, [$($field:ident),*] $(, $nested:ident)?) => {
                $kind {
                    $($field: if given.iter().any(|name| name == stringify!($field)) { &$own } else { &$theirs }.$field.clone(),)*
                    $($nested)?
                }
            };
        }
        let Self { capture, cluster } = &sidecar.flags;
        let files = merge!(IdentityFiles, self.cluster.files, cluster.files, [cacert, cert, key]);
        Self {
            capture: merge!(
                CaptureSettings,
                self.capture,
                *capture,
                [etcd_ports, include_cidrs, exclude_cidrs, capture_port, capture_local, http_proxy]
            ),
            cluster: merge!(
                ClusterSettings,
                self.cluster,
                *cluster,
                [no_client_cert, extra_identities, endpoints, server_name, no_dns_names],
                files
            ),
        }
    }
}

/// `doctor` has a working directory of its own.
fn with_absolute_paths(cluster: &ClusterSettings) -> ClusterSettings {
    let mut cluster = cluster.clone();
    let IdentityFiles { cacert, cert, key } = &mut cluster.files;
    [cacert, cert, key].into_iter().chain(&mut cluster.extra_identities).for_each(|path| *path = absolute(path));
    cluster
}

/// Also makes it UTF-8, which JSON needs.
fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).as_deref().unwrap_or(path).to_string_lossy().into_owned().into()
}

/// For `#[serde(with)]`: a list whose values are spelled as on the command line.
pub(super) mod as_text {
    use ipnet::IpNet;
    use serde::{Deserialize, Deserializer, Serializer, de};

    use crate::config::{CaptureSettings, RequiredName};
    use crate::net::{BadValue, HostPort, ProxyAddress};

    pub trait FlagValue: Sized {
        const PARSE: fn(&str) -> Result<Self, BadValue>;
        const FORMAT: fn(&Self) -> String;
    }

    impl FlagValue for IpNet {
        const PARSE: fn(&str) -> Result<Self, BadValue> = CaptureSettings::cidr;
        const FORMAT: fn(&Self) -> String = Self::to_string;
    }

    impl FlagValue for HostPort {
        const PARSE: fn(&str) -> Result<Self, BadValue> = Self::endpoint;
        const FORMAT: fn(&Self) -> String = Self::to_string;
    }

    impl FlagValue for ProxyAddress {
        const PARSE: fn(&str) -> Result<Self, BadValue> = Self::parse;
        const FORMAT: fn(&Self) -> String = |proxy| proxy.0.to_string();
    }

    impl FlagValue for RequiredName {
        const PARSE: fn(&str) -> Result<Self, BadValue> = Self::parse;
        const FORMAT: fn(&Self) -> String = |name| name.as_str().to_owned();
    }

    pub fn serialize<T: FlagValue, S: Serializer>(values: &[T], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(values.iter().map(T::FORMAT))
    }

    pub fn deserialize<'de, T: FlagValue, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<T>, D::Error> {
        Vec::<String>::deserialize(deserializer)?.iter().map(|text| T::PARSE(text).map_err(de::Error::custom)).collect()
    }
}

#[cfg(test)]
mod tests {
    use clap::Args;

    use super::*;
    use crate::config::parse;

    #[test]
    fn every_shared_flag_is_published() {
        let parser = SharedSettings::augment_args(clap::Command::new("test"));
        let declared: Vec<_> = parser.get_arguments().filter_map(|flag| flag.get_long()).collect();
        let published = serde_json::to_value(parse::<SharedSettings>("")).unwrap();
        assert_eq!(published.as_object().unwrap().keys().collect::<Vec<_>>(), declared);
    }

    #[test]
    fn a_sidecars_settings_fill_in_all_that_was_not_given() {
        let sidecar = Published::of(&parse(
            "--etcd-ports 1,2 --include-cidrs fd00::/8 --exclude-cidrs 10.0.0.1 --capture-port 9 --capture-local \
             --http-proxy http://me:hunter2@proxy:3128 --key a.key --endpoints a,[fd00::1]:7 --server-name b --no-dns-names",
        ));
        let json = serde_json::to_string(&sidecar).unwrap();
        assert!(!json.contains("hunter2"));
        for flag in
            [r#""etcd-ports":[1,2]"#, r#""http-proxy":["proxy:3128"]"#, r#""endpoints":["a:2379","[fd00::1]:7"]"#]
        {
            assert!(json.contains(flag), "{json}");
        }
        let sidecar: Published = serde_json::from_str(&json).unwrap();
        let filled = parse::<SharedSettings>("").filled_from(&sidecar, &[]);
        assert_eq!(filled, sidecar.flags);
        assert!(sidecar.uses(&filled.cluster));

        let own = parse::<SharedSettings>("--endpoints c").filled_from(&sidecar, &["endpoints".into()]);
        assert_eq!((own.cluster.endpoints[0].host.as_str(), own.capture.capture_port), ("c", 9));
        assert!(!sidecar.uses(&own.cluster));
    }
}
