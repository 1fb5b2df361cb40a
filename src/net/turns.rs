//! Keeps a burst of heavy work from delaying the calls of other connections.
//!
//! tokio runs ready tasks in order, so a small call would wait behind all of a thousand handshakes. Heavy work therefore
//! waits in a queue of its own, and only one piece of it is ready at a time.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::{Mutex, OwnedMutexGuard};

/// After this much heavy work, the thread looks at its sockets again.
const SLICE: Duration = Duration::from_millis(1);

thread_local! {
    /// By kind of work: the time that was spent on it since the last look. tokio's lock is the queue.
    static QUEUES: [Arc<Mutex<Duration>>; 2] = Default::default();
}

/// Each kind has its own queue, so that neither holds up the other.
#[derive(Clone, Copy)]
pub enum Work {
    Handshakes,
    /// Watch events and large replies.
    Bulk,
}

/// One task's place in a queue. While [`Self::is_waiting`], it must be polled or dropped, or the queue stands still.
pub struct Turns {
    work: Work,
    waiting: Option<BoxFuture<'static, Turn>>,
}

/// Drop it before the task's poll returns.
pub struct Turn {
    spent: OwnedMutexGuard<Duration>,
    began: Instant,
}

impl Work {
    /// Runs a future, each poll of which waits for its turn.
    pub async fn in_turns<F: Future>(self, future: F) -> F::Output {
        let (mut future, mut turns) = (pin!(future), Turns::new(self));
        poll_fn(|cx| {
            let _turn = ready!(turns.poll_next(cx));
            future.as_mut().poll(cx)
        })
        .await
    }
}

impl Turns {
    pub fn new(work: Work) -> Self {
        Self { work, waiting: None }
    }

    pub fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Turn> {
        let waiting = match &mut self.waiting {
            Some(waiting) => waiting,
            waiting => {
                let queue = QUEUES.with(|queues| queues[self.work as usize].clone());
                if let Some(spent) = queue.clone().try_lock_owned().ok().filter(|spent| **spent < SLICE) {
                    return Poll::Ready(Turn { spent, began: Instant::now() });
                }
                waiting.insert(wait_in(queue).boxed())
            }
        };
        let turn = ready!(waiting.poll_unpin(cx));
        self.waiting = None;
        Poll::Ready(turn)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        *self.spent += self.began.elapsed();
    }
}

async fn wait_in(queue: Arc<Mutex<Duration>>) -> Turn {
    let mut spent = queue.lock_owned().await;
    if *spent >= SLICE {
        tokio::task::yield_now().await;
        *spent = Duration::ZERO;
    }
    Turn { spent, began: Instant::now() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_light_task_does_not_wait_behind_the_heavy_ones_that_were_ready_before_it() {
        let order = Arc::new(parking_lot::Mutex::new(Vec::new()));
        let task = |number: usize, cost: Duration| {
            let order = order.clone();
            async move {
                std::thread::sleep(cost);
                order.lock().push(number);
            }
        };
        let mut tasks: Vec<_> = (1..=20).map(|number| tokio::spawn(Work::Bulk.in_turns(task(number, SLICE)))).collect();
        tasks.push(tokio::spawn(task(0, Duration::ZERO)));
        futures_util::future::join_all(tasks).await;
        assert_eq!(*order.lock(), [vec![1, 0], (2..=20).collect()].concat());
    }
}
