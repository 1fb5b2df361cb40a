//! Runs a relay or a gateway, and looks after all that happens around it: the member's name and health, member lists
//! that wait for their URLs, and the reasons to end the connection from outside.

mod ending;
mod notices;
mod rotation;
mod stalls;
mod steering;

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::{BoxFuture, OptionFuture};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

use super::Proxy;
use super::naming::Naming;
use super::plan::{Plan, Scrutiny};
use super::recorder::{Connection, Recorder};
use super::setback::Setback;
use super::upstream::{Peer, Upstream};
use crate::capture::original_destination;
use crate::client::Verified;
use crate::config::{Mode, Steer, Translate};
use crate::etcd::access::Verdict;
use crate::etcd::{Api, ClientUrls};
use crate::gateway::Dialer;
use crate::guard::{AppJudge, GateScheduler};
use crate::membership::{self, MemberKey, Verdicts};
use crate::net::NamedAddress;
use crate::pki::Trusted;
use crate::protocol::{ListId, Notice, Protocol, Side};
use crate::relay::{DataPath, Link, Progress, Relay};
use crate::routing::{Expected, Intent, OpenMark};
use crate::telemetry::activity::{Caller, Holder};
use crate::telemetry::{Finding, Handshake, Loss, MemberLabel, OldIdentity, Refusal, Sickness};
use ending::Ending;
use stalls::Stalls;
use steering::{Search, Steerable};

pub struct Supervisor<'a> {
    pub proxy: &'a Arc<Proxy>,
    /// Tells the router that a captured gRPC connection is still open.
    pub open_mark: Option<OpenMark>,
    at: NamedAddress,
    /// Unless the sidecar adds no TLS.
    trusted: Option<Arc<Trusted>>,
    listener: Option<(SocketAddr, Expected)>,
    /// For the URLs of member lists.
    scheme: &'static str,
    caller: Arc<Caller>,
    /// Set with a policy or an access log.
    judge: Option<Arc<AppJudge>>,
    traffic: Traffic,
    naming: Naming<'a>,
    /// Set once it is known which member this is.
    verdicts: Option<Verdicts>,
    /// Set with `--steer on`, if calls are followed.
    stalls: Option<Stalls>,
    steerable: Option<Box<Steerable>>,
    app_insists_on_user: bool,
    old_identity: Option<OldIdentity>,
    rewrites: FuturesUnordered<BoxFuture<'a, (ListId, ClientUrls)>>,
    /// Each of these may come to a reason to end the connection, or to send its client elsewhere.
    interruptions: FuturesUnordered<BoxFuture<'a, Option<Interruption>>>,
    /// The app gave no name. Cleared once the `ambiguous_address` finding has been raised.
    is_nameless: bool,
    /// Set if the connection's end must not be counted in `connections_lost_total`.
    is_explained: bool,
}

/// What a connection carries, as far as that changes how it is supervised.
enum Traffic {
    /// Its requests are not parsed, or only so that they can be routed.
    Uncounted,
    /// Its client reconnects by itself.
    Grpc,
    /// With `--translate auto`, the member is asked again if it refuses a JSON call.
    Http { dialer: Option<Box<Dialer>>, is_http1_relay: bool },
}

enum Interruption {
    /// A policy is enforced now, and this connection's calls cannot be judged.
    PolicyEnforced,
    /// The member's JSON calls are translated from now on, so the app's next one must reach the gateway.
    NeedsGateway,
    Stopping,
    Searched(Box<Search>),
    /// The connection was steered a while ago.
    WatchesOverdue,
    /// The identity has another etcd user now than this connection has.
    UserChanged,
    GraceOver,
}

enum Step {
    Progress(Progress),
    /// A call has waited this long.
    Stall(Duration),
}

/// Why a data path has returned.
pub enum Pause {
    /// The relay holds the app's first call, which has this authority.
    FirstCall(String),
    Ended(Ending),
}

impl<'a> Supervisor<'a> {
    pub fn start(
        proxy: &'a Arc<Proxy>,
        app: &Link,
        upstream: &Upstream,
        plan: Plan,
    ) -> Result<(Self, Recorder), Setback> {
        let mut supervisor = Self::new(proxy, app, upstream);
        let address = upstream.connected.address;
        let label = match upstream.peer {
            Peer::HttpProxy => Some(MemberLabel::HttpProxy),
            Peer::Member(_) | Peer::PassedThrough(_) => supervisor.identify(None),
        };
        if supervisor.is_fenced() {
            return Err(Setback::refused(Refusal::Fenced, address));
        }
        if plan == Plan::Refuse {
            supervisor.judge_connection();
            return Err(Setback::refused(Refusal::CannotBeJudged, address));
        }
        if let Some(trusted) = &supervisor.trusted {
            supervisor.watch_user(trusted.identity.clone());
        }
        let handshake = upstream.peer.member().map(|member| Handshake {
            duration: member.server.handshake_duration,
            identity: member.server.trusted.identity.name.clone(),
            server_expiry: member.server.trusted.expiry.clone(),
        });
        let connection = Connection {
            address,
            caller: supervisor.caller.clone(),
            protocol: upstream.protocol,
            handshake,
            counts_calls: !matches!(supervisor.traffic, Traffic::Uncounted),
            slow_call: proxy.settings.slow_request,
        };
        let mut recorder = Recorder::new(proxy.telemetry.clone(), connection);
        recorder.label(label);
        Ok((supervisor, recorder))
    }

    /// Sets a relay up for the policy and the access log.
    pub fn follow_plan(&mut self, plan: Plan, relay: &mut Relay<'_, Recorder>) {
        let (Plan::Relay(scrutiny), Some(judge)) = (plan, self.judge.clone()) else { return };
        match scrutiny {
            Scrutiny::None => {}
            Scrutiny::Gate => relay.judge_calls(Box::new(GateScheduler::new(judge))),
            Scrutiny::Log => relay.log_calls(Verdict::Allowed),
            Scrutiny::Unjudged => {
                relay.log_calls(self.judge_connection());
                let enforced = async move {
                    judge.guard.denies(|_| false).await;
                    Some(Interruption::PolicyEnforced)
                };
                self.interruptions.push(enforced.boxed());
            }
        }
    }

    /// An HTTP/2 connection's first call has said whom the app meant, and the server has been accepted.
    pub fn note_name(&mut self, intent: &Intent, server: &Verified, recorder: &mut Recorder) {
        self.is_nameless = *intent == Intent::Address;
        let [name] = intent.names() else { return };
        // Without the name, the sidecar's own call to this member cannot verify a wildcard certificate.
        let certificate = server.certificate();
        let is_wildcard = certificate.is_valid_for(name) && !certificate.dns_names.contains(name);
        if is_wildcard && server.sni.is_none() && recorder.awaits_label() {
            self.at.name = Some(name.clone());
            self.naming = Naming::new(self.proxy, self.at.clone());
            recorder.label(self.identify(None));
        }
    }

    /// For an HTTP/2 connection, at its first call.
    pub fn note_api(&mut self, api: Api, dialer: &Dialer) {
        self.check_ambiguity();
        if let Some(judge) = &self.judge
            && judge.guard.has_policy()
        {
            judge.set_opener(dialer.opener());
        }
        if api != Api::Grpc && matches!(self.traffic, Traffic::Grpc) {
            self.traffic = Traffic::http(self.proxy, dialer, false);
        }
    }

    /// Behind a Service, the gateway's server may be another member than the first. Returns the connection's judge.
    pub fn move_to_gateway(&mut self, server: &Verified) -> Option<Arc<AppJudge>> {
        self.trusted = Some(server.trusted.clone());
        if let Traffic::Http { is_http1_relay, .. } = &mut self.traffic {
            *is_http1_relay = false;
        }
        self.judge.clone()
    }

    pub async fn run_to_end(&mut self, path: &mut impl DataPath<Sink = Recorder>) -> Ending {
        loop {
            if let Pause::Ended(ending) = self.run(path).await {
                return ending;
            }
        }
    }

    pub async fn run(&mut self, path: &mut impl DataPath<Sink = Recorder>) -> Pause {
        loop {
            tokio::select! {
                biased;
                Some((list, urls)) = self.rewrites.next(), if !self.rewrites.is_empty() => {
                    path.rewrite(list, urls);
                    self.check_ambiguity();
                }
                Some(verdict) = OptionFuture::from(self.verdicts.as_mut().map(Verdicts::next_trouble)) => {
                    self.on_trouble(verdict, path);
                }
                Some(interruption) = self.interruptions.next(), if !self.interruptions.is_empty() => {
                    if let Some(interruption) = interruption {
                        self.interrupt(interruption, path);
                    }
                }
                label = self.naming.next() => {
                    self.named(&label);
                    path.sink().label(Some(label));
                    self.join_clients(path.sink());
                }
                step = poll_fn(|cx| poll_step(cx, path, &mut self.stalls)) => match step {
                    Step::Stall(wait) => self.on_stall(wait, path),
                    Step::Progress(Progress::Notice(notice)) => {
                        if notice == Notice::AppTlsRefused || !matches!(self.traffic, Traffic::Uncounted) {
                            self.act_on(notice, path);
                        }
                    }
                    Step::Progress(Progress::FirstCall(authority)) => return Pause::FirstCall(authority),
                    Step::Progress(Progress::Ended(reason)) => {
                        if self.stalls.is_some() && path.sink().signs.call_has_timed_out {
                            self.suspect();
                        }
                        let app_closed_first = path.first_closed() == Some(Side::App);
                        return Pause::Ended(Ending { reason, app_closed_first });
                    }
                },
            }
        }
    }

    /// If the connection has ended before its member's name was known, its calls are counted once it is.
    pub fn finish(self, mut recorder: Recorder) {
        let Some(lookup) = self.naming.finish().filter(|_| recorder.awaits_label()) else { return };
        let stopping = self.proxy.stopping.clone();
        let address = self.at.address;
        self.proxy.late_counts.spawn(async move {
            let label = stopping.run_until_cancelled(lookup).await;
            recorder.label(Some(label.unwrap_or_else(|| MemberLabel::Address(address.to_string()))));
        });
    }

    fn new(proxy: &'a Arc<Proxy>, app: &Link, upstream: &Upstream) -> Self {
        let member = upstream.peer.member();
        let is_http_proxy = matches!(upstream.peer, Peer::HttpProxy);
        let at =
            NamedAddress { address: upstream.connected.address, name: member.and_then(|member| member.name.clone()) };
        let caller = Caller::new(app.socket().peer_addr().ok().zip(original_destination(app.socket()).ok()));
        let guard = proxy.guard.clone().filter(|_| !is_http_proxy);
        // The owner is looked up now, while the app has its socket open.
        let judge = guard.map(|guard| AppJudge::new(guard, caller.uid(), at.address));
        let interruptions = FuturesUnordered::new();
        // Otherwise the process would exit with no line for the calls that are open.
        if proxy.settings.access_log.is_some() {
            interruptions.push(proxy.stopping.cancelled().map(|()| Some(Interruption::Stopping)).boxed());
        }
        let traffic = match (upstream.protocol, member) {
            _ if is_http_proxy || proxy.settings.mode == Mode::L4 => Traffic::Uncounted,
            (Protocol::Http2, _) => Traffic::Grpc,
            (Protocol::Http1, Some(member)) => Traffic::http(proxy, &member.dialer, true),
            _ => Traffic::Http { dialer: None, is_http1_relay: false },
        };
        let is_steered = proxy.settings.steer == Steer::On && !matches!(traffic, Traffic::Uncounted);
        Self {
            proxy,
            naming: Naming::new(proxy, at.clone()),
            at,
            trusted: member.map(|member| member.server.trusted.clone()),
            listener: upstream.listener,
            scheme: if app.is_encrypted() { "https" } else { "http" },
            caller,
            judge,
            traffic,
            verdicts: None,
            stalls: is_steered.then(Stalls::default),
            steerable: None,
            open_mark: None,
            app_insists_on_user: member.is_some_and(|member| member.app_insists_on_user),
            old_identity: None,
            rewrites: FuturesUnordered::new(),
            interruptions,
            is_nameless: member.is_some_and(|member| member.is_nameless && member.awaits_name.is_none()),
            is_explained: is_http_proxy,
        }
    }

    fn is_fenced(&self) -> bool {
        let health = &self.proxy.health;
        let sickness = match (&self.verdicts, &self.trusted) {
            _ if !self.proxy.settings.fence_leaderless => None,
            (Some(verdicts), _) => verdicts.current().sickness,
            (None, Some(trusted)) => health.avoided_with(trusted.chain.leaf().fingerprint).map(|found| found.sickness),
            (None, None) => None,
        };
        sickness == Some(Sickness::NoLeader)
    }

    /// Counts and logs a connection whose calls cannot be judged, as one call.
    fn judge_connection(&self) -> Verdict {
        let Some(judge) = &self.judge else { return Verdict::Allowed };
        let member = self.proxy.membership.snapshot().label_at(self.at.address);
        judge.guard.judge_connection(&Holder { caller: self.caller.clone(), member: member.as_str().into() })
    }

    fn on_trouble(&mut self, verdict: membership::Verdict, path: &mut impl DataPath<Sink = Recorder>) {
        let loss = if self.is_fenced() {
            Loss::Fenced
        } else if verdict.is_unreachable && matches!(self.traffic, Traffic::Grpc) && path.member_is_silent() {
            Loss::Timeout
        } else {
            if let Some(wait) = path.longest_wait().filter(|wait| self.stalls.is_some() && *wait >= stalls::SHORT_WAIT)
            {
                self.on_stall(wait, path);
            }
            return;
        };
        self.verdicts = None;
        self.is_explained = true;
        path.sink().lost(loss);
        path.abort();
    }

    fn interrupt(&mut self, interruption: Interruption, path: &mut impl DataPath<Sink = Recorder>) {
        match interruption {
            Interruption::PolicyEnforced => {
                self.proxy.count(&Setback::refused(Refusal::CannotBeJudged, self.at.address))
            }
            Interruption::NeedsGateway | Interruption::Stopping => {}
            Interruption::Searched(search) => return self.on_searched(*search, path),
            Interruption::UserChanged => return self.on_user_changed(path),
            Interruption::GraceOver => return self.on_grace_over(path),
            Interruption::WatchesOverdue => return self.on_watches_overdue(path),
        }
        self.is_explained = true;
        path.abort();
    }

    /// The label, if it is known at once.
    fn identify(&mut self, responder: Option<MemberKey>) -> Option<MemberLabel> {
        self.verdicts = None;
        if let Some(judge) = &self.judge
            && let Some(key) = responder.or_else(|| self.proxy.membership.snapshot().member_at(self.at.address))
        {
            judge.set_member(key.member);
        }
        let label = self.naming.start(responder)?;
        self.named(&label);
        Some(label)
    }

    fn named(&mut self, label: &MemberLabel) {
        self.verdicts = self.naming.follow(label);
        self.check_ambiguity();
    }

    /// Called again after each member list, since the first connection is made before any list is known.
    fn check_ambiguity(&mut self) {
        if self.is_nameless && self.proxy.membership.names_at(self.at.address).is_ambiguous() {
            self.is_nameless = false;
            self.proxy.telemetry.finding(Finding::AmbiguousAddress, &self.at.address.to_string());
        }
    }
}

fn poll_step(
    cx: &mut Context<'_>,
    path: &mut impl DataPath<Sink = Recorder>,
    stalls: &mut Option<Stalls>,
) -> Poll<Step> {
    match (path.poll_run(cx), stalls) {
        (Poll::Ready(progress), _) => Poll::Ready(Step::Progress(progress)),
        (Poll::Pending, Some(stalls)) => stalls.poll(cx, path).map(Step::Stall),
        (Poll::Pending, None) => Poll::Pending,
    }
}

impl Traffic {
    fn http(proxy: &Proxy, dialer: &Dialer, is_http1_relay: bool) -> Self {
        let dialer = proxy.settings.translates(Translate::Auto).then(|| dialer.clone().into());
        Self::Http { dialer, is_http1_relay }
    }
}
