//! An HTTP/1 and HTTP/2 server on the app's link, which serves JSON and v2 requests by calling one member over gRPC.
//!
//! `connection` runs a server (`http1` or `http2`), which gives each request to the `session`. That picks a front end
//! (`json` or `v2`), which turns the request into a `call::Call`. Other requests are sent on by `forward`.

mod app_stream;
mod body;
mod budget;
mod call;
mod child;
mod connection;
mod events;
mod forward;
mod http1;
mod http2;
mod json;
mod json_check;
mod memory;
mod other_paths;
mod reply;
mod review;
mod session;
mod v2;
mod watches;
mod websocket;

pub use app_stream::Opening;
pub use budget::Budget;
pub use connection::{Gateway, Shared};
pub use forward::Dialer;
pub use json_check::{JsonCheck, Question, json_is_refused};

/// The limit on a message from a member that is held whole, and on all that one v2 read gathers.
const MAX_REPLY: usize = 1024 * 1024 * 1024;
/// hyper's buffers grow with the size of its reads, and the budget does not cover them. With small reads, the rest of a
/// message that has to wait stays in the kernel.
const HTTP1_READ: usize = 16 * 1024;
