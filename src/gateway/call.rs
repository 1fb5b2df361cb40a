//! The call that every front end produces, and the one place where such a call is sent to the member.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::{Fuse, OptionFuture};
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, TryStreamExt};
use http::{HeaderMap, HeaderValue};

use super::MAX_REPLY;
use super::body::{Abort, Sending};
use super::budget::{Charge, Charged};
use super::memory::Memory;
use super::review::{Conditions, ReplyFilter, Review};
use crate::client::{CallError, Channel, Leader, Piece, Replies};
use crate::etcd::Method;
use crate::etcd::messages::Request;
use crate::protocol::grpc;

/// A gRPC call to etcd, whichever API the app used.
pub struct Call {
    pub method: Method,
    /// Includes the deadline, as `grpc-timeout`.
    pub metadata: HeaderMap,
    /// Sent together with the headers.
    pub first: Option<Message>,
    /// Sent as they come, and as the member's window allows. `None` if `first` is the only request.
    pub rest: Option<BoxStream<'static, Result<Message, Abort>>>,
}

/// One whole request, in protobuf.
pub struct Message {
    pub bytes: Bytes,
    /// Kept until the member has taken the message.
    pub charge: Option<Charge>,
}

/// A call's replies, as the app is to get them.
pub struct Answers {
    pub replies: Replies,
    pub filter: Option<ReplyFilter>,
}

/// The gRPC connection that belongs to one app connection.
#[derive(Clone)]
pub struct Backend {
    pub channel: Channel,
    pub memory: Arc<Memory>,
}

impl From<Vec<u8>> for Message {
    fn from(bytes: Vec<u8>) -> Self {
        Self { bytes: bytes.into(), charge: None }
    }
}

impl Message {
    fn into_frame(self) -> Bytes {
        let frame = grpc::frame(false, &self.bytes);
        match self.charge.filter(|charge| !charge.is_empty()) {
            Some(charge) => Bytes::from_owner(Charged(frame, charge)),
            None => frame.into(),
        }
    }
}

impl Answers {
    pub async fn next_piece(&mut self) -> Result<Option<Piece>, CallError> {
        match &mut self.filter {
            Some(filter) => Box::pin(filter.next_piece(&mut self.replies)).await,
            None => self.replies.next_piece().await,
        }
    }
}

impl Backend {
    /// Dropping both results cancels the call. With a `review`, nothing is sent before that has let it through.
    pub async fn start(&self, mut call: Call, review: Option<&Review>) -> Result<(Answers, Sending), CallError> {
        let Conditions { filter, revoked } = match review {
            Some(review) => review.admit(&mut call, &self.channel).await?,
            None => Conditions::default(),
        };
        let Call { method, metadata, first, rest } = call;
        let (mut requests, replies) = self.channel.start(method, metadata, MAX_REPLY).await?;
        if let Some(first) = first {
            requests.send_now(first.into_frame(), rest.is_none());
        }
        let sending = rest.map(|mut rest| async move {
            while let Some(message) = rest.try_next().await? {
                requests.send(message.into_frame()).await;
            }
            requests.end();
            Ok(())
        });
        let sending = match (sending, revoked) {
            (None, None) => Fuse::terminated(),
            (Some(sending), None) => sending.boxed().fuse(),
            (sending, Some(revoked)) => {
                let until_revoked = async move {
                    tokio::select! {
                        biased;
                        denial = revoked => Err(CallError::from(denial).into()),
                        Some(sent) = OptionFuture::from(sending) => sent,
                    }
                };
                until_revoked.boxed().fuse()
            }
        };
        Ok((Answers { replies, filter }, sending))
    }

    /// Starts a call of the v2 view's, which has been judged as a whole. If the method is a stream, it stays open.
    pub async fn send<R: Request>(&self, request: &R) -> Result<Replies, CallError> {
        self.channel.send(request, Leader::Optional, MAX_REPLY).await
    }

    pub async fn unary<R: Request>(&self, request: &R) -> Result<R::Reply, CallError> {
        self.channel.exchange(request, Leader::Optional, MAX_REPLY).await
    }

    /// The same connection, with its calls made as another user.
    pub fn with_token(&self, token: HeaderValue) -> Self {
        Self { channel: self.channel.with_token(token), memory: self.memory.clone() }
    }

    pub fn token(&self) -> Option<&HeaderValue> {
        self.channel.token()
    }
}
