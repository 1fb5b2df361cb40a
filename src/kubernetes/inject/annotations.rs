//! Reads a pod's annotations, and validates them with the parsers that the sidecar itself will use.

use std::collections::BTreeMap;

use serde_json::Value;

use super::identity::{CaSource, IdentitySources};
use super::policy::{self, PolicySource};
use super::resources::{Quantity, Resources};
use super::{PodError, app_ca};
use crate::config::{InitSettings, RunSettings};
use crate::kubernetes::flags::{self, FlagError, Flags, boolean, entries};
use crate::kubernetes::keys::{CNI_POLICY, PREFIX, STATE_DIR};
use crate::net::{BadValue, ProxyAddress};
use crate::policy::{BadPolicy, Policy};

const OWN: &str = "secret, secret-cacert, secret-cert, secret-key, ca-configmap, ca-secret, identity-volume, extra-secrets, \
    capture, app-ca-path, policy, policy-configmap, access-log, cpu-request, cpu-limit, memory-request, memory-limit";
const DEFAULT_LISTEN: &str = "127.0.0.1:2379";
/// Mutually exclusive annotations: a pod that sets one of a pair gets no `--default` for the other.
pub(super) const EXCLUSIVE_PAIRS: [[&str; 2]; 3] =
    [["ca-configmap", "ca-secret"], ["secret", "identity-volume"], ["policy", "policy-configmap"]];

#[derive(Default)]
pub struct Annotations {
    pub identity: IdentitySources,
    pub no_capture: bool,
    pub app_ca_path: AppCaPath,
    pub policy: Option<PolicySource>,
    pub policy_warnings: Vec<String>,
    /// Replaces what the app's variables say, even if it is empty.
    pub http_proxies: Option<Vec<ProxyAddress>>,
    pub init_flags: Flags,
    pub run_flags: Flags,
    pub resources: Resources,
}

#[derive(Default, PartialEq)]
pub enum AppCaPath {
    /// Whichever file each container names in a well-known variable or flag.
    #[default]
    Known,
    None,
    Given(String),
}

/// What is wrong with one annotation.
#[derive(Debug, thiserror::Error)]
pub enum AnnotationError {
    #[error("unknown; the known ones are {OWN}, {}", flags::names().join(", "))]
    Unknown,
    #[error("this is a label: move it to metadata.labels")]
    IsALabel,
    #[error("ca-configmap is set too")]
    TwoCaSources,
    #[error("policy is set too")]
    TwoPolicies,
    #[error(transparent)]
    Policy(#[from] BadPolicy),
    #[error("expected the file that the app names; {}/{} is there anyway", app_ca::DIR, app_ca::FILE)]
    InsideOwnVolume,
    #[error(transparent)]
    Value(#[from] BadValue),
    #[error(transparent)]
    Flag(#[from] FlagError),
}

impl Annotations {
    pub fn read(annotations: &Value, defaults: &[(String, String)]) -> Result<Self, PodError> {
        let mut texts = BTreeMap::new();
        for (key, value) in annotations.as_object().into_iter().flatten().filter(|(key, _)| *key != CNI_POLICY) {
            let Some(name) = key.strip_prefix(PREFIX) else { continue };
            let text = value.as_str().or(value.is_null().then_some(""));
            texts.insert(name, text.ok_or_else(|| PodError::AnnotationNotText(key.clone()))?);
        }
        let is_overridden = |name: &str| {
            EXCLUSIVE_PAIRS.iter().any(|pair| {
                pair.contains(&name)
                    && pair.iter().any(|own| texts.get(own).is_some_and(|text| !text.trim().is_empty()))
            })
        };
        let mut all: BTreeMap<_, _> =
            defaults.iter().filter(|(name, _)| !is_overridden(name)).map(|(name, text)| (&**name, &**text)).collect();
        all.extend(texts);

        let mut read = Self::default();
        for (name, text) in all {
            read.set(name, text).map_err(|problem| PodError::Annotation { key: format!("{PREFIX}{name}"), problem })?;
        }
        if read.policy.is_some() {
            read.run_flags.insert("policy".to_owned(), format!("{}/{}", policy::DIR, policy::FILE));
        }
        if read.no_capture {
            if !read.run_flags.contains_key("endpoints") {
                return Err(PodError::NoEndpoints);
            }
            read.run_flags.insert("no-capture".to_owned(), "true".to_owned());
            read.run_flags.entry("listen".to_owned()).or_insert_with(|| DEFAULT_LISTEN.to_owned());
        }
        if matches!(read.app_ca_path, AppCaPath::Given(_))
            && read.run_flags.entry("app-tls".into()).or_insert("terminate".into()) != "terminate"
        {
            return Err(PodError::AppCaWithoutTerminate);
        }
        read.resources.check()?;
        Ok(read)
    }

    pub fn capture_proxies(&mut self, proxies: &[ProxyAddress]) {
        let urls: Vec<_> = proxies.iter().map(|ProxyAddress(proxy)| format!("http://{proxy}")).collect();
        for flags in [&mut self.init_flags, &mut self.run_flags] {
            flags.extend((!urls.is_empty()).then(|| ("http-proxy".to_owned(), urls.join(","))));
        }
    }

    /// Parses the flags as `run` will, so that a bad pod is refused now and does not crash later.
    pub fn run_settings(&self) -> Result<RunSettings, PodError> {
        let mut flags = self.run_flags.clone();
        flags.insert("state-dir".to_owned(), STATE_DIR.to_owned());
        let run = flags::parse(&flags, RunSettings::check).map_err(PodError::RunFlags)?;
        match run.admin.ip().is_unspecified() {
            true => Ok(run),
            false => Err(PodError::AdminAddress),
        }
    }

    fn set(&mut self, name: &str, untrimmed: &str) -> Result<(), AnnotationError> {
        let (identity, resources, text) = (&mut self.identity, &mut self.resources, untrimmed.trim());
        match name {
            "secret" => identity.secret = optional(text, secret_name)?,
            "secret-cacert" => identity.cacert = optional(text, secret_key)?,
            "secret-cert" => identity.cert = optional(text, secret_key)?,
            "secret-key" => identity.key = optional(text, secret_key)?,
            "ca-configmap" | "ca-secret" if text.is_empty() => {}
            "ca-configmap" | "ca-secret" if identity.ca.is_some() => return Err(AnnotationError::TwoCaSources),
            "ca-configmap" => identity.ca = optional(text, secret_name)?.map(CaSource::ConfigMap),
            "ca-secret" => identity.ca = optional(text, secret_name)?.map(CaSource::Secret),
            "identity-volume" => identity.volume = optional(text, secret_name)?,
            "extra-secrets" => {
                identity.extra = entries(text)
                    .filter_map(|name| optional(name, secret_name).transpose())
                    .collect::<Result<_, _>>()?
            }
            "capture" => self.no_capture = optional(text, boolean)? == Some(false),
            // Never quoted back, since a proxy's URL may hold a password.
            "http-proxy" => self.http_proxies = Some(entries(text).map(ProxyAddress::parse).collect::<Result<_, _>>()?),
            "app-ca-path" if text == "none" => self.app_ca_path = AppCaPath::None,
            "app-ca-path" => self.app_ca_path = optional(text, file_path)?.map_or(AppCaPath::Known, AppCaPath::Given),
            // A template that renders to nothing must not leave the pod without its policy.
            "policy-configmap" if text.is_empty() => return Err(BadValue::Expected("the name of a ConfigMap").into()),
            "policy-configmap" if self.policy.is_some() => return Err(AnnotationError::TwoPolicies),
            "policy-configmap" => self.policy = optional(text, secret_name)?.map(PolicySource::ConfigMap),
            // Its indentation counts, so it is not trimmed.
            "policy" => {
                self.policy_warnings = Policy::parse(untrimmed.as_bytes())?.warnings;
                self.policy = Some(PolicySource::Text(untrimmed.to_owned()));
            }
            // The container has no other place to write to.
            "access-log" if text == "-" || optional(text, boolean)? == Some(true) => {
                _ = self.run_flags.insert(name.to_owned(), "-".to_owned())
            }
            "access-log" => {}
            "cpu-request" => resources.cpu.request = optional(text, Quantity::parse)?,
            "cpu-limit" => resources.cpu.limit = optional(text, Quantity::parse)?,
            "memory-request" => resources.memory.request = optional(text, Quantity::parse)?,
            "memory-limit" => resources.memory.limit = optional(text, Quantity::parse)?,
            "inject" => return Err(AnnotationError::IsALabel),
            _ => {
                let of_init = flags::set::<InitSettings>(&mut self.init_flags, name, text)?;
                if !(flags::set::<RunSettings>(&mut self.run_flags, name, text)? || of_init) {
                    return Err(AnnotationError::Unknown);
                }
            }
        }
        Ok(())
    }
}

/// Reads one `--default`.
pub fn default_of(text: &str) -> Result<(String, String), AnnotationError> {
    let (name, value) = text.split_once('=').ok_or(BadValue::Expected("NAME=VALUE, such as translate=json"))?;
    let name = name.strip_prefix(PREFIX).unwrap_or(name);
    Annotations::default().set(name, value)?;
    Ok((name.to_owned(), value.to_owned()))
}

/// Reads one `--locked`.
pub fn locked_name(text: &str) -> Result<String, AnnotationError> {
    let name = text.strip_prefix(PREFIX).unwrap_or(text);
    if !is_known(name) {
        return Err(AnnotationError::Unknown);
    }
    Ok(name.to_owned())
}

/// Of every annotation, without the prefix.
pub(super) fn names() -> Vec<String> {
    entries(OWN).map(str::to_owned).chain(flags::names()).collect()
}

pub(super) fn is_known(name: &str) -> bool {
    entries(OWN).any(|own| own == name) || flags::is_allowed(name)
}

pub fn secret_name(text: &str) -> Result<String, BadValue> {
    let is_label = |label: &str| {
        let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
        !label.is_empty() && label.trim_matches('-') == label && label.chars().all(allowed)
    };
    if text.len() > 253 || !text.split('.').all(is_label) {
        return Err(BadValue::Expected("the name of an object in the pod's namespace: a-z, 0-9, `-` and `.`"));
    }
    Ok(text.to_owned())
}

fn secret_key(text: &str) -> Result<String, BadValue> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    if text.len() > 253 || text == "." || text.starts_with("..") || !text.chars().all(allowed) {
        return Err(BadValue::Expected("the name of a key in the Secret, such as tls.crt"));
    }
    Ok(text.to_owned())
}

pub(super) fn file_path(text: &str) -> Result<String, AnnotationError> {
    let parts = text.strip_prefix('/').map(|rest| rest.split('/'));
    if !parts.is_some_and(|mut parts| parts.all(|part| !["", ".", ".."].contains(&part))) || text.contains([':', ',']) {
        return Err(
            BadValue::Expected("a file's absolute path, such as /etc/ssl/etcd/ca.pem, with no `:` or `,`").into()
        );
    }
    if text.starts_with(app_ca::DIR) {
        return Err(AnnotationError::InsideOwnVolume);
    }
    Ok(text.to_owned())
}

/// Templates write an empty value when they mean to leave it out.
fn optional<T, E: ToString>(text: &str, parse: impl Fn(&str) -> Result<T, E>) -> Result<Option<T>, FlagError> {
    Some(text)
        .filter(|text| !text.is_empty())
        .map(parse)
        .transpose()
        .map_err(|problem| FlagError::quoting(problem, text))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_docs_name_every_annotation_that_is_not_a_flag() {
        for name in super::entries(super::OWN) {
            assert!(include_str!("../../../docs/injection.md").contains(&format!("`{name}`")), "{name}");
        }
    }
}
