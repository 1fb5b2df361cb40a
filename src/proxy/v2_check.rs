//! Finds out whether a key that v2 does not have is in the v3 store.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Proxy;
use crate::telemetry::Finding;
use crate::upstream::rpc::{Leader, RangeRequest};

/// Missing keys are everyday business for v2 clients, and counting a prefix costs etcd a scan.
const INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct V2Check {
    last: Mutex<Option<Instant>>,
}

impl V2Check {
    /// Checks in the background, unless a check was made lately.
    pub fn consider(&self, proxy: &Arc<Proxy>, address: SocketAddr, key: Vec<u8>) {
        let mut last = self.last.lock();
        if last.is_none_or(|last| last.elapsed() >= INTERVAL) {
            *last = Some(Instant::now());
            tokio::spawn(check(proxy.clone(), address, key));
        }
    }
}

async fn check(proxy: Arc<Proxy>, address: SocketAddr, key: Vec<u8>) {
    let key = key.strip_suffix(b"/").unwrap_or(&key);
    let claims = proxy.directory.claims(address, None);
    // The key itself, then everything below it: `0` is the byte after `/`.
    for (key, range_end) in [(key.to_vec(), Vec::new()), ([key, b"/"].concat(), [key, b"0"].concat())] {
        let request = RangeRequest { key, range_end, serializable: true, count_only: true };
        if proxy.upstream.call(address, &claims, &request, Leader::Optional).await.is_ok_and(|reply| reply.count > 0) {
            return proxy.telemetry.finding(Finding::V2KeyInV3, "");
        }
    }
}
