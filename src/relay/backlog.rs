//! Bytes that wait for a socket to become writable. The other side is not read until they have been sent.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use socket2::SockRef;
use tokio::net::TcpStream;

use crate::net::Pipe;

/// Once all backlogs together hold this much, a connection reads only what its receiver can take at once.
const SHARED_LIMIT: usize = 4 * 1024 * 1024;

static TOTAL: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

#[derive(Default)]
pub struct Backlog {
    /// Spliced bytes, which are sent before `buffer`. An empty pipe goes back to the pool.
    pipe: Option<Pipe>,
    /// The bytes from `sent` on are still to be written.
    buffer: Vec<u8>,
    sent: usize,
    /// This backlog's share of [`TOTAL`].
    counted: usize,
}

/// The bytes in all backlogs.
pub struct Totals {
    pub now: usize,
    /// The highest total since the last call of [`Backlog::totals`].
    pub peak: usize,
}

impl Backlog {
    pub fn totals() -> Totals {
        let now = TOTAL.load(Relaxed);
        Totals { now, peak: PEAK.swap(now, Relaxed) }
    }

    pub fn is_over_limit() -> bool {
        TOTAL.load(Relaxed) >= SHARED_LIMIT
    }

    pub fn is_empty(&self) -> bool {
        self.pipe.is_none() && self.buffer.is_empty()
    }

    /// How much is in the pipe. `None` if nothing more may go there, since it would overtake the buffer.
    pub fn piped(&self) -> Option<usize> {
        self.buffer.is_empty().then(|| self.pipe.as_ref().map_or(0, Pipe::len))
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
        self.count();
    }

    /// Calls `fill` with the pipe. `None` if no pipe is free, or if buffered bytes must go first.
    pub fn fill_pipe<T>(&mut self, fill: impl FnOnce(&mut Pipe) -> T) -> Option<T> {
        self.piped()?;
        let mut pipe = self.pipe.take().or_else(Pipe::take)?;
        let result = fill(&mut pipe);
        self.keep(pipe);
        Some(result)
    }

    /// Gives `socket` as much as one system call will.
    pub fn write_to(&mut self, socket: &TcpStream) -> io::Result<usize> {
        let Some(mut pipe) = self.pipe.take() else {
            let sent = SockRef::from(socket).send_with_flags(self.buffered(), libc::MSG_NOSIGNAL);
            return sent.inspect(|count| self.advance(*count));
        };
        let drained = pipe.drain(socket);
        self.keep(pipe);
        drained
    }

    fn buffered(&self) -> &[u8] {
        &self.buffer[self.sent..]
    }

    fn advance(&mut self, count: usize) {
        self.sent += count;
        if self.sent == self.buffer.len() {
            (self.buffer, self.sent) = (Vec::new(), 0);
            self.count();
        }
    }

    /// Brings the total up to date.
    fn count(&mut self) {
        let size = self.buffer.capacity() + self.pipe.as_ref().map_or(0, Pipe::len);
        if size != self.counted {
            let change = size.wrapping_sub(std::mem::replace(&mut self.counted, size));
            PEAK.fetch_max(TOTAL.fetch_add(change, Relaxed).wrapping_add(change), Relaxed);
        }
    }

    fn keep(&mut self, pipe: Pipe) {
        match pipe.len() {
            0 => pipe.give_back(),
            _ => self.pipe = Some(pipe),
        }
        self.count();
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        TOTAL.fetch_sub(self.counted, Relaxed);
    }
}
