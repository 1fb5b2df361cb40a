//! HTTP/2.

mod authority;
mod calls;
mod first_call;
pub(super) mod frame;
pub(super) mod hpack;
mod observer;
mod rewriter;
mod takeover;

pub use authority::AuthorityFilter;
pub use first_call::{FirstCall, go_away};
pub use frame::PREFACE;
pub use observer::Http2;
pub use takeover::{AckFilter, Takeover};
