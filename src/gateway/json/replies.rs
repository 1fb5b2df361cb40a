//! Turns a call's replies into a JSON body while they arrive.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{FusedFuture, OptionFuture};
use futures_util::{Stream, StreamExt, stream};
use http::StatusCode;
use tokio::time::{Instant, Sleep, sleep_until, timeout};

use super::requests::Renewals;
use super::status::{Error, Status};
use crate::client::{CallError, Piece};
use crate::etcd::json::{ReplyWriter, Signature};
use crate::gateway::body::{Abort, Sending};
use crate::gateway::budget::Charged;
use crate::gateway::call::Answers;
use crate::gateway::events::CallEvents;
use crate::gateway::memory::Memory;
use crate::gateway::reply::{self, CHUNK, Reply};
use crate::protocol::Code;

/// How long a large message of a stream waits for the memory to be sent in one piece.
const WHOLE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct JsonReplies {
    signature: &'static Signature,
    replies: Answers,
    sending: Sending,
    deadline: Option<Pin<Box<Sleep>>>,
    renewals: Option<Renewals>,
    /// Set while a message is half written.
    writer: Option<ReplyWriter>,
    memory: Arc<Memory>,
    events: CallEvents,
}

impl JsonReplies {
    pub fn new(
        signature: &'static Signature,
        replies: Answers,
        sending: Sending,
        deadline: Option<Instant>,
        renewals: Option<Renewals>,
        memory: Arc<Memory>,
        events: CallEvents,
    ) -> Self {
        let deadline = deadline.map(|deadline| Box::pin(sleep_until(deadline)));
        Self { signature, replies, sending, deadline, renewals, writer: None, memory, events }
    }

    /// A small reply waits for the call's status. A large one is sent as it comes, and is cut off if the call then fails.
    pub async fn unary(mut self) -> Result<Reply, Error> {
        let first = self.next_chunk(false).await?.ok_or_else(CallError::not_etcds)?;
        if self.writer.is_none() {
            self.end().await?;
            return Ok(reply::json(StatusCode::OK, first));
        }
        let rest = stream::try_unfold(self, async |mut call| {
            let chunk = match call.writer {
                Some(_) => call.next_chunk(false).await,
                None => call.end().await.map(|()| None),
            };
            Ok(chunk.map_err(Error::into_abort)?.map(|chunk| (chunk, call)))
        });
        Ok(chunked(first, rest))
    }

    /// The first message decides the status, so the head waits for it. Some clients parse each HTTP/1.1 chunk as one
    /// message, so with `is_chunked` a message is split only if memory is short.
    pub async fn stream(mut self, is_chunked: bool) -> Result<Reply, Abort> {
        let first = match self.next_chunk(is_chunked).await {
            Ok(Some(chunk)) => chunk,
            Ok(None) => return Ok(reply::json(StatusCode::OK, "")),
            Err(Error::Status(status)) => return Ok(status.stream_reply()),
            Err(Error::Lost(error)) => return Err(error),
        };
        let rest = stream::unfold(Some(self), move |call| async move {
            let mut call = call?;
            let is_between_lines = call.writer.is_none();
            Some(match call.next_chunk(is_chunked).await.transpose()? {
                Ok(chunk) => (Ok(chunk), Some(call)),
                Err(Error::Status(status)) if is_between_lines => (Ok(status.line().into()), None),
                Err(error) => (Err(error.into_abort()), None),
            })
        });
        Ok(chunked(first, rest))
    }

    /// The next message, or the next part of a large one. `None` once the call has ended well.
    async fn next_chunk(&mut self, prefers_whole: bool) -> Result<Option<Bytes>, Error> {
        let Some(first) = self.next_piece().await? else { return Ok(None) };
        // Base64 and the fields' names make JSON about this much larger.
        let estimate = first.left() / 2 * 3 + 256;
        let mut charge = self.memory.for_stream();
        let is_whole = prefers_whole
            && first.is_first()
            && (charge.try_grow_to(estimate)
                || Box::pin(timeout(WHOLE_TIMEOUT, self.memory.grow(&mut charge, estimate))).await.is_ok());
        let mut further = Vec::new();
        if is_whole && charge.is_empty() {
            // No charge covers this message, so it takes no room as JSON while a stalled app keeps its end from coming.
            let mut missing = first.left() - first.data.len();
            while missing > 0 {
                let piece = self.next_piece().await?.ok_or_else(CallError::not_etcds)?;
                missing -= piece.data.len();
                further.push(piece);
            }
        }
        let mut json = Vec::with_capacity(if is_whole { estimate } else { estimate.min(2 * CHUNK) });
        for piece in std::iter::once(first).chain(further) {
            self.write(&piece, &mut json)?;
        }
        while self.writer.is_some() && (is_whole || json.len() < CHUNK) {
            let piece = self.next_piece().await?.ok_or_else(CallError::not_etcds)?;
            self.write(&piece, &mut json)?;
        }
        if charge.is_empty() {
            return Ok(Some(json.into()));
        }
        Ok(Some(Bytes::from_owner(Charged(json, charge))))
    }

    fn write(&mut self, piece: &Piece, json: &mut Vec<u8>) -> Result<(), CallError> {
        self.events.reply_piece(piece);
        let is_stream = self.signature.streams_replies();
        let writer = self.writer.get_or_insert_with(|| {
            if is_stream {
                json.extend_from_slice(b"{\"result\":");
            }
            self.signature.reply(piece.length, json)
        });
        writer
            .write(&piece.data, json)
            .map_err(|error| CallError::Unreadable(format!("the reply is not etcd's: {error}")))?;
        if !writer.is_done() {
            return Ok(());
        }
        self.writer = None;
        if is_stream {
            json.extend_from_slice(b"}\n");
        }
        if let Some(answered) = &self.renewals {
            answered.add_permits(1);
        }
        Ok(())
    }

    /// Waits for the status of a unary call.
    async fn end(&mut self) -> Result<(), Error> {
        self.next_piece().await?.map_or(Ok(()), |_| Err(CallError::not_etcds().into()))
    }

    async fn next_piece(&mut self) -> Result<Option<Piece>, Error> {
        // etcd reports an expired deadline in several ways, and a member that hangs does not at all.
        let expired = || Error::Status(Status::new(Code::DEADLINE_EXCEEDED, "context deadline exceeded".to_owned()));
        let piece = tokio::select! {
            biased;
            Err(abort) = &mut self.sending => return Err(abort.into()),
            piece = self.replies.next_piece() => piece,
            Some(()) = OptionFuture::from(self.deadline.as_mut()) => return Err(expired()),
        };
        match piece {
            Ok(piece) => Ok(piece),
            Err(CallError::Status { .. })
                if self.deadline.as_ref().is_some_and(|sleep| sleep.deadline() <= Instant::now()) =>
            {
                Err(expired())
            }
            // Every renewal was answered. grpc-proxy gives an error all the same.
            Err(CallError::Status { .. }) if self.renewals.is_some() && self.sending.is_terminated() => Ok(None),
            Err(error) => {
                self.events.error(error.etcd_error());
                Err(error.into())
            }
        }
    }
}

fn chunked(first: Bytes, rest: impl Stream<Item = Result<Bytes, Abort>> + Send + 'static) -> Reply {
    reply::with_body(StatusCode::OK, "application/json", reply::streamed(stream::iter([Ok(first)]).chain(rest)))
}
