//! The plugin. It runs for every pod on the node, so it does nothing that can fail until a pod has opted in.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::process::ExitCode;
use std::{env, fs};

use nix::sched::{CloneFlags, setns};
use serde_json::{Value, json};

use crate::config::InitSettings;
use crate::kubernetes::flags::{self, FlagError, Flags};
use crate::kubernetes::keys::CNI_POLICY;
use crate::{capture, tls};

pub(super) const VERSIONS: [&str; 5] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];
/// Far above the 256 KiB that a pod's annotations may have.
const MAX_INPUT: u64 = 16 * 1024 * 1024;
const MAX_POLICY: usize = 16 * 1024;
pub(super) const ANNOTATIONS: &str = "io.kubernetes.cri.pod-annotations";

/// Error codes. Those below 100 are defined by the CNI specification.
#[derive(Clone, Copy)]
enum Code {
    BadVariable = 4,
    Io = 5,
    Undecodable = 6,
    BadConfiguration = 7,
    Rules = 100,
}

type Failure = (Code, String);

#[derive(Debug, thiserror::Error)]
enum PolicyError {
    #[error("it is larger than 16 KiB")]
    TooLarge,
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error("{0:?} is no flag that a pod may set")]
    Forbidden(String),
    #[error(transparent)]
    Flag(#[from] FlagError),
}

pub fn is_called() -> bool {
    env::var_os("CNI_COMMAND").is_some() && env::args_os().len() == 1
}

pub fn plugin() -> ExitCode {
    let config = read_config();
    let version = config.as_ref().ok().and_then(|config| config["cniVersion"].as_str()).unwrap_or("1.0.0").to_owned();
    let answer = match env::var("CNI_COMMAND").unwrap_or_default().as_str() {
        "VERSION" => Ok(Some(json!({"cniVersion": version, "supportedVersions": VERSIONS}))),
        // The rules disappear with the network namespace.
        "DEL" | "GC" | "STATUS" => Ok(None),
        "ADD" => config.and_then(|config| add(config, &version)).map(Some),
        "CHECK" => config.and_then(|config| check(&config)).map(|()| None),
        other => Err((Code::BadVariable, format!("CNI_COMMAND is {other:?}"))),
    };
    let (output, status) = match answer {
        Ok(output) => (output, ExitCode::SUCCESS),
        Err((code, problem)) => (
            Some(json!({"cniVersion": version, "code": code as u8, "msg": format!("etcd-sidecar: {problem}")})),
            ExitCode::FAILURE,
        ),
    };
    output.inspect(|output| _ = writeln!(io::stdout(), "{output}"));
    status
}

fn read_config() -> Result<Value, Failure> {
    let mut bytes = Vec::new();
    io::stdin().take(MAX_INPUT).read_to_end(&mut bytes).map_err(|error| (Code::Io, error.to_string()))?;
    let config = serde_json::from_slice(&bytes)
        .map_err(|error| (Code::Undecodable, format!("the configuration is not JSON: {error}")))?;
    Ok(Value::Object(config))
}

fn add(mut config: Value, version: &str) -> Result<Value, Failure> {
    if let Some(settings) = policy(&config)? {
        enter_pod()?;
        tls::load_kernel_tls();
        capture::install(&settings).map_err(|error| (Code::Rules, error.to_string()))?;
    }
    Ok(Some(config["prevResult"].take()).filter(Value::is_object).unwrap_or_else(|| json!({"cniVersion": version})))
}

fn check(config: &Value) -> Result<(), Failure> {
    let Some(settings) = policy(config)? else { return Ok(()) };
    enter_pod()?;
    match capture::is_installed(&settings) {
        Ok(true) => Ok(()),
        Ok(false) => Err((Code::Rules, "the pod's rules are missing or changed".to_owned())),
        Err(error) => Err((Code::Rules, error.to_string())),
    }
}

/// Whoever creates a pod can write this annotation, so it may hold only what the pod's own annotations could.
fn policy(config: &Value) -> Result<Option<InitSettings>, Failure> {
    let Some(text) = config["runtimeConfig"][ANNOTATIONS][CNI_POLICY].as_str() else { return Ok(None) };
    let parse = || {
        if text.len() > MAX_POLICY {
            return Err(PolicyError::TooLarge);
        }
        let mut given: Flags = serde_json::from_str(text)?;
        let mut checked = Flags::from_iter(given.remove_entry("proxy-uid"));
        for (name, value) in given {
            if !flags::set::<InitSettings>(&mut checked, &name, &value)? {
                return Err(PolicyError::Forbidden(name));
            }
        }
        Ok(flags::parse(&checked, InitSettings::check)?)
    };
    parse().map(Some).map_err(|problem| (Code::BadConfiguration, format!("annotation {CNI_POLICY}: {problem}")))
}

fn enter_pod() -> Result<(), Failure> {
    let path = env::var_os("CNI_NETNS").unwrap_or_default();
    let bad = |problem: &dyn ToString| (Code::BadVariable, format!("CNI_NETNS {path:?}: {}", problem.to_string()));
    let namespace = File::open(&path).map_err(|error| bad(&error))?;
    let id =
        |metadata: io::Result<fs::Metadata>| metadata.map(|file| (file.dev(), file.ino())).map_err(|error| bad(&error));
    if id(namespace.metadata())? == id(fs::metadata("/proc/self/ns/net"))? {
        return Err(bad(&"it is the node's own, which is never captured"));
    }
    setns(&namespace, CloneFlags::CLONE_NEWNET).map_err(|error| bad(&error))
}
