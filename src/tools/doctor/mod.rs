//! Says what is wrong and how to fix it, with the sidecar's own code and words. It only reads.

mod address;
mod apis;
mod command;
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
