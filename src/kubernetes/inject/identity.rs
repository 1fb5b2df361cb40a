//! Where a pod's identity lives, and the volumes that bring it to the sidecar.

use serde_json::{Value, json};

use super::PodError;
use super::pod::sidecar_of;
use crate::kubernetes::flags::Flags;
use crate::kubernetes::json::{items, secrets_in_volume};

pub const TLS_VOLUME: &str = "etcd-sidecar-tls";
pub const TRUST_VOLUME: &str = "etcd-sidecar-trust";
/// Followed by a number.
pub const EXTRA_VOLUME: &str = "etcd-sidecar-extra-";

/// Where `run` looks for its identity by default.
const TLS_DIR: &str = "/etc/etcd-sidecar/tls";
const TRUST_DIR: &str = "/etc/etcd-sidecar/trust";
const EXTRA_DIR: &str = "/etc/etcd-sidecar/extra";
/// World-readable, because root owns the files, and setting an fsGroup would change the app's volumes too.
const MODE: u32 = 0o444;

#[derive(Default)]
pub struct IdentitySources {
    pub secret: Option<String>,
    /// One of the pod's own volumes, used in place of the Secret.
    pub volume: Option<String>,
    pub ca: Option<CaSource>,
    /// The names of the three files, wherever they are.
    pub cacert: Option<String>,
    pub cert: Option<String>,
    pub key: Option<String>,
    pub extra: Vec<String>,
}

pub enum CaSource {
    ConfigMap(String),
    Secret(String),
}

#[derive(Default)]
pub struct Mounted {
    pub volumes: Vec<Value>,
    pub mounts: Vec<Value>,
}

impl IdentitySources {
    /// Adds to `flags` where the files are, unless that is the default.
    pub fn mount(&self, default_secret: &str, own_volumes: &[Value], flags: &mut Flags) -> Result<Mounted, PodError> {
        let (mut mounted, has_pair) = (Mounted::default(), !flags.contains_key("no-client-cert"));
        let has_writer = flags.contains_key("identity-from");
        let file =
            |flag, own: &Option<String>, usual: &'static str| (flag, own.clone().unwrap_or(usual.to_owned()), usual);
        let items = |files: &[(&str, String, &str)]| {
            files.iter().map(|(_, key, path)| json!({"key": key, "path": path})).collect::<Value>()
        };
        let mut files = vec![file("cacert", &self.cacert, "ca.crt")];
        let ca = self.ca.as_ref().map(|source| (source, items(&std::mem::take(&mut files))));
        files.extend(
            [file("cert", &self.cert, "tls.crt"), file("key", &self.key, "tls.key")].into_iter().filter(|_| has_pair),
        );

        match &self.volume {
            _ if files.is_empty() => {}
            Some(_) if self.secret.is_some() => {
                return Err(PodError::TwoIdentitySources);
            }
            None if has_writer => return Err(PodError::WriterWithoutVolume),
            // The webhook that adds the writer may add the volume too, after this one.
            Some(name) if !has_writer && own_volumes.iter().all(|volume| volume["name"] != *name) => {
                return Err(PodError::NoSuchVolume(name.clone()));
            }
            Some(name) => {
                mounted.mounts.push(read_only(name, TLS_DIR));
                flags.extend(files.iter().map(|(flag, name, _)| ((*flag).to_owned(), format!("{TLS_DIR}/{name}"))));
            }
            None => {
                let name = self.secret.as_deref().unwrap_or(default_secret);
                mounted.add(
                    TLS_VOLUME,
                    TLS_DIR,
                    "secret",
                    json!({"secretName": name, "defaultMode": MODE, "items": items(&files)}),
                );
            }
        }
        if let Some((source, items)) = ca {
            let (kind, field, name) = match source {
                CaSource::ConfigMap(name) => ("configMap", "name", name),
                CaSource::Secret(name) => ("secret", "secretName", name),
            };
            mounted.add(TRUST_VOLUME, TRUST_DIR, kind, json!({field: name, "defaultMode": MODE, "items": items}));
            flags.insert("cacert".to_owned(), format!("{TRUST_DIR}/ca.crt"));
        }
        let folders: Vec<_> = self.extra.iter().map(|name| format!("{EXTRA_DIR}/{name}")).collect();
        for (number, (name, folder)) in self.extra.iter().zip(&folders).enumerate() {
            mounted.add(
                &format!("{EXTRA_VOLUME}{number}"),
                folder,
                "secret",
                json!({"secretName": name, "defaultMode": MODE}),
            );
        }
        flags.extend((!folders.is_empty()).then(|| ("extra-identities".to_owned(), folders.join(","))));
        Ok(mounted)
    }
}

impl Mounted {
    fn add(&mut self, name: &str, path: &str, kind: &str, source: Value) {
        self.volumes.push(json!({"name": name, kind: source}));
        self.mounts.push(read_only(name, path));
    }
}

/// The names of the Secrets from which an injected pod's sidecar has its identities.
pub fn identity_secrets(pod: &Value) -> Vec<&str> {
    let own = sidecar_of(pod).map(volumes_of).unwrap_or_default();
    let volumes = items(&pod["spec"]["volumes"]).iter();
    volumes.filter(|volume| own.iter().any(|name| volume["name"] == *name)).flat_map(secrets_in_volume).collect()
}

/// The names of the volumes from which a sidecar has its identities.
pub fn volumes_of(sidecar: &Value) -> Vec<&str> {
    let holds_identity = |path: &str| path == TLS_DIR || path.starts_with(EXTRA_DIR);
    let mounts = items(&sidecar["volumeMounts"]).iter();
    mounts
        .filter(|mount| mount["mountPath"].as_str().is_some_and(holds_identity))
        .filter_map(|mount| mount["name"].as_str())
        .collect()
}

pub fn read_only(volume: &str, path: &str) -> Value {
    json!({"name": volume, "mountPath": path, "readOnly": true})
}
