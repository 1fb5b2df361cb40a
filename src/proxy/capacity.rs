//! How many connections may be open: `--max-connections`, or fewer if descriptors are short.

use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::sync::watch;
use tokio::time;

use crate::net::allow_pipes;
use crate::net::sys::return_free_memory;
use crate::telemetry::Refusal;

/// Kept back for the admin port, the listeners, DNS and the sidecar's own calls.
const RESERVED_DESCRIPTORS: u64 = 96;
const MAX_PIPES: u64 = 128;
/// Fewer connections than this leave too little memory behind to go after.
const BURST: usize = 256;

pub struct Capacity {
    in_use: watch::Sender<usize>,
    limit: usize,
    refusal: Refusal,
}

/// One connection's place. Holding it delays shutdown.
pub struct Slot(watch::Sender<usize>);

impl Capacity {
    pub fn new(max_connections: u32) -> Self {
        let wanted = u64::from(max_connections);
        let descriptors = raise_descriptor_limit();
        // A connection and a pipe take two descriptors each.
        let pairs = descriptors.saturating_sub(RESERVED_DESCRIPTORS.min(descriptors / 2)) / 2;
        let pipes = (pairs / 8).clamp(1, MAX_PIPES);
        allow_pipes(pipes as usize);
        let limit = wanted.min(pairs.saturating_sub(pipes));
        let refusal = if limit < wanted { Refusal::FileDescriptors } else { Refusal::MaxConnections };
        if limit < wanted {
            let fix = refusal.cause().fix;
            tracing::info!(
                descriptors,
                connections = limit,
                fix,
                "the limit on open files allows fewer than --max-connections"
            );
        }
        Self { in_use: watch::Sender::new(0), limit: limit as usize, refusal }
    }

    pub fn take(&self) -> Result<Slot, Refusal> {
        let taken = self.in_use.send_if_modified(|in_use| {
            let free = *in_use < self.limit;
            *in_use += usize::from(free);
            free
        });
        if taken { Ok(Slot(self.in_use.clone())) } else { Err(self.refusal) }
    }

    pub fn in_use(&self) -> usize {
        *self.in_use.borrow()
    }

    /// Gives memory back to the system whenever a burst of connections has passed.
    pub async fn shrink_after_bursts(&self) {
        let mut in_use = self.in_use.subscribe();
        while in_use.wait_for(|in_use| *in_use >= BURST).await.is_ok() {
            let mut peak = BURST;
            while peak >= BURST {
                time::sleep(Duration::from_secs(1)).await;
                let now = self.in_use();
                peak = peak.max(now);
                if now <= peak / 2 {
                    return_free_memory();
                    peak = now;
                }
            }
        }
    }

    pub async fn idle(&self) {
        _ = self.in_use.subscribe().wait_for(|in_use| *in_use == 0).await;
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.send_modify(|in_use| *in_use -= 1);
    }
}

fn raise_descriptor_limit() -> u64 {
    match getrlimit(Resource::RLIMIT_NOFILE) {
        Ok((_, hard)) if setrlimit(Resource::RLIMIT_NOFILE, hard, hard).is_ok() => hard,
        Ok((soft, _)) => soft,
        Err(_) => u64::MAX,
    }
}
