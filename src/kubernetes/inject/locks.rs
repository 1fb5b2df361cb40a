//! `--locked`: the settings that the platform fixes, and a pod cannot change.

use serde_json::Value;

use super::annotations::{self, EXCLUSIVE_PAIRS};
use super::containers::{INIT, SIDECAR, setting};
use super::identity::TLS_VOLUME;
use super::{PodError, SidecarSettings, policy};
use crate::kubernetes::flags::{self, entries};
use crate::kubernetes::json::items;
use crate::kubernetes::keys::PREFIX;

/// With [`flags::OPEN`], all that a pod may still set under a locked policy. So a new annotation starts out locked.
const OPEN: [&str; 6] = ["access-log", "app-ca-path", "cpu-limit", "cpu-request", "memory-limit", "memory-request"];

#[derive(Debug, thiserror::Error)]
#[error("{problem}; the platform locks {lock}, with --locked or the chart's sidecar.locked")]
pub struct Locked {
    lock: String,
    problem: String,
}

#[derive(Debug, thiserror::Error)]
#[error("the policy is locked, and there is none: give a default for policy or policy-configmap")]
pub struct NoPolicyToLock;

impl Locked {
    pub(super) fn new(lock: &str, problem: String) -> Self {
        Self { lock: lock.to_owned(), problem }
    }
}

impl SidecarSettings {
    pub fn check(&self) -> Result<(), NoPolicyToLock> {
        if self.locks_policy() && self.default_for("policy").or(self.default_for("policy-configmap")).is_none() {
            return Err(NoPolicyToLock);
        }
        Ok(())
    }

    pub(super) fn locks_policy(&self) -> bool {
        self.locked.iter().any(|name| name == "policy" || name == "policy-configmap")
    }

    pub(super) fn default_for(&self, name: &str) -> Option<&str> {
        self.defaults.iter().rfind(|(own, _)| own == name).map(|(_, value)| value.as_str())
    }

    /// The lock that fixes this annotation, if any.
    pub(super) fn lock_on(&self, name: &str) -> Option<&str> {
        for lock in &self.locked {
            let replaces_it = EXCLUSIVE_PAIRS.iter().any(|pair| pair.contains(&name) && pair.contains(&lock.as_str()));
            let implies_it = name == "app-ca-path" && lock == "app-tls" && self.default_for(lock) != Some("terminate");
            if lock == name || replaces_it || implies_it {
                return Some(lock);
            }
        }
        let is_open = OPEN.contains(&name) || flags::OPEN.contains(&name);
        (self.locks_policy() && !is_open && annotations::is_known(name)).then_some("policy")
    }

    /// A pod may repeat a locked value, as the output of `inject` does.
    fn is_default(&self, name: &str, value: &str) -> bool {
        match self.default_for(name) {
            Some(default) => default.trim() == value.trim(),
            None if name == "secret" && value.trim() == self.secret => self.default_for("identity-volume").is_none(),
            // For these an empty value is not the same as none.
            None if ["http-proxy", "policy", "policy-configmap"].contains(&name) => false,
            None => value.trim().is_empty(),
        }
    }
}

/// The pod's annotations without the locked ones, so that the defaults apply. Refuses a pod that changes one.
pub fn unlocked_annotations(pod: &Value, settings: &SidecarSettings) -> Result<Value, PodError> {
    let mut unlocked = serde_json::Map::new();
    for (key, value) in pod["metadata"]["annotations"].as_object().into_iter().flatten() {
        let Some(name) = key.strip_prefix(PREFIX) else { continue };
        let Some(lock) = settings.lock_on(name) else {
            unlocked.insert(key.clone(), value.clone());
            continue;
        };
        if !value.as_str().is_some_and(|text| settings.is_default(name, text)) {
            return Err(Locked::new(lock, format!("annotation {key:?} is not the pod's to set: take it out")).into());
        }
    }
    Ok(unlocked.into())
}

/// Refuses a pod that came with a sidecar which differs from the `genuine` pod's in a way that a lock forbids.
///
/// This only tells the author. What keeps a lock is that the genuine sidecar replaces the one that came.
pub fn check_sidecar(pod: &Value, genuine: &Value, settings: &SidecarSettings) -> Result<(), Locked> {
    let any_lock = if settings.locks_policy() { "policy" } else { settings.locked.first().map_or("", String::as_str) };
    let refusal = |lock: &str, what: &str| {
        Locked::new(
            lock,
            format!("the pod brings a sidecar of its own, with another {what}: leave that to the webhook"),
        )
    };
    for name in [SIDECAR, INIT] {
        let own = named(&pod["spec"]["initContainers"], name);
        let expected = named(&genuine["spec"]["initContainers"], name);
        if own.is_null() {
            continue;
        }
        for field in ["image", "command", "args"] {
            if own[field] != expected[field] {
                return Err(refusal(any_lock, field));
            }
        }
        let uid = &expected["securityContext"]["runAsUser"];
        if !uid.is_null() && own["securityContext"]["runAsUser"] != *uid {
            return Err(refusal(any_lock, "uid"));
        }
        for flag in annotations::names() {
            if let Some(lock) = settings.lock_on(&flag)
                && differs(&flag, own, expected)
            {
                return Err(refusal(lock, &flag));
            }
        }
    }
    for (flag, volume) in [("policy", policy::VOLUME), ("secret", TLS_VOLUME)] {
        if let Some(lock) = settings.lock_on(flag)
            && source_of(pod, volume) != source_of(genuine, volume)
        {
            return Err(refusal(lock, flag));
        }
    }
    Ok(())
}

fn differs(flag: &str, own: &Value, expected: &Value) -> bool {
    let own = setting(own, flag).unwrap_or_default();
    let expected = setting(expected, flag).unwrap_or_default();
    // These lists grow with the containers that later webhooks add.
    if ["http-proxy", "exempt-uids", "exempt-marks"].contains(&flag) {
        return entries(own).any(|entry| entries(expected).all(|other| other != entry));
    }
    own != expected
}

fn source_of<'a>(pod: &'a Value, volume: &str) -> [&'a Value; 2] {
    let volume = named(&pod["spec"]["volumes"], volume);
    [&volume["secret"]["secretName"], &volume["configMap"]["name"]]
}

fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    items(list).iter().find(|item| item["name"] == name).unwrap_or(&Value::Null)
}
