//! One connection's use of the budget, and when it must stop reading from its member.
//!
//! h2 reads all that the member sends, up to a window for each stream. While a call cannot take its data, that would
//! pile up here. So the member's socket is then left unread, and the data waits in the kernel and in etcd.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::budget::{Budget, Charge};
use crate::client::WINDOW;

pub struct Memory {
    budget: Arc<Budget>,
    /// With HTTP/2, a pause would hold up the connection's other calls too.
    is_shared: bool,
    pauses: AtomicUsize,
}

struct Pause<'a>(&'a AtomicUsize);

impl Memory {
    pub fn new(budget: Arc<Budget>, is_http2: bool) -> Arc<Self> {
        Arc::new(Self { budget, is_shared: is_http2, pauses: AtomicUsize::new(0) })
    }

    pub fn is_paused(&self) -> bool {
        self.pauses.load(Relaxed) > 0
    }

    pub(super) fn for_call(&self) -> Charge {
        Charge::new(&self.budget.calls)
    }

    pub(super) fn for_stream(&self) -> Charge {
        Charge::new(&self.budget.streams)
    }

    /// Waits until `charge` covers `size` bytes.
    pub(super) async fn grow(&self, charge: &mut Charge, size: usize) {
        if charge.falls_short_of(size) {
            // Another call on a shared connection may have to finish reading before there is room.
            let _pause = (!self.is_shared).then(|| Pause::new(&self.pauses));
            Box::pin(charge.grow_to(size)).await;
        }
    }

    /// Runs for as long as an app leaves one HTTP/2 stream unread. The other streams go on if the budget has room for
    /// all that the member may send on this one.
    pub async fn while_stalled<T>(&self) -> T {
        let (mut charge, pause) = (self.for_stream(), Pause::new(&self.pauses));
        charge.grow_to(WINDOW as usize).await;
        drop(pause);
        std::future::pending().await
    }
}

impl<'a> Pause<'a> {
    fn new(pauses: &'a AtomicUsize) -> Self {
        pauses.fetch_add(1, Relaxed);
        Self(pauses)
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
