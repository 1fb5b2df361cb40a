//! The pipes that `splice` moves bytes through. A connection holds one only while it has bytes in it.

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice};

const CAPACITY: usize = 256 * 1024;
const MAX_IDLE: usize = 2;
/// Without this flag, some kernels block on a kTLS socket despite O_NONBLOCK.
const FLAGS: SpliceFFlags = SpliceFFlags::SPLICE_F_NONBLOCK;

static ALLOWANCE: AtomicUsize = AtomicUsize::new(MAX_IDLE);

thread_local! {
    static IDLE: RefCell<Vec<Pipe>> = const { RefCell::new(Vec::new()) };
}

/// Sets how many pipes may exist. Past that, bytes are copied.
pub fn allow_pipes(count: usize) {
    ALLOWANCE.store(count, Ordering::Relaxed);
}

pub struct Pipe {
    read: OwnedFd,
    write: OwnedFd,
    filled: usize,
}

impl Pipe {
    pub fn take() -> Option<Self> {
        IDLE.with_borrow_mut(Vec::pop).or_else(Self::create)
    }

    /// Keeps the pipe for the next user, unless it still holds this one's bytes.
    pub fn give_back(self) {
        IDLE.with_borrow_mut(|idle| {
            if self.filled == 0 && idle.len() < MAX_IDLE {
                idle.push(self);
            }
        });
    }

    pub fn len(&self) -> usize {
        self.filled
    }

    /// Up to `PIPE_BUF`, all of `bytes` are written or none.
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.filled += nix::unistd::write(&self.write, bytes)?;
        Ok(())
    }

    pub fn fill(&mut self, source: &impl AsFd, limit: usize) -> io::Result<usize> {
        let count = splice(source, None, &self.write, None, limit.min(CAPACITY), FLAGS)?;
        self.filled += count;
        Ok(count)
    }

    pub fn drain(&mut self, sink: &impl AsFd) -> io::Result<usize> {
        let count = splice(&self.read, None, sink, None, self.filled, FLAGS)?;
        self.filled -= count;
        if count == 0 { Err(io::ErrorKind::WriteZero.into()) } else { Ok(count) }
    }

    fn create() -> Option<Self> {
        ALLOWANCE.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1)).ok()?;
        let Ok((read, write)) = nix::unistd::pipe2(OFlag::O_NONBLOCK | OFlag::O_CLOEXEC) else {
            ALLOWANCE.fetch_add(1, Ordering::Relaxed);
            return None;
        };
        // Refused once the user's pipes are at the kernel's quota; the default size then serves.
        _ = fcntl(&write, FcntlArg::F_SETPIPE_SZ(CAPACITY as i32));
        Some(Self { read, write, filled: 0 })
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        ALLOWANCE.fetch_add(1, Ordering::Relaxed);
    }
}
