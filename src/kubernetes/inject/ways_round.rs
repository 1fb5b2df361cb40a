//! What a pod's spec could do to get round a locked policy: reach the identity, or change the capture rules.
//!
//! The chart's ValidatingAdmissionPolicy does the same for what never comes to the webhook.

use serde_json::Value;

use super::SidecarSettings;
use super::containers::{INIT, SIDECAR, is_copier, setting};
use super::identity::{self, EXTRA_VOLUME, TLS_VOLUME};
use super::locks::Locked;
use super::pod::sidecar_of;
use crate::kubernetes::flags::entries;
use crate::kubernetes::json::{containers_of, items, secrets_in_variables, secrets_in_volume};

/// Each lets a container change the pod's firewall rules.
const CAPABILITIES: [&str; 3] = ["NET_ADMIN", "SYS_ADMIN", "ALL"];

/// For a pod that has just been injected.
pub fn check_injected(pod: &Value, settings: &SidecarSettings) -> Result<(), Locked> {
    if !settings.locks_policy() {
        return Ok(());
    }
    for field in ["shareProcessNamespace", "hostPID"] {
        if pod["spec"][field] == true {
            return Err(refusal(format!("{field} would show the sidecar's files to the app: take it out")));
        }
    }
    let sidecar = sidecar_of(pod).unwrap_or(&Value::Null);
    let own_volumes = identity::volumes_of(sidecar);
    let mut secrets = platforms_secrets(settings);
    secrets.extend(identity::identity_secrets(pod));
    for volume in items(&pod["spec"]["volumes"]) {
        let name = volume["name"].as_str().unwrap_or_default();
        if name != TLS_VOLUME && !name.starts_with(EXTRA_VOLUME) && !own_volumes.contains(&name) {
            check_volume(volume, &secrets)?;
        }
    }
    let writer = setting(sidecar, "identity-from");
    // Copiers come last, since each has only what its app's container has, and that is the one to name.
    let mut others: Vec<_> = containers_of(pod).filter(|one| one["name"] != SIDECAR && one["name"] != INIT).collect();
    others.sort_by_key(|container| is_copier(container));
    for container in others {
        check_privileges(container)?;
        check_variables(container, &secrets)?;
        if writer.is_none_or(|writer| container["name"] != writer) {
            check_mounts(container, &own_volumes)?;
        }
    }
    Ok(())
}

/// For a pod that gets no sidecar, because it has opted out or cannot have one.
pub fn check_left_alone(pod: &Value, settings: &SidecarSettings) -> Result<(), Locked> {
    if let Some(lock) = settings.locked.first()
        && containers_of(pod).any(|container| container["name"] == SIDECAR)
    {
        return Err(Locked::new(lock, format!("the pod is not injected, and has a container {SIDECAR}: take it out")));
    }
    if !settings.locks_policy() {
        return Ok(());
    }
    let secrets = platforms_secrets(settings);
    for volume in items(&pod["spec"]["volumes"]) {
        check_volume(volume, &secrets)?;
    }
    for container in containers_of(pod) {
        check_variables(container, &secrets)?;
    }
    Ok(())
}

fn platforms_secrets(settings: &SidecarSettings) -> Vec<&str> {
    let mut secrets = vec![settings.secret.as_str()];
    for name in ["secret", "extra-secrets"] {
        secrets.extend(entries(settings.default_for(name).unwrap_or_default()));
    }
    secrets
}

fn check_volume(volume: &Value, secrets: &[&str]) -> Result<(), Locked> {
    match secrets_in_volume(volume).into_iter().find(|name| secrets.contains(name)) {
        Some(secret) => Err(refusal(format!(
            "volume {} holds the Secret {secret:?}, which is for the sidecar alone: take it out",
            volume["name"]
        ))),
        None => Ok(()),
    }
}

fn check_variables(container: &Value, secrets: &[&str]) -> Result<(), Locked> {
    match secrets_in_variables(container).into_iter().find(|name| secrets.contains(name)) {
        Some(secret) => Err(refusal(format!(
            "container {} takes variables from the Secret {secret:?}, which is for the sidecar alone: take them out",
            container["name"]
        ))),
        None => Ok(()),
    }
}

fn check_mounts(container: &Value, own_volumes: &[&str]) -> Result<(), Locked> {
    for mount in items(&container["volumeMounts"]) {
        if own_volumes.iter().any(|name| mount["name"] == *name) {
            return Err(refusal(format!(
                "container {} mounts volume {}, which holds the identity and is for the sidecar alone: take it out",
                container["name"], mount["name"]
            )));
        }
    }
    Ok(())
}

fn check_privileges(container: &Value) -> Result<(), Locked> {
    let name = &container["name"];
    let context = &container["securityContext"];
    if context["privileged"] == true {
        return Err(refusal(format!("container {name} is privileged, so it could undo capture: take that out")));
    }
    for capability in items(&context["capabilities"]["add"]) {
        // Runtimes take any case, and some take the prefix.
        let spelt = capability.as_str().unwrap_or_default().to_uppercase();
        let plain = spelt.trim_start_matches("CAP_");
        if CAPABILITIES.contains(&plain) {
            return Err(refusal(format!("container {name} adds {plain}, so it could undo capture: take that out")));
        }
    }
    Ok(())
}

fn refusal(problem: String) -> Locked {
    Locked::new("policy", problem)
}
