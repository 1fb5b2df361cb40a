//! Adds the sidecar to pods: in manifests, or at admission.

mod admission;
mod annotations;
mod app_ca;
mod containers;
mod json;
mod keys;
mod manifests;
mod overlay;
mod pod;
mod proxies;
mod resources;
mod server;
mod settings;
mod workload;
mod yaml;

pub use manifests::manifests;
pub use overlay::keep_mirrored;
pub use server::webhook;
pub use settings::{InjectSettings, WebhookSettings};
