//! Addresses, DNS, listening, dialling and system calls.

mod address;
mod cache;
mod dns;
mod listener;
mod pipe;
mod signals;
pub mod sys;

pub use address::{HostPort, ProxyAddress, port};
pub use cache::Cache;
pub use dns::{Age, Dns};
pub use listener::{Accepted, BindError, Listener, canonical, reset_on_close};
pub use pipe::{Pipe, allow_pipes};
pub use signals::StopSignals;
