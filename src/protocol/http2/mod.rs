//! HTTP/2.

mod calls;
pub(super) mod frame;
pub(super) mod hpack;
mod observer;
mod rewriter;

pub use frame::PREFACE;
pub use observer::Http2;
