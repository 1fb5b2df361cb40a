//! The one way in which the sidecar reaches etcd: dial, handshake, HTTP/2 and typed calls.

mod call;
mod channel;
mod channels;
mod connector;
mod names;
pub mod probe;
mod sessions;

pub use call::{CallError, Piece, Replies};
pub use channel::{Channel, Leader, WINDOW};
pub use channels::Channels;
pub use connector::{Connected, Connector, Target, Verified, may_need_sni};
pub use names::Claim;
use names::NameCheck;
