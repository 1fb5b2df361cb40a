//! HTTP/1.

mod body;
mod head;
mod leg_reader;
mod list_reply;
mod observer;
mod proxy;

pub(super) use head::MAX_HEADERS;
pub use leg_reader::LegReader;
pub use observer::Http1;
pub use proxy::{ProxyLeg, ProxyRequest};
