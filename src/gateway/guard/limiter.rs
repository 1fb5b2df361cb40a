//! Makes calls wait, in order, for the policy's `inFlight` and `perSecond`.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::policy::Policy;

/// One second's calls may come at once.
const BURST: Duration = Duration::from_secs(1);
/// A call that has no answer after this long gives up its slot. Otherwise one frozen member, or one process that has
/// stopped reading, would hold up the whole pod.
const MAX_HOLD: Duration = Duration::from_secs(10);
/// Calls are refused while those that wait take this much memory.
const MAX_WAITING: usize = 64 * 1024 * 1024;
/// About what a waiting call takes besides its message.
const CALL_SIZE: usize = 4096;

#[derive(Default)]
pub struct Limiter {
    /// The lock is the queue. It holds the time at which the calls so far would have been sent, if evenly spread.
    queue: tokio::sync::Mutex<Option<Instant>>,
    /// When each call that has a slot was sent, oldest first.
    in_flight: watch::Sender<VecDeque<Instant>>,
    /// The memory that waiting calls take.
    waiting: AtomicUsize,
    /// The limit that the head of the queue last waited for.
    cause: Mutex<Option<&'static str>>,
}

/// One call's place under `inFlight`.
pub struct Slot(watch::Sender<VecDeque<Instant>>, Instant);

/// One call's share of the memory for waiting.
pub struct Waiting<'a>(&'a AtomicUsize, usize);

impl Limiter {
    /// For a call whose message takes `size` bytes. `None` if there is no room.
    pub fn make_room(&self, size: usize) -> Option<Waiting<'_>> {
        let waiting = Waiting(&self.waiting, size + CALL_SIZE);
        (self.waiting.fetch_add(waiting.1, Relaxed) < MAX_WAITING).then_some(waiting)
    }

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
            // The time at which a slot is free at the latest.
            let freed = limits.in_flight.filter(|_| takes_slot).and_then(|limit| {
                let sent = in_flight.borrow_and_update();
                Some(sent[sent.len().checked_sub(limit.get() as usize)?] + MAX_HOLD).filter(|freed| *freed > now)
            });
            let is_full = freed.is_some();
            let next_due = limits.per_second.map(|limit| due.map_or(now, |due| due.max(now)) + BURST / limit.get());
            let earliest = next_due.and_then(|due| due.checked_sub(BURST)).filter(|earliest| *earliest > now);
            if !is_full && earliest.is_none() {
                *due = next_due;
                return takes_slot.then(|| Slot::take(&self.in_flight));
            }
            delayed_by(*self.cause.lock().insert(if is_full { "inFlight" } else { "perSecond" }));
            tokio::select! {
                _ = in_flight.changed(), if is_full => {}
                () = sleep_until(freed.or(earliest).unwrap_or(now)) => {}
                Ok(()) = policy.changed() => {}
            }
        }
    }
}

impl Slot {
    fn take(in_flight: &watch::Sender<VecDeque<Instant>>) -> Self {
        let now = Instant::now();
        in_flight.send_modify(|sent| sent.push_back(now));
        Self(in_flight.clone(), now)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.send_modify(|sent| _ = sent.remove(sent.partition_point(|at| *at < self.1)));
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_slot_is_free_once_its_call_is_answered_or_has_waited_too_long() {
        let policy = Policy::parse(b"{rules: [], limits: {inFlight: 1}}").unwrap();
        let (limiter, (_sender, policy), start) = (Limiter::default(), watch::channel(policy.into()), Instant::now());
        let admit = || limiter.admit(policy.clone(), true, |_| {});
        drop(admit().await);
        let _unanswered = admit().await;
        assert_eq!(start.elapsed(), Duration::ZERO);
        admit().await;
        assert_eq!(start.elapsed(), MAX_HOLD);
    }

    #[test]
    fn waiting_calls_take_bounded_memory() {
        let limiter = Limiter::default();
        let waiting = Vec::from_iter(std::iter::from_fn(|| limiter.make_room(60 * 1024)).take(5000));
        assert_eq!(waiting.len(), 1024);
        drop(waiting);
        assert!(limiter.make_room(0).is_some());
    }
}
