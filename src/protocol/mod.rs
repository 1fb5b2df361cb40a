//! Sniffing, observing and rewriting: bytes in, events out. No sockets and no clock.

mod call;
mod code;
mod deframer;
mod dialogue;
mod event;
pub mod gate;
pub mod grpc;
mod http1;
pub(crate) mod http2;
mod json_needs;
pub mod list_body;
mod observer;
mod own_tls;
mod parsing;
mod side;
mod sniff;
mod tape;
#[cfg(test)]
mod tests;

pub use call::OpenCall;
pub use code::Code;
pub use event::{Call, Event, Fact, ListId, Notice, Phase, Report, WatchEnd, WatchId};
pub use http1::{Http1, LegReader, ProxyLeg, ProxyRequest};
pub use http2::{Ending, FirstCall, FrameFilter, Http2, PREFACE, Streams, Takeover, empty_settings, go_away};
pub use observer::Observer;
pub use parsing::Malformed;
use parsing::{MAX_HEAD, decimal, recycle};
pub use side::{Side, Sides};
pub use sniff::{Greeting, Protocol, hello_random, request_host};
pub use tape::{Flow, Tape};
