//! JSON and v2 to gRPC: an HTTP/1.1 server that stands between the relay and one member.

mod forward;
mod json;
mod reply;
mod session;
mod status;
mod v2;

pub use forward::Forwarder;
pub use session::{Stop, serve};

/// Of one message from a member, or of all that a v2 read gathers.
const MAX_REPLY: usize = 1024 * 1024 * 1024;
