//! The call that every front end produces, and the one place where such a call is sent to the member.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::Fuse;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, TryStreamExt};
use http::{HeaderMap, HeaderValue};
use prost::Message as _;

use super::MAX_REPLY;
use super::body::{Abort, Sending};
use super::budget::{Charge, Charged};
use super::memory::Memory;
use crate::client::{CallError, Channel, Replies};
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
    pub is_compressed: bool,
    /// Kept until the member has taken the message.
    pub charge: Option<Charge>,
}

/// The gRPC connection that belongs to one app connection.
#[derive(Clone)]
pub struct Backend {
    pub channel: Channel,
    pub memory: Arc<Memory>,
}

impl From<Vec<u8>> for Message {
    fn from(bytes: Vec<u8>) -> Self {
        Self { bytes: bytes.into(), is_compressed: false, charge: None }
    }
}

impl Message {
    fn into_frame(self) -> Bytes {
        let frame = grpc::frame(self.is_compressed, &self.bytes);
        match self.charge.filter(|charge| !charge.is_empty()) {
            Some(charge) => Bytes::from_owner(Charged(frame, charge)),
            None => frame.into(),
        }
    }
}

impl Backend {
    /// Dropping both results cancels the call.
    pub async fn start(&self, Call { method, metadata, first, rest }: Call) -> Result<(Replies, Sending), CallError> {
        let (mut requests, replies) = self.channel.start(method, metadata, MAX_REPLY).await?;
        if let Some(first) = first {
            requests.send_now(first.into_frame(), rest.is_none());
        }
        let Some(mut rest) = rest else { return Ok((replies, Fuse::terminated())) };
        let sending = async move {
            while let Some(message) = rest.try_next().await? {
                requests.send(message.into_frame()).await;
            }
            requests.end();
            Ok(())
        };
        Ok((replies, sending.boxed().fuse()))
    }

    /// Starts a call that has one request. If the method is a stream, it stays open.
    pub async fn send<R: Request>(&self, request: &R) -> Result<Replies, CallError> {
        let rest = R::METHOD.is_long_lived().then(|| Box::pin(futures_util::stream::pending()) as _);
        let first = Some(request.encode_to_vec().into());
        Ok(self.start(Call { method: R::METHOD, metadata: HeaderMap::new(), first, rest }).await?.0)
    }

    pub async fn unary<R: Request>(&self, request: &R) -> Result<R::Reply, CallError> {
        R::Reply::decode(self.send(request).await?.only().await?).map_err(|_| CallError::not_etcds())
    }

    /// The same connection, with its calls made as another user.
    pub fn with_token(&self, token: HeaderValue) -> Self {
        Self { channel: self.channel.with_token(token), memory: self.memory.clone() }
    }

    pub fn token(&self) -> Option<&HeaderValue> {
        self.channel.token()
    }
}
