//! Sends the requests that no front end serves, such as `/health`, to the same member unchanged.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::Fuse;
use http::{Request, StatusCode, Version};
use http_body_util::BodyExt;
use hyper::body::Body as _;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper::upgrade::{self, OnUpgrade};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::HTTP1_READ;
use super::body::{self, Abort, Body};
use super::call::Backend;
use super::reply::Reply;
use crate::client::{CallError, Channel, Connected, Connector, Target, Verified};
use crate::guard::Opener;
use crate::protocol::Protocol;
use crate::relay::LinkStream;
use crate::routing::{Intent, Router};
use crate::telemetry::Failure;

/// Opens another connection to the address that the app's connection was routed to.
#[derive(Clone)]
pub struct Dialer {
    pub connector: Arc<Connector>,
    pub router: Arc<Router>,
    pub intent: Intent,
    pub target: Target,
}

pub(super) struct Forwarder {
    pub dialer: Dialer,
    /// HTTP/1 requests need a connection of their own, which is opened for the first of them.
    http1: Mutex<Option<Connection>>,
    upgrade: Mutex<Option<OnUpgrade>>,
}

struct Connection {
    sender: SendRequest<Body>,
    _task: AbortOnDropHandle<()>,
}

impl Dialer {
    /// The server is checked against the app's intent again, since another may have the address by now.
    pub async fn connect(&self, protocol: Protocol) -> Result<(Connected, Verified), Failure> {
        let Self { connector, router, intent, target } = self;
        router.secure(connector.dial(target.at.address).await?, Some(intent), target, &protocol.alpn()).await
    }

    /// For the calls that the policy makes on the app's behalf.
    pub fn opener(&self) -> Opener {
        let dialer = self.clone();
        Box::new(move || dialer.clone().open_channel().boxed())
    }

    async fn open_channel(self) -> Result<Channel, CallError> {
        let (mut connected, server) = self.connect(Protocol::Http2).await?;
        connected.link.be_impatient();
        Channel::over(&self.connector, (connected, server)).await
    }
}

impl Forwarder {
    pub fn new(dialer: Dialer) -> Self {
        Self { dialer, http1: Mutex::default(), upgrade: Mutex::default() }
    }

    pub async fn forward(&self, request: Request<Body>, backend: &Backend) -> Result<Reply, Abort> {
        if request.version() != Version::HTTP_2 {
            return Ok(self.over_http1(request).await?);
        }
        let (head, body) = request.into_parts();
        let has_body = !body.is_end_stream();
        let opened = backend.channel.open_stream(Request::from_parts(head, ()), has_body).await;
        let (response, mut stream) = opened.map_err(Abort::from_member)?;
        let sending = async move { body::send(body, &mut stream, None).await };
        body::member_reply(response, if has_body { sending.boxed().fuse() } else { Fuse::terminated() }).await
    }

    /// The member's connection, if the last request was upgraded.
    pub fn take_upgrade(&self) -> Option<OnUpgrade> {
        self.upgrade.lock().take()
    }

    async fn over_http1(&self, request: Request<Body>) -> Result<Reply, CallError> {
        let mut kept = self.http1.lock().take();
        // If the member has closed it, this request has not been sent, so a new connection is not a retry.
        if let Some(connection) = &mut kept
            && connection.sender.ready().await.is_err()
        {
            kept = None;
        }
        let mut connection = match kept {
            Some(connection) => connection,
            None => self.connect().await?,
        };
        let mut reply = connection.sender.send_request(request).await.map_err(CallError::broken)?;
        if reply.status() == StatusCode::SWITCHING_PROTOCOLS {
            *self.upgrade.lock() = Some(upgrade::on(&mut reply));
        }
        *self.http1.lock() = Some(connection);
        Ok(reply.map(|body| body.map_err(|error| CallError::broken(error).into()).boxed_unsync()))
    }

    async fn connect(&self) -> Result<Connection, CallError> {
        let (Connected { link, mark, .. }, _) = self.dialer.connect(Protocol::Http1).await?;
        let (mut stream, _) = LinkStream::new(link);
        stream.set_read_size(HTTP1_READ);
        let stream = TokioIo::new(stream);
        let (sender, connection) =
            Builder::new().preserve_header_case(true).handshake(stream).await.map_err(CallError::broken)?;
        let task = tokio::spawn(async move {
            _ = connection.with_upgrades().await;
            drop(mark);
        });
        Ok(Connection { sender, _task: AbortOnDropHandle::new(task) })
    }
}
