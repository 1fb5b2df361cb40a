//! Metric families, labels, the log, and the message and fix for every known problem.

mod access_line;
mod access_log;
pub mod activity;
mod causes;
mod connection;
mod etcd_errors;
mod expiry;
mod families;
mod health;
mod hub;
mod in_use;
mod labels;
mod leases;
mod limiter;
mod log;
mod occurrences;
mod old_identity;
mod phrase;
mod policy_info;
mod problems;
mod proof;
#[cfg(test)]
mod reasons_page;
mod setting;
mod steering;
mod text;

pub use access_log::LogFile;
pub use causes::{
    Cause, ConnectReason, Diagnosis, Failure, Finding, FleetProblem, Loss, Problem, Reason, Refusal, TlsReason,
};
pub use connection::{ConnectionSeries, Handshake, Path};
pub use expiry::Expiry;
pub use health::Health;
pub use hub::Telemetry;
pub use labels::{MemberInfo, MemberLabel};
pub use leases::Renewal;
pub use log::Log;
pub use occurrences::{ProblemCount, ProblemState};
pub use old_identity::OldIdentity;
pub use phrase::Phrase;
pub(crate) use phrase::phrase;
pub use policy_info::{PolicyInfo, policy_digest};
pub use setting::{Place, Setting};
pub use steering::Sickness;
pub use text::printable;
