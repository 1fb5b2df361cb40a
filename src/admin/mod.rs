//! The admin port: metrics, probes, and what `doctor` asks of a running sidecar.

mod readiness;
mod server;
mod status;
pub mod tap;

pub use server::serve;
pub use status::Status;
