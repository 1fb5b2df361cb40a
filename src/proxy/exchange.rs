//! Chooses the relay or the gateway for a connection, runs it, acts on its notices, and counts how it ended.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, OptionFuture};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::task::JoinHandle;

use super::destination::{GatewayRoute, Upstream};
use super::first_call::{Unjudged, ask_to_reconnect, turn_away};
use super::naming::Naming;
use super::recorder::{Connection, Recorder};
use super::{Proxy, translation};
use crate::capture::{app_socket, original_destination};
use crate::client::Connected;
use crate::config::{Mode, Translate};
use crate::etcd::access::Verdict;
use crate::etcd::{Api, ClientUrls};
use crate::gateway::{Dialer, Gateway, Opening, Shared};
use crate::membership::{Fence, MemberKey, Sighting, Standing};
use crate::net::{NamedAddress, reset_on_close};
use crate::pki::Trusted;
use crate::protocol::{ListId, Notice, Observer, Protocol, Side, Sides};
use crate::relay::{CloseReason, DataPath, Link, Progress, Relay};
use crate::routing::{Expected, Intent, Origin};
use crate::telemetry::activity::{Caller, Holder};
use crate::telemetry::{Cause, Finding, Handshake, Loss, MemberLabel, Refusal};
use crate::tls::{Fault, classify};

/// How long an app may go on sending after the gateway has closed its side.
const LINGER: Duration = Duration::from_secs(5);

/// How the app's connection goes on after an upstream is done with it.
pub enum Outcome {
    Close,
    /// The sidecar never answers for a member: a reset is what makes an app fail over.
    Reset,
    /// These bytes start a proxy request for another upstream.
    Divert(Vec<u8>),
}

/// One connection's state outside its data path: the member's label, fencing, and member lists that wait for URLs.
struct Exchange<'a> {
    proxy: &'a Arc<Proxy>,
    at: NamedAddress,
    trusted: Option<Arc<Trusted>>,
    listener: Option<(SocketAddr, Expected)>,
    /// For the URLs of member lists.
    scheme: &'static str,
    naming: Naming<'a>,
    fence: Option<Fence>,
    /// The owner of the app's socket, if calls are judged.
    uid: Option<u32>,
    /// Set for a connection that cannot be judged. It resolves once a policy is enforced.
    enforced: Option<BoxFuture<'a, ()>>,
    /// Set where `--translate auto` decides on the connection's JSON requests.
    dialer: Option<Box<Dialer>>,
    /// Set after the member has refused such a request. If that API is translated from now on, an HTTP/1 relay is reset,
    /// so that the app's next request reaches the gateway.
    reconsidered: Option<JoinHandle<bool>>,
    is_http1_relay: bool,
    is_grpc: bool,
    rewrites: FuturesUnordered<BoxFuture<'a, (ListId, ClientUrls)>>,
    /// The app gave no name. Cleared once the `ambiguous_address` finding has been raised.
    is_nameless: bool,
    /// Set if the connection's end must not be counted in `connections_lost_total`.
    is_explained: bool,
    /// False where requests are parsed only to be routed.
    counts_calls: bool,
}

/// How a data path ended.
struct Ending {
    reason: CloseReason,
    app_closed_first: bool,
}

pub async fn exchange(
    proxy: &Arc<Proxy>,
    app: &mut Link,
    upstream: Upstream,
    mut first_bytes: Vec<u8>,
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
        mut gateway_route,
        unjudged,
        _hello_mark,
    } = upstream;
    let (address, fences) = (connected.address, proxy.settings.fence_leaderless);
    let is_auto = proxy.settings.translates(Translate::Auto);
    let dialer = gateway_route.as_ref().filter(|_| is_auto && protocol == Protocol::Http1);
    let dialer = dialer.map(|route| Box::new(route.dialer.clone()));
    let may_use_gateway = match (protocol, &gateway_route) {
        (Protocol::Http1, Some(route)) if is_auto && !route.is_chosen => {
            Box::pin(translation::needs_gateway(proxy, app, &mut first_bytes, &route.dialer)).await
        }
        (_, route) => protocol == Protocol::Http2 || route.as_ref().is_some_and(|route| route.is_chosen),
    };
    gateway_route.take_if(|_| !may_use_gateway);
    // Drop the request of an app that has given up: it may since have written a newer value through another member.
    let starts_with_request = protocol == Protocol::Http1 || protocol == Protocol::Other && !is_http_proxy;
    if starts_with_request && !first_bytes.is_empty() && app_socket::has_left(app.socket()) {
        proxy.telemetry.refused(Refusal::AppLeft, Some(&address.to_string()));
        return Outcome::Reset;
    }
    let counts_calls = !is_http_proxy && proxy.settings.mode == Mode::L7;
    let at = NamedAddress { address, name };
    let mut exchange = Exchange {
        proxy,
        naming: Naming::new(proxy, at.clone()),
        at,
        trusted: trusted.as_ref().map(|(trusted, _)| trusted.clone()),
        listener,
        scheme: if app.is_encrypted() { "https" } else { "http" },
        fence: None,
        uid: None,
        enforced: None,
        dialer,
        reconsidered: None,
        is_http1_relay: protocol == Protocol::Http1 && gateway_route.is_none(),
        is_grpc: protocol == Protocol::Http2,
        rewrites: FuturesUnordered::new(),
        is_nameless,
        is_explained: is_http_proxy,
        counts_calls,
    };
    let label = if is_http_proxy { Some(MemberLabel::HttpProxy) } else { exchange.identify(None) };
    let has_fenced_certificate = || {
        trusted
            .as_ref()
            .is_some_and(|(trusted, _)| proxy.leader_watch.fences_certificate(trusted.chain.leaf().fingerprint))
    };
    if fences && exchange.fence.as_ref().map_or_else(has_fenced_certificate, Fence::is_fenced) {
        proxy.telemetry.refused(Refusal::Fenced, Some(&address.to_string()));
        return Outcome::Reset;
    }
    let caller = Caller::new(app.socket().peer_addr().ok().zip(original_destination(app.socket()).ok()));
    if let Some(guard) = proxy.guard.as_ref().filter(|_| !is_http_proxy) {
        // Looked up now, while the app has its socket open.
        exchange.uid = caller.uid();
        if gateway_route.is_none() {
            let member = label.as_ref().map_or_else(|| address.to_string(), |label| label.as_str().to_owned());
            if guard.judge_connection(&Holder { caller: caller.clone(), member: member.into() }) == Verdict::Denied {
                proxy.telemetry.refused(Refusal::CannotBeJudged, Some(&address.to_string()));
                return Outcome::Reset;
            }
            exchange.enforced = Some(guard.denies(|_| false).boxed());
        }
    }
    let connection = Connection {
        address,
        caller,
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

    let outcome = match gateway_route {
        Some(gateway_route) if protocol == Protocol::Http1 => {
            let leg = if let Observer::Http1(observer) = observer { observer.into_leg() } else { None };
            let opening = Opening::Http1(first_bytes, leg);
            let member = gateway_route.is_chosen.then_some(connected);
            Box::pin(exchange.gateway(app, opening, member, gateway_route, &mut recorder)).await
        }
        gateway_route => {
            exchange.relay(app, (first_bytes, observer), connected, (unjudged, gateway_route), &mut recorder).await
        }
    };
    // The connection ended before its member's name was known. Its calls are counted once it is.
    if let Some(lookup) = exchange.naming.finish().filter(|_| recorder.awaits_label()) {
        tokio::spawn(async move { recorder.label(Some(lookup.await)) });
    }
    outcome
}

impl Exchange<'_> {
    /// An HTTP/2 connection stops at its first call if routing needs its authority (`unjudged`), or if it may have to
    /// be translated or judged (`gateway_route`). That call then decides whether it moves to the gateway.
    async fn relay(
        &mut self,
        app: &mut Link,
        (first_bytes, observer): (Vec<u8>, Observer),
        mut member: Connected,
        (mut unjudged, mut gateway_route): (Option<Box<Unjudged>>, Option<Box<GatewayRoute>>),
        recorder: &mut Recorder,
    ) -> Outcome {
        let mut relay = Relay::new(Sides { app: &mut *app, member: &mut member.link }, first_bytes, observer, recorder);
        if unjudged.is_some() || gateway_route.is_some() {
            relay.hold_first_call();
        }
        let mut refusal = None;
        let ending = loop {
            let authority = match self.run(&mut relay).await {
                ControlFlow::Continue(authority) => authority,
                ControlFlow::Break(ending) => break ending,
            };
            let intent = Intent::of_authority(&authority);
            self.is_grpc = relay.first_call_api() == Some(Api::Grpc);
            if let Some(route) = &mut gateway_route {
                if unjudged.is_some() {
                    route.dialer.intent = intent.clone();
                }
                if !Box::pin(self.needs_gateway(relay.first_call_api(), &route.dialer)).await {
                    gateway_route = None;
                }
            }
            refusal = Box::pin(self.judge_first_call(unjudged.take(), &intent, &mut relay)).await.err();
            if let Some(gateway_route) = gateway_route.take().filter(|_| refusal.is_none()) {
                // A member that has had the app's SETTINGS cannot be given the sidecar's own preface.
                let is_unused = relay.member_is_unused();
                let Some(takeover) = relay.hand_over() else {
                    Box::pin(ask_to_reconnect(app)).await;
                    return Outcome::Close;
                };
                let (opening, member) = (Opening::Http2(takeover), is_unused.then_some(member));
                return Box::pin(self.gateway(app, opening, member, gateway_route, recorder)).await;
            }
            if refusal.is_none() && !relay.send_first_call() {
                refusal = Some(self.app_left());
            }
            refusal.inspect(|_| relay.abort());
        };
        let outcome = self.conclude(ending, recorder);
        if matches!(outcome, Outcome::Reset) {
            reset_on_close(member.link.socket());
        }
        if let Some(cause) = refusal {
            drop(member);
            Box::pin(turn_away(app, cause)).await;
        }
        outcome
    }

    /// For an HTTP/2 connection, by the API of its first call.
    async fn needs_gateway(&mut self, first: Option<Api>, dialer: &Dialer) -> bool {
        let Proxy { settings, json_check, .. } = &**self.proxy;
        let Some(api) = first.filter(|api| *api != Api::Grpc) else { return settings.judges_calls() };
        self.dialer = settings.translates(Translate::Auto).then(|| dialer.clone().into());
        settings.has_gateway() || json_check.needs_gateway(api, dialer).await
    }

    /// With no `member`, the same address is dialled again. No call has been sent there yet.
    async fn gateway(
        &mut self,
        app: &mut Link,
        opening: Opening,
        member: Option<Connected>,
        gateway_route: Box<GatewayRoute>,
        recorder: &mut Recorder,
    ) -> Outcome {
        let (proxy, GatewayRoute { dialer, server, .. }) = (self.proxy, *gateway_route);
        let member = match member {
            Some(connected) => (connected, server),
            None => match Box::pin(dialer.connect(Protocol::Http2)).await {
                Ok(_) if app_socket::has_left(app.socket()) => {
                    self.app_left();
                    return Outcome::Reset;
                }
                Ok((connected, server)) => {
                    // Behind a Service, this may be another member than the first.
                    self.trusted = Some(server.trusted.clone());
                    (connected, server)
                }
                Err(failure) => {
                    proxy.count_failure(self.at.address, &failure);
                    return Outcome::Reset;
                }
            },
        };
        let ending = {
            let guard = proxy.guard.clone().map(|guard| (guard, self.uid));
            let shared = Shared {
                settings: &proxy.settings,
                budget: proxy.budget.clone(),
                json_check: &proxy.json_check,
                guard,
            };
            let starting = Box::pin(Gateway::start(shared, (&mut *app, opening), member, dialer, &mut *recorder));
            // It fails only if the HTTP/2 preface cannot be written.
            let Ok(mut gateway) = starting.await else {
                proxy.count_failure(self.at.address, &classify::closed_after_handshake());
                return Outcome::Reset;
            };
            loop {
                if let ControlFlow::Break(ending) = self.run(&mut gateway).await {
                    break ending;
                }
            }
        };
        let outcome = self.conclude(ending, recorder);
        if matches!(outcome, Outcome::Close) {
            app.close(LINGER).await;
        }
        outcome
    }

    /// Runs the relay or the gateway until it ends. It also stops when it holds a first call, and returns that call's
    /// authority.
    async fn run(&mut self, path: &mut impl DataPath<Sink = Recorder>) -> ControlFlow<Ending, String> {
        loop {
            tokio::select! {
                biased;
                Some((list, urls)) = self.rewrites.next(), if !self.rewrites.is_empty() => {
                    path.rewrite(list, urls);
                    self.check_ambiguity();
                }
                Some(standing) = OptionFuture::from(self.fence.as_mut().map(Fence::next_trouble)) => {
                    let loss = match standing {
                        Standing::Fenced => Loss::Fenced,
                        // Only gRPC clients can be relied on to reconnect.
                        Standing::Unreachable if self.is_grpc && path.member_is_silent() => Loss::Timeout,
                        Standing::Unreachable | Standing::Usable => continue,
                    };
                    (self.fence, self.is_explained) = (None, true);
                    path.sink().lost(loss);
                    path.abort();
                }
                Some(()) = OptionFuture::from(self.enforced.as_mut()) => {
                    (self.enforced, self.is_explained) = (None, true);
                    self.proxy.telemetry.refused(Refusal::CannotBeJudged, Some(&self.at.address.to_string()));
                    path.abort();
                }
                Some(is_translated) = OptionFuture::from(self.reconsidered.as_mut()) => {
                    self.reconsidered = None;
                    if self.is_http1_relay && is_translated.unwrap_or(false) {
                        self.is_explained = true;
                        path.abort();
                    }
                }
                label = self.naming.next() => {
                    self.named(&label);
                    path.sink().label(Some(label));
                }
                progress = poll_fn(|cx| path.poll_run(cx)) => match progress {
                    Progress::Notice(notice) if self.counts_calls || notice == Notice::AppTlsRefused => self.act_on(notice, path),
                    Progress::Notice(_) => {}
                    Progress::FirstCall(authority) => return ControlFlow::Continue(authority),
                    Progress::Ended(reason) => {
                        return ControlFlow::Break(Ending { reason, app_closed_first: path.first_closed() == Some(Side::App) });
                    }
                },
            }
        }
    }

    /// Refuses the call if the server is not the one that it names, or if the app has left. Counts the refusal.
    async fn judge_first_call(
        &mut self,
        unjudged: Option<Box<Unjudged>>,
        intent: &Intent,
        relay: &mut Relay<'_, Recorder>,
    ) -> Result<(), Cause> {
        if let Some(unjudged) = unjudged {
            unjudged.judge(self.proxy, intent).await?;
            // Without the name, the sidecar's own call to this member cannot verify a wildcard certificate.
            let certificate = unjudged.server.certificate();
            if let ([name], None, true) = (intent.names(), &unjudged.server.sni, relay.sink().awaits_label())
                && !certificate.dns_names.contains(name)
                && certificate.is_valid_for(name)
            {
                self.at.name = Some(name.clone());
                self.naming = Naming::new(self.proxy, self.at.clone());
                relay.sink().label(self.identify(None));
            }
        }
        if app_socket::has_left(relay.app().socket()) { Err(self.app_left()) } else { Ok(()) }
    }

    fn app_left(&self) -> Cause {
        self.proxy.telemetry.refused(Refusal::AppLeft, Some(&self.at.address.to_string()));
        Refusal::AppLeft.cause()
    }

    fn act_on(&mut self, notice: Notice, path: &mut impl DataPath<Sink = Recorder>) {
        let Proxy { telemetry, membership, settings, urls, v2_check, .. } = &**self.proxy;
        let translates = |api| settings.translates(api);
        match notice {
            Notice::Identified(ids) => {
                let Some(trusted) = &self.trusted else { return };
                let server = Sighting { address: self.at.address, certificate: trusted.chain.leaf(), list: &[] };
                let responder = membership.snapshot().identify(ids, server);
                path.sink().label(self.identify(Some(responder)));
                // If two clusters share a certificate, only the ids in a reply tell them apart.
                if let Some((_, expected)) = self.listener.filter(|(_, expected)| !expected.is(responder)) {
                    telemetry.finding(Finding::ClusterMismatch, &expected.complaint(self.at.address, Some(responder)));
                    membership.ask_again(&self.at);
                    path.abort();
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
            Notice::GatewayCommonName => self.json_refused(Finding::GatewayCommonName),
            Notice::GatewayDisabled | Notice::GatewayBroken if translates(Translate::Json) => {}
            Notice::GatewayDisabled => self.json_refused(Finding::GatewayDisabled),
            Notice::GatewayBroken => self.json_refused(Finding::GatewayBroken),
            Notice::V2Disabled | Notice::V2KeyNotFound(_) if translates(Translate::V2) => {}
            Notice::V2Disabled => telemetry.finding(Finding::V2Disabled, ""),
            Notice::V2HidesData => telemetry.finding(Finding::V2HidesData, ""),
            Notice::V2KeyNotFound(key) => v2_check.consider(self.at.clone(), key),
        }
    }

    fn json_refused(&mut self, finding: Finding) {
        match &self.dialer {
            Some(dialer) => self.reconsidered = Some(translation::reconsider(self.proxy, dialer, finding)),
            None => self.proxy.telemetry.finding(finding, ""),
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

    /// Called again after each member list, since the first connection is made before any list is known.
    fn check_ambiguity(&mut self) {
        if self.is_nameless && self.proxy.membership.names_at(self.at.address).is_ambiguous() {
            self.is_nameless = false;
            self.proxy.telemetry.finding(Finding::AmbiguousAddress, &self.at.address.to_string());
        }
    }

    /// Counts the failure or the lost connection, if there was one.
    fn conclude(&self, Ending { reason, app_closed_first }: Ending, recorder: &mut Recorder) -> Outcome {
        let (proxy, identity) = (self.proxy, self.trusted.as_ref().map(|trusted| &*trusted.identity));
        let losses = (!app_closed_first && !self.is_explained).then_some(recorder);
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
                    losses?.lost(if fault.is_timeout() { Loss::Timeout } else { Loss::Reset });
                    None
                })
            }
            CloseReason::Failed(Side::App, _) | CloseReason::Aborted => None,
            CloseReason::Unreachable(failure) => Some(*failure),
            CloseReason::Malformed(problem) => {
                proxy.telemetry.finding(Finding::UnparsedTraffic, problem.0);
                None
            }
        };
        failure.inspect(|failure| proxy.count_failure(self.at.address, failure));
        outcome
    }
}
