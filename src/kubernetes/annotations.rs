//! A pod's annotations, checked by the parsers of the sidecar that will be given them.

use std::collections::BTreeMap;

use clap::{Args, FromArgMatches, ValueEnum};
use serde_json::Value;

use super::app_ca;
use super::keys::{PREFIX, STATE_DIR};
use super::resources::{Quantity, Resources};
use crate::config::{AppTls, CaptureSettings, Ktls, Mode, RunSettings, Translate, server_name};
use crate::net::{HostPort, ProxyAddress, port};

const KNOWN: &str = "secret, secret-cacert, secret-cert, secret-key, capture, endpoints, server-name, etcd-ports, \
    include-cidrs, exclude-cidrs, capture-local, http-proxy, listen, mode, ktls, app-tls, app-ca-path, translate, cpu-request, cpu-limit, \
    memory-request and memory-limit";
const DEFAULT_LISTEN: &str = "127.0.0.1:2379";

/// Values by flag name, without the dashes.
pub type Flags = BTreeMap<String, String>;

#[derive(Default)]
pub struct Annotations {
    pub secret: Option<String>,
    pub secret_cacert: Option<String>,
    pub secret_cert: Option<String>,
    pub secret_key: Option<String>,
    pub no_capture: bool,
    pub app_ca_path: Option<String>,
    /// Replaces what the app's variables say, even if it is empty.
    pub http_proxies: Option<Vec<ProxyAddress>>,
    /// For `init` and `run` alike.
    pub capture_flags: Flags,
    pub run_flags: Flags,
    pub resources: Resources,
}

impl Annotations {
    pub fn read(annotations: &Value) -> Result<Self, String> {
        let mut read = Self::default();
        for (key, value) in annotations.as_object().into_iter().flatten() {
            let Some(name) = key.strip_prefix(PREFIX) else { continue };
            let text = match value {
                Value::String(text) => text.trim(),
                Value::Null => "",
                _ => return Err(format!("annotation {key:?} is not text: put its value in quotes")),
            };
            read.set(name, text).map_err(|problem| format!("annotation {key:?}: {problem}"))?;
        }
        if read.no_capture {
            if !read.run_flags.contains_key("endpoints") {
                return Err(format!("{PREFIX}capture is \"false\", so {PREFIX}endpoints must name etcd's members"));
            }
            read.run_flags.insert("no-capture".to_owned(), "true".to_owned());
            read.run_flags.entry("listen".to_owned()).or_insert_with(|| DEFAULT_LISTEN.to_owned());
        }
        if read.app_ca_path.is_some() && read.run_flags.get("app-tls").is_none_or(|mode| mode != "terminate") {
            return Err(format!("{PREFIX}app-ca-path needs {PREFIX}app-tls: terminate"));
        }
        read.resources.check()?;
        Ok(read)
    }

    pub fn capture_proxies(&mut self, proxies: &[ProxyAddress]) {
        let urls: Vec<_> = proxies.iter().map(|ProxyAddress(proxy)| format!("http://{proxy}")).collect();
        insert(&mut self.capture_flags, "http-proxy", urls.join(","));
    }

    /// What `run` will make of the flags, so that a pod is refused now and does not crash later.
    pub fn run_settings(&self) -> Result<RunSettings, String> {
        let flags = self.capture_flags.iter().chain(&self.run_flags);
        let arguments = flags.map(|(flag, value)| match flag.as_str() {
            "no-capture" | "capture-local" => format!("--{flag}"),
            _ => format!("--{flag}={value}"),
        });
        let parser = RunSettings::augment_args(clap::Command::new("run").no_binary_name(true));
        let parsed = parser
            .try_get_matches_from(arguments.chain([format!("--state-dir={STATE_DIR}")]))
            .and_then(|matches| RunSettings::from_arg_matches(&matches));
        let settings = parsed.map_err(|error| error.to_string().lines().take(1).collect::<String>());
        settings.and_then(|settings| settings.check().map(|()| settings)).map_err(|problem| {
            format!("with these annotations and proxy variables the sidecar would not start: {problem}")
        })
    }

    fn set(&mut self, name: &str, text: &str) -> Result<(), String> {
        let (capture, run, resources) = (&mut self.capture_flags, &mut self.run_flags, &mut self.resources);
        match name {
            "secret" => self.secret = optional(text, secret_name)?,
            "secret-cacert" => self.secret_cacert = optional(text, secret_key)?,
            "secret-cert" => self.secret_cert = optional(text, secret_key)?,
            "secret-key" => self.secret_key = optional(text, secret_key)?,
            "capture" => self.no_capture = optional(text, boolean)? == Some(false),
            "capture-local" if optional(text, boolean)? == Some(true) => insert(capture, name, text.to_owned()),
            "capture-local" => {}
            "etcd-ports" => insert(capture, name, list(text, port)?),
            "include-cidrs" | "exclude-cidrs" => insert(capture, name, list(text, CaptureSettings::cidr)?),
            // Never quoted back, since a proxy's URL may hold a password.
            "http-proxy" => self.http_proxies = Some(entries(text).map(ProxyAddress::parse).collect::<Result<_, _>>()?),
            "endpoints" => insert(run, name, list(text, HostPort::endpoint)?),
            "server-name" => insert(run, name, list(text, server_name)?),
            "listen" => insert(run, name, list(text, RunSettings::listen_address)?),
            "mode" => insert(run, name, optional(text, choice::<Mode>)?.unwrap_or_default()),
            "ktls" => insert(run, name, optional(text, choice::<Ktls>)?.unwrap_or_default()),
            "app-tls" => insert(run, name, optional(text, choice::<AppTls>)?.unwrap_or_default()),
            "translate" => insert(run, name, list(text, choice::<Translate>)?),
            "app-ca-path" => self.app_ca_path = optional(text, file_path)?,
            "cpu-request" => resources.cpu.request = optional(text, Quantity::parse)?,
            "cpu-limit" => resources.cpu.limit = optional(text, Quantity::parse)?,
            "memory-request" => resources.memory.request = optional(text, Quantity::parse)?,
            "memory-limit" => resources.memory.limit = optional(text, Quantity::parse)?,
            "inject" => return Err("this is a label: move it to metadata.labels".to_owned()),
            _ => return Err(format!("unknown; the known ones are {KNOWN}")),
        }
        Ok(())
    }
}

pub fn secret_name(text: &str) -> Result<String, String> {
    let is_label = |label: &str| {
        let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
        !label.is_empty() && label.trim_matches('-') == label && label.chars().all(allowed)
    };
    if text.len() > 253 || !text.split('.').all(is_label) {
        return Err("expected the name of a Secret in the pod's namespace: a-z, 0-9, `-` and `.`".to_owned());
    }
    Ok(text.to_owned())
}

fn secret_key(text: &str) -> Result<String, String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    if text.len() > 253 || text == "." || text.starts_with("..") || !text.chars().all(allowed) {
        return Err("expected the name of a key in the Secret, such as tls.crt".to_owned());
    }
    Ok(text.to_owned())
}

fn file_path(text: &str) -> Result<String, String> {
    let parts = text.strip_prefix('/').map(|rest| rest.split('/'));
    if !parts.is_some_and(|mut parts| parts.all(|part| !["", ".", ".."].contains(&part))) || text.contains([':', ',']) {
        return Err("expected a file's absolute path, such as /etc/ssl/etcd/ca.pem, with no `:` or `,`".to_owned());
    }
    if text.starts_with(app_ca::DIR) {
        return Err(format!("expected the file that the app names; {}/{} is there anyway", app_ca::DIR, app_ca::FILE));
    }
    Ok(text.to_owned())
}

fn boolean(text: &str) -> Result<bool, String> {
    text.parse().map_err(|_| "expected \"true\" or \"false\"".to_owned())
}

fn choice<T: ValueEnum>(text: &str) -> Result<String, String> {
    let values: Vec<_> = T::value_variants().iter().filter_map(T::to_possible_value).collect();
    let names: Vec<_> = values.iter().map(|value| value.get_name()).collect();
    names.contains(&text).then(|| text.to_owned()).ok_or_else(|| format!("expected one of {}", names.join(", ")))
}

/// Templates write an empty value when they mean to leave it out.
fn optional<T>(text: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Option<T>, String> {
    let parsed = Some(text).filter(|text| !text.is_empty()).map(parse).transpose();
    parsed.map_err(|problem| format!("{problem}, not {:?}", text.chars().take(60).collect::<String>()))
}

/// The list as a flag's value, once every entry has parsed.
fn list<T>(text: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<String, String> {
    let checked = entries(text).map(|entry| optional(entry, &parse).map(|_| entry));
    Ok(checked.collect::<Result<Vec<_>, _>>()?.join(","))
}

fn entries(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|entry| !entry.is_empty())
}

fn insert(flags: &mut Flags, name: &str, value: String) {
    if !value.is_empty() {
        flags.insert(name.to_owned(), value);
    }
}
