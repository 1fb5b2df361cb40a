//! The `check` command: the webhook, the CNI plugin and every pod that should have a sidecar, from a workstation.

mod api;
mod command;
mod exposition;
mod installation;
mod plugin;
mod pods;
mod policies;
mod refusals;
mod scrape;

pub use command::{CheckSettings, run};
