//! HTTP/1.

mod body;
mod head;
mod list_reply;
mod observer;
mod proxy;

pub(super) use head::MAX_HEADERS;
pub use observer::Http1;
pub use proxy::{ProxyLeg, ProxyRequest};
