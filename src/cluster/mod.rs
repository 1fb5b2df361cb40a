//! The clusters that the pod talks to: who their members are, where, and how to reach them.
//!
//! A captured connection waits for none of this. A listener's or an alias's does, and so does a member list.

mod alias_file;
mod alias_store;
mod aliases;
mod call;
mod channel;
mod channels;
#[allow(clippy::module_inception, reason = "a mod.rs only re-exports")]
mod cluster;
mod connector;
mod discovery;
mod keys;
mod leadership;
mod members;
pub mod probe;
mod registry;
mod server_names;
mod sessions;
mod succession;
mod upkeep;

pub use alias_store::{AliasStore, NewAlias};
pub use aliases::may_be_alias;
pub use call::{CallError, Replies, Requests};
pub use channel::{Channel, Leader};
pub use cluster::Cluster;
pub use connector::{Connected, Connector, Target, Verified};
pub use discovery::{ANSWER_TTL, Discovery, Unconfirmed};
pub use keys::{ClusterKey, MemberKey};
pub use leadership::{Fence, Leadership};
pub use members::claim;
pub use registry::{Listing, Sighting};
pub use server_names::ServerNames;
pub use upkeep::start_upkeep;
