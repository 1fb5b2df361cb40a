//! Runs a relay, acts on its notices, and counts whatever ended it.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::future::{BoxFuture, Fuse, OptionFuture};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

use super::destination::Upstream;
use super::first_call::{Unjudged, turn_away};
use super::naming::Naming;
use super::recorder::{Connection, Recorder};
use super::{Proxy, app_socket};
use crate::capture::original_destination;
use crate::client::{Connected, Target, Verified};
use crate::cluster::{Fence, MemberKey, Sighting};
use crate::config::{Mode, Translate};
use crate::etcd::ClientUrls;
use crate::gateway::{self, Forwarder, Stop};
use crate::net::{NamedAddress, reset_on_close};
use crate::pki::{Identity, Trusted};
use crate::protocol::{ListId, Notice, Observer, Protocol, Side, Sides};
use crate::relay::{CloseReason, Link, Progress, Relay};
use crate::routing::{Expected, Intent, Origin};
use crate::telemetry::activity::Caller;
use crate::telemetry::{Cause, Finding, Handshake, Loss, MemberLabel, Refusal};
use crate::tls::{Fault, classify};

/// How the app's connection goes on after an upstream is done with it.
pub enum Outcome {
    Close,
    /// The sidecar never answers for a member: a reset is what makes an app fail over.
    Reset,
    /// These bytes start a proxy request for another upstream.
    Divert(Vec<u8>),
}

/// What goes on beside one relay.
struct Exchange<'a> {
    proxy: &'a Arc<Proxy>,
    at: NamedAddress,
    trusted: Option<Arc<Trusted>>,
    listener: Option<(SocketAddr, Expected)>,
    /// For the URLs of member lists.
    scheme: &'static str,
    naming: Naming<'a>,
    fence: Option<Fence>,
    rewrites: FuturesUnordered<BoxFuture<'a, (ListId, ClientUrls)>>,
    /// Until `ambiguous_address` has been raised.
    is_nameless: bool,
    /// Set if the connection's end is no loss, or has been counted as something else.
    is_explained: bool,
}

pub async fn exchange(
    proxy: &Arc<Proxy>,
    app: &mut Link,
    upstream: Upstream,
    first_bytes: Vec<u8>,
    observer: Observer,
) -> Outcome {
    let Upstream {
        connected,
        protocol,
        is_http_proxy,
        listener,
        name,
        is_nameless,
        trusted,
        translated,
        mut unjudged,
        _hello_mark,
    } = upstream;
    let (address, fences) = (connected.address, proxy.settings.fence_leaderless);
    // With its own TLS, the app would have sent nothing until now. It may have written a newer value elsewhere
    // since it gave up. An app whose TLS is ended here has indeed sent nothing.
    let starts_with_request = protocol == Protocol::Http1 || protocol == Protocol::Other && !is_http_proxy;
    if starts_with_request && !app.is_encrypted() && app_socket::has_left(app.socket()) {
        proxy.telemetry.refused(Refusal::AppLeft, Some(&address.to_string()));
        return Outcome::Reset;
    }
    let at = NamedAddress { address, name };
    let mut exchange = Exchange {
        proxy,
        naming: Naming::new(proxy, at.clone()),
        at,
        trusted: trusted.as_ref().map(|(trusted, _)| trusted.clone()),
        listener,
        scheme: if app.is_encrypted() { "https" } else { "http" },
        fence: None,
        rewrites: FuturesUnordered::new(),
        is_nameless,
        is_explained: is_http_proxy,
    };
    let label = if is_http_proxy { Some(MemberLabel::HttpProxy) } else { exchange.identify(None) };
    let has_fenced_certificate = || {
        trusted
            .as_ref()
            .is_some_and(|(trusted, _)| proxy.leadership.fences_certificate(trusted.chain.leaf().fingerprint))
    };
    if fences && exchange.fence.as_ref().map_or_else(has_fenced_certificate, Fence::is_closed) {
        proxy.telemetry.refused(Refusal::Fenced, Some(&address.to_string()));
        return Outcome::Reset;
    }
    let counts_calls = !is_http_proxy && proxy.settings.mode == Mode::L7;
    let connection = Connection {
        address,
        caller: Caller::new(app.socket().peer_addr().ok().zip(original_destination(app.socket()).ok())),
        protocol,
        handshake: trusted.as_ref().map(|(trusted, duration)| Handshake {
            duration: *duration,
            identity: trusted.identity.name.clone(),
            server_expiry: trusted.expiry.clone(),
        }),
        counts_calls,
        slow_call: proxy.settings.slow_request,
    };
    let mut recorder = Recorder::new(proxy.telemetry.clone(), connection);
    recorder.label(label);

    let (mut member, mut translator, _mark) = match translated {
        None => (connected.link, Fuse::terminated(), Some(connected.mark)),
        Some(verified) => match translator(proxy, connected, *verified) {
            Some((link, translator)) => (link, translator.fuse(), None),
            None => return Outcome::Reset,
        },
    };
    let mut relay = Relay::new(Sides { app, member: &mut member }, first_bytes, observer, &mut recorder);
    if unjudged.is_some() {
        relay.hold_first_call();
    }
    let mut refusal = None;
    let reason = loop {
        let fence = exchange.fence.as_mut().filter(|_| fences);
        tokio::select! {
            biased;
            Some((list, urls)) = exchange.rewrites.next(), if !exchange.rewrites.is_empty() => {
                relay.rewrite(list, &urls);
                exchange.check_ambiguity();
            }
            Some(()) = OptionFuture::from(fence.map(Fence::closed)) => {
                (exchange.fence, exchange.is_explained) = (None, true);
                relay.sink.lost(Loss::Fenced);
                relay.abort();
            }
            Err(stop) = &mut translator => relay.member_failed(exchange.fault_of(stop)),
            label = exchange.naming.next() => {
                exchange.named(&label);
                relay.sink.label(Some(label));
            }
            progress = relay.run() => match progress {
                Progress::Notice(notice) if counts_calls || notice == Notice::AppTlsRefused => exchange.act_on(notice, &mut relay),
                Progress::Notice(_) => {}
                Progress::FirstCall(authority) => {
                    refusal = Box::pin(exchange.judge_first_call(unjudged.take(), authority, &mut relay)).await.err();
                    refusal.inspect(|_| relay.abort());
                }
                Progress::Ended(reason) => break reason,
            },
        }
    };

    let is_loss = relay.first_closed() != Some(Side::App) && !exchange.is_explained;
    let identity = trusted.as_ref().map(|(trusted, _)| &*trusted.identity);
    let outcome = conclude(proxy, reason, address, identity, is_loss.then_some(&mut recorder));
    if matches!(outcome, Outcome::Reset) {
        reset_on_close(member.socket());
    }
    if let Some(cause) = refusal {
        drop(member);
        Box::pin(turn_away(app, cause)).await;
    }
    // The calls of a short connection are counted when its name comes.
    if let Some(lookup) = exchange.naming.into_lookup().filter(|_| recorder.awaits_label()) {
        tokio::spawn(async move { recorder.label(Some(lookup.await)) });
    }
    outcome
}

impl Exchange<'_> {
    /// Sends the call on, unless the server is not the one that it is for, or the app has given it up meanwhile.
    /// A refusal has been counted.
    async fn judge_first_call(
        &mut self,
        unjudged: Option<Box<Unjudged>>,
        authority: String,
        relay: &mut Relay<'_, Recorder>,
    ) -> Result<(), Cause> {
        let intent = Intent::of_authority(&authority);
        if let Some(unjudged) = unjudged {
            unjudged.judge(self.proxy, &intent).await?;
            // Without the name, the sidecar's own call to this member cannot verify a wildcard certificate.
            let certificate = unjudged.server.certificate();
            if let ([name], None, true) = (intent.names(), &unjudged.server.sni, relay.sink.awaits_label())
                && !certificate.dns_names.contains(name)
                && certificate.is_valid_for(name)
            {
                self.at.name = Some(name.clone());
                self.naming = Naming::new(self.proxy, self.at.clone());
                relay.sink.label(self.identify(None));
            }
        }
        if app_socket::has_left(relay.app().socket()) || !relay.send_first_call() {
            self.proxy.telemetry.refused(Refusal::AppLeft, Some(&self.at.address.to_string()));
            return Err(Refusal::AppLeft.cause());
        }
        Ok(())
    }

    fn act_on(&mut self, notice: Notice, relay: &mut Relay<'_, Recorder>) {
        let Proxy { telemetry, discovery, settings, urls, v2_check, .. } = &**self.proxy;
        let translates = |api| settings.translate.contains(&api);
        match notice {
            Notice::Identified(ids) => {
                let Some(trusted) = &self.trusted else { return };
                let server = Sighting { address: self.at.address, certificate: trusted.chain.leaf(), list: &[] };
                let responder = discovery.registry.identify(ids, &server);
                relay.sink.label(self.identify(Some(responder)));
                // Two servers with one certificate can be told apart only now.
                if let Some((_, expected)) = self.listener.filter(|(_, expected)| !expected.is(responder)) {
                    telemetry.finding(Finding::ClusterMismatch, &expected.complaint(self.at.address, Some(responder)));
                    discovery.ask_again(&self.at);
                    relay.abort();
                }
            }
            Notice::MemberList(id, list) => {
                let listener = self.listener.map(|(address, _)| address);
                let origin =
                    Origin { at: self.at.clone(), responder: self.naming.responder, listener, scheme: self.scheme };
                self.rewrites.push(urls.choose(list, origin).map(move |urls| (id, urls)).boxed());
            }
            Notice::ListUnchanged(problem) => telemetry.finding(Finding::MemberListUnchanged, problem.0),
            Notice::Unparsed(problem) => telemetry.finding(Finding::UnparsedTraffic, problem.0),
            Notice::AppTlsRefused => {
                self.is_explained = true;
                telemetry.finding(Finding::AppTlsRefused, "");
            }
            Notice::GrpcOnlyPort => {
                self.is_explained = true;
                telemetry.finding(Finding::GrpcOnlyPort, &self.at.address.to_string());
            }
            Notice::GatewayCommonName => telemetry.finding(Finding::GatewayCommonName, ""),
            Notice::GatewayDisabled | Notice::GatewayBroken if translates(Translate::Json) => {}
            Notice::GatewayDisabled => telemetry.finding(Finding::GatewayDisabled, ""),
            Notice::GatewayBroken => telemetry.finding(Finding::GatewayBroken, ""),
            Notice::V2Disabled | Notice::V2KeyNotFound(_) if translates(Translate::V2) => {}
            Notice::V2Disabled => telemetry.finding(Finding::V2Disabled, ""),
            Notice::V2KeyNotFound(key) => v2_check.consider(self.at.clone(), key),
        }
    }

    /// The label, if it is known at once.
    fn identify(&mut self, responder: Option<MemberKey>) -> Option<MemberLabel> {
        self.fence = None;
        self.naming.start(responder).inspect(|label| self.named(label))
    }

    fn named(&mut self, label: &MemberLabel) {
        self.fence = self.naming.follow(label);
        self.check_ambiguity();
    }

    /// More than once, since the first connection is there before the member list is.
    fn check_ambiguity(&mut self) {
        if self.is_nameless && self.proxy.discovery.registry.names_at(self.at.address).is_ambiguous() {
            self.is_nameless = false;
            self.proxy.telemetry.finding(Finding::AmbiguousAddress, &self.at.address.to_string());
        }
    }

    fn fault_of(&mut self, stop: Stop) -> Fault {
        let kind = match stop {
            Stop::Lost(kind) => kind,
            Stop::Unreachable(failure) => {
                self.is_explained = true;
                self.proxy.count_failure(self.at.address, &failure);
                ErrorKind::ConnectionRefused
            }
        };
        Fault::Io(kind.into())
    }
}

/// The link that the relay takes for the member's, and what serves it. `None` for a failure, which has been counted.
fn translator(
    proxy: &Proxy,
    connected: Connected,
    (intent, target, verified): (Intent, Target, Verified),
) -> Option<(Link, BoxFuture<'_, Result<(), Stop>>)> {
    let (link, app) = connected
        .link
        .through_translator()
        .inspect_err(|_| proxy.telemetry.refused(Refusal::FileDescriptors, None))
        .ok()?;
    let forwarder = Forwarder::new(proxy.discovery.connector.clone(), proxy.router.clone(), intent, target);
    let serving =
        gateway::serve(app, &proxy.settings.translate, &proxy.discovery.connector, (connected, verified), forwarder);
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
    // A reset could discard the last reply.
    let outcome = if matches!(reason, CloseReason::KeyNearLimit) { Outcome::Close } else { Outcome::Reset };
    let failure = match reason {
        CloseReason::Closed => return Outcome::Close,
        CloseReason::Diverted(bytes) => return Outcome::Divert(bytes),
        CloseReason::ClosedAfterHandshake => Some(classify::closed_after_handshake()),
        CloseReason::KeyNearLimit | CloseReason::KeyExhausted => {
            identity.and_then(|identity| classify::after_handshake(&Fault::KeyUsageLimit, identity))
        }
        CloseReason::Failed(Side::Member, fault) => {
            identity.and_then(|identity| classify::after_handshake(&fault, identity)).or_else(|| {
                losses?.lost(loss(&fault));
                None
            })
        }
        CloseReason::Failed(Side::App, _) | CloseReason::Aborted => None,
        CloseReason::Malformed(problem) => {
            proxy.telemetry.finding(Finding::UnparsedTraffic, problem.0);
            None
        }
    };
    failure.inspect(|failure| proxy.count_failure(address, failure));
    outcome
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
