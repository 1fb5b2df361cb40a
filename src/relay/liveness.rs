//! Notices a dead path, without an idle timeout and without a timer per call.
//!
//! The kernel probes a connection that is idle, and a ticker watches one that has bytes in flight. The first tick turns
//! the probes on, long before the first is due, so a short connection is spared those system calls.
//! TCP_USER_TIMEOUT would not do: it also cuts a live peer that is slow to read, and starts its count
//! again at every write.

use std::io;
use std::time::{Duration, Instant};

use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;

use super::ticker::{TICK, Ticker};
use crate::net::sys::tcp_info;

const FIRST_PROBE: Duration = Duration::from_secs(4);

/// How long a peer's kernel may leave probes or data unacknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Patience {
    /// For the sidecar's own connections, which nobody misses.
    Short,
    /// For an app's connection, which must ride out an outage of 60 s as its own would. TCP's pauses double, so it may
    /// send again only 102 s after such an outage began.
    Long,
}

impl Patience {
    fn dead_after(self) -> Duration {
        match self {
            Self::Short => Duration::from_secs(8),
            Self::Long => Duration::from_secs(120),
        }
    }
}

/// Has the kernel probe a silent peer, and fail the socket if it is gone.
pub fn probe_when_silent(socket: &TcpStream, patience: Patience) -> io::Result<()> {
    let probes = (patience.dead_after() - FIRST_PROBE).as_secs() / TICK.as_secs();
    let keepalive = TcpKeepalive::new().with_time(FIRST_PROBE).with_interval(TICK).with_retries(probes as u32);
    SockRef::from(socket).set_tcp_keepalive(&keepalive)
}

/// Whether the peer's kernel has left at least two probes in a row, or data for as long, unacknowledged.
pub fn is_silent(socket: &TcpStream) -> bool {
    tcp_info(socket).is_ok_and(|info| info.awaits_ack && info.since_last_ack >= FIRST_PROBE + TICK)
}

#[derive(Default)]
pub struct Liveness {
    /// Runs only while bytes may be unacknowledged.
    pub ticker: Ticker,
    last_sampled: Option<Instant>,
}

/// What a tick found out about the member.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PathState {
    Alive,
    InDoubt,
    Dead,
}

impl Liveness {
    /// The round-trip time, at most once a second. Call it when the member has sent something.
    pub fn sample_rtt(&mut self, member: &TcpStream, now: Instant) -> Option<Duration> {
        if self.last_sampled.is_some_and(|sampled| now < sampled + TICK) {
            return None;
        }
        self.last_sampled = Some(now);
        tcp_info(member).ok().map(|info| info.rtt)
    }

    /// Call it at each tick. It also makes sure that the kernel probes the member.
    pub fn path_state(member: &TcpStream, patience: Patience) -> PathState {
        if !SockRef::from(member).keepalive().unwrap_or(false) {
            _ = probe_when_silent(member, patience);
        }
        match tcp_info(member) {
            Ok(info) if info.awaits_ack && info.since_last_ack >= patience.dead_after() => PathState::Dead,
            Ok(info) if info.awaits_ack || info.window_is_shut => PathState::InDoubt,
            _ => PathState::Alive,
        }
    }
}
