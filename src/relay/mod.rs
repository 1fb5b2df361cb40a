//! Moves bytes between an app and a member. The observer says how many of the next bytes it need
//! not see, and the links move those in the cheapest way they have.

mod backlog;
mod data_path;
mod lifecycle;
mod link;
mod liveness;
mod pump;
mod read_strategy;
mod scratch;
pub mod splice_trial;
mod stand_in;
mod stream;
mod ticker;

pub use backlog::Backlog;
pub use data_path::{DataPath, EventSink, Progress};
pub use lifecycle::CloseReason;
pub use link::Link;
pub use pump::Relay;
pub use stand_in::stand_in;
pub use stream::{LinkStatus, LinkStream};
pub use ticker::Ticker;
