//! The `doctor` command: diagnoses the pod, the identity and the members with the sidecar's own client. It never writes
//! to etcd.

mod address;
mod apis;
mod command;
mod connections;
mod counters;
mod database;
mod identity;
mod members;
mod pod;
mod proxy_variables;
mod seeds;
mod settings;
mod sidecar;

pub use command::{checkup, run};
pub use settings::DoctorSettings;
