//! `grants` and `policy check`: from an access log to a policy, and back.

mod check;
mod command;
mod fold;
mod log;
mod output;

pub use check::{PolicyCommand, policy};
pub use command::{GrantsSettings, grants};
