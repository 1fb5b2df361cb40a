//! The clusters that the pod talks to: who their members are, where, and how to reach them.
//!
//! A captured connection waits for none of this. A listener's or an alias's does, and so does a member list.

mod alias_file;
mod alias_store;
mod aliases;
#[allow(clippy::module_inception, reason = "a mod.rs only re-exports")]
mod cluster;
mod discovery;
mod keys;
mod leadership;
mod members;
pub mod probe;
mod registry;
mod server_names;
mod succession;
mod upkeep;

pub use alias_store::{AliasStore, NewAlias};
pub use aliases::may_be_alias;
pub use cluster::Cluster;
pub use discovery::{ANSWER_TTL, Discovery, Unconfirmed};
pub use keys::{ClusterKey, MemberKey};
pub use leadership::{Fence, Leadership};
pub use members::claim;
pub use registry::{Listing, Sighting};
pub use server_names::ServerNames;
pub use upkeep::start_upkeep;
