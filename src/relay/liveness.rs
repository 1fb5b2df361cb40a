//! Notices a dead path within 10 seconds, without an idle timeout and without a timer per call.

use std::io;
use std::pin::Pin;
use std::task::Context;
use std::time::{Duration, Instant};

use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::time::Sleep;

use super::sys::tcp_info;

/// How long a peer's kernel may leave probes or data unacknowledged.
const DEAD_AFTER: Duration = Duration::from_secs(8);
const FIRST_PROBE: Duration = Duration::from_secs(4);
const TICK: Duration = Duration::from_secs(1);

/// Has the kernel probe a silent peer, and fail the socket if it is gone.
pub fn probe_when_silent(socket: &TcpStream) -> io::Result<()> {
    keep_alive(socket)?;
    SockRef::from(socket).set_tcp_user_timeout(Some(DEAD_AFTER))
}

/// Probes alone: an app may take as long as it likes to read.
pub fn keep_alive(socket: &TcpStream) -> io::Result<()> {
    SockRef::from(socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(FIRST_PROBE).with_interval(TICK))
}

/// Ticks only while something is in doubt.
pub struct Liveness {
    ticker: Option<Pin<Box<Sleep>>>,
    last_heard: Instant,
    last_sampled: Option<Instant>,
}

/// What a tick found out about the member.
#[derive(PartialEq, Eq)]
pub enum Pulse {
    Alive,
    InDoubt,
    Dead,
}

impl Liveness {
    pub fn new(now: Instant) -> Self {
        Self { ticker: None, last_heard: now, last_sampled: None }
    }

    /// Notes bytes from the member, and once a second returns the round-trip time.
    pub fn heard(&mut self, member: &TcpStream, now: Instant) -> Option<Duration> {
        self.last_heard = now;
        if self.last_sampled.is_some_and(|sampled| now < sampled + TICK) {
            return None;
        }
        self.last_sampled = Some(now);
        tcp_info(member).ok().map(|info| info.rtt)
    }

    /// A write restarts the kernel's own count, which would give a dead path up to 16 seconds.
    pub fn wrote(&mut self, now: Instant) {
        if now >= self.last_heard + TICK {
            self.start_ticking();
        }
    }

    pub fn start_ticking(&mut self) {
        self.ticker.get_or_insert_with(|| Box::pin(tokio::time::sleep(TICK)));
    }

    /// After a tick, the ticker stops until it is started again.
    pub fn poll_tick(&mut self, cx: &mut Context<'_>) -> bool {
        self.ticker.take_if(|ticker| ticker.as_mut().poll(cx).is_ready()).is_some()
    }

    pub fn pulse(member: &TcpStream) -> Pulse {
        match tcp_info(member) {
            Ok(info) if !info.has_unacknowledged => Pulse::Alive,
            Ok(info) if info.since_last_ack < DEAD_AFTER => Pulse::InDoubt,
            _ => Pulse::Dead,
        }
    }
}
