//! A future that shares a task with another, and is polled only when it has been woken itself.
//!
//! The gateway's server and client wake each other twice in every call. With the task's own waker, each of those
//! would go through the scheduler and poll both of them again.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, Wake, Waker};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Fuse, FusedFuture};
use futures_util::task::AtomicWaker;

pub struct Child<'a, T> {
    future: Fuse<BoxFuture<'a, T>>,
    signal: Arc<Signal>,
    waker: Waker,
}

#[derive(Default)]
struct Signal {
    is_woken: AtomicBool,
    /// Empty while the task is running.
    task: AtomicWaker,
}

impl<'a, T> Child<'a, T> {
    pub fn new(future: BoxFuture<'a, T>) -> Self {
        let signal = Arc::new(Signal { is_woken: true.into(), ..Signal::default() });
        Self { future: future.fuse(), waker: signal.clone().into(), signal }
    }

    /// Until [`Self::park`], a wake-up only marks this future.
    pub fn unpark(&self) {
        self.signal.task.take();
    }

    /// `None` if it has not been woken.
    pub fn poll_if_woken(&mut self) -> Option<Poll<T>> {
        self.signal.is_woken.swap(false, SeqCst).then(|| self.future.poll_unpin(&mut Context::from_waker(&self.waker)))
    }

    pub fn wake(&self) {
        self.waker.wake_by_ref();
    }

    /// Passes wake-ups on to the task again, including one that has not been served.
    pub fn park(&self, cx: &Context<'_>) {
        self.signal.task.register(cx.waker());
        if self.signal.is_woken.load(SeqCst) {
            self.signal.task.wake();
        }
    }

    pub fn is_finished(&self) -> bool {
        self.future.is_terminated()
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, SeqCst);
        self.task.wake();
    }
}
