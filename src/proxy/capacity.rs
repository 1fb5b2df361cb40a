//! How many connections may be open: `--max-connections`, or fewer if descriptors are short.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::config::RunSettings;
use crate::net::allow_pipes;
use crate::telemetry::{Refusal, Setting};

/// Kept back for the admin port, the listeners, DNS and the sidecar's own calls.
const RESERVED_DESCRIPTORS: u64 = 96;
const MAX_PIPES: u64 = 128;

pub struct Capacity {
    slots: Arc<Semaphore>,
    open: TaskTracker,
    opened: AtomicUsize,
    refusal: Refusal,
}

/// One connection's place. Holding it delays shutdown.
pub struct Slot {
    _permit: OwnedSemaphorePermit,
    _open: TaskTrackerToken,
}

impl Capacity {
    pub(super) fn new(max_connections: u32, has_gateway: bool) -> Self {
        let wanted = u64::from(max_connections);
        let descriptors = raise_descriptor_limit();
        let usable = descriptors.saturating_sub(RESERVED_DESCRIPTORS.min(descriptors / 2));
        let pipes = (usable / 16).clamp(1, MAX_PIPES);
        allow_pipes(pipes as usize);
        // A connection and a pipe take two descriptors each. The gateway opens one more for the paths that it sends on.
        let limit = wanted.min(usable.saturating_sub(2 * pipes) / if has_gateway { 3 } else { 2 });
        let refusal = if limit < wanted { Refusal::FileDescriptors } else { Refusal::MaxConnections };
        // The default is only a ceiling that few apps come near. One that reaches the lower limit is told then.
        if limit < wanted && max_connections != RunSettings::DEFAULT_MAX_CONNECTIONS {
            let fix = refusal.cause().fix.to_string();
            tracing::warn!(
                descriptors,
                connections = limit,
                fix,
                "the limit on open files allows fewer than {}",
                Setting::MaxConnections
            );
        }
        let slots = Arc::new(Semaphore::new(limit as usize));
        Self { slots, open: TaskTracker::new(), opened: AtomicUsize::new(0), refusal }
    }

    pub(super) fn take(&self) -> Result<Slot, Refusal> {
        let permit = self.slots.clone().try_acquire_owned().map_err(|_| self.refusal)?;
        self.opened.fetch_add(1, Ordering::Relaxed);
        Ok(Slot { _permit: permit, _open: self.open.token() })
    }

    pub fn in_use(&self) -> usize {
        self.open.len()
    }

    /// How many connections have opened since the last call.
    pub(super) fn take_opened(&self) -> usize {
        self.opened.swap(0, Ordering::Relaxed)
    }

    /// Resolves when no connection is open. New ones are still taken meanwhile.
    pub async fn idle(&self) {
        self.open.close();
        self.open.wait().await;
    }
}

fn raise_descriptor_limit() -> u64 {
    match getrlimit(Resource::RLIMIT_NOFILE) {
        Ok((_, hard)) if setrlimit(Resource::RLIMIT_NOFILE, hard, hard).is_ok() => hard,
        Ok((soft, _)) => soft,
        Err(_) => u64::MAX,
    }
}
