//! Judges each watch on a Watch stream. One that is denied is answered here, and the stream's others live on.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use futures_util::future::OptionFuture;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use prost::Message as _;
use tokio::sync::{mpsc, watch};

use super::review::{Denial, Judge};
use super::shared::WatchSlot;
use crate::client::{CallError, Piece, Replies};
use crate::etcd::access::{Need, Right};
use crate::etcd::messages::{ResponseHeader, WatchId, WatchReply, WatchRequest, watch_request};
use crate::etcd::{Method, WatchStart};
use crate::gateway::body::Abort;
use crate::gateway::call::Message;
use crate::policy::{Mode, Policy};

/// The id in the reply for a watch that was not created.
const NO_WATCH: i64 = -1;

/// The reply side of one stream.
pub struct Watches {
    judge: Judge,
    policy: Option<watch::Receiver<Arc<Policy>>>,
    from_requests: mpsc::UnboundedReceiver<Asked>,
    cancels: mpsc::UnboundedSender<Message>,
    /// The create requests that have no reply yet. Clients match replies to them by their order.
    unanswered: VecDeque<Asked>,
    open: BTreeMap<i64, Watch>,
    /// Ended by a new policy. The member's further replies for them are dropped, until it confirms that.
    revoked: BTreeSet<i64>,
    /// The sidecar's own replies that wait for the end of the member's current one.
    own_replies: VecDeque<WatchReply>,
    /// Set while a message of the member's is being read: whether the app gets it.
    passes: Option<bool>,
    /// The member's last, since clients expect one in every reply.
    header: ResponseHeader,
    /// Set once a request has gone on that could not be read, as it may in an audit. Its watch is not known.
    has_unread_request: bool,
}

enum Asked {
    Sent(Watch),
    Denied(Denial),
    Unread,
}

struct Watch {
    needs: Vec<Need>,
    _slot: WatchSlot,
}

impl Watches {
    /// Also returns the requests that go on to the member.
    pub(super) fn new(
        judge: Judge,
        requests: impl Stream<Item = Result<Message, Abort>> + Send + 'static,
    ) -> (Self, BoxStream<'static, Result<Message, Abort>>) {
        let ((asked, from_requests), (cancels, mut to_send)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let of_requests = judge.clone();
        let allowed =
            requests.try_filter_map(move |message| std::future::ready(judge_request(&of_requests, message, &asked)));
        let requests = stream::select(allowed, stream::poll_fn(move |cx| to_send.poll_recv(cx)).map(Ok)).boxed();
        let (unanswered, open, revoked, own_replies, header) = Default::default();
        let policy = judge.guard.policy.clone();
        (
            Self {
                judge,
                policy,
                from_requests,
                cancels,
                unanswered,
                open,
                revoked,
                own_replies,
                passes: None,
                header,
                has_unread_request: false,
            },
            requests,
        )
    }

    pub(super) async fn next_piece(&mut self, replies: &mut Replies) -> Result<Option<Piece>, CallError> {
        loop {
            if let Some(passes) = self.passes {
                let piece = replies.next_piece().await?.ok_or_else(CallError::not_etcds)?;
                self.passes = (piece.data.len() < piece.left()).then_some(passes);
                if passes {
                    return Ok(Some(piece));
                }
                continue;
            }
            if self.has_unread_request && self.judge.guard.is_enforcing() {
                return Err(Denial::Need(Need::keyless(Right::Unknown)).into());
            }
            if let Some(Asked::Denied(denial)) = self.unanswered.front() {
                self.own_replies.push_back(WatchReply { created: true, ..self.cancelled(NO_WATCH, denial) });
                self.unanswered.pop_front();
            }
            if let Some(reply) = self.own_replies.pop_front() {
                return Ok(Some(Piece::whole(reply.encode_to_vec().into())));
            }
            tokio::select! {
                biased;
                Some(Ok(())) = OptionFuture::from(self.policy.as_mut().map(watch::Receiver::changed)) => {
                    Vec::from_iter(self.open.keys().copied()).into_iter().for_each(|id| self.check_again(id));
                }
                Some(asked) = self.from_requests.recv() => match asked {
                    Asked::Unread => self.has_unread_request = true,
                    asked => self.unanswered.push_back(asked),
                },
                start = replies.peek(WatchStart::SIZE) => match start? {
                    Some(start) => self.passes = Some(self.note(WatchStart::of(&start))),
                    None => return Ok(None),
                },
            }
        }
    }

    /// Follows one of the member's replies, and says whether the app gets it.
    fn note(&mut self, WatchStart { header, id, created, canceled }: WatchStart) -> bool {
        if header.revision != 0 {
            self.header = header;
        }
        if created {
            if let (Some(Asked::Sent(watch)), false) = (self.unanswered.pop_front(), canceled) {
                self.revoked.remove(&id);
                self.open.insert(id, watch);
                // The policy may have changed since it was asked for.
                self.check_again(id);
            }
            return true;
        }
        match canceled {
            true => self.open.remove(&id).is_some() || !self.revoked.contains(&id),
            false => !self.revoked.contains(&id),
        }
    }

    /// Ends the watch if the current policy denies it.
    fn check_again(&mut self, id: i64) {
        let (Some(watch), Some(policy)) = (self.open.get(&id), self.judge.guard.current()) else { return };
        if policy.mode != Mode::Enforce || self.judge.first_denied(&policy, &watch.needs).is_none() {
            return;
        }
        let (access, Some(denial)) = self.judge.decide(watch.needs.clone(), None) else { return };
        self.judge.events.watch_access(access);
        self.own_replies.push_back(self.cancelled(id, &denial));
        self.open.remove(&id);
        self.revoked.insert(id);
        let cancel = WatchRequest { request: Some(watch_request::Request::CancelRequest(WatchId { watch_id: id })) };
        _ = self.cancels.send(cancel.encode_to_vec().into());
    }

    fn cancelled(&self, watch_id: i64, denial: &Denial) -> WatchReply {
        WatchReply {
            header: self.header,
            watch_id,
            canceled: true,
            cancel_reason: denial.to_string(),
            ..Default::default()
        }
    }
}

/// Returns the request if it may go on. One that cannot be read ends the stream, since it may or may not be a create.
fn judge_request(
    judge: &Judge,
    mut message: Message,
    asked: &mpsc::UnboundedSender<Asked>,
) -> Result<Option<Message>, Abort> {
    let needs = judge.read(Method::Watch, &mut message);
    let Some(right) = needs.first().map(|need| need.op) else { return Ok(Some(message)) };
    let (_slot, count) = judge.guard.open_watch();
    let (access, denial) = judge.decide(needs.clone(), Some(count));
    judge.events.watch_access(access);
    match denial {
        Some(denial) if right == Right::Unknown => Err(CallError::from(denial).into()),
        Some(denial) => Ok(asked.send(Asked::Denied(denial)).ok().and(None)),
        None if right == Right::Unknown => Ok(asked.send(Asked::Unread).ok().map(|()| message)),
        None => Ok(asked.send(Asked::Sent(Watch { needs, _slot })).ok().map(|()| message)),
    }
}
