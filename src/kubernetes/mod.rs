//! Adds the sidecar to pods: in manifests, or at admission.

mod admission;
mod annotations;
mod containers;
mod json;
mod keys;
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
