//! Metric families, labels, the log, and the words for every cause.

mod causes;
mod connection;
mod expiry;
mod families;
mod health;
mod hub;
mod labels;
mod limiter;
mod log;

pub use causes::{Cause, ConnectReason, Diagnosis, Failure, Finding, Loss, Problem, Reason, Refusal, TlsReason};
pub use connection::{ConnectionSeries, Handshake, Path};
pub use expiry::Expiry;
pub use health::Health;
pub use hub::{Counted, Telemetry};
pub use labels::{MemberInfo, MemberLabel};
pub use log::Log;
