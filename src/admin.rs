//! The admin port: metrics, probes and the member table.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, Request, Response, StatusCode, header};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::task::JoinHandle;

use crate::capture::probe_canary;
use crate::listener::{Accepted, Listener};
use crate::proxy::Proxy;

/// Past this, the oldest is closed: slow callers must not keep a probe out.
const MAX_CONNECTIONS: usize = 16;
/// The least that hyper allows.
const MAX_REQUEST: usize = 8192;
const LIFETIME: Duration = Duration::from_secs(10);
const NOT_READY_LOG_INTERVAL: Duration = Duration::from_secs(30);

const TEXT: &str = "text/plain; charset=utf-8";

pub async fn serve(mut listener: Listener, proxy: Arc<Proxy>) {
    let mut open = VecDeque::<JoinHandle<()>>::new();
    loop {
        let accepted = listener.accept().await;
        open.retain(|connection| !connection.is_finished());
        if open.len() == MAX_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
        }
        open.push_back(tokio::spawn(serve_connection(accepted, proxy.clone())));
        // Gives the newcomer a chance to be answered before a flood of others can push it out.
        tokio::task::yield_now().await;
    }
}

async fn serve_connection(Accepted { socket, peer, .. }: Accepted, proxy: Arc<Proxy>) {
    let service = hyper::service::service_fn(|request| {
        let proxy = proxy.clone();
        async move { Ok::<_, Infallible>(respond(&request, peer, &proxy).await) }
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_REQUEST)
        .serve_connection(TokioIo::new(socket), service);
    _ = tokio::time::timeout(LIFETIME, connection).await;
}

async fn respond(request: &Request<Incoming>, peer: SocketAddr, proxy: &Proxy) -> Response<String> {
    let text = |status, body: &str| (status, TEXT, format!("{body}\n"));
    let (status, content_type, body) = match request.uri().path() {
        _ if !matches!(*request.method(), Method::GET | Method::HEAD) => {
            text(StatusCode::METHOD_NOT_ALLOWED, "use GET")
        }
        "/metrics" => (StatusCode::OK, prometheus::TEXT_FORMAT, proxy.telemetry.render()),
        "/healthz" => text(StatusCode::OK, "ok"),
        "/readyz" => match readiness(proxy).await {
            Ok(()) => text(StatusCode::OK, "ok"),
            Err(problem) => text(StatusCode::SERVICE_UNAVAILABLE, &problem),
        },
        "/members" if peer.ip().is_loopback() => {
            let members = serde_json::json!({ "members": proxy.directory.listings() });
            (StatusCode::OK, "application/json", format!("{members:#}\n"))
        }
        "/members" => text(StatusCode::FORBIDDEN, "/members answers on loopback only"),
        _ => text(StatusCode::NOT_FOUND, "try /metrics, /healthz, /readyz or /members"),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(content_type));
    response
}

/// Listening with an identity is a given by now. etcd's health is no part of it: an outage there
/// must not make every pod unready.
async fn readiness(proxy: &Proxy) -> Result<(), String> {
    if proxy.settings.no_capture {
        return Ok(());
    }
    probe_canary(&proxy.settings.capture).await.map_err(|problem| {
        let fix = "run `etcd-sidecar init` in this pod with the same --capture-port, or use --no-capture";
        if proxy.telemetry.may_log("not_ready", "", NOT_READY_LOG_INTERVAL).is_some() {
            tracing::warn!(detail = problem, fix, "not ready: capture is not in effect");
        }
        format!("capture is not in effect: {problem}; {fix}")
    })
}
