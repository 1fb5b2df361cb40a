//! Ends an app's TLS. The app is answered only once the member has been verified.

use std::time::{Duration, Instant};

use rustls::{AlertDescription as Alert, Error};
use tokio::time;

use super::Proxy;
use super::destination::Route;
use super::first_bytes::read_until;
use super::setback::Setback;
use super::upstream::{Peer, Upstream};
use crate::config::AppIdentity;
use crate::pki::Certificate;
use crate::protocol::{Protocol, hello_random};
use crate::relay::Link;
use crate::telemetry::{Failure, Finding, Refusal, TlsReason};
use crate::tls::{AppServer, ClientHello, Fault, Session, handshake};

/// The time that a ClientHello may take from its first byte to its last. It is short, since the app is local.
const HELLO_TIMEOUT: Duration = Duration::from_secs(2);

/// Leaves `app` encrypted.
pub async fn terminate(
    proxy: &Proxy,
    server: &AppServer,
    app: &mut Link,
    route: Route<'_>,
    mut bytes: Vec<u8>,
) -> Result<Upstream, Setback> {
    let hello = read_until(app, &mut bytes, HELLO_TIMEOUT, ClientHello::parse).await;
    let hello = hello.unwrap_or(Err("it is cut short"));
    let hello = hello.map_err(|problem| Setback::refused(Refusal::BadClientHello, problem))?;
    route.refuse_loop(hello_random(&bytes))?;
    hello.prepare(&mut bytes);
    let offered = |protocol: Protocol| protocol.alpn().into_iter().find(|own| hello.alpn.contains(own));
    // Like etcd, the sidecar prefers HTTP/2, since an app that offers both may be a gRPC client.
    let http1 = offered(Protocol::Http1).filter(|_| offered(Protocol::Http2).is_none());
    let takes_http1 = http1.is_some() || hello.alpn.is_empty();
    let mut upstream = route.connect_for_tls(hello.server_name.as_deref(), &hello.alpn, takes_http1).await?;
    let has_shown_user = answer(proxy, server, app, bytes, &hello, &upstream, http1).await?;
    if let Peer::Member(member) = &mut upstream.peer {
        member.app_insists_on_user = has_shown_user && proxy.settings.app_identity == AppIdentity::Keep;
    }
    Ok(upstream)
}

/// `http1` is the name by which the app has offered HTTP/1, if it has. Returns whether the app's own certificate names a user.
async fn answer(
    proxy: &Proxy,
    server: &AppServer,
    app: &mut Link,
    bytes: Vec<u8>,
    hello: &ClientHello,
    upstream: &Upstream,
    http1: Option<Vec<u8>>,
) -> Result<bool, Setback> {
    let reached = upstream.peer.member().ok_or(Setback::Harmless)?;
    let member = &reached.server;
    let alpn = if reached.speaks_http2_for_gateway { http1 } else { member.alpn.clone() };
    let tls_failure =
        |reason, detail: String| Setback::failed(upstream.connected.address, Failure::tls(reason, detail));
    let failed = |problem: &dyn ToString| tls_failure(TlsReason::AppHandshakeFailed, problem.to_string());
    let dialled = upstream.listener.map_or(upstream.connected.address, |(listener, _)| listener).ip();
    let (mut connection, shown) = server
        .connection(hello, member.certificate(), dialled, alpn)
        .await
        .map_err(|error| failed(&Fault::Tls(error)))?;
    let timeout = proxy.settings.connect_timeout;
    let handshake = time::timeout(timeout, handshake::complete(app.socket_mut(), &mut connection, bytes, |_| {})).await;
    let is_shown = |name: &str| {
        shown.cert.first().and_then(|leaf| Certificate::parse(leaf)).is_some_and(|leaf| leaf.is_valid_for(name))
    };
    let wrong_name = hello.server_name.as_ref().filter(|name| !matches!(handshake, Ok(Ok(()))) && !is_shown(name));
    match (handshake.map_err(|_| failed(&format!("not finished in {timeout:?}")))?, wrong_name) {
        (Ok(()), _) => *proxy.last_app_handshake.lock() = Some(Instant::now()),
        // Go sends one alert for a wrong name and for an unknown CA.
        (Err(_), Some(name)) => {
            let detail = format!("it asked for {name}; the member has {}", member.certificate().names());
            return Err(tls_failure(TlsReason::AppNameMismatch, detail));
        }
        (
            Err(Fault::Tls(Error::AlertReceived(Alert::UnknownCA | Alert::BadCertificate | Alert::CertificateUnknown))),
            _,
        ) => {
            let file = proxy.settings.app_ca_path().unwrap_or_default();
            return Err(tls_failure(TlsReason::AppDistrustsCa, format!("it must trust {}", file.display())));
        }
        // A client with several endpoints drops its spare connections, whatever their state.
        (Err(Fault::Io(_)), _) if proxy.last_app_handshake.lock().is_some_and(|at| at.elapsed() < timeout) => {
            return Err(Setback::Harmless);
        }
        (Err(Fault::Io(_)), _) => return Err(failed(&"it closed the connection, with no alert")),
        (Err(fault), _) => return Err(failed(&fault)),
    }
    let mut has_shown_user = false;
    if let Some(own) = connection.peer_certificates().and_then(<[_]>::first) {
        let own = Certificate::parse(own);
        has_shown_user = own.as_ref().is_some_and(|own| own.common_name.is_some());
        check_user(proxy, own, member.trusted.identity.user())?;
    }
    app.encrypt(Session::Server(connection), proxy.membership.connector.handover).map_err(|fault| failed(&fault))?;
    Ok(has_shown_user)
}

/// etcd sees the mounted user, so an app that asks to be another must not be served: it could gain rights.
/// A certificate with no CN is no user.
fn check_user(proxy: &Proxy, own: Option<Certificate>, mounted: Option<&str>) -> Result<(), Setback> {
    let user = own.as_ref().map(|own| own.common_name.as_deref());
    if user == Some(mounted) {
        return Ok(());
    }
    let quoted = |name: Option<&str>| name.map_or("none".to_owned(), |name| format!("{name:?}"));
    let own = user.map_or("unreadable".to_owned(), quoted);
    let detail = format!("the app's CN is {own}, and the mounted one {}", quoted(mounted));
    if user != Some(None) && proxy.settings.app_identity == AppIdentity::Keep {
        return Err(Setback::refused(Refusal::OtherUser, detail));
    }
    proxy.telemetry.finding(Finding::AppIdentityReplaced, &detail);
    Ok(())
}
