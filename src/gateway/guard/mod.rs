//! Holds calls to the policy, and says what they need for the access log.
//!
//! `shared` is the process's part: the current policy and its limits. `review` is one call's. `watches` judges the
//! requests of a Watch stream one by one.

mod limiter;
mod reload;
mod review;
mod shared;
mod watches;

pub use reload::PolicyFile;
pub(super) use review::{Conditions, ReplyFilter, Review};
pub use shared::Guard;
