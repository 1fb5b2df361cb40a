//! Adds the sidecar to pods, in manifests or at admission; captures through CNI; checks a cluster's pods.

mod admission;
mod annotations;
mod app_ca;
mod app_ca_files;
mod check;
pub mod cni;
mod containers;
mod flags;
mod identity;
mod json;
mod keys;
mod manifests;
mod mesh;
mod overlay;
mod pod;
mod proxies;
mod resources;
mod server;
mod settings;
mod webhook_metrics;
mod workload;
mod yaml;

pub use app_ca_files::{copy_ca, keep_container_bundles};
pub use check::{CheckSettings, check};
pub use manifests::manifests;
pub use server::webhook;
pub use settings::{InjectSettings, WebhookSettings};
