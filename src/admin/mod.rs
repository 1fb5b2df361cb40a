//! The admin port: metrics, probes, and what `doctor` asks of a running sidecar.

mod probe;
mod readiness;
mod server;
mod status;
pub mod tap;

pub use probe::probe;
pub use readiness::check_at_start;
pub use server::serve;
pub use status::Status;
