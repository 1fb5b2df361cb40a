//! One app connection: which translator takes each request, and how it all ends.

use std::error::Error;
use std::io::ErrorKind;
use std::pin::pin;
use std::sync::Arc;

use futures_util::FutureExt;
use http::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::DuplexStream;

use super::forward::Forwarder;
use super::reply::Reply;
use super::{json, v2};
use crate::client::{CallError, Channel, Connected, Connector, Verified};
use crate::config::Translate;
use crate::telemetry::Failure;

/// Why the app's connection must be reset.
pub enum Stop {
    Unreachable(Failure),
    Lost(ErrorKind),
}

/// Answers the requests that come through `app` until it or the member closes. Dropping it cancels any call.
pub async fn serve(
    app: DuplexStream,
    apis: &[Translate],
    connector: &Arc<Connector>,
    member: (Connected, Verified),
    forwarder: Forwarder,
) -> Result<(), Stop> {
    let (channel, connection) =
        Channel::driven(connector, member).await.map_err(|_| Stop::Lost(ErrorKind::ConnectionReset))?;
    let mut member = pin!(connection.fuse());
    let v2 = v2::Session::default();
    let service = service_fn(|request| answer(request, apis, &channel, &v2, &forwarder).boxed());
    let mut builder = http1::Builder::new();
    builder.header_read_timeout(None).auto_date_header(false).preserve_header_case(true).title_case_headers(true);
    let mut server = pin!(builder.serve_connection(TokioIo::new(app), service).with_upgrades());

    let served = tokio::select! {
        biased;
        served = &mut server => served,
        () = &mut member => {
            if channel.tls_failure().is_some() || channel.io_error().is_some() {
                return Err(stop(&channel));
            }
            server.as_mut().graceful_shutdown();
            server.await
        }
    };
    // Any other error is the app's: it has left, or has been told that its request is no HTTP.
    match served.as_ref().err().and_then(|error| error.source()?.downcast_ref()) {
        Some(CallError::Unreachable(failure)) => return Err(Stop::Unreachable(failure.clone())),
        Some(_) => return Err(stop(&channel)),
        None => {}
    }
    let mut tunnel = pin!(forwarder.tunnel());
    tokio::select! {
        tunnelled = &mut tunnel => tunnelled,
        () = member => tunnel.await,
    }
    .map_err(|error| Stop::Lost(error.kind()))
}

async fn answer(
    request: Request<Incoming>,
    apis: &[Translate],
    channel: &Channel,
    v2: &v2::Session,
    forwarder: &Forwarder,
) -> Result<Reply, CallError> {
    let translates = |api| apis.contains(&api);
    // A WebSocket starts with a GET, so it has no route. Any other upgrade may be ignored.
    if let Some(route) = translates(Translate::Json).then(|| json::Route::of(&request)).flatten() {
        route.answer(request, channel).await
    } else if let Some(route) = translates(Translate::V2).then(|| v2::Route::of(request.uri().path())).flatten() {
        route.answer(request, channel, v2).await
    } else {
        forwarder.forward(request).await
    }
}

fn stop(channel: &Channel) -> Stop {
    let lost = || Stop::Lost(channel.io_error().unwrap_or(ErrorKind::ConnectionReset));
    channel.tls_failure().map_or_else(lost, Stop::Unreachable)
}
