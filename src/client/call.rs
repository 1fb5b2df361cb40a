//! The two halves of one gRPC call. Dropping both cancels it.

use std::future::poll_fn;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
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
    /// Received, and not yet handed out.
    unread: Bytes,
    /// As much of the next message's prefix as has come.
    prefix: Vec<u8>,
    /// The length of the message that is being handed out, and how much of it has been.
    message: Option<(usize, usize)>,
    /// The pieces so far of a message that is wanted whole.
    buffer: BytesMut,
    max_reply: usize,
}

/// The next bytes of a reply.
pub struct Piece {
    pub data: Bytes,
    /// Of the whole message.
    pub length: usize,
    offset: usize,
}

impl Piece {
    pub fn whole(data: Bytes) -> Self {
        Self { length: data.len(), data, offset: 0 }
    }

    pub fn is_first(&self) -> bool {
        self.offset == 0
    }

    /// How much of the message there is from this piece on.
    pub fn left(&self) -> usize {
        self.length - self.offset
    }
}

impl Requests {
    /// Queues a message, with its prefix, without waiting for the server's window.
    pub fn send_now(&mut self, frame: Bytes, is_last: bool) {
        _ = self.0.send_data(frame, is_last);
    }

    /// Waits until the server has taken what went before.
    pub async fn send(&mut self, frame: Bytes) {
        self.0.reserve_capacity(1);
        while self.0.capacity() == 0 && matches!(poll_fn(|cx| self.0.poll_capacity(cx)).await, Some(Ok(_))) {}
        self.send_now(frame, false);
    }

    pub fn end(mut self) {
        _ = self.0.send_data(Bytes::new(), true);
    }
}

impl Replies {
    pub(super) fn new(response: ResponseFuture, max_reply: usize) -> Self {
        Self {
            response,
            opened: None,
            unread: Bytes::new(),
            prefix: Vec::new(),
            message: None,
            buffer: BytesMut::new(),
            max_reply,
        }
    }

    /// Waits until the next message begins, and returns its length. `None` once the call has ended with status OK.
    /// Cancelling this, or any other read, loses nothing.
    pub async fn next_length(&mut self) -> Result<Option<usize>, CallError> {
        while self.message.is_none() {
            if self.unread.is_empty() && !self.receive().await? {
                return if self.prefix.is_empty() { Ok(None) } else { Err(CallError::not_etcds()) };
            }
            let missing = grpc::MESSAGE_PREFIX - self.prefix.len();
            self.prefix.extend_from_slice(&self.unread.split_to(missing.min(self.unread.len())));
            if let Some(length) = grpc::message_length(&self.prefix) {
                // The sidecar asks for no compression.
                self.message = Some((self.prefix[0] == 0).then_some((length, 0)).ok_or_else(CallError::not_etcds)?);
                self.prefix.clear();
            }
        }
        Ok(self.message.map(|(length, _)| length))
    }

    /// Up to `size` bytes from the start of the next message. They are read again afterwards.
    pub async fn peek(&mut self, size: usize) -> Result<Option<Bytes>, CallError> {
        let Some(size) = self.next_length().await?.map(|length| length.min(size)) else { return Ok(None) };
        while self.unread.len() < size {
            self.receive().await?.then_some(()).ok_or_else(CallError::not_etcds)?;
        }
        Ok(Some(self.unread.slice(..size)))
    }

    /// As much of a message as has come.
    pub async fn next_piece(&mut self) -> Result<Option<Piece>, CallError> {
        self.next_length().await?;
        let Some((length, offset)) = self.message else { return Ok(None) };
        while self.unread.is_empty() && offset < length {
            self.receive().await?.then_some(()).ok_or_else(CallError::not_etcds)?;
        }
        // An idle stream must not keep a reference to h2's buffer.
        let data = if self.unread.len() <= length - offset {
            std::mem::take(&mut self.unread)
        } else {
            self.unread.split_to(length - offset)
        };
        self.message = Some((length, offset + data.len())).filter(|(_, offset)| *offset < length);
        Ok(Some(Piece { data, length, offset }))
    }

    /// A whole message.
    pub async fn next(&mut self) -> Result<Option<Bytes>, CallError> {
        while let Some(piece) = self.next_piece().await? {
            if piece.length > self.max_reply {
                return Err(CallError::too_large(self.max_reply));
            }
            if piece.data.len() == piece.length {
                return Ok(Some(piece.data));
            }
            self.buffer.reserve(piece.left());
            self.buffer.extend_from_slice(&piece.data);
            if self.buffer.len() == piece.length {
                return Ok(Some(std::mem::take(&mut self.buffer).freeze()));
            }
        }
        Ok(None)
    }

    /// False once the call has ended with status OK.
    async fn receive(&mut self) -> Result<bool, CallError> {
        let (head, body) = match &mut self.opened {
            Some(opened) => opened,
            unopened => unopened.insert((&mut self.response).await?.into_parts()),
        };
        if !head.status.is_success() {
            return check_status(&head.headers, head).map(|()| false);
        }
        let Some(data) = body.data().await.transpose()? else {
            return check_status(body.trailers().await?.as_ref().unwrap_or(&head.headers), head).map(|()| false);
        };
        body.flow_control().release_capacity(data.len())?;
        self.unread = if self.unread.is_empty() { data } else { [&self.unread[..], &data].concat().into() };
        Ok(true)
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
    /// Whether the server itself said this. Otherwise it was slow or out of reach, and may yet answer.
    pub fn is_answer(&self) -> bool {
        matches!(self, Self::Status { .. } | Self::Unreadable(_))
    }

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
