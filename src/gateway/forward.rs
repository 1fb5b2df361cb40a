//! Takes the requests that are not translated to the same address, over HTTP/1 and a connection of their own.

use std::io;
use std::sync::Arc;

use http::{Request, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper::upgrade::{self, OnUpgrade};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::reply::Reply;
use crate::client::{CallError, Connected, Connector, Target};
use crate::protocol::Protocol;
use crate::relay::LinkStream;
use crate::routing::{Candidate, Intent, Router};

pub struct Forwarder {
    connector: Arc<Connector>,
    router: Arc<Router>,
    intent: Intent,
    target: Target,
    kept: Mutex<Option<Connection>>,
    /// The app's side and the member's.
    upgrade: Mutex<Option<(OnUpgrade, OnUpgrade)>>,
}

struct Connection {
    sender: SendRequest<Incoming>,
    _task: AbortOnDropHandle<()>,
}

impl Forwarder {
    pub fn new(connector: Arc<Connector>, router: Arc<Router>, intent: Intent, target: Target) -> Self {
        Self { connector, router, intent, target, kept: Mutex::default(), upgrade: Mutex::default() }
    }

    pub(super) async fn forward(&self, mut request: Request<Incoming>) -> Result<Reply, CallError> {
        let mut kept = self.kept.lock().take();
        // Nothing has been sent, so a new connection is no retry.
        if let Some(connection) = &mut kept
            && connection.sender.ready().await.is_err()
        {
            kept = None;
        }
        let mut connection = match kept {
            Some(connection) => connection,
            None => self.connect().await?,
        };
        let app = upgrade::on(&mut request);
        let mut reply = connection.sender.send_request(request).await.map_err(CallError::broken)?;
        if reply.status() == StatusCode::SWITCHING_PROTOCOLS {
            *self.upgrade.lock() = Some((app, upgrade::on(&mut reply)));
        }
        *self.kept.lock() = Some(connection);
        Ok(reply.map(|body| body.map_err(CallError::broken).boxed_unsync()))
    }

    /// Copies bytes both ways, if the last request was upgraded.
    pub(super) async fn tunnel(&self) -> io::Result<()> {
        let Some((app, member)) = self.upgrade.lock().take() else { return Ok(()) };
        let (app, member) = tokio::try_join!(app, member).map_err(io::Error::other)?;
        tokio::io::copy_bidirectional(&mut TokioIo::new(app), &mut TokioIo::new(member)).await.map(drop)
    }

    async fn connect(&self) -> Result<Connection, CallError> {
        let Self { connector, router, intent, target, .. } = self;
        let dialled = connector.dial(target.at.address).await?;
        let (Connected { link, mark, .. }, server) =
            connector.handshake_for_app(dialled, target, Protocol::Http1.alpn()).await?;
        router.admit(intent, Candidate { target, server: &server }).await?;
        let stream = TokioIo::new(LinkStream::new(link).0);
        let (sender, connection) =
            Builder::new().preserve_header_case(true).handshake(stream).await.map_err(CallError::broken)?;
        let task = tokio::spawn(async move {
            _ = connection.with_upgrades().await;
            drop(mark);
        });
        Ok(Connection { sender, _task: AbortOnDropHandle::new(task) })
    }
}
