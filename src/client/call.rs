//! The two halves of one gRPC call. Dropping both cancels it.

use std::future::poll_fn;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use h2::client::ResponseFuture;
use h2::{RecvStream, SendStream};
use http::HeaderMap;
use http::header::CONTENT_TYPE;
use http::response::Parts;
use prost::Message;

use crate::etcd::errors::EtcdError;
use crate::protocol::{Code, grpc};
use crate::telemetry::Failure;

#[derive(Clone, Debug, thiserror::Error)]
pub enum CallError {
    #[error(transparent)]
    Unreachable(#[from] Failure),
    /// The server's own answer.
    #[error("{message}")]
    Status { code: Code, message: String },
    /// The server answered, but not as etcd would.
    #[error("{0}")]
    Unreadable(String),
    #[error("{0}")]
    Broken(String),
}

/// A failed send shows in the replies, which may also hold the server's reason.
pub struct Requests(pub(super) SendStream<Bytes>);

pub struct Replies {
    response: ResponseFuture,
    opened: Option<(Parts, RecvStream)>,
    buffer: BytesMut,
    max_reply: usize,
}

impl Requests {
    /// Queues a message without waiting for the server's window.
    pub fn send_now(&mut self, is_compressed: bool, message: &[u8], is_last: bool) {
        _ = self.0.send_data(grpc::frame(is_compressed, message).into(), is_last);
    }

    /// Waits until the server has taken what went before.
    pub async fn send(&mut self, is_compressed: bool, message: &[u8]) {
        self.0.reserve_capacity(1);
        while self.0.capacity() == 0 && matches!(poll_fn(|cx| self.0.poll_capacity(cx)).await, Some(Ok(_))) {}
        self.send_now(is_compressed, message, false);
    }

    pub fn end(mut self) {
        _ = self.0.send_data(Bytes::new(), true);
    }
}

impl Replies {
    pub(super) fn new(response: ResponseFuture, max_reply: usize) -> Self {
        Self { response, opened: None, buffer: BytesMut::new(), max_reply }
    }

    /// The raw HTTP/2 response, for a caller that has not read any reply.
    pub fn into_response(self) -> ResponseFuture {
        self.response
    }

    /// `None` once the call has ended with status OK. Cancelling it loses nothing.
    pub async fn next(&mut self) -> Result<Option<Bytes>, CallError> {
        let (head, body) = match &mut self.opened {
            Some(opened) => opened,
            unopened => unopened.insert((&mut self.response).await?.into_parts()),
        };
        if !head.status.is_success() {
            return check_status(&head.headers, head).map(|()| None);
        }
        loop {
            if let Some((_, message, _)) = grpc::split_message(&self.buffer) {
                let length = message.len();
                self.buffer.advance(grpc::MESSAGE_PREFIX);
                let message = self.buffer.split_to(length).freeze();
                // An idle stream does not keep its largest message's memory.
                if self.buffer.is_empty() {
                    self.buffer = BytesMut::new();
                }
                return Ok(Some(message));
            }
            if let Some(length) = grpc::message_length(&self.buffer) {
                if length > self.max_reply {
                    return Err(CallError::too_large(self.max_reply));
                }
                self.buffer.reserve((grpc::MESSAGE_PREFIX + length).saturating_sub(self.buffer.len()));
            }
            let Some(data) = body.data().await.transpose()? else {
                return check_status(body.trailers().await?.as_ref().unwrap_or(&head.headers), head).map(|()| None);
            };
            self.buffer.extend_from_slice(&data);
            body.flow_control().release_capacity(data.len())?;
        }
    }

    /// The next reply of a stream that is not meant to end.
    pub async fn expect<R: Message + Default>(&mut self) -> Result<R, CallError> {
        self.next().await?.and_then(|reply| R::decode(reply).ok()).ok_or_else(CallError::not_etcds)
    }

    /// The reply of a unary call.
    pub async fn only(mut self) -> Result<Bytes, CallError> {
        let reply = self.next().await?.ok_or_else(CallError::not_etcds)?;
        self.next().await?.map_or(Ok(reply), |_| Err(CallError::not_etcds()))
    }
}

impl CallError {
    pub fn too_large(limit: usize) -> Self {
        Self::Unreadable(format!("the reply is larger than {} MiB", limit >> 20))
    }

    pub fn timeout(after: Duration) -> Self {
        Self::Broken(format!("no reply in {after:?}"))
    }

    pub fn not_etcds() -> Self {
        Self::Unreadable("the reply is not etcd's".to_owned())
    }

    pub fn broken(problem: impl ToString) -> Self {
        Self::Broken(problem.to_string())
    }

    /// The call had no user, or its user lacks the permission.
    pub fn is_about_user(&self) -> bool {
        matches!(self.etcd_error(), Some(EtcdError::PermissionDenied | EtcdError::NoUser))
    }

    pub fn etcd_error(&self) -> Option<EtcdError> {
        match self {
            Self::Status { message, .. } => EtcdError::of(message),
            _ => None,
        }
    }
}

impl From<h2::Error> for CallError {
    fn from(error: h2::Error) -> Self {
        // How newer releases end a call whose deadline has passed.
        if error.is_reset() && error.is_remote() && error.reason() == Some(h2::Reason::CANCEL) {
            return Self::Status { code: Code::CANCELED, message: "the member cancelled the call".to_owned() };
        }
        Self::broken(error)
    }
}

fn check_status(trailers: &HeaderMap, head: &Parts) -> Result<(), CallError> {
    let text = |name| trailers.get(name).and_then(|value| value.to_str().ok());
    match text("grpc-status").and_then(|code| code.parse().ok()) {
        Some(0) => Ok(()),
        Some(code) => {
            let message = percent_encoding::percent_decode_str(text("grpc-message").unwrap_or_default());
            Err(CallError::Status { code: Code::Grpc(code), message: message.decode_utf8_lossy().into_owned() })
        }
        // As when the member shuts down.
        None if head.headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc")) => {
            Err(CallError::broken("the call ended with no status"))
        }
        None => Err(CallError::Unreadable(format!("the reply is HTTP {} and not gRPC", head.status))),
    }
}
