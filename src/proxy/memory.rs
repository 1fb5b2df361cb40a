//! Gives memory back to the system whenever a burst of connections or of slow readers has passed.

use std::sync::Arc;
use std::time::Duration;

use tokio::time;

use super::Proxy;
use crate::net::sys::return_free_memory;
use crate::relay::Backlog;

const INTERVAL: Duration = Duration::from_secs(2);
/// About what a connection takes.
const CONNECTION: usize = 16 * 1024;
/// Less than this is not worth going after.
const MIN_FREED: usize = 256 * 1024;

pub async fn shrink_after_bursts(proxy: Arc<Proxy>) {
    // The most that can have been touched since the last time. Short connections count, one after the other: in a heap
    // that was once large, each may get other pages.
    let (mut connections, mut held) = (0, 0);
    loop {
        time::sleep(INTERVAL).await;
        let (open, backlogs) = (proxy.capacity.in_use(), Backlog::totals());
        connections += proxy.capacity.take_opened();
        held = backlogs.peak.max(held);
        let (touched, now) = (connections * CONNECTION + held, open * CONNECTION + backlogs.now);
        if now <= touched / 2 && touched - now >= MIN_FREED {
            return_free_memory();
            (connections, held) = (open, backlogs.now);
        }
    }
}
