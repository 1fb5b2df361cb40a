//! Ends an app's TLS. The app is answered only once the member has been verified.

use std::time::{Duration, Instant};

use rustls::{AlertDescription as Alert, Error};
use tokio::time;

use super::Proxy;
use super::destination::{Route, Upstream};
use super::first_bytes::read_until;
use crate::client::Verified;
use crate::config::AppIdentity;
use crate::pki::Certificate;
use crate::protocol::{Protocol, hello_random};
use crate::relay::Link;
use crate::telemetry::{Failure, Finding, Refusal, TlsReason};
use crate::tls::{AppServer, ClientHello, Fault, Session, handshake};

/// The time that a ClientHello may take from its first byte to its last. It is short, since the app is local.
const HELLO_TIMEOUT: Duration = Duration::from_secs(2);

/// Leaves `app` encrypted. `None` for a failure, which has been counted.
pub async fn terminate(
    proxy: &Proxy,
    server: &AppServer,
    app: &mut Link,
    route: Route<'_>,
    mut bytes: Vec<u8>,
) -> Option<Upstream> {
    let hello = read_until(proxy, app, &mut bytes, HELLO_TIMEOUT, ClientHello::parse).await;
    let hello = hello.unwrap_or(Err("it is cut short"));
    let hello = hello.inspect_err(|problem| proxy.telemetry.refused(Refusal::BadClientHello, Some(problem))).ok()?;
    route.refuse_loop(hello_random(&bytes))?;
    hello.prepare(&mut bytes);
    let offered = |protocol: Protocol| protocol.alpn().into_iter().find(|own| hello.alpn.contains(own));
    // Like etcd, the sidecar prefers HTTP/2, since an app that offers both may be a gRPC client.
    let http1 = offered(Protocol::Http1).filter(|_| offered(Protocol::Http2).is_none());
    let takes_http1 = http1.is_some() || hello.alpn.is_empty();
    let (upstream, mut member) = route.secure(hello.server_name.as_deref(), &hello.alpn, takes_http1).await?;
    if upstream.gateway_route.as_ref().is_some_and(|route| route.is_chosen) {
        member.alpn = http1;
    }
    if let Err(failure) = answer(proxy, server, app, bytes, &hello, &upstream, member).await {
        proxy.count_failure(upstream.connected.address, &failure?);
        return None;
    }
    Some(upstream)
}

/// `Err(None)` is a failure that is not worth counting.
async fn answer(
    proxy: &Proxy,
    server: &AppServer,
    app: &mut Link,
    bytes: Vec<u8>,
    hello: &ClientHello,
    upstream: &Upstream,
    member: Verified,
) -> Result<(), Option<Failure>> {
    let failed = |problem: &dyn ToString| Some(Failure::tls(TlsReason::AppHandshakeFailed, problem.to_string()));
    let dialled = upstream.listener.map_or(upstream.connected.address, |(listener, _)| listener).ip();
    let (mut connection, shown) = server
        .connection(hello, member.certificate(), dialled, member.alpn.clone())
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
            return Err(Some(Failure::tls(TlsReason::AppNameMismatch, detail)));
        }
        (
            Err(Fault::Tls(Error::AlertReceived(Alert::UnknownCA | Alert::BadCertificate | Alert::CertificateUnknown))),
            _,
        ) => {
            let file = proxy.settings.app_ca_path().unwrap_or_default();
            return Err(Some(Failure::tls(TlsReason::AppDistrustsCa, format!("it must trust {}", file.display()))));
        }
        // A client with several endpoints drops its spare connections, whatever their state.
        (Err(Fault::Io(_)), _) if proxy.last_app_handshake.lock().is_some_and(|at| at.elapsed() < timeout) => {
            return Err(None);
        }
        (Err(Fault::Io(_)), _) => return Err(failed(&"it closed the connection, with no alert")),
        (Err(fault), _) => return Err(failed(&fault)),
    }
    if let Some(own) = connection.peer_certificates().and_then(<[_]>::first) {
        check_user(proxy, Certificate::parse(own), member.trusted.identity.user()).ok_or(None)?;
    }
    app.encrypt(Session::Server(connection), proxy.membership.connector.handover).map_err(|fault| failed(&fault))
}

/// etcd sees the mounted user, so an app that asks to be another must not be served: it could gain rights.
/// A certificate with no CN is no user. `None` for a refusal, which has been counted.
fn check_user(proxy: &Proxy, own: Option<Certificate>, mounted: Option<&str>) -> Option<()> {
    let user = own.as_ref().map(|own| own.common_name.as_deref());
    if user == Some(mounted) {
        return Some(());
    }
    let quoted = |name: Option<&str>| name.map_or("none".to_owned(), |name| format!("{name:?}"));
    let own = user.map_or("unreadable".to_owned(), quoted);
    let detail = format!("the app's CN is {own}, and the mounted one {}", quoted(mounted));
    if user != Some(None) && proxy.settings.app_identity == AppIdentity::Keep {
        proxy.telemetry.refused(Refusal::OtherUser, Some(&detail));
        return None;
    }
    proxy.telemetry.finding(Finding::AppIdentityReplaced, &detail);
    Some(())
}
