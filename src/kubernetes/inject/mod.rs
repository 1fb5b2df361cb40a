//! Adds the sidecar to a pod (start at `pod.rs`). The `inject` command does that to manifests, and the webhook at
//! admission.

mod annotations;
mod app_ca;
mod containers;
mod error;
mod identity;
mod known_ca_paths;
mod later_changes;
mod locks;
mod manifests;
mod mesh;
mod pod;
mod pod_resources;
mod policy;
mod proxies;
mod resources;
mod settings;
mod ways_round;
mod workload;
mod writer;

pub use annotations::{default_of, locked_name, secret_name};
pub use containers::{INIT, SIDECAR};
pub use error::PodError;
pub use identity::identity_secrets;
pub use later_changes::follow_later_changes;
pub use locks::NoPolicyToLock;
pub use manifests::run;
pub use pod::{inject, is_injected, opted_in, sidecar_of, unsupported_reason};
pub use policy::{has_policy, policy_configmap};
pub use settings::{CaptureBy, InjectSettings, SidecarSettings, image};
pub use ways_round::check_left_alone;
