//! Moves bytes between an app and a member. The observer says how many of the next bytes it need
//! not see, and the links move those in the cheapest way they have.

mod lifecycle;
mod link;
mod liveness;
mod pump;
mod scratch;
mod stream;

pub use lifecycle::CloseReason;
pub use link::Link;
pub use liveness::probe_when_silent;
pub use pump::{EventSink, Progress, Relay};
pub use stream::{LinkStream, Receipt};
