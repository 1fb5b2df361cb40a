//! The `webhook` command: a mutating admission webhook that injects the sidecar.

mod admission;
mod metrics;
mod namespaces;
mod server;
mod settings;

pub use server::run;
pub use settings::WebhookSettings;
