//! The admin port's routes.

use std::convert::Infallible;
use std::fmt::Display;
use std::io::Read;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use flate2::Compression;
use flate2::read::GzEncoder;
use http::{Method, Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::task::spawn_blocking;

use super::readiness;
use super::status::{MemberRow, Status};
use crate::config::{ClusterSettings, Published};
use crate::net::{Accepted, Cache, Listener};
use crate::proxy::Proxy;

/// Beyond this many connections the oldest is closed, so that slow clients cannot lock out the kubelet's probes.
const MAX_CONNECTIONS: usize = 16;
/// The least that hyper allows.
const MAX_REQUEST: usize = 8192;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);

const TEXT: &str = "text/plain; charset=utf-8";
const JSON: &str = "application/json";

/// `doctor`'s checks of the identity and the members, as JSON, for a `doctor` whose own uid is captured.
/// It may block, and takes nothing from the request, so a caller cannot aim the identity anywhere.
pub type Checkup = fn(&ClusterSettings, &dyn Fn() -> Status) -> String;

struct Admin {
    proxy: Arc<Proxy>,
    checkup: Checkup,
    /// Concurrent requests share one checkup, so that they cannot multiply the load on etcd.
    checkups: Cache<(), String>,
    /// Scrapes run one at a time, so they use at most one blocking thread.
    scrapes: tokio::sync::Mutex<()>,
}

pub async fn serve(listener: Listener, proxy: Arc<Proxy>, checkup: Checkup) {
    let admin = Arc::new(Admin { proxy, checkup, checkups: Cache::default(), scrapes: Default::default() });
    listener
        .serve_newest(MAX_CONNECTIONS, CONNECTION_TIMEOUT, |accepted| serve_connection(accepted, admin.clone()))
        .await;
}

async fn serve_connection(Accepted { socket, peer, .. }: Accepted, admin: Arc<Admin>) {
    // Istio's proxy passes on callers from the network from another loopback address, 127.0.0.6.
    let is_local = peer.ip() == Ipv4Addr::LOCALHOST || peer.ip() == Ipv6Addr::LOCALHOST;
    let service = hyper::service::service_fn(|request| {
        let admin = admin.clone();
        async move { Ok::<_, Infallible>(respond(&request, is_local, &admin).await) }
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_REQUEST)
        .serve_connection(TokioIo::new(socket), service);
    _ = connection.await;
}

async fn respond(request: &Request<Incoming>, is_local: bool, admin: &Admin) -> Response<Full<Bytes>> {
    let proxy = &admin.proxy;
    let text = |status, body: &str| (status, TEXT, format!("{body}\n"));

    let (status, content_type, body) = match request.uri().path() {
        _ if !matches!(*request.method(), Method::GET | Method::HEAD) => {
            text(StatusCode::METHOD_NOT_ALLOWED, "use GET")
        }
        "/metrics" => return scrape(admin, accepts_gzip(request)).await,
        "/healthz" => verdict(proxy.telemetry.health.check()),
        "/readyz" => verdict(readiness::check(proxy).await),
        path @ ("/members" | "/settings" | "/status" | "/checkup") if !is_local => {
            text(StatusCode::FORBIDDEN, &format!("{path} answers only callers at 127.0.0.1 and ::1"))
        }
        "/members" => (StatusCode::OK, JSON, members(proxy)),
        "/settings" => (StatusCode::OK, JSON, pretty(&Published::of(&proxy.settings))),
        "/status" => (StatusCode::OK, JSON, pretty(&Status::of(proxy, proxy.is_captured().await))),
        "/checkup" => (StatusCode::OK, JSON, checkup(admin).await),
        _ => text(StatusCode::NOT_FOUND, "try /metrics, /healthz, /readyz, /members, /settings, /status or /checkup"),
    };
    reply(status, content_type, body.into())
}

fn verdict(checked: Result<(), impl Display>) -> (StatusCode, &'static str, String) {
    match checked {
        Ok(()) => (StatusCode::OK, TEXT, "ok\n".to_owned()),
        Err(problem) => (StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{problem}\n")),
    }
}

fn reply(status: StatusCode, content_type: &'static str, body: Bytes) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::new(body));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(content_type));
    response
}

async fn scrape(admin: &Admin, gzip: bool) -> Response<Full<Bytes>> {
    let (_turn, telemetry) = (admin.scrapes.lock().await, admin.proxy.telemetry.clone());
    let render = move || {
        let (text, mut packed) = (telemetry.render(), Vec::new());
        if !gzip {
            return text.into_bytes();
        }
        GzEncoder::new(text.as_bytes(), Compression::fast()).read_to_end(&mut packed).expect("memory can be read");
        packed
    };
    let mut response =
        reply(StatusCode::OK, prometheus::TEXT_FORMAT, spawn_blocking(render).await.unwrap_or_default().into());
    response.headers_mut().extend(gzip.then(|| (header::CONTENT_ENCODING, header::HeaderValue::from_static("gzip"))));
    response
}

fn accepts_gzip(request: &Request<Incoming>) -> bool {
    let values = request.headers().get_all(header::ACCEPT_ENCODING).into_iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).any(|entry| {
        let (coding, weight) = entry.split_once(';').unwrap_or((entry, ""));
        coding.trim().eq_ignore_ascii_case("gzip")
            && weight.trim().strip_prefix("q=").is_none_or(|weight| weight.parse() != Ok(0.0))
    })
}

fn members(proxy: &Proxy) -> String {
    let rows: Vec<_> = proxy.listings().into_iter().map(MemberRow::from).collect();
    pretty(&serde_json::json!({ "members": rows }))
}

async fn checkup(admin: &Admin) -> String {
    let (proxy, checkup) = (admin.proxy.clone(), admin.checkup);
    let examine = move || checkup(&proxy.settings.cluster, &|| Status::of(&proxy, false));
    admin.checkups.fresh((), Duration::ZERO, || async { spawn_blocking(examine).await.unwrap_or_default() }).await
}

fn pretty(value: &impl serde::Serialize) -> String {
    serde_json::to_string_pretty(value).unwrap_or_default() + "\n"
}
