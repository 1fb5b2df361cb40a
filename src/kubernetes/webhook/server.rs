//! Serves HTTPS to the API server, and reloads the serving certificate when its files change.

use std::convert::Infallible;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, Request, Response, StatusCode, header};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use prometheus::IntGauge;
use rustls::ServerConfig;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time;
use tokio_rustls::TlsAcceptor;

use super::admission;
use super::metrics::WebhookMetrics;
use super::namespaces::SettingsByNamespace;
use super::settings::WebhookSettings;
use crate::net::{Listener, StopSignals};
use crate::pki::{IdentityError, IdentityFile, KeyPair, format_time, on_change};
use crate::telemetry::{Health, Log};

/// The API server takes objects of up to 3 MiB.
const MAX_BODY: usize = 4 * 1024 * 1024;
/// Bodies up to this size, as most pods are, do not count against the budget, so large ones cannot lock them out.
const SMALL_BODY: usize = 32 * 1024;
/// The memory that all larger bodies may use together.
const BUFFER_BUDGET: usize = 16 * 1024 * 1024;
/// Past this the oldest is closed, so that idle connections cannot lock the API server out.
const MAX_CONNECTIONS: usize = 512;
/// The longest that the API server can be set to wait.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
/// Reviews go on arriving after SIGTERM, until the Service has dropped this pod.
const SHUTDOWN_DELAY: Duration = Duration::from_secs(5);

struct Webhook {
    settings: SettingsByNamespace,
    health: Health,
    metrics: WebhookMetrics,
    budget: Semaphore,
}

pub fn run(settings: WebhookSettings) -> Result<(), Box<dyn Error>> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(serve(settings))
}

async fn serve(settings: WebhookSettings) -> Result<(), Box<dyn Error>> {
    let mut stop_signals = StopSignals::catch()?;

    let (health, metrics) = (Health::default(), WebhookMetrics::new()?);
    let certificate = ServingCertificate::reloading(settings.clone(), &health, metrics.certificate_expiry.clone())?;
    let listener = Listener::bind(settings.bind, "--bind")?;
    let tls = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(certificate);
    let _log = Log::start(settings.log_format);
    tracing::info!(version = env!("CARGO_PKG_VERSION"), bind = %settings.bind, image = settings.sidecar.image, "listening");
    let tls = TlsAcceptor::from(Arc::new(tls));
    let webhook = Arc::new(Webhook {
        settings: settings.namespaces.over(&settings.sidecar)?,
        health: health.clone(),
        metrics,
        budget: Semaphore::new(BUFFER_BUDGET),
    });
    health.spawn(
        "listener",
        listener.serve_newest(MAX_CONNECTIONS, CONNECTION_TIMEOUT, move |accepted| {
            serve_connection(accepted.socket, tls.clone(), webhook.clone())
        }),
    );

    stop_signals.next().await;
    tracing::info!("draining");
    _ = time::timeout(SHUTDOWN_DELAY, stop_signals.next()).await;
    Ok(())
}

/// One request each: a kept connection could be closed just as the API server reuses it, and fail a pod.
async fn serve_connection(socket: TcpStream, tls: TlsAcceptor, webhook: Arc<Webhook>) {
    // The API server reports a failed handshake to whoever creates the pod.
    let Ok(stream) = tls.accept(socket).await else { return };
    let service = hyper::service::service_fn(|request| async {
        let (status, content_type, body) = match respond(request, &webhook).await {
            Ok((content_type, body)) => (StatusCode::OK, content_type, body),
            Err((status, problem)) => (status, "text/plain", problem),
        };
        let mut response = Response::new(body + "\n");
        *response.status_mut() = status;
        response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(content_type));
        Ok::<_, Infallible>(response)
    });
    _ = http1::Builder::new()
        .keep_alive(false)
        .max_buf_size(SMALL_BODY)
        .serve_connection(TokioIo::new(stream), service)
        .await;
}

/// A content type and a body, or a status and the problem.
async fn respond(
    request: Request<Incoming>,
    Webhook { settings, health, metrics, budget }: &Webhook,
) -> Result<(&'static str, String), (StatusCode, String)> {
    match (request.method(), request.uri().path()) {
        (&Method::POST, "/inject") => {
            let _timer = metrics.duration.start_timer();
            let body = read_body(request.into_body(), budget).await;
            let review = body.and_then(|body| {
                admission::review(&body, settings).map_err(|problem| (StatusCode::BAD_REQUEST, problem.to_string()))
            });
            metrics.count(review.as_ref().ok());
            Ok(("application/json", review?.to_string()))
        }
        (_, "/metrics") => Ok((prometheus::TEXT_FORMAT, metrics.render())),
        (_, "/inject") => Err((StatusCode::METHOD_NOT_ALLOWED, "use POST".to_owned())),
        (_, "/healthz") => match health.check() {
            Ok(()) => Ok(("text/plain", "ok".to_owned())),
            Err(problem) => Err((StatusCode::SERVICE_UNAVAILABLE, problem.to_string())),
        },
        _ => Err((StatusCode::NOT_FOUND, "try /inject, /healthz or /metrics".to_owned())),
    }
}

/// Releases its share of the budget on return. That is safe, because the review that follows never awaits.
async fn read_body(mut body: Incoming, budget: &Semaphore) -> Result<Vec<u8>, (StatusCode, String)> {
    let too_large = || (StatusCode::PAYLOAD_TOO_LARGE, "the body is larger than 4 MiB".to_owned());
    if body.size_hint().lower() > MAX_BODY as u64 {
        return Err(too_large());
    }
    let (mut bytes, mut held) = (Vec::new(), None::<SemaphorePermit<'_>>);
    while let Some(frame) = body.frame().await {
        let data = frame.map_err(|error| (StatusCode::BAD_REQUEST, error.to_string()))?.into_data().unwrap_or_default();
        match bytes.len() + data.len() {
            length if length <= SMALL_BODY => {}
            ..=MAX_BODY => {
                let share = budget.try_acquire_many(data.len() as u32);
                let share = share
                    .map_err(|_| (StatusCode::SERVICE_UNAVAILABLE, "too many large reviews at once".to_owned()))?;
                match &mut held {
                    Some(held) => held.merge(share),
                    None => held = Some(share),
                }
            }
            _ => return Err(too_large()),
        }
        bytes.extend_from_slice(&data);
    }
    Ok(bytes)
}

/// The last good certificate.
#[derive(Debug)]
struct ServingCertificate(Mutex<Arc<CertifiedKey>>);

impl ServingCertificate {
    fn reloading(settings: WebhookSettings, health: &Health, expiry: IntGauge) -> Result<Arc<Self>, Box<dyn Error>> {
        let read = move || {
            let cert = IdentityFile::read("--serving-cert", &settings.serving_cert)?;
            Ok((cert, IdentityFile::read("--serving-key", &settings.serving_key)?))
        };
        let parse =
            |files: &Result<_, IdentityError>| files.clone().and_then(|(cert, key)| KeyPair::parse(&cert, &key, &[]));
        let files = read();
        let first = parse(&files)?;
        expiry.set(first.chain.expiry().not_after);
        let current = Arc::new(Self(Mutex::new(first.certified)));
        let shared = current.clone();
        on_change(health, files, read, move |files| match parse(files) {
            Ok(pair) => {
                *shared.0.lock() = pair.certified;
                expiry.set(pair.chain.expiry().not_after);
                tracing::info!(expires = format_time(pair.chain.leaf().not_after), "serving certificate reloaded");
            }
            Err(error) => tracing::error!(
                error = error.to_string(),
                "the changed serving certificate cannot be used; keeping the last good one"
            ),
        })?;
        Ok(current)
    }
}

impl ResolvesServerCert for ServingCertificate {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        Some(self.0.lock().clone())
    }
}
