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
    let mut peak = 0;
    loop {
        time::sleep(INTERVAL).await;
        let backlogs = Backlog::totals();
        peak = peak.max(proxy.capacity.take_peak() * CONNECTION + backlogs.peak);
        let now = proxy.capacity.in_use() * CONNECTION + backlogs.now;
        if now <= peak / 2 && peak - now >= MIN_FREED {
            return_free_memory();
            peak = now;
        }
    }
}
