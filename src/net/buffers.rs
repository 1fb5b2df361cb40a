//! Limits the socket buffers of a relayed connection whose reader has stalled. Bytes in flight are not limited, since a
//! path with a long round trip needs many.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use socket2::{SockRef, Socket};

use super::sys::{freeze_receive_buffer, tcp_info};

/// The most unsent bytes that may be queued in a socket (`TCP_NOTSENT_LOWAT`).
const MAX_UNSENT: usize = 128 * 1024;
/// A receive buffer's initial size: the most that the default `rmem_max` lets a program ask for.
const FIRST_SIZE: usize = 416 * 1024;
/// Receive buffer needed per microsecond of round trip to carry 500 MB/s, since up to half of a buffer is overhead.
const BYTES_PER_MICROSECOND: u128 = 1000;
/// While readers are stalled, receive buffers stop growing once they have grown this much in total.
const SHARED_GROWTH: usize = 128 * 1024 * 1024;

static GROWN: AtomicUsize = AtomicUsize::new(0);
static CAN_THAW: OnceLock<bool> = OnceLock::new();

/// Accepted sockets inherit these limits. The ones with heavy traffic are on loopback, so their buffers need not grow.
pub fn bound_listener(socket: &Socket) -> io::Result<()> {
    socket.set_tcp_notsent_lowat(MAX_UNSENT as u32)?;
    socket.set_recv_buffer_size(FIRST_SIZE / 2)
}

/// Starts to connect, with receive-buffer autotuning off ("frozen"): Linux may enlarge a buffer fiftyfold after one
/// late read.
pub fn connect_bounded(socket: &Socket, address: SocketAddr) -> io::Result<()> {
    socket.set_tcp_notsent_lowat(MAX_UNSENT as u32)?;
    // Before Linux 5.15 autotuning cannot be turned back on, so there it is left on.
    if *CAN_THAW.get_or_init(|| freeze_receive_buffer(socket, false).is_ok()) {
        socket.set_recv_buffer_size(FIRST_SIZE / 2)?;
        // If it were frozen at the SYN, the window could never grow.
        freeze_receive_buffer(socket, false)?;
    }
    let started = socket.connect(&address.into());
    _ = freeze_receive_buffer(socket, true);
    started
}

/// How much more a socket will take now.
pub fn room_to_send(socket: &impl AsFd) -> usize {
    tcp_info(socket).map_or(0, |info| MAX_UNSENT.saturating_sub(info.unsent))
}

/// Lets the kernel enlarge one socket's receive buffer while its path needs that. It is never made smaller: that
/// would take back a window, and the peer's packets would be dropped.
#[derive(Default)]
pub struct ReceiveBuffer {
    /// Its part of [`GROWN`].
    grown: usize,
    /// Bytes since the last look.
    received: usize,
    is_enough: bool,
}

impl ReceiveBuffer {
    /// The kernel enlarges it only as it is read.
    pub fn note_read(&mut self, socket: &impl AsFd, count: usize, readers_are_stalled: bool) {
        self.received += count;
        if self.received >= (FIRST_SIZE + self.grown) * if self.is_enough { 16 } else { 1 } / 2 {
            self.received = 0;
            _ = self.review(socket, readers_are_stalled);
        }
    }

    fn review(&mut self, socket: &impl AsFd, readers_are_stalled: bool) -> io::Result<()> {
        let size = SockRef::from(socket).recv_buffer_size()?;
        let growth = size.saturating_sub(FIRST_SIZE + self.grown);
        self.grown += growth;
        let all_grown = GROWN.fetch_add(growth, Relaxed) + growth;
        // Idle connections keep their size and fill none of it, so they must not hold back the others.
        self.is_enough = is_enough(size, tcp_info(socket)?.rtt, if readers_are_stalled { all_grown } else { 0 });
        freeze_receive_buffer(socket, self.is_enough)
    }
}

impl Drop for ReceiveBuffer {
    fn drop(&mut self) {
        GROWN.fetch_sub(self.grown, Relaxed);
    }
}

/// A buffer stops growing at what is left of the shared budget, so that early connections leave room for later ones.
fn is_enough(size: usize, round_trip: Duration, all_grown: usize) -> bool {
    let needed = round_trip.as_micros() * BYTES_PER_MICROSECOND;
    size as u128 >= needed || size >= SHARED_GROWTH.saturating_sub(all_grown)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1024 * 1024;

    #[test]
    fn a_buffer_grows_with_its_path_while_the_others_leave_room() {
        let (near, far) = (Duration::from_micros(50), Duration::from_millis(50));
        assert!(is_enough(FIRST_SIZE, near, 0) && !is_enough(FIRST_SIZE, far, 0));
        assert!(!is_enough(32 * MIB, far, 32 * MIB) && is_enough(32 * MIB, far, 100 * MIB));
        assert!(!is_enough(MIB, far, 100 * MIB) && is_enough(FIRST_SIZE, far, 200 * MIB));
    }
}
