//! Judges one call, before any of it is sent.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::{BoxFuture, OptionFuture};
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use prost::Message as _;
use tokio::time::{Instant, sleep};

use super::Guard;
use super::limiter::Slot;
use super::shared::WatchSlot;
use super::watches::Watches;
use crate::client::{CallError, Piece, Replies};
use crate::etcd::access::{Access, Need, Right, Verdict};
use crate::etcd::messages::TimeToLiveReply;
use crate::etcd::{Method, Operation, needs};
use crate::gateway::budget::FREE;
use crate::gateway::call::{Call, Message};
use crate::gateway::events::CallEvents;
use crate::policy::Policy;
use crate::protocol::{Code, grpc};

const TIMEOUT: &str = "grpc-timeout";

/// Dropping it frees the call's place under `inFlight`.
pub struct Review {
    pub(super) judge: Judge,
    slot: Mutex<Option<Slot>>,
}

/// The part of a review that a stream keeps.
#[derive(Clone)]
pub struct Judge {
    pub guard: Arc<Guard>,
    pub events: CallEvents,
    uid: Option<u32>,
    operation: Operation,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Denial {
    #[error("etcd-sidecar: the policy denies {0}")]
    Need(Need),
    #[error("etcd-sidecar: the policy denies {0}, since the pod has reached its limit on watches")]
    Watches(Need),
}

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
    LeaseKeys(Judge),
}

impl Review {
    /// `uid` is the owner of the app's socket, if that is known.
    pub fn new(guard: Arc<Guard>, uid: Option<u32>, operation: Operation, events: CallEvents) -> Self {
        Self { judge: Judge { guard, events, uid, operation }, slot: Mutex::default() }
    }

    /// Judges the call, and waits until the limits let it go. With an enforced policy, its messages are replaced by what
    /// was judged.
    pub async fn admit(&self, call: &mut Call) -> Result<Conditions, CallError> {
        let (judge, method) = (&self.judge, call.method);
        let needs = match &mut call.first {
            _ if method == Method::Watch => Vec::new(),
            _ if method == Method::LeaseKeepAlive => needs::keyless(method).into_iter().collect(),
            Some(message) => judge.read(method, message),
            None => vec![Need::keyless(Right::Unknown)],
        };
        let revoked = (method.is_long_lived() && !needs.is_empty()).then(|| self.revoked(needs.clone()));
        // A larger message is charged to the gateway's budget.
        let size = call.first.as_ref().map_or(0, |message| message.bytes.len().min(FREE));
        self.judge_and_wait(needs, size, &mut call.metadata).await?;
        let mut filter = None;
        if method.streams_requests() {
            let requests =
                stream::iter(call.first.take().map(Ok)).chain(call.rest.take().unwrap_or(stream::empty().boxed()));
            call.rest = Some(match method {
                Method::Watch => {
                    let (watches, requests) = Watches::new(judge.clone(), requests);
                    filter = Some(ReplyFilter::Watches(watches.into()));
                    requests
                }
                _ => {
                    let judge = judge.clone();
                    requests
                        .and_then(move |message| {
                            std::future::ready(judge.renewal(message).map_err(|denial| CallError::from(denial).into()))
                        })
                        .boxed()
                }
            });
        } else if method == Method::LeaseTimeToLive && judge.guard.is_enforcing() {
            filter = Some(ReplyFilter::LeaseKeys(judge.clone()));
        }
        Ok(Conditions { filter, revoked })
    }

    /// Whether the policy allows it, whatever its mode. Nothing is counted.
    pub fn allows(&self, needs: &[Need]) -> bool {
        self.judge.guard.current().is_none_or(|policy| self.judge.first_denied(&policy, needs).is_none())
    }

    pub fn is_enforcing(&self) -> bool {
        self.judge.guard.is_enforcing()
    }

    /// For a request that no limit applies to.
    pub fn judge(&self, needs: Vec<Need>) -> Result<(), Denial> {
        let (access, denial) = self.judge.decide(needs, None);
        self.judge.events.access(access);
        denial.map_or(Ok(()), Err)
    }

    /// For a v2 wait, which is one watch.
    pub fn judge_watch(&self, needs: Vec<Need>) -> Result<WatchSlot, Denial> {
        let (slot, count) = self.judge.guard.open_watch();
        let (access, denial) = self.judge.decide(needs, Some(count));
        self.judge.events.access(access);
        denial.map_or(Ok(slot), Err)
    }

    /// `size` is the memory that the call's message takes. A deadline in `metadata` is shortened by the wait.
    pub async fn judge_and_wait(
        &self,
        needs: Vec<Need>,
        size: usize,
        metadata: &mut http::HeaderMap,
    ) -> Result<(), CallError> {
        let Judge { guard, events, operation, .. } = &self.judge;
        let limits = guard.current().map(|policy| policy.enforced_limits()).unwrap_or_default();
        let is_limited =
            limits.in_flight.or(limits.per_second).is_some() && operation.method() != Some(Method::LeaseKeepAlive);
        let Some(policy) = guard.policy.clone().filter(|_| is_limited && self.allows(&needs)) else {
            return Ok(self.judge(needs)?);
        };
        // The access log has a line also for a call that is given up while it waits.
        events.access(Access { operations: needs.clone(), verdict: Verdict::Allowed });
        let _room = guard.limiter.make_room(size).ok_or_else(|| CallError::Status {
            code: Code::RESOURCE_EXHAUSTED,
            message: "etcd-sidecar: too many calls are waiting for the policy's limits".into(),
        })?;
        let (timeout, mut delay) = (metadata.get(TIMEOUT).and_then(|value| grpc::timeout(value.as_bytes())), None);
        let on_delay =
            |limit| delay = Some((Instant::now(), guard.telemetry.call_delayed(limit), events.pause_clock()));
        let waiting = async {
            tokio::select! {
                biased;
                slot = guard.limiter.admit(policy, !operation.is_long_lived(), on_delay) => Some(slot),
                Some(()) = OptionFuture::from(timeout.map(sleep)) => None,
            }
        };
        let expired = || CallError::Status {
            code: Code::DEADLINE_EXCEEDED,
            message: "etcd-sidecar: the deadline passed while the call waited for the policy's limits".into(),
        };
        *self.slot.lock() = Box::pin(waiting).await.ok_or_else(expired)?;
        if let Some((timeout, (since, ..))) = timeout.zip(delay) {
            let left = timeout.checked_sub(since.elapsed()).ok_or_else(expired)?;
            metadata.extend(
                grpc::timeout_value(left).try_into().ok().map(|value| (http::HeaderName::from_static(TIMEOUT), value)),
            );
        }
        // Only now, since the policy may have changed meanwhile.
        Ok(self.judge(needs)?)
    }

    pub fn revoked(&self, needs: Vec<Need>) -> BoxFuture<'static, Denial> {
        let judge = self.judge.clone();
        async move {
            loop {
                judge.guard.denies(|policy| judge.first_denied(policy, &needs).is_none()).await;
                if let (access, Some(denial)) = judge.decide(needs.clone(), None) {
                    judge.events.access(access);
                    return denial;
                }
            }
        }
        .boxed()
    }
}

impl Judge {
    /// What a message needs. With a policy that is enforced, it is replaced by what was read.
    pub fn read(&self, method: Method, message: &mut Message) -> Vec<Need> {
        let Some(decoded) =
            Some(&message.bytes).filter(|_| !message.is_compressed).and_then(|bytes| needs::decode(method, bytes))
        else {
            return vec![Need::keyless(Right::Unknown)];
        };
        if decoded.encoded != message.bytes && self.guard.policy.is_some() {
            message.bytes = decoded.encoded.into();
        }
        decoded.needs
    }

    /// Counts the verdict. `watches` is how many would be open, if the call opens one.
    pub fn decide(&self, needs: Vec<Need>, watches: Option<u32>) -> (Access, Option<Denial>) {
        let mut denial = None;
        let verdict = self.guard.decide(self.operation.label(), |policy| {
            let is_over = watches.zip(policy.limits.watches).is_some_and(|(count, limit)| count > limit.get());
            let over_limit = || needs.first().filter(|_| is_over).cloned().map(Denial::Watches);
            denial = self.first_denied(policy, &needs).cloned().map(Denial::Need).or_else(over_limit);
            denial.is_none()
        });
        (Access { operations: needs, verdict }, denial.filter(|_| verdict == Verdict::Denied))
    }

    pub fn first_denied<'n>(&self, policy: &Policy, needs: &'n [Need]) -> Option<&'n Need> {
        needs.iter().find(|need| !policy.allows(self.uid, self.operation.method(), need))
    }

    /// The stream as a whole has been judged, so only a message that cannot be read is of interest.
    fn renewal(&self, mut message: Message) -> Result<Message, Denial> {
        let needs = self.read(Method::LeaseKeepAlive, &mut message);
        if needs.iter().all(|need| need.op != Right::Unknown) {
            return Ok(message);
        }
        let (access, denial) = self.decide(needs, None);
        self.events.access(access);
        denial.map_or(Ok(message), Err)
    }
}

impl ReplyFilter {
    pub async fn next_piece(&mut self, replies: &mut Replies) -> Result<Option<Piece>, CallError> {
        let judge = match self {
            Self::Watches(watches) => return watches.next_piece(replies).await,
            Self::LeaseKeys(judge) => judge,
        };
        let Some(message) = replies.next().await? else { return Ok(None) };
        let (mut reply, policy) =
            (TimeToLiveReply::decode(message).map_err(|_| CallError::not_etcds())?, judge.guard.current());
        reply.keys.retain(|key| {
            policy.as_ref().is_some_and(|policy| policy.allows(judge.uid, None, &Need::new(Right::Read, key, &[])))
        });
        Ok(Some(Piece::whole(Bytes::from(reply.encode_to_vec()))))
    }
}

impl From<Denial> for CallError {
    fn from(denial: Denial) -> Self {
        Self::Status { code: Code::PERMISSION_DENIED, message: denial.to_string() }
    }
}
