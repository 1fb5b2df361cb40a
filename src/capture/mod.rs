//! What is captured, the rules that capture it, and the canaries that show those without privilege.

pub mod canary;
mod destination;
mod install;
mod iptables;
mod monitor;
mod netlink;
mod owned_table;
mod policy;
mod rules;
mod watch;

pub use destination::original_destination;
pub use install::{dry_run, install, is_installed, remove};
pub use monitor::{Monitor, NotInEffect, Observed};
pub use policy::{Policy, Verdict};
pub use watch::{stop_watching, watch};
