//! One gRPC connection that the sidecar itself speaks on. It closes when its last clone is dropped.

use std::future::poll_fn;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use h2::SendStream;
use h2::client::{ResponseFuture, SendRequest};
use http::uri::{Authority, Scheme};
use http::{HeaderMap, HeaderValue, Uri, header};
use prost::Message;
use tokio::sync::Notify;
use tokio::time;

use super::call::{CallError, Replies, Requests};
use super::connector::{Connected, Connector, Target, Verified};
use crate::etcd::Method;
use crate::etcd::messages::Request;
use crate::net::HostPort;
use crate::protocol::{Protocol, grpc};
use crate::relay::{LinkStatus, LinkStream};
use crate::telemetry::Failure;
use crate::tls::{Fault, classify};

/// For the sidecar's own calls.
const MAX_REPLY: usize = 1024 * 1024;
/// What a member may send ahead of a slow reader.
pub const WINDOW: u32 = 1024 * 1024;
/// In effect unlimited, so that stalled streams never block the others. Each stream's own window applies.
const CONNECTION_WINDOW: u32 = 1 << 30;

#[derive(Clone)]
pub struct Channel {
    pub address: SocketAddr,
    pub server: Arc<Verified>,
    authority: Authority,
    /// With no token, calls are made as the certificate's user.
    token: Option<HeaderValue>,
    sender: SendRequest<Bytes>,
    status: Arc<LinkStatus>,
    /// h2 does not announce a GOAWAY, so this tells when to look for one.
    progress: Arc<Notify>,
    connector: Arc<Connector>,
}

/// Whether a member without a leader should refuse the call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Leader {
    Required,
    Optional,
}

impl Channel {
    pub async fn open(connector: &Arc<Connector>, target: &Target) -> Result<Self, CallError> {
        Self::over(connector, connector.connect(target, Protocol::Http2).await?).await
    }

    pub async fn over(connector: &Arc<Connector>, connected: (Connected, Verified)) -> Result<Self, CallError> {
        let (channel, connection) = Self::driven(connector, connected).await?;
        let progress = channel.progress.clone();
        let mut connection = Box::pin(connection);
        tokio::spawn(poll_fn(move |cx| {
            let polled = connection.as_mut().poll(cx);
            progress.notify_waiters();
            polled
        }));
        Ok(channel)
    }

    /// The caller runs the connection. Dropping that closes it at once.
    pub async fn driven(
        connector: &Arc<Connector>,
        (connected, server): (Connected, Verified),
    ) -> Result<(Self, impl Future<Output = ()> + use<>), CallError> {
        let Connected { link, address, mark } = connected;
        let authority = HostPort::from(address).to_string().parse().map_err(CallError::broken)?;
        let (stream, status) = LinkStream::new(link);
        let mut builder = h2::client::Builder::new();
        builder.initial_window_size(WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
        // h2 ends a connection that has buffered too many small frames, which a window full of watch events must not do.
        builder.data_frame_budget(CONNECTION_WINDOW as usize);
        let (sender, connection) = builder.handshake(stream).await?;
        let connection = async move {
            _ = connection.await;
            drop(mark);
        };
        Ok((
            Self {
                address,
                server: server.into(),
                authority,
                token: None,
                sender,
                status,
                progress: Arc::default(),
                connector: connector.clone(),
            },
            connection,
        ))
    }

    /// The same connection, with its calls made as another user.
    pub fn with_token(&self, mut token: HeaderValue) -> Self {
        token.set_sensitive(true);
        Self { token: Some(token), ..self.clone() }
    }

    pub fn token(&self) -> Option<&HeaderValue> {
        self.token.as_ref()
    }

    pub fn is_open(&self) -> bool {
        !self.status.has_ended()
    }

    /// Waits for the first reply, for up to the connect timeout. A stream is cancelled after that reply.
    pub async fn call<R: Request>(&self, request: &R, leader: Leader) -> Result<R::Reply, CallError> {
        let timeout = self.connector.timeout;
        match time::timeout(timeout, self.exchange(request, leader, MAX_REPLY)).await {
            Ok(Err(error @ CallError::Broken(_))) => Err(self.tls_failure().map_or(error, CallError::Unreachable)),
            Ok(reply) => reply,
            Err(_) => Err(CallError::timeout(timeout)),
        }
    }

    /// The same, with no time limit.
    pub async fn exchange<R: Request>(
        &self,
        request: &R,
        leader: Leader,
        max_reply: usize,
    ) -> Result<R::Reply, CallError> {
        let mut replies = self.send(request, leader, max_reply).await?;
        if R::METHOD.is_long_lived() {
            return replies.expect().await;
        }
        R::Reply::decode(replies.only().await?).map_err(|_| CallError::not_etcds())
    }

    /// Starts a call with its one request. A stream stays open.
    pub async fn send<R: Request>(&self, request: &R, leader: Leader, max_reply: usize) -> Result<Replies, CallError> {
        let (mut requests, replies) = self.start(R::METHOD, leader.metadata(), max_reply).await?;
        requests.send_now(grpc::frame(false, &request.encode_to_vec()).into(), !R::METHOD.is_long_lived());
        Ok(replies)
    }

    pub async fn start(
        &self,
        method: Method,
        mut metadata: HeaderMap,
        max_reply: usize,
    ) -> Result<(Requests, Replies), CallError> {
        for (name, value) in [
            (header::CONTENT_TYPE, "application/grpc"),
            (header::TE, "trailers"),
            (header::USER_AGENT, concat!("etcd-sidecar/", env!("CARGO_PKG_VERSION"))),
        ] {
            metadata.entry(name).or_insert(HeaderValue::from_static(value));
        }
        metadata.extend(self.token.clone().map(|token| (header::HeaderName::from_static("token"), token)));
        let mut head = http::Request::post(Uri::from_static(method.grpc_path())).body(()).map_err(CallError::broken)?;
        *head.headers_mut() = metadata;
        let (response, body) = self.open_stream(head, true).await?;
        Ok((Requests(body), Replies::new(response, max_reply)))
    }

    /// Sends the head of any HTTP/2 request.
    pub async fn open_stream(
        &self,
        mut head: http::Request<()>,
        has_body: bool,
    ) -> Result<(ResponseFuture, SendStream<Bytes>), h2::Error> {
        let mut uri = std::mem::take(head.uri_mut()).into_parts();
        uri.scheme = Some(Scheme::HTTPS);
        uri.authority.get_or_insert_with(|| self.authority.clone());
        *head.uri_mut() = Uri::from_parts(uri).unwrap_or_default();
        self.sender.clone().ready().await?.send_request(head, !has_body)
    }

    /// False once the server has sent GOAWAY, or the connection has ended.
    pub fn accepts_calls(&mut self) -> bool {
        !matches!(self.sender.poll_ready(&mut Context::from_waker(Waker::noop())), Poll::Ready(Err(_)))
    }

    /// Resolves once it no longer accepts calls. It is not for a channel from [`Self::driven`].
    pub async fn going_away(&mut self) {
        let progress = self.progress.clone();
        loop {
            let next = progress.notified();
            if !self.accepts_calls() {
                return;
            }
            next.await;
        }
    }

    pub fn status(&self) -> Arc<LinkStatus> {
        self.status.clone()
    }

    /// The TLS failure that ended the connection, if one did.
    pub fn tls_failure(&self) -> Option<Failure> {
        let failure =
            self.status.fault().and_then(|fault| classify::after_handshake(fault, &self.server.trusted.identity));
        failure.or_else(|| self.status.ended_without_data().then(classify::closed_after_handshake))
    }

    /// Whether the connection ended because the server's host fell silent.
    pub fn has_timed_out(&self) -> bool {
        self.status.fault().is_some_and(Fault::is_timeout)
    }

    /// How the socket failed, if it did.
    pub fn io_error(&self) -> Option<ErrorKind> {
        match self.status.fault()? {
            Fault::Io(error) => Some(error.kind()),
            _ => None,
        }
    }
}

impl Leader {
    pub fn metadata(self) -> HeaderMap {
        let required = (header::HeaderName::from_static("hasleader"), HeaderValue::from_static("true"));
        (self == Self::Required).then_some(required).into_iter().collect()
    }
}
