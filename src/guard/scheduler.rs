//! Keeps the calls of one relayed connection that wait or are in flight.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::{AbortHandle, BoxFuture, abortable};
use futures_util::stream::{self, BoxStream, FuturesUnordered};
use futures_util::{FutureExt, StreamExt};
use http::{HeaderMap, HeaderValue};
use tokio::task::{self, JoinSet};

use super::{AppJudge, Slot};
use crate::etcd::Operation;
use crate::protocol::Ending;
use crate::protocol::gate::{Applicant, Judge, Metadata, Scheduler, Update};

/// A stream, and the end of its wait. `None` if it has been forgotten meanwhile.
type Turn = (u32, Option<Result<Option<Slot>, Ending>>);

pub struct GateScheduler {
    judge: Arc<AppJudge>,
    /// `None` with only an access log.
    policy_changes: Option<BoxStream<'static, ()>>,
    waiting: FuturesUnordered<BoxFuture<'static, Turn>>,
    calls: BTreeMap<u32, Stage>,
    /// They are tasks of their own, since the relay polls this while it holds the thread's buffer, which they need too.
    lease_checks: JoinSet<Update>,
    revokes: BTreeMap<u32, task::AbortHandle>,
}

enum Stage {
    Waiting(AbortHandle),
    InFlight { _slot: Slot },
}

impl GateScheduler {
    pub fn new(judge: Arc<AppJudge>) -> Self {
        let policy_changes = judge.guard.changes().map(|changes| {
            stream::unfold(changes, async |mut changes| changes.changed().await.ok().map(|()| ((), changes)))
                .fuse()
                .boxed()
        });
        Self {
            judge,
            policy_changes,
            waiting: FuturesUnordered::new(),
            calls: BTreeMap::new(),
            lease_checks: JoinSet::new(),
            revokes: BTreeMap::new(),
        }
    }

    fn start(&mut self, stream: u32, turn: Result<Option<Slot>, Ending>) -> Result<(), Ending> {
        self.calls.remove(&stream);
        if let Some(slot) = turn? {
            self.calls.insert(stream, Stage::InFlight { _slot: slot });
        }
        Ok(())
    }
}

impl Scheduler for GateScheduler {
    fn judge(&self) -> &dyn Judge {
        &*self.judge
    }

    fn limits(&self, operation: Operation) -> bool {
        self.judge.limits(operation)
    }

    fn ask_for_turn(&mut self, call: Applicant) -> Poll<Result<(), Ending>> {
        let mut turn = self.judge.wait_for_turn(call.operation, call.size, call.timeout).boxed();
        if let Some(turn) = (&mut turn).now_or_never() {
            return Poll::Ready(self.start(call.stream, turn));
        }
        let (turn, handle) = abortable(turn);
        self.waiting.push(turn.map(move |turn| (call.stream, turn.ok())).boxed());
        self.calls.insert(call.stream, Stage::Waiting(handle));
        Poll::Pending
    }

    fn check_lease(&mut self, stream: u32, lease: i64, metadata: Metadata) {
        let mut headers = HeaderMap::new();
        for (name, value) in metadata {
            if let Ok(mut value) = HeaderValue::from_bytes(&value) {
                value.set_sensitive(true);
                headers.insert(name, value);
            }
        }
        let judge = self.judge.clone();
        let check = async move { Update::Lease(stream, judge.check_lease(lease, headers).await) };
        self.revokes.insert(stream, self.lease_checks.spawn(check));
    }

    fn forget(&mut self, stream: u32) {
        if let Some(handle) = self.revokes.remove(&stream) {
            handle.abort();
        }
        if let Some(Stage::Waiting(handle)) = self.calls.remove(&stream) {
            handle.abort();
        }
    }

    fn poll_update(&mut self, cx: &mut Context<'_>) -> Poll<Update> {
        if let Some(changes) = &mut self.policy_changes
            && changes.poll_next_unpin(cx) == Poll::Ready(Some(()))
        {
            return Poll::Ready(Update::PolicyChanged);
        }
        while !self.lease_checks.is_empty() {
            match self.lease_checks.poll_join_next(cx) {
                Poll::Ready(Some(Ok(update))) => return Poll::Ready(update),
                Poll::Ready(_) => {}
                Poll::Pending => break,
            }
        }
        while !self.waiting.is_empty() {
            match self.waiting.poll_next_unpin(cx) {
                Poll::Ready(Some((stream, Some(turn)))) => {
                    return Poll::Ready(Update::Turn(stream, self.start(stream, turn)));
                }
                Poll::Ready(_) => {}
                Poll::Pending => break,
            }
        }
        Poll::Pending
    }
}
