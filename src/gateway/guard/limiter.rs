//! Makes calls wait, in order, for the policy's `inFlight` and `perSecond`.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::policy::Policy;

/// One second's calls may come at once.
const BURST: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Limiter {
    /// The lock is the queue. It holds the time at which the calls so far would have been sent, if evenly spread.
    queue: tokio::sync::Mutex<Option<Instant>>,
    in_flight: watch::Sender<u32>,
    /// The limit that the head of the queue last waited for.
    cause: Mutex<Option<&'static str>>,
}

/// One call's place under `inFlight`.
pub struct Slot(watch::Sender<u32>);

impl Limiter {
    /// `on_delay` is told the limit if the call must wait. A call that blocks by design takes no slot.
    pub async fn admit(
        &self,
        mut policy: watch::Receiver<Arc<Policy>>,
        takes_slot: bool,
        on_delay: impl FnOnce(&'static str),
    ) -> Option<Slot> {
        let mut on_delay = Some(on_delay);
        let mut delayed_by = |limit| on_delay.take().map(|tell| tell(limit));
        let mut due = match self.queue.try_lock() {
            Ok(due) => due,
            Err(_) => {
                self.cause.lock().and_then(&mut delayed_by);
                self.queue.lock().await
            }
        };
        let mut in_flight = self.in_flight.subscribe();
        loop {
            let (limits, now) = (policy.borrow_and_update().enforced_limits(), Instant::now());
            let is_full =
                takes_slot && limits.in_flight.is_some_and(|limit| *in_flight.borrow_and_update() >= limit.get());
            let next_due = limits.per_second.map(|limit| due.map_or(now, |due| due.max(now)) + BURST / limit.get());
            let earliest = next_due.and_then(|due| due.checked_sub(BURST)).filter(|earliest| *earliest > now);
            if !is_full && earliest.is_none() {
                *due = next_due;
                return takes_slot.then(|| Slot::take(&self.in_flight));
            }
            delayed_by(*self.cause.lock().insert(if is_full { "inFlight" } else { "perSecond" }));
            tokio::select! {
                _ = in_flight.changed(), if is_full => {}
                () = sleep_until(earliest.unwrap_or(now)), if !is_full => {}
                Ok(()) = policy.changed() => {}
            }
        }
    }
}

impl Slot {
    fn take(in_flight: &watch::Sender<u32>) -> Self {
        in_flight.send_modify(|count| *count += 1);
        Self(in_flight.clone())
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}
