//! Gives their rules to pods that started before the plugin was in place, as after a reboot.
//!
//! The runtime records every pod's network set-up, with its annotations and its namespace, so this needs no API access.
//! It is safe at any moment, since the sidecar holds the app back until it sees the rules.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, io};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::NAME;
use super::plugin::ANNOTATIONS;
use crate::kubernetes::json::items;
use crate::kubernetes::keys::CNI_POLICY;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_secs(30);

/// Runs for as long as the process does. `folder` holds the runtime's records.
pub fn keep_repairing(folder: &Path) {
    // When each known record is due to be looked at again, if ever.
    let mut due: HashMap<PathBuf, Option<Instant>> = HashMap::new();
    loop {
        let records: HashSet<_> =
            fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
        due.retain(|path, _| records.contains(path));
        for path in records {
            if due.get(&path).is_some_and(|due| due.is_none_or(|due| due > Instant::now())) {
                continue;
            }
            // The runtime may be writing it still.
            let Some(record) = read_record(&path) else { continue };
            let repaired = repair(&record)
                .inspect_err(|error| tracing::warn!(pod = pod_name(&record), %error, "a pod lacks its rules"));
            due.insert(path, repaired.err().map(|_| Instant::now() + RETRY_INTERVAL));
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// The pods on this node whose rules come from the plugin.
pub fn dependent_pods(folder: &Path) -> BTreeSet<String> {
    let mut pods = BTreeSet::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if let Some(record) = read_record(&entry.path())
            && !record["capabilityArgs"][ANNOTATIONS][CNI_POLICY].is_null()
        {
            pods.insert(pod_name(&record));
        }
    }
    pods
}

fn read_record(path: &Path) -> Option<Value> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

fn repair(record: &Value) -> io::Result<()> {
    let annotations = &record["capabilityArgs"][ANNOTATIONS];
    if annotations[CNI_POLICY].is_null() || record["ifName"] == "lo" || names_plugin(record) {
        return Ok(());
    }
    // Older runtimes have the namespace only in the result. Records from before a reboot name one that is gone.
    let sandboxes = items(&record["result"]["interfaces"]).iter().map(|interface| &interface["sandbox"]);
    let mut namespaces = [&record["netns"]].into_iter().chain(sandboxes).filter_map(Value::as_str);
    let Some(namespace) = namespaces.find(|path| Path::new(path).exists()) else { return Ok(()) };

    // A process of its own, since the plugin stays in the pod's namespace.
    let mut plugin = Command::new("/proc/self/exe");
    plugin.env("CNI_COMMAND", "ADD").env("CNI_NETNS", namespace).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut plugin = plugin.spawn()?;
    let config = json!({"runtimeConfig": {ANNOTATIONS: annotations}}).to_string();
    let written = plugin.stdin.take().map_or(Ok(()), |mut input| input.write_all(config.as_bytes()));
    let output = plugin.wait_with_output()?;
    if !output.status.success() {
        return Err(io::Error::other(serde_json::from_slice::<Value>(&output.stdout)?["msg"].to_string()));
    }
    written.inspect(|()| {
        tracing::info!(pod = pod_name(record), "installed the rules of a pod that started without the plugin")
    })
}

/// Whether the plugin was in the network's configuration when the pod started.
fn names_plugin(record: &Value) -> bool {
    let config = record["config"].as_str().and_then(|text| BASE64_STANDARD.decode(text).ok()).unwrap_or_default();
    let config: Value = serde_json::from_slice(&config).unwrap_or_default();
    items(&config["plugins"]).iter().any(|plugin| plugin["type"] == NAME)
}

fn pod_name(record: &Value) -> String {
    let argument = |name: &str| items(&record["cniArgs"]).iter().find(|pair| pair[0] == name)?[1].as_str();
    ["K8S_POD_NAMESPACE", "K8S_POD_NAME"].map(|name| argument(name).unwrap_or_default()).join("/")
}
