//! Ends an app's TLS. The app is answered only once the member has been verified.

use std::time::Duration;

use rustls::{AlertDescription as Alert, Error};
use tokio::time;

use super::Proxy;
use super::destination::{Route, Upstream};
use super::first_bytes::read_until;
use crate::cluster::Verified;
use crate::protocol::{Protocol, hello_random};
use crate::relay::Link;
use crate::telemetry::{Failure, Finding, Refusal, TlsReason};
use crate::tls::{self, AppServer, Certificate, ClientHello, Fault, Session, attach_kernel_tls, handshake};

/// From a hello's first byte to its last. It crosses no network.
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
    // gRPC clients never offer HTTP/1.
    let http1 = Protocol::Http1.alpn().into_iter().find(|http1| hello.alpn.contains(http1));
    let takes_http1 = http1.is_some() || hello.alpn.is_empty();
    let (upstream, mut member) = route.secure(hello.server_name.as_deref(), &hello.alpn, takes_http1).await?;
    if upstream.translated.is_some() {
        member.alpn = http1;
    }
    if let Err(failure) = answer(proxy, server, app, bytes, &hello, &upstream, member).await {
        let address = upstream.connected.address;
        proxy.telemetry.failure(&proxy.discovery.registry.label_at(address), &address.to_string(), &failure);
        return None;
    }
    Some(upstream)
}

async fn answer(
    proxy: &Proxy,
    server: &AppServer,
    app: &mut Link,
    bytes: Vec<u8>,
    hello: &ClientHello,
    upstream: &Upstream,
    member: Verified,
) -> Result<(), Failure> {
    let failed = |problem: &dyn ToString| Failure::tls(TlsReason::AppHandshakeFailed, problem.to_string());
    let dialled = upstream.listener.map_or(upstream.connected.address, |(listener, _)| listener).ip();
    let (mut connection, shown) =
        server.connection(&member.certificate, dialled, member.alpn).map_err(|error| failed(&error))?;
    let in_kernel = proxy.telemetry.ktls_enabled() && attach_kernel_tls(app.socket()).is_ok();
    let timeout = proxy.settings.connect_timeout;
    let handshake = time::timeout(timeout, handshake::complete(app.socket_mut(), &mut connection, bytes, |_| {})).await;
    let wrong_name =
        hello.server_name.as_ref().filter(|name| !shown.cert.iter().any(|leaf| tls::is_valid_for(leaf, name)));
    match (handshake.map_err(|_| failed(&format!("not finished in {timeout:?}")))?, wrong_name) {
        (Ok(()), _) => {}
        // Go sends one alert for a wrong name and for an unknown CA.
        (Err(_), Some(name)) => {
            let detail = format!("it asked for {name}; the member has {}", member.certificate.names().join(", "));
            return Err(Failure::tls(TlsReason::AppNameMismatch, detail));
        }
        (
            Err(Fault::Tls(Error::AlertReceived(Alert::UnknownCA | Alert::BadCertificate | Alert::CertificateUnknown))),
            _,
        ) => {
            let file = proxy.settings.app_ca_path().unwrap_or_default();
            return Err(Failure::tls(TlsReason::AppDistrustsCa, format!("it must trust {}", file.display())));
        }
        (Err(Fault::Io(_)), _) => return Err(failed(&"it closed the connection, with no alert")),
        (Err(fault), _) => return Err(failed(&fault)),
    }
    if let Some(own) = connection.peer_certificates().and_then(|chain| Certificate::parse(chain.first()?)) {
        note_replaced_identity(proxy, &own);
    }
    app.encrypt(Session::Server(connection), in_kernel).map_err(|fault| failed(&fault))
}

fn note_replaced_identity(proxy: &Proxy, own: &Certificate) {
    let mounted = &proxy.discovery.connector.identity().pair.leaf;
    if own.common_name != mounted.common_name {
        let name = |certificate: &Certificate| {
            certificate.common_name.as_ref().map_or("none".to_owned(), |name| format!("{name:?}"))
        };
        let detail = format!("the app's CN is {}, and the mounted one {}", name(own), name(mounted));
        proxy.telemetry.finding(Finding::AppIdentityReplaced, &detail);
    }
}
