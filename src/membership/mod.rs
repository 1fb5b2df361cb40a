//! Who the members of each cluster are, and where.
//!
//! `machine.rs` decides everything, with no sockets and no clock. The task in `driver.rs` feeds it events, carries
//! out its actions, and publishes a [`Snapshot`] that everyone else reads.

mod cluster;
mod driver;
mod health;
mod in_flight;
mod keys;
mod machine;
mod member_info;
mod occupants;
mod prober;
mod replacement;
mod server_names;
mod snapshot;
mod targets;
#[cfg(test)]
mod tests;

pub use cluster::{Cluster, Sighting, claim};
pub use driver::Membership;
pub use health::{Avoided, HealthWatch, Verdict, Verdicts};
pub use in_flight::InFlight;
pub use keys::{ClusterKey, MemberKey};
#[cfg(test)]
pub use machine::Machine;
pub use machine::{Event, List, REFRESH_INTERVAL};
pub use member_info::export_member_info;
pub use occupants::ANSWER_TTL;
pub use prober::{Answer, Probe, Unconfirmed};
pub use server_names::ServerNames;
pub use snapshot::{Listing, Snapshot};
