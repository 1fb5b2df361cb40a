//! Runs a relay, acts on its notices, and counts whatever ended it.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::future::{BoxFuture, Fuse};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

use super::Proxy;
use super::destination::Upstream;
use super::naming::Naming;
use super::recorder::{Connection, Recorder};
use crate::cluster::{Connected, Expected, Origin, Target, Verified};
use crate::config::{Mode, Translate};
use crate::net::{NamedAddress, reset_on_close};
use crate::protocol::{Notice, Observer, Side, Sides};
use crate::relay::{CloseReason, Link, Progress, Relay};
use crate::telemetry::{Finding, Handshake, Loss, MemberLabel, Refusal};
use crate::tls::{Fault, Identity, classify};
use crate::translate::{self, Forwarder, Stop};

/// How the app's connection goes on after an upstream is done with it.
pub enum Outcome {
    Close,
    /// The sidecar never answers for a member: a reset is what makes an app fail over.
    Reset,
    /// These bytes start a proxy request for another upstream.
    Divert(Vec<u8>),
}

pub async fn exchange(
    proxy: &Arc<Proxy>,
    app: &mut Link,
    mut upstream: Upstream,
    first_bytes: Vec<u8>,
    observer: Observer,
) -> Outcome {
    let Upstream { protocol, is_http_proxy, listener, mut is_nameless, .. } = upstream;
    let (address, telemetry) = (upstream.connected.address, &proxy.telemetry);
    let at = NamedAddress { address, name: upstream.name.take() };
    let handshake = upstream.trusted.as_ref().map(|(trusted, duration)| Handshake {
        duration: *duration,
        identity: trusted.identity.name.clone(),
        server_expiry: trusted.expiry.clone(),
    });
    // The first connection is there before the member list is.
    let mut check_ambiguity = || {
        if is_nameless && proxy.discovery.registry.names_at(address).is_ambiguous() {
            is_nameless = false;
            telemetry.finding(Finding::AmbiguousAddress, &address.to_string());
        }
    };
    check_ambiguity();
    let counts_calls = !is_http_proxy && proxy.settings.mode == Mode::L7;
    let connection = Connection { address, protocol, handshake, counts_calls, slow_call: proxy.settings.slow_request };
    let (mut recorder, mut naming) = (Recorder::new(telemetry.clone(), connection), Naming::new(proxy, at.clone()));
    recorder.label(if is_http_proxy { Some(MemberLabel::HttpProxy) } else { naming.start(None) });

    let scheme = if app.is_encrypted() { "https" } else { "http" };
    let (mut member, mut translator, _mark) = match upstream.translated.take() {
        None => (upstream.connected.link, Fuse::terminated(), Some(upstream.connected.mark)),
        Some(verified) => {
            match translator(proxy, upstream.connected, *verified, listener.map(|(_, expected)| expected)) {
                Some((link, translator)) => (link, translator.fuse(), None),
                None => return Outcome::Reset,
            }
        }
    };
    let links = Sides { app, member: &mut member };
    let mut relay = Relay::new(links, first_bytes, observer, &mut recorder);
    let (mut rewrites, mut was_refused) = (FuturesUnordered::new(), false);
    let reason = loop {
        let notice = tokio::select! {
            biased;
            Some((list, urls)) = rewrites.next(), if !rewrites.is_empty() => {
                relay.rewrite(list, &urls);
                check_ambiguity();
                continue;
            }
            Err(stop) = &mut translator => {
                relay.member_failed(Fault::Io(match stop {
                    Stop::Lost(kind) => kind.into(),
                    Stop::Unreachable(failure) => {
                        was_refused = true;
                        telemetry.failure(&proxy.discovery.registry.label_at(address), &address.to_string(), &failure);
                        ErrorKind::ConnectionRefused.into()
                    }
                }));
                continue;
            }
            label = naming.next() => {
                relay.sink.label(Some(label));
                check_ambiguity();
                continue;
            }
            progress = relay.run() => match progress {
                Progress::Notice(notice) if counts_calls || notice == Notice::AppTlsRefused => notice,
                Progress::Notice(_) => continue,
                Progress::Ended(reason) => break Some(reason),
            },
        };
        match notice {
            Notice::Identified(responder) => {
                relay.sink.label(naming.start(Some(responder)));
                // Two servers with one certificate can be told apart only now.
                if let Some((_, expected)) = listener.filter(|(_, expected)| !expected.is(responder)) {
                    telemetry.finding(Finding::ClusterMismatch, &expected.complaint(address, Some(responder)));
                    proxy.discovery.ask_again(&at);
                    break None;
                }
            }
            Notice::MemberList(id, list) => {
                let origin = Origin {
                    at: at.clone(),
                    responder: naming.responder,
                    listener: listener.map(|(at, _)| at),
                    scheme,
                };
                rewrites.push(proxy.urls.choose(list, origin).map(move |urls| (id, urls)).boxed());
            }
            Notice::ListUnchanged(problem) => telemetry.finding(Finding::MemberListUnchanged, problem.0),
            Notice::Unparsed(problem) => telemetry.finding(Finding::UnparsedTraffic, problem.0),
            Notice::AppTlsRefused => {
                was_refused = true;
                telemetry.finding(Finding::AppTlsRefused, "");
            }
            Notice::GatewayCommonName => telemetry.finding(Finding::GatewayCommonName, ""),
            Notice::V2Disabled | Notice::V2KeyNotFound(_) if proxy.settings.translate.contains(&Translate::V2) => {}
            Notice::V2Disabled => telemetry.finding(Finding::V2Disabled, ""),
            Notice::V2KeyNotFound(key) => proxy.v2_check.consider(at.clone(), key),
        }
    };

    let is_loss = relay.first_closed() != Some(Side::App) && !is_http_proxy && !was_refused;
    let identity = upstream.trusted.as_ref().map(|(trusted, _)| &*trusted.identity);
    let outcome = reason
        .map_or(Outcome::Reset, |reason| conclude(proxy, reason, address, identity, is_loss.then_some(&mut recorder)));
    if matches!(outcome, Outcome::Reset) {
        reset_on_close(member.socket());
    }
    // The calls of a short connection are counted when its name comes.
    if let Some(lookup) = naming.into_lookup().filter(|_| recorder.awaits_label()) {
        tokio::spawn(async move { recorder.label(Some(lookup.await)) });
    }
    outcome
}

/// The link that the relay takes for the member's, and what serves it. `None` for a failure, which has been counted.
fn translator(
    proxy: &Proxy,
    connected: Connected,
    (target, verified): (Target, Verified),
    expected: Option<Expected>,
) -> Option<(Link, BoxFuture<'_, Result<(), Stop>>)> {
    let (link, app) = connected
        .link
        .through_translator()
        .inspect_err(|_| proxy.telemetry.refused(Refusal::FileDescriptors, None))
        .ok()?;
    let forwarder = Forwarder::new(proxy.discovery.clone(), target, expected);
    let serving =
        translate::serve(app, &proxy.settings.translate, &proxy.discovery.connector, (connected, verified), forwarder);
    Some((link, serving.boxed()))
}

/// `losses` is given unless the app had left already.
fn conclude(
    proxy: &Proxy,
    reason: CloseReason,
    address: SocketAddr,
    identity: Option<&Identity>,
    losses: Option<&mut Recorder>,
) -> Outcome {
    let failure = match reason {
        CloseReason::Closed => return Outcome::Close,
        CloseReason::Diverted(bytes) => return Outcome::Divert(bytes),
        CloseReason::ClosedAfterHandshake => Some(classify::closed_after_handshake()),
        CloseReason::Failed(Side::Member, fault) => {
            identity.and_then(|identity| classify::after_handshake(&fault, identity)).or_else(|| {
                losses?.lost(loss(&fault));
                None
            })
        }
        CloseReason::Failed(Side::App, _) => None,
        CloseReason::Malformed(problem) => {
            proxy.telemetry.finding(Finding::UnparsedTraffic, problem.0);
            None
        }
    };
    if let Some(failure) = failure {
        proxy.telemetry.failure(&proxy.discovery.registry.label_at(address), &address.to_string(), &failure);
    }
    Outcome::Reset
}

fn loss(fault: &Fault) -> Loss {
    match fault {
        // After an ICMP error, the kernel gives that for its timeout.
        Fault::Io(error)
            if matches!(
                error.kind(),
                ErrorKind::TimedOut | ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable
            ) =>
        {
            Loss::Timeout
        }
        _ => Loss::Reset,
    }
}
