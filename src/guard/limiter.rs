//! Makes calls wait, in order, for the policy's `inFlight` and `perSecond`.
//!
//! A call first waits for a slot at its own member, and only then joins the pod's queue for the rate. So the calls
//! for a member that hangs hold up no others.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::time::Duration;

use futures_util::poll;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::coop::unconstrained;
use tokio::time::{Instant, sleep_until, timeout};

use crate::etcd::MemberId;
use crate::policy::Policy;
use crate::protocol::{Code, Ending};

/// One second's calls may come at once.
const BURST: Duration = Duration::from_secs(1);
/// A call that has no answer after this long gives up its slot. Otherwise one process that has stopped reading would
/// hold up the pod's other calls to that member.
const MAX_HOLD: Duration = Duration::from_secs(10);
/// No more calls may wait while those that do take this much memory, here and at the members.
const MAX_WAITING: usize = 64 * 1024 * 1024;
/// About what a waiting call takes besides its message.
const CALL_SIZE: usize = 4096;

#[derive(Default)]
pub struct Limiter {
    in_flight: Mutex<HashMap<Addressee, Weak<InFlight>>>,
    /// The lock is the queue. It holds the time at which the calls so far would have been sent, if evenly spread.
    rate: tokio::sync::Mutex<Option<Instant>>,
    /// The memory that waiting calls take.
    waiting: AtomicUsize,
}

/// Whom calls go to, as far as that is known.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Addressee {
    Member(MemberId),
    Address(SocketAddr),
}

/// The unanswered calls to one member.
#[derive(Default)]
pub struct InFlight {
    queue: tokio::sync::Mutex<()>,
    /// When each call took its slot, oldest first.
    slots: watch::Sender<VecDeque<Instant>>,
}

/// A call that is to wait for its turn.
pub struct Ticket {
    pub policy: watch::Receiver<Arc<Policy>>,
    /// `None` for a call that takes no slot.
    pub in_flight: Option<Arc<InFlight>>,
    pub size: usize,
    pub timeout: Option<Duration>,
}

/// One call's place under `inFlight`.
pub struct Slot(Arc<InFlight>, Instant);

/// One call's share of the memory for waiting.
struct Room<'a>(&'a AtomicUsize, usize);

impl Limiter {
    pub fn in_flight_to(&self, addressee: Addressee) -> Arc<InFlight> {
        let mut all = self.in_flight.lock();
        if let Some(known) = all.get(&addressee).and_then(Weak::upgrade) {
            return known;
        }
        let new = Arc::default();
        all.retain(|_, in_flight| in_flight.strong_count() > 0);
        all.insert(addressee, Arc::downgrade(&new));
        new
    }

    /// If the call must wait, `on_delay` is told for which limit. Its result is dropped when the wait ends.
    pub async fn admit<T>(&self, ticket: Ticket, on_delay: impl Fn(&'static str) -> T) -> Result<Option<Slot>, Ending> {
        let Ticket { mut policy, in_flight, size, timeout: time_left } = ticket;
        let limit = Mutex::new("inFlight");
        // Otherwise the runtime could make a call wait for a lock that is free, to let other tasks run.
        let mut turn = pin!(unconstrained(async {
            let slot = match in_flight {
                Some(in_flight) => Some(in_flight.take_slot(&mut policy).await),
                None => None,
            };
            *limit.lock() = "perSecond";
            self.keep_rate(&mut policy).await;
            slot
        }));
        if let Poll::Ready(slot) = poll!(turn.as_mut()) {
            return Ok(slot);
        }
        let Some(_room) = self.make_room(size) else {
            return Err(refusal(Code::RESOURCE_EXHAUSTED, "too many calls are waiting for the policy's limits"));
        };
        let _delay = on_delay(*limit.lock());
        timeout(time_left.unwrap_or(Duration::MAX), turn).await.map_err(|_| {
            refusal(Code::DEADLINE_EXCEEDED, "the deadline passed while the call waited for the policy's limits")
        })
    }

    fn make_room(&self, size: usize) -> Option<Room<'_>> {
        let room = Room(&self.waiting, size + CALL_SIZE);
        (self.waiting.fetch_add(room.1, Relaxed) < MAX_WAITING).then_some(room)
    }

    async fn keep_rate(&self, policy: &mut watch::Receiver<Arc<Policy>>) {
        let mut due = self.rate.lock().await;
        loop {
            let Some(limit) = policy.borrow_and_update().enforced_limits().per_second else {
                *due = None;
                return;
            };
            let now = Instant::now();
            let next_due = due.map_or(now, |due| due.max(now)) + BURST / limit.get();
            let Some(earliest) = next_due.checked_sub(BURST).filter(|earliest| *earliest > now) else {
                *due = Some(next_due);
                return;
            };
            tokio::select! {
                () = sleep_until(earliest) => {}
                Ok(()) = policy.changed() => {}
            }
        }
    }
}

impl InFlight {
    async fn take_slot(self: Arc<Self>, policy: &mut watch::Receiver<Arc<Policy>>) -> Slot {
        let _first_in_queue = self.queue.lock().await;
        let mut slots = self.slots.subscribe();
        loop {
            let limit = policy.borrow_and_update().enforced_limits().in_flight;
            let now = Instant::now();
            // The time at which a slot is free at the latest.
            let freed = limit.and_then(|limit| {
                let taken = slots.borrow_and_update();
                Some(taken[taken.len().checked_sub(limit.get() as usize)?] + MAX_HOLD)
            });
            let Some(freed) = freed.filter(|freed| *freed > now) else {
                self.slots.send_modify(|taken| taken.push_back(now));
                return Slot(self.clone(), now);
            };
            tokio::select! {
                _ = slots.changed() => {}
                () = sleep_until(freed) => {}
                Ok(()) = policy.changed() => {}
            }
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.slots.send_modify(|taken| _ = taken.remove(taken.partition_point(|at| *at < self.1)));
    }
}

impl Drop for Room<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

fn refusal(code: Code, reason: &str) -> Ending {
    Ending::Status { code, message: format!("etcd-sidecar: {reason}") }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    struct Pod {
        limiter: Limiter,
        policy: watch::Sender<Arc<Policy>>,
    }

    impl Pod {
        fn with_limits(limits: &str) -> Self {
            let policy = Policy::parse(format!("{{rules: [], limits: {{{limits}}}}}").as_bytes()).unwrap();
            Self { limiter: Limiter::default(), policy: watch::Sender::new(policy.into()) }
        }

        async fn call(&self, member: u64, size: usize) -> Result<Option<Slot>, Ending> {
            let in_flight = Some(self.limiter.in_flight_to(Addressee::Member(MemberId(member))));
            self.limiter.admit(Ticket { policy: self.policy.subscribe(), in_flight, size, timeout: None }, |_| {}).await
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_slot_is_free_once_its_call_is_answered_or_has_waited_too_long() {
        let pod = Pod::with_limits("inFlight: 1");
        let start = Instant::now();
        drop(pod.call(1, 0).await);
        let _unanswered = pod.call(1, 0).await;
        assert_eq!(start.elapsed(), Duration::ZERO);
        pod.call(1, 0).await.unwrap();
        assert_eq!(start.elapsed(), MAX_HOLD);
    }

    #[tokio::test(start_paused = true)]
    async fn calls_that_wait_for_a_hung_member_take_bounded_memory_and_hold_up_no_others() {
        let pod = Pod::with_limits("inFlight: 1, perSecond: 100");
        let _unanswered = pod.call(1, 0).await;
        let mut waiting = Vec::new();
        loop {
            let mut call = Box::pin(pod.call(1, 1024 * 1024 - CALL_SIZE));
            match (&mut call).now_or_never() {
                None => waiting.push(call),
                Some(turn) => break assert!(turn.is_err()),
            }
        }
        assert_eq!(waiting.len(), 64);
        assert!(pod.call(2, 0).now_or_never().unwrap().is_ok());
    }
}
