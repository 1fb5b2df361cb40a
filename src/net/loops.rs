//! Recognises the sidecar's own connections when the rules send them back to it.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

/// What identifies one of the sidecar's own connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Signature {
    /// Seen again if the sidecar's own uid is captured.
    Ends { source: SocketAddr, destination: SocketAddr },
    /// The random of a ClientHello that the sidecar made. Seen again if another proxy in the pod took
    /// the connection, and its dial was captured in turn.
    OwnHello([u8; 32]),
    /// The same for an app's hello. Health checkers send one random to many servers.
    AppHello([u8; 32], SocketAddr),
}

/// For each signature in use: whether it has come back.
#[derive(Clone, Default)]
pub struct Loops(Arc<Mutex<HashMap<Signature, bool>>>);

/// Keeps a signature known for as long as it is held.
pub struct LoopMark {
    loops: Loops,
    signature: Signature,
}

impl Loops {
    pub fn mark(&self, signature: Signature) -> LoopMark {
        self.mark_locked(self.lock(), signature)
    }

    /// Whether an accepted connection is one of the sidecar's own: the signature is known and `confirm` agrees. If so,
    /// [`LoopMark::has_returned`] becomes true.
    pub fn is_loop(&self, signature: Signature, confirm: impl FnOnce() -> bool) -> bool {
        self.lock().get_mut(&signature).filter(|_| confirm()).map(|returned| *returned = true).is_some()
    }

    /// Runs `start` and registers its signature under one lock, so that no other thread can accept the connection in
    /// between.
    pub(super) fn mark_with<T, E>(
        &self,
        start: impl FnOnce() -> Result<(T, Signature), E>,
    ) -> Result<(T, LoopMark), E> {
        let marks = self.lock();
        let (started, signature) = start()?;
        Ok((started, self.mark_locked(marks, signature)))
    }

    fn mark_locked(&self, mut marks: MutexGuard<'_, HashMap<Signature, bool>>, signature: Signature) -> LoopMark {
        marks.insert(signature, false);
        LoopMark { loops: self.clone(), signature }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Signature, bool>> {
        self.0.lock()
    }
}

impl LoopMark {
    pub fn has_returned(&self) -> bool {
        self.loops.lock().get(&self.signature) == Some(&true)
    }
}

impl Drop for LoopMark {
    fn drop(&mut self) {
        let mut marks = self.loops.lock();
        marks.remove(&self.signature);
        if marks.capacity() > 1024.max(marks.len() * 8) {
            marks.shrink_to_fit();
        }
    }
}
