//! The capture policy, the rules that implement it, and the canaries with which an unprivileged process tests those
//! rules.

pub mod app_path;
pub mod app_socket;
pub mod canary;
mod destination;
mod error;
mod install;
mod iptables;
mod monitor;
mod nftables;
mod policy;
mod routes;
mod rules;
mod watch;

pub use destination::original_destination;
pub use install::{dry_run, install, is_installed, remove};
pub use monitor::{Monitor, NotInEffect, Observed};
pub use policy::{Policy, Verdict};
pub use watch::{stop_watching, watch};
