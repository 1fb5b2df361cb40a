//! The HTTP/2 server.

use std::future::poll_fn;
use std::sync::atomic::Ordering;
use std::task::{Poll, ready};

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use h2::server::{Builder, SendResponse};
use h2::{Reason, RecvStream};
use http::{Method, Request, Response};
use hyper::body::Body as _;

use super::app_stream::AppStream;
use super::body::{self, Abort};
use super::session::Session;
use crate::etcd::json::BadRequest;
use crate::protocol::{Malformed, Notice};
use crate::relay::CloseReason;

/// For a stream's window and for a frame. It must be at least etcd's, whose SETTINGS the app may have seen first.
const MAX_UNREAD: u32 = 1024 * 1024;
/// In effect unlimited, so that stalled streams never block the others. Each stream's own window applies.
const CONNECTION_WINDOW: u32 = 1 << 30;
/// h2's default of 20 would end the connection of an app that cancels many calls at once.
const MAX_CANCELLED: usize = 65_536;

pub async fn serve(app: AppStream<'_>, session: &Session<'_>) -> CloseReason {
    let mut builder = Builder::new();
    builder.initial_window_size(MAX_UNREAD).max_frame_size(MAX_UNREAD).max_pending_accept_reset_streams(MAX_CANCELLED);
    builder.initial_connection_window_size(CONNECTION_WINDOW).data_frame_budget(CONNECTION_WINDOW as usize);
    let mut server = match builder.handshake(app).await {
        Ok(server) => server,
        Err(error) => return app_failure(session, &error),
    };
    let (mut calls, mut channel, mut is_going_away) = (FuturesUnordered::new(), session.backend.channel.clone(), false);
    poll_fn(|cx| {
        if !is_going_away && (!channel.accepts_calls() || session.is_retired.load(Ordering::Relaxed)) {
            is_going_away = true;
            server.graceful_shutdown();
        }
        loop {
            while let Poll::Ready(Some(answered)) = calls.poll_next_unpin(cx) {
                if let Err(abort) = answered {
                    // Nothing more is written: h2 has queued a CANCEL for that stream, which would hide the failure.
                    return Poll::Ready(session.member_failure(Some(&abort)));
                }
            }
            match ready!(server.poll_accept(cx)) {
                Some(Ok((_, mut respond))) if is_going_away => respond.send_reset(Reason::REFUSED_STREAM),
                Some(Ok((request, respond))) => calls.push(answer(session, request, respond)),
                Some(Err(error)) => return Poll::Ready(app_failure(session, &error)),
                None => return Poll::Ready(CloseReason::Closed),
            }
        }
    })
    .await
}

/// Returns an error only if the whole connection must be reset.
async fn answer(
    session: &Session<'_>,
    request: Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
) -> Result<(), Abort> {
    let is_head = request.method() == Method::HEAD;
    // The reset is checked first, so that a call that the app has already cancelled is never sent.
    let reply = tokio::select! {
        biased;
        _ = poll_fn(|cx| respond.poll_reset(cx)) => return Ok(()),
        reply = session.answer(request.map(|body| body::receive(body, Abort::cut_short))) => reply,
    };
    let (head, body) = match reply {
        Ok(reply) => reply.into_parts(),
        Err(abort) => return reset_reason(session, abort).map(|reason| respond.send_reset(reason)),
    };
    let has_body = !is_head && !body.is_end_stream();
    if let Ok(mut stream) = respond.send_response(Response::from_parts(head, ()), !has_body)
        && has_body
        && let Err(abort) = body::send(body, &mut stream, Some(&session.backend.memory)).await
    {
        stream.send_reset(reset_reason(session, abort)?);
    }
    Ok(())
}

/// Returns `Err` if the member's connection is gone. The app's is then reset, since only that makes every client fail
/// over.
fn reset_reason(session: &Session<'_>, abort: Abort) -> Result<Reason, Abort> {
    match abort {
        Abort::Reset(reason) => Ok(reason),
        // gRPC clients report this as ResourceExhausted.
        Abort::BadRequest(BadRequest::TooLarge(_)) => Ok(Reason::ENHANCE_YOUR_CALM),
        Abort::Member(_) if !session.backend.channel.is_open() => Err(abort),
        Abort::BadRequest(_) | Abort::Member(_) => Ok(Reason::INTERNAL_ERROR),
    }
}

fn app_failure(session: &Session<'_>, error: &h2::Error) -> CloseReason {
    if error.is_library() {
        session.events.notice(Notice::Unparsed(Malformed("the app broke the rules of HTTP/2")));
    }
    CloseReason::Closed
}
