//! The HTTP/1 server.

use std::error::Error;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::Ordering;
use std::task::Poll;

use futures_util::future::OptionFuture;
use futures_util::{FutureExt, TryFutureExt};
use http::header::{CONNECTION, HeaderValue};
use http::{Request, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncWriteExt, copy, split};

use super::app_stream::AppStream;
use super::body::Abort;
use super::reply::Reply;
use super::session::Session;
use super::websocket;
use crate::etcd::Operation;
use crate::protocol::{Malformed, Notice, Side};
use crate::relay::CloseReason;
use crate::tls::Fault;

pub async fn serve(app: Box<AppStream<'_>>, session: &Session<'_>) -> CloseReason {
    let is_diverted = app.is_diverted.clone();
    let app_status = app.status.clone();
    let service = service_fn(|request: Request<Incoming>| {
        let answering = session.answer(request.map(|body| body.map_err(Abort::cut_short).boxed_unsync()));
        answering.map_ok(|reply| close_if_retired(reply, session)).boxed()
    });
    let mut builder = Builder::new();
    builder.header_read_timeout(None).auto_date_header(false).preserve_header_case(true).title_case_headers(true);
    builder.half_close(true);
    let mut server = builder.serve_connection(TokioIo::new(app), service);
    let mut is_closing = false;
    let mut diverts = false;
    // Neither condition needs a waker: this future is polled after its own reads and writes, and when the member closes.
    let served = poll_fn(|cx| {
        let served = server.poll_unpin(cx);
        if served.is_ready() || is_closing {
            return served;
        }
        // Like etcd, it takes a half-close as the end of a watch or of a wait for a lock.
        if app_status.has_ended() && session.events.has_only(Operation::waits_for_events) {
            return Poll::Ready(Ok(()));
        }
        let needs_other_upstream = is_diverted.load(Ordering::Relaxed) || session.is_retired.load(Ordering::Relaxed);
        diverts = needs_other_upstream && session.events.is_quiet(|_| false);
        is_closing = diverts || !session.backend.channel.is_open() && session.events.is_quiet(|_| true);
        if !is_closing {
            return served;
        }
        Pin::new(&mut server).graceful_shutdown();
        server.poll_unpin(cx)
    })
    .await;

    if let Some(abort @ (Abort::Member(_) | Abort::Reset(_))) =
        served.as_ref().err().and_then(|error| error.source()?.downcast_ref())
    {
        return session.member_failure(Some(abort));
    }
    // Any other error is the app's: it has left, or hyper has answered it with a 400.
    if served.is_err_and(|error| error.is_parse()) {
        session.events.notice(Notice::Unparsed(Malformed("an HTTP/1 head is malformed or too large")));
    }
    let parts = server.into_parts();
    let mut app = parts.io.into_inner();
    let unread = [&parts.read_buf[..], &app.take_unread()].concat();
    // Boxed, so that an open connection keeps no room for it.
    Box::pin(after_last_request(app, unread, diverts, session)).await
}

/// Serves an upgrade, if there was one, and tells why the connection ends.
async fn after_last_request(
    app: Box<AppStream<'_>>,
    unread: Vec<u8>,
    diverts: bool,
    session: &Session<'_>,
) -> CloseReason {
    let upgraded = session.websocket.lock().take();
    if let Some(call) = upgraded {
        return match Box::pin(websocket::serve(*app, unread, *call, session)).await {
            Err(abort @ (Abort::Member(_) | Abort::Reset(_))) => session.member_failure(Some(&abort)),
            _ => CloseReason::Closed,
        };
    }
    match (app.malformed, session.forwarder.take_upgrade()) {
        (Some(problem), _) => CloseReason::Malformed(problem),
        (None, Some(member)) => match Box::pin(tunnel(*app, unread, member, session)).await {
            Ok(()) => CloseReason::Closed,
            Err(error) => CloseReason::Failed(Side::Member, Fault::Io(error)),
        },
        (None, None) if diverts => CloseReason::Diverted(unread),
        (None, None) => CloseReason::Closed,
    }
}

/// An app that pipelines its requests is never idle, so it is told with a reply.
fn close_if_retired(mut reply: Reply, session: &Session<'_>) -> Reply {
    if session.is_retired.load(Ordering::Relaxed) && reply.status() != StatusCode::SWITCHING_PROTOCOLS {
        reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    reply
}

/// After an upgrade, copies bytes both ways until the member closes. An enforced policy ends that, since it cannot judge them.
async fn tunnel(
    app: AppStream<'_>,
    unread: Vec<u8>,
    member: hyper::upgrade::OnUpgrade,
    session: &Session<'_>,
) -> std::io::Result<()> {
    let member = TokioIo::new(member.await.map_err(std::io::Error::other)?);
    let (mut from_app, mut to_app) = split(app);
    let (mut from_member, mut to_member) = split(member);
    let requests = async {
        to_member.write_all(&unread).await?;
        copy(&mut from_app, &mut to_member).await?;
        to_member.shutdown().await
    };
    tokio::select! {
        biased;
        Some(()) = OptionFuture::from(session.judge.as_ref().map(|judge| judge.guard.denies(|_| false))) => Ok(()),
        Err(error) = requests => Err(error),
        copied = copy(&mut from_member, &mut to_app) => copied.map(drop),
    }
}
