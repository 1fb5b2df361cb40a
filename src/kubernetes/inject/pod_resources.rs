//! Pod-level `spec.resources` must cover what the containers request. The sidecar asks for nothing in such a pod, but
//! a LimitRange or an annotation may ask for it, and then the pod's own figures grow, as any pod's total does.

use serde_json::Value;

use super::resources::amount_of;
use crate::kubernetes::json::items;

/// Idempotent. Returns warnings.
pub fn cover_requests(pod: &mut Value) -> Vec<String> {
    let mut warnings = Vec::new();
    for name in ["cpu", "memory"] {
        let needed = requested(&pod["spec"], name);
        let text = if name == "cpu" { format!("{needed}m") } else { needed.div_ceil(1000).to_string() };
        for bound in ["requests", "limits"] {
            if let Some(value) = pod.pointer_mut(&format!("/spec/resources/{bound}/{name}"))
                && thousandths(value).is_some_and(|own| own < needed)
            {
                warnings.push(format!(
                    "the pod's resources.{bound}.{name} is raised from {value} to {text:?}, to cover its containers' requests"
                ));
                *value = text.clone().into();
            }
        }
    }
    warnings
}

/// In thousandths, and added up as Kubernetes does: an init container runs beside only the sidecars before it.
fn requested(spec: &Value, name: &str) -> u64 {
    let request_of = |container: &Value| {
        let resources = &container["resources"];
        thousandths(&resources["requests"][name]).or(thousandths(&resources["limits"][name])).unwrap_or(0)
    };
    let mut running = 0_u64;
    let mut peak = 0;
    for container in items(&spec["initContainers"]) {
        let with_it = running.saturating_add(request_of(container));
        peak = peak.max(with_it);
        if container["restartPolicy"] == "Always" {
            running = with_it;
        }
    }
    for container in items(&spec["containers"]) {
        running = running.saturating_add(request_of(container));
    }
    peak.max(running)
}

fn thousandths(quantity: &Value) -> Option<u64> {
    amount_of(quantity).map(|amount| (amount * 1000.0).round() as u64)
}
