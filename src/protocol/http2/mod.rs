//! HTTP/2.

mod calls;
mod endings;
mod first_call;
pub mod frame;
pub mod hpack;
mod observer;
mod rewriter;
mod takeover;
mod windows;

pub(super) use calls::Calls;
pub use endings::Ending;
pub(super) use endings::{Endings, RequestState};
pub use first_call::{FirstCall, empty_settings, go_away};
pub use frame::PREFACE;
pub use observer::{Http2, Streams};
pub use takeover::{FrameFilter, Takeover};
pub(super) use windows::{CONNECTION, Windows};
