//! Sniffing, observing and rewriting: bytes in, events out. No sockets and no clock.

mod call;
mod code;
mod deframer;
mod dialogue;
mod event;
pub mod grpc;
mod http1;
mod http2;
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
pub use event::{Call, Event, Fact, ListId, Notice, Report, WatchEnd, WatchId};
pub use http1::{Http1, LegReader, ProxyLeg, ProxyRequest};
pub use http2::{AckFilter, AuthorityFilter, FirstCall, Http2, PREFACE, Takeover, go_away};
pub use observer::Observer;
pub use parsing::Malformed;
use parsing::{MAX_HEAD, decimal, recycle};
pub use side::{Side, Sides};
pub use sniff::{Protocol, hello_random, request_host};
pub use tape::{Flow, Tape};
