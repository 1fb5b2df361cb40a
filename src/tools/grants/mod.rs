//! `grants` and `policy check`: from an access log to a policy, and back.
//!
//! `log` reads lines, and `calls` makes calls of them. `needs` gathers what those need, and what `patterns` say that they
//! will need on another day. `fold` and `generated` widen the keys, and `output` writes the rules with each `reason`.

mod calls;
mod check;
mod command;
mod fold;
mod generated;
mod log;
mod needs;
mod output;
mod patterns;
mod reason;
#[cfg(test)]
mod tests;

pub use check::{PolicyCommand, policy};
pub use command::{GrantsSettings, grants};
