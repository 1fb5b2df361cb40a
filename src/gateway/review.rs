//! Judges one call that the gateway serves, before any of it is sent.

use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, poll, stream};
use http::{HeaderMap, HeaderValue};
use parking_lot::Mutex;

use super::call::Call;
use super::events::CallEvents;
use super::watches::Watches;
use crate::client::{CallError, Channel, Piece, Replies};
use crate::etcd::access::{Access, Need, Verdict};
use crate::etcd::{Method, Operation, needs};
use crate::guard::{AppJudge, Slot};
use crate::protocol::gate::{Judge, LeaseCheck, Ruling, WatchPlace, without_hidden_keys};
use crate::protocol::{Code, Ending, grpc};

const TIMEOUT: &str = "grpc-timeout";

/// Dropping it frees the call's place under `inFlight`.
pub struct Review {
    judge: Arc<AppJudge>,
    operation: Operation,
    events: CallEvents,
    slot: Mutex<Option<Slot>>,
}

/// With the message for the app.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Denial(pub String);

/// What a call that has been let through is still held to.
#[derive(Default)]
pub struct Conditions {
    pub filter: Option<ReplyFilter>,
    /// Resolves if a new policy no longer allows the call.
    pub revoked: Option<BoxFuture<'static, Denial>>,
}

/// Changes a call's replies.
pub enum ReplyFilter {
    Watches(Box<Watches>),
    /// Takes out the keys of a lease that may not be read.
    LeaseKeys(Arc<AppJudge>),
}

impl Review {
    pub fn new(judge: Arc<AppJudge>, operation: Operation, events: CallEvents) -> Self {
        Self { judge, operation, events, slot: Mutex::default() }
    }

    /// Judges the call, and waits until the limits let it go.
    pub async fn admit(&self, call: &mut Call, channel: &Channel) -> Result<Conditions, CallError> {
        let method = call.method;
        let mut lease = None;
        let needs = match (method, &call.first) {
            (Method::Watch, _) => Vec::new(),
            (Method::LeaseKeepAlive, _) => needs::keyless(method).into_iter().collect(),
            (_, Some(message)) => match needs::read(method, &message.bytes) {
                Ok(request) => {
                    lease = request.revokes;
                    request.needs
                }
                Err(_) => needs::unknown(),
            },
            (_, None) => needs::unknown(),
        };
        let revoked = (method.is_long_lived() && !needs.is_empty()).then(|| self.revoked(needs.clone()));
        let size = call.first.as_ref().map_or(0, |message| message.bytes.len());
        self.wait(&needs, size, &mut call.metadata).await?;
        match lease {
            Some(lease) if self.judge.checks_revokes() && self.allows(&needs) => {
                Box::pin(self.judge_revoke(needs, lease, channel, &call.metadata)).await?
            }
            _ => self.judge(needs)?,
        }
        let filter = match method {
            Method::Watch => {
                let rest = call.rest.take().unwrap_or(stream::empty().boxed());
                let requests = stream::iter(call.first.take().map(Ok)).chain(rest);
                let (watches, requests) =
                    Watches::new(self.judge.clone(), self.operation, self.events.clone(), requests);
                call.rest = Some(requests);
                Some(ReplyFilter::Watches(watches.into()))
            }
            Method::LeaseTimeToLive if self.is_enforcing() => Some(ReplyFilter::LeaseKeys(self.judge.clone())),
            _ => None,
        };
        Ok(Conditions { filter, revoked })
    }

    /// Whether the policy allows it, whatever its mode. Nothing is counted.
    pub fn allows(&self, needs: &[Need]) -> bool {
        self.judge.allows(self.operation, needs)
    }

    pub fn is_enforcing(&self) -> bool {
        self.judge.is_enforcing()
    }

    /// For a request that no limit applies to.
    pub fn judge(&self, needs: Vec<Need>) -> Result<(), Denial> {
        let ruling = self.judge.rule(self.operation, &needs);
        report(&self.events, needs, ruling)
    }

    /// For a v2 wait, which is one watch.
    pub fn judge_watch(&self, needs: Vec<Need>) -> Result<WatchPlace, Denial> {
        let (ruling, place) = self.judge.rule_on_watch(self.operation, &needs);
        report(&self.events, needs, ruling).map(|()| place)
    }

    /// `size` is the memory that the call's message takes. A deadline in `metadata` is shortened by the wait.
    pub async fn judge_and_wait(
        &self,
        needs: Vec<Need>,
        size: usize,
        metadata: &mut HeaderMap,
    ) -> Result<(), CallError> {
        self.wait(&needs, size, metadata).await?;
        // Only now, since the policy may have changed meanwhile.
        Ok(self.judge(needs)?)
    }

    pub fn revoked(&self, needs: Vec<Need>) -> BoxFuture<'static, Denial> {
        let judge = self.judge.clone();
        let events = self.events.clone();
        let operation = self.operation;
        async move {
            loop {
                judge.revoked(operation, &needs).await;
                if let Err(denial) = report(&events, needs.clone(), judge.rule(operation, &needs)) {
                    return denial;
                }
            }
        }
        .boxed()
    }

    async fn judge_revoke(
        &self,
        mut needs: Vec<Need>,
        lease: i64,
        channel: &Channel,
        metadata: &HeaderMap,
    ) -> Result<(), CallError> {
        // The access log has a line also for a call that is given up meanwhile.
        self.events.access(Access { operations: needs.clone(), verdict: Verdict::Allowed });
        match self.judge.check_lease_on(channel, lease, metadata.clone()).await {
            LeaseCheck::Clear => {}
            LeaseCheck::Barred(need) => needs.push(need),
            LeaseCheck::Unknown(problem) => {
                return self.judge(needs::unknown()).map_err(|denial| Denial(format!("{denial}: {problem}")).into());
            }
            LeaseCheck::Failed(ending) => return Err(ending.into()),
        }
        Ok(self.judge(needs)?)
    }

    /// A call that is denied anyway does not wait.
    async fn wait(&self, needs: &[Need], size: usize, metadata: &mut HeaderMap) -> Result<(), CallError> {
        if self.judge.limits(self.operation) && self.allows(needs) {
            let slot = Box::pin(self.wait_for_turn(needs, size, metadata)).await?;
            *self.slot.lock() = slot;
        }
        Ok(())
    }

    async fn wait_for_turn(
        &self,
        needs: &[Need],
        size: usize,
        metadata: &mut HeaderMap,
    ) -> Result<Option<Slot>, Ending> {
        let timeout = metadata.get(TIMEOUT).and_then(|value| grpc::timeout(value.as_bytes()));
        let mut turn = pin!(self.judge.wait_for_turn(self.operation, size, timeout));
        let at_once = poll!(turn.as_mut());
        if let Poll::Ready(Ok(slot)) = at_once {
            return Ok(slot);
        }
        let since = Instant::now();
        // The access log has a line also for a call that is given up while it waits.
        self.events.hold(Access { operations: needs.to_vec(), verdict: Verdict::Allowed }, timeout);
        let slot = match at_once {
            Poll::Ready(refused) => refused?,
            Poll::Pending => turn.await?,
        };
        self.events.resume();
        if let Some(timeout) = timeout
            && let Ok(left) = HeaderValue::try_from(grpc::timeout_value(timeout.saturating_sub(since.elapsed())))
        {
            metadata.insert(TIMEOUT, left);
        }
        Ok(slot)
    }
}

impl ReplyFilter {
    pub async fn next_piece(&mut self, replies: &mut Replies) -> Result<Option<Piece>, CallError> {
        let judge = match self {
            Self::Watches(watches) => return watches.next_piece(replies).await,
            Self::LeaseKeys(judge) => judge,
        };
        let Some(message) = replies.next().await? else { return Ok(None) };
        let reply = without_hidden_keys(&message, &**judge).ok_or_else(CallError::not_etcds)?;
        Ok(Some(Piece::whole(reply.into())))
    }
}

impl From<Denial> for CallError {
    fn from(denial: Denial) -> Self {
        Self::Status { code: Code::PERMISSION_DENIED, message: denial.0 }
    }
}

impl From<Ending> for CallError {
    fn from(ending: Ending) -> Self {
        match ending {
            Ending::Status { code, message } => Self::Status { code, message },
            Ending::Unprocessed => {
                Self::Status { code: Code::UNAVAILABLE, message: "the call was not sent".to_owned() }
            }
        }
    }
}

/// Tells the access log.
fn report(events: &CallEvents, needs: Vec<Need>, ruling: Ruling) -> Result<(), Denial> {
    events.access(Access { operations: needs, verdict: ruling.verdict() });
    match ruling {
        Ruling::Denied(message) => Err(Denial(message)),
        Ruling::Allowed | Ruling::WouldDeny => Ok(()),
    }
}
