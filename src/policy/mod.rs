//! The key policy: a call's needs in, a verdict out. It has no sockets and no clock.

mod file;
mod ranges;
mod rules;

pub use file::{BadPolicy, MAX_FILE};
pub use rules::{Mode, Policy};
