//! Adds the sidecar to pods: in manifests, or at admission.

mod admission;
mod annotations;
mod containers;
mod manifests;
mod pod;
mod proxies;
mod resources;
mod server;
mod settings;
mod workload;
mod yaml;

pub use manifests::manifests;
pub use server::webhook;
pub use settings::{InjectSettings, WebhookSettings};

use serde_json::Value;

/// The items of a list that may be absent.
fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
