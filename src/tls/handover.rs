//! When a connection's keys go to the kernel. That saves copies of large payloads, but costs system calls on small ones.

use procfs::KernelVersion;

/// In published measurements, kernel TLS with splice was slower than rustls up to Linux 6.12, and faster on this one.
const FIRST_FAST_KERNEL: KernelVersion = KernelVersion { major: 6, minor: 17, patch: 0 };
/// A connection has proved to carry bulk once it has moved this much in reads of a full record or more.
const BULK: usize = 1024 * 1024;
const FULL_RECORD: usize = super::key_usage::MAX_RECORD;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handover {
    Never,
    /// Right after the handshake.
    AtOnce,
    /// Once the connection has proved to carry bulk.
    AfterBulk,
}

/// Counts the bytes that a connection has moved in large reads. Small calls never add up to bulk, however many there are.
#[derive(Default)]
pub struct BulkMeter(usize);

impl Handover {
    pub fn is_possible(self) -> bool {
        self != Self::Never
    }
}

impl BulkMeter {
    pub fn note_read(&mut self, length: usize) {
        if length >= FULL_RECORD {
            self.0 = self.0.saturating_add(length);
        }
    }

    pub fn is_bulk(&self) -> bool {
        self.0 >= BULK
    }
}

pub fn kernel_tls_is_fast() -> bool {
    KernelVersion::current().is_ok_and(|version| version >= FIRST_FAST_KERNEL)
}
