//! Moves bytes between an app and a member. The observer says how many of the next bytes it need
//! not see, and the links move those in the cheapest way they have.

mod kernel_keys;
mod kernel_tls;
mod link;
mod liveness;
mod pipe;
mod post_handshake;
mod pump;
mod sys;
mod user_tls;

use std::io;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::protocol::{ClientUrls, Event, Malformed, Side};
use crate::telemetry::Path;
pub use kernel_keys::{attach as attach_kernel_tls, load_kernel_tls, probe_kernel_tls};
pub use link::Link;
pub use liveness::probe_when_silent;
pub use pipe::allow_pipes;
pub use pump::relay;
pub use sys::return_free_memory;
pub use user_tls::encode as encode_tls_record;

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

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Tls(rustls::Error),
    #[error("the kernel refused the new key")]
    KeyUpdateUnsupported,
    #[error("no more records may be sent with this key")]
    KeyUsageLimit,
}
