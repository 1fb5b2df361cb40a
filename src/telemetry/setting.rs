//! The settings that messages name. In a pod nobody can set a flag, so each has another name there.

use std::fmt;
use std::sync::LazyLock;

use crate::config::INJECTED;

/// Where the sidecar that a message is about runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// Its user gives it flags.
    Host,
    /// It was injected, and its user gives it annotations.
    Pod,
}

impl Place {
    /// Where this process runs.
    pub fn here() -> Self {
        static HERE: LazyLock<Place> =
            LazyLock::new(|| if std::env::var_os(INJECTED).is_some() { Place::Pod } else { Place::Host });
        *HERE
    }
}

/// A row is a flag, perhaps with a value. In a pod it is the annotation of that name, unless `=>` says otherwise.
macro_rules! settings {
    ($($variant:ident = $flag:literal $($value:literal)? $(=> $in_pod:literal)?;)*) => {
        /// A flag of `init` or `run`. It displays as its name where this process runs.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Setting { $($variant),* }

        impl Setting {
            #[cfg(test)]
            const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn name_in(self, place: Place) -> &'static str {
                match (self, place) {
                    $(
                        (Self::$variant, Place::Host) => concat!("--", $flag $(, " ", $value)?),
                        (Self::$variant, Place::Pod) => settings!(@pod $flag $($value)? $(=> $in_pod)?),
                    )*
                }
            }
        }
    };
    (@pod $flag:literal => $in_pod:literal) => { $in_pod };
    (@pod $flag:literal $($value:literal)?) => { concat!("the annotation etcd-sidecar/", $flag $(, ": \"", $value, "\"")?) };
}

settings! {
    AccessLog = "access-log";
    Admin = "admin";
    AppCaFile = "app-ca-file" => "/var/run/etcd-sidecar/ca.crt";
    AppIdentityReplace = "app-identity" "replace";
    AppTlsPass = "app-tls" "pass";
    AppTlsTerminate = "app-tls" "terminate";
    Cacert = "cacert" => "the identity's ca.crt";
    CaptureLocal = "capture-local";
    CapturePort = "capture-port";
    CaptureUids = "capture-uids";
    Cert = "cert" => "the identity's tls.crt";
    Endpoints = "endpoints";
    EtcdPorts = "etcd-ports";
    ExcludeCidrs = "exclude-cidrs";
    ExemptUids = "exempt-uids";
    ExtraIdentities = "extra-identities" => "the annotation etcd-sidecar/extra-secrets";
    FenceLeaderless = "fence-leaderless";
    FirstByteTimeout = "first-byte-timeout";
    HttpProxy = "http-proxy";
    IncludeCidrs = "include-cidrs";
    Key = "key" => "the identity's tls.key";
    KtlsAuto = "ktls" "auto";
    KtlsOff = "ktls" "off";
    KtlsOn = "ktls" "on";
    Listen = "listen";
    MaxConnections = "max-connections";
    NoCapture = "no-capture" => "the annotation etcd-sidecar/capture: \"false\"";
    NoClientCert = "no-client-cert";
    ProxyUid = "proxy-uid" => "the chart's sidecar.uid";
    ServerName = "server-name";
    TranslateJson = "translate" "json";
    TranslateV2 = "translate" "v2";
}

impl Setting {
    /// Its name where this process runs.
    pub fn name(self) -> &'static str {
        self.name_in(Place::here())
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The flags of `init` and `run`, as their parsers have them.
#[cfg(test)]
pub(super) fn real_flags() -> Vec<clap::Arg> {
    use clap::Args;

    let init = crate::config::InitSettings::augment_args(clap::Command::new("init"));
    let run = crate::config::RunSettings::augment_args(clap::Command::new("run"));
    init.get_arguments().chain(run.get_arguments()).cloned().collect()
}

#[cfg(test)]
mod tests {
    use clap::Args;

    use super::*;
    use crate::kubernetes::inject::SidecarSettings;

    #[test]
    fn every_flag_exists_and_takes_its_value() {
        let flags = real_flags();
        for setting in Setting::ALL {
            let mut words = setting.name_in(Place::Host).trim_start_matches('-').split(' ');
            let name = words.next();
            let flag = flags.iter().find(|flag| flag.get_long() == name).unwrap_or_else(|| panic!("{setting:?}"));
            if let Some(value) = words.next() {
                assert!(flag.get_possible_values().iter().any(|known| known.matches(value, false)), "{setting:?}");
            }
        }
    }

    #[test]
    fn injection_knows_every_annotation_and_takes_its_value() {
        let complaint = |name: &str, value: &str| {
            let parser = SidecarSettings::augment_args(clap::Command::new("inject"));
            let parsed = parser.try_get_matches_from(["inject", "--image=a", &format!("--default={name}={value}")]);
            parsed.err().map(|error| error.to_string())
        };
        let is_unknown = |name| complaint(name, "").is_some_and(|complaint| complaint.contains("the known ones are"));
        assert!(is_unknown("cacert"));
        for setting in Setting::ALL {
            let Some(annotation) = setting.name_in(Place::Pod).strip_prefix("the annotation ") else { continue };
            match annotation.split_once(": ") {
                Some((name, value)) => assert_eq!(complaint(name, value.trim_matches('"')), None),
                None => assert!(!is_unknown(annotation), "{annotation}"),
            }
        }
    }
}
