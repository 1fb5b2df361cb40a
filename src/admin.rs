//! The admin port: metrics, probes, and what `doctor` asks of a running sidecar.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, Request, Response, StatusCode, header};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;

use crate::capture::probe_canary;
use crate::config::Published;
use crate::doctor::{self, Snapshot};
use crate::net::{Accepted, Cache, Listener};
use crate::proxy::Proxy;
use crate::telemetry::{Cause, Diagnosis};

/// Past this, the oldest is closed: slow callers must not keep a probe out.
const MAX_CONNECTIONS: usize = 16;
/// The least that hyper allows.
const MAX_REQUEST: usize = 8192;
const LIFETIME: Duration = Duration::from_secs(10);
const NOT_READY_LOG_INTERVAL: Duration = Duration::from_secs(30);

const TEXT: &str = "text/plain; charset=utf-8";
const JSON: &str = "application/json";

struct Admin {
    proxy: Arc<Proxy>,
    /// Callers that overlap share one, so that they cannot multiply the load on etcd.
    checkup: Cache<(), String>,
}

pub async fn serve(listener: Listener, proxy: Arc<Proxy>) {
    let admin = Arc::new(Admin { proxy, checkup: Cache::default() });
    listener.serve_newest(MAX_CONNECTIONS, LIFETIME, |accepted| serve_connection(accepted, admin.clone())).await;
}

async fn serve_connection(Accepted { socket, peer, .. }: Accepted, admin: Arc<Admin>) {
    let service = hyper::service::service_fn(|request| {
        let admin = admin.clone();
        async move { Ok::<_, Infallible>(respond(&request, peer, &admin).await) }
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_REQUEST)
        .serve_connection(TokioIo::new(socket), service);
    _ = connection.await;
}

async fn respond(request: &Request<Incoming>, peer: SocketAddr, admin: &Admin) -> Response<String> {
    let proxy = &admin.proxy;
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
        path @ ("/members" | "/settings" | "/checkup") if !peer.ip().is_loopback() => {
            text(StatusCode::FORBIDDEN, &format!("{path} answers on loopback only"))
        }
        "/members" => (StatusCode::OK, JSON, members(proxy)),
        "/settings" => (StatusCode::OK, JSON, pretty(&Published::of(&proxy.settings))),
        "/checkup" => (StatusCode::OK, JSON, admin.checkup.fresh((), Duration::ZERO, || checkup(proxy.clone())).await),
        _ => text(StatusCode::NOT_FOUND, "try /metrics, /healthz, /readyz, /members, /settings or /checkup"),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(content_type));
    response
}

fn members(proxy: &Proxy) -> String {
    pretty(&serde_json::json!({ "members": proxy.directory.listings() }))
}

/// `doctor`'s checks of the identity and the members, for a `doctor` whose own uid is captured.
/// It takes no parameter, so a caller cannot aim the identity anywhere.
async fn checkup(proxy: Arc<Proxy>) -> String {
    let snapshot = Snapshot::new(Published::of(&proxy.settings), &members(&proxy), &proxy.telemetry.render());
    pretty(&doctor::examine(&proxy.settings.cluster, snapshot.as_ref().ok()).await)
}

fn pretty(value: &impl serde::Serialize) -> String {
    serde_json::to_string_pretty(value).unwrap_or_default() + "\n"
}

/// Listening with an identity is a given by now. etcd's health is no part of it: an outage there
/// must not make every pod unready.
async fn readiness(proxy: &Proxy) -> Result<(), String> {
    if proxy.settings.no_capture {
        return Ok(());
    }
    probe_canary(&proxy.settings.capture).await.map_err(|problem| {
        let Cause { cause, fix, .. } = Diagnosis::CaptureMissing.cause();
        if proxy.telemetry.may_log("not_ready", "", NOT_READY_LOG_INTERVAL).is_some() {
            tracing::warn!(detail = problem, fix, "not ready: {cause}");
        }
        format!("{cause}: {problem}; {fix}")
    })
}
