//! Keeps the gate's book of watches for a Watch stream that the gateway translates.

use std::sync::Arc;

use futures_util::future::OptionFuture;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};

use super::body::Abort;
use super::call::Message;
use super::events::CallEvents;
use super::review::Denial;
use crate::client::{CallError, Piece, Replies};
use crate::etcd::{Method, Operation, WatchStart, needs};
use crate::guard::AppJudge;
use crate::policy::Policy;
use crate::protocol::gate::{Chores, Fate, Judge, WatchBook};

/// The reply side of one stream.
pub struct Watches {
    keeper: Arc<Keeper>,
    policy_changes: Option<watch::Receiver<Arc<Policy>>>,
    /// Set while a message of the member's is being handed on.
    is_inside_message: bool,
}

/// What the requests and the replies share.
struct Keeper {
    book: Mutex<WatchBook>,
    judge: Arc<AppJudge>,
    events: CallEvents,
    cancels: mpsc::UnboundedSender<Message>,
}

impl Watches {
    /// Also returns the requests that go on to the member.
    pub fn new(
        judge: Arc<AppJudge>,
        operation: Operation,
        events: CallEvents,
        requests: impl Stream<Item = Result<Message, Abort>> + Send + 'static,
    ) -> (Self, BoxStream<'static, Result<Message, Abort>>) {
        let (cancels, mut to_send) = mpsc::unbounded_channel();
        let policy_changes = judge.guard.changes();
        let keeper = Arc::new(Keeper { book: WatchBook::new(operation).into(), judge, events, cancels });
        let of_requests = keeper.clone();
        let judged = requests.map(move |message| of_requests.judge_request(message?));
        let requests = stream::select(judged, stream::poll_fn(move |cx| to_send.poll_recv(cx)).map(Ok)).boxed();
        (Self { keeper, policy_changes, is_inside_message: false }, requests)
    }

    pub async fn next_piece(&mut self, replies: &mut Replies) -> Result<Option<Piece>, CallError> {
        while !self.is_inside_message {
            let start = tokio::select! {
                biased;
                Some(Ok(())) = OptionFuture::from(self.policy_changes.as_mut().map(watch::Receiver::changed)) => {
                    self.keeper.consult(WatchBook::check_again)?;
                    continue;
                }
                start = replies.peek(WatchStart::SIZE) => start?,
            };
            let Some(start) = start else { return Ok(None) };
            let reply = WatchStart::of(&start);
            if let Some(replacement) = self.keeper.consult(|book, judge, chores| book.reply(&reply, judge, chores))? {
                replies.next().await?;
                return Ok(Some(Piece::whole(replacement.into())));
            }
            self.is_inside_message = true;
        }
        let piece = replies.next_piece().await?.ok_or_else(CallError::not_etcds)?;
        self.is_inside_message = piece.data.len() < piece.left();
        Ok(Some(piece))
    }
}

impl Keeper {
    fn judge_request(&self, message: Message) -> Result<Message, Abort> {
        let request = needs::read(Method::Watch, &message.bytes);
        let replacement = self.consult(|book, judge, chores| book.request(request, judge, chores))?;
        Ok(replacement.map_or(message, Message::from))
    }

    /// Does what the book asks. Returns the message's replacement, if it has one.
    fn consult(
        &self,
        ask: impl FnOnce(&mut WatchBook, &dyn Judge, &mut Chores) -> Fate,
    ) -> Result<Option<Vec<u8>>, CallError> {
        let mut chores = Chores::default();
        let fate = ask(&mut self.book.lock(), &*self.judge, &mut chores);
        for access in chores.verdicts {
            self.events.watch_access(access);
        }
        for cancel in chores.cancels {
            _ = self.cancels.send(cancel.into());
        }
        match fate {
            Fate::Pass => Ok(None),
            Fate::Replace(replacement) => Ok(Some(replacement)),
            Fate::EndStream(message) => Err(Denial(message).into()),
        }
    }
}
