//! Moves bytes between an app and a member. The observer says how many of the next bytes it need
//! not see, and the links move those in the cheapest way they have.

mod link;
mod liveness;
mod pump;

use std::task::{Context, Poll};
use std::time::Duration;

use crate::protocol::{ClientUrls, Event, Malformed, Side};
use crate::telemetry::Path;
use crate::tls::Fault;
pub use link::Link;
pub use liveness::probe_when_silent;
pub use pump::relay;

/// Is told what a relay sees, and answers its member lists.
pub trait Watcher {
    fn event(&mut self, event: Event);
    fn moved(&mut self, from: Side, path: Path, count: usize);
    fn rtt(&mut self, rtt: Duration);
    /// Ready once for each [`Event::MemberList`].
    fn poll_urls(&mut self, cx: &mut Context<'_>) -> Poll<ClientUrls>;
}

#[derive(Debug)]
pub enum Ending {
    Closed,
    /// These bytes start a proxy request that belongs to another upstream.
    Diverted(Vec<u8>),
    /// The member closed right after the TLS handshake, without a byte or an alert.
    Dismissed,
    Failed(Side, Fault),
    Malformed(Malformed),
}
