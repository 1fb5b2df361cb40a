//! Addresses, DNS, listening, dialling and system calls.

mod address;
mod buffers;
mod cache;
mod diag;
mod dial;
mod dns;
pub mod http;
mod interfaces;
mod listener;
mod loops;
mod owner;
mod pipe;
mod signals;
mod source_ports;
pub mod sys;
mod turns;

pub use address::{BadValue, HostPort, NamedAddress, ProxyAddress, is_local, port, with_short_form};
pub use buffers::{ReceiveBuffer, room_to_send};
pub use cache::Cache;
pub use dial::{DialError, Dialer, Dialled};
pub use dns::{Age, Dns};
pub use interfaces::{interface_indexes, loopbacks, own_addresses};
pub use listener::{Accepted, BoundSocket, Listener, canonical, reset_on_close};
pub use loops::{LoopMark, Loops, Signature};
pub use owner::{Ends, Owner, Served};
pub use pipe::{Pipe, allow_pipes};
pub use signals::StopSignals;
pub use turns::{Turns, Work};
