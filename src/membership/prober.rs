//! Asks servers who they are, and hands each answer to the state machine. Callers that overlap share one probe.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, ready};
use tokio::time::timeout;

use super::cluster::Cluster;
use super::driver::Membership;
use super::in_flight::InFlight;
use super::keys::{ClusterKey, MemberKey};
use super::machine::{Event, List, REFRESH_INTERVAL};
use super::occupants::{ANSWER_TTL, Inquiry, ProbeOutcome, Sample};
use crate::client::probe::{self, State};
use crate::client::{CallError, Channel, Channels, Connector, Target, Verified};
use crate::etcd::{Member, MemberId, Responder};
use crate::net::{Age, NamedAddress};
use crate::telemetry::Failure;

/// A kept connection that is slower than this may be dead, so a new one is tried.
const KEPT_TIMEOUT: Duration = Duration::from_secs(1);
/// With five members behind a Service, this many tries miss a given one only once in a thousand times.
const MAX_PROBES: usize = 32;
/// How often an address must give the same member. A Service with three members does so once in 6,561 tries.
const STEADY_ANSWERS: usize = 8;

pub type Probe = Result<Answer, CallError>;

#[derive(Clone)]
pub struct Answer {
    /// `None` for a server that has no ids, such as kine or etcd's grpc-proxy.
    pub responder: Option<MemberKey>,
    pub state: State,
    pub server: Arc<Verified>,
    /// Set if the server refused to give its member list.
    pub refusal: Option<CallError>,
}

/// Why a server is not known to be a wanted one.
#[derive(Debug, thiserror::Error)]
pub enum Unconfirmed {
    /// `None` for a server that has no ids.
    #[error("another server answers there")]
    Other(Option<MemberKey>),
    #[error("it showed a certificate that no member there has")]
    UnknownCertificate,
    #[error(transparent)]
    Failed(#[from] CallError),
}

pub(super) struct Prober {
    channels: Channels,
    /// The sidecar's own listeners, which must not be taken for members.
    listeners: Vec<SocketAddr>,
    probes: InFlight<Inquiry, Arc<ProbeOutcome>>,
    samples: InFlight<Inquiry, ()>,
}

impl Prober {
    pub(super) fn new(connector: Arc<Connector>, listeners: Vec<SocketAddr>) -> Self {
        Self {
            channels: Channels::new(connector),
            listeners,
            probes: InFlight::default(),
            samples: InFlight::default(),
        }
    }
}

impl Answer {
    pub fn cluster(&self) -> Option<ClusterKey> {
        Some(self.responder?.cluster)
    }

    /// With no cluster, any member with that id will do.
    pub fn is_from(&self, cluster: Option<ClusterKey>, member: MemberId) -> bool {
        self.responder.is_some_and(|own| own.member == member && cluster.is_none_or(|cluster| cluster == own.cluster))
    }

    /// Wraps members that this server has sent, for the state machine.
    pub fn list(&self, members: Vec<Member>) -> List {
        List { members, identity: self.server.trusted.identity.name.clone(), is_current: self.state == State::Serving }
    }
}

impl Membership {
    /// An answer no older than `max_age`. The probe starts at once, and goes on if nobody waits for it.
    pub fn probe(self: &Arc<Self>, at: &NamedAddress, max_age: Duration) -> BoxFuture<'static, Probe> {
        self.probe_unless_fresh(Inquiry::anyone_at(at), max_age, || self.target(at.clone()))
    }

    pub fn probe_target(self: &Arc<Self>, target: Target) -> BoxFuture<'static, Probe> {
        self.probe_unless_fresh(Inquiry::anyone_at(&target.at), Duration::ZERO, || target)
    }

    /// For an address where an app's connection would go. If it is out of reach, `count` is called, but only once for
    /// each probe, and also if nobody waits.
    pub fn probe_for_app(
        self: &Arc<Self>,
        at: &NamedAddress,
        count: impl FnOnce(&Failure) + Send + 'static,
    ) -> BoxFuture<'static, Probe> {
        let report = move |outcome: Arc<ProbeOutcome>| {
            if let Some(failure) = outcome.failure_to_count() {
                count(failure);
            }
            outcome.probe.clone()
        };
        let inquiry = Inquiry::anyone_at(at);
        if let Some(outcome) = self.occupants().fresh(&inquiry, ANSWER_TTL, now()) {
            return ready(report(outcome.clone())).boxed();
        }
        let probing = self.start_probe(inquiry, || self.target(at.clone())).map(report).shared();
        tokio::spawn(probing.clone());
        probing.boxed()
    }

    /// How the last probe of the address ended, unless that was long ago.
    pub fn last_probe(&self, at: &NamedAddress) -> Option<Probe> {
        Some(self.occupants().last(&Inquiry::anyone_at(at), now())?.probe.clone())
    }

    /// Where the server is thought to be `member`. With `Age::Recent`, an old answer stands in while a new one is fetched.
    pub fn probe_member(
        self: &Arc<Self>,
        cluster: Option<ClusterKey>,
        member: &Member,
        at: &NamedAddress,
        age: Age,
    ) -> BoxFuture<'static, Probe> {
        let inquiry = Inquiry { at: at.clone(), member: Some(member.id) };
        let target = || self.target_in(cluster, at.clone(), Some(member));
        match age {
            Age::New => self.probe_unless_fresh(inquiry, Duration::ZERO, target),
            Age::Fresh => self.probe_unless_fresh(inquiry, ANSWER_TTL, target),
            Age::Recent => {
                let last = self.occupants().last(&inquiry, now()).cloned();
                let next = self.probe_unless_fresh(inquiry, REFRESH_INTERVAL, target);
                match last {
                    Some(outcome) => ready(outcome.probe.clone()).boxed(),
                    None => next,
                }
            }
        }
    }

    /// Whether the address leads to `member` every time, as a Service's does not.
    pub async fn is_steady(self: &Arc<Self>, cluster: Option<ClusterKey>, member: &Member, at: &NamedAddress) -> bool {
        let inquiry = Inquiry { at: at.clone(), member: Some(member.id) };
        let asked = now();
        if let Some(is_steady) = self.occupants().is_steady(&inquiry, asked) {
            return is_steady;
        }
        let start = || {
            let membership = self.clone();
            let inquiry = inquiry.clone();
            let target = self.target_in(cluster, at.clone(), Some(member));
            let id = member.id;
            async move {
                let sample = membership.sample(&target, cluster, id).await;
                membership.apply(Event::Sampled(inquiry, sample)).await;
            }
        };
        self.prober.samples.join_or_start(inquiry.clone(), start).await;
        self.occupants().is_steady(&inquiry, asked) == Some(true)
    }

    /// Asks on a new connection, which may lead elsewhere than a kept one.
    async fn probe_anew(&self, target: &Target) -> Probe {
        if self.prober.listeners.contains(&target.at.address) {
            return Err(CallError::broken("this is the sidecar's own listener"));
        }
        let channel = self.prober.channels.open(target).await?;
        let probe = self.ask_on(&channel).await;
        if probe.is_err() {
            self.prober.channels.close(&target.at);
        }
        probe
    }

    /// Probes again on a new connection. It is for an address where an app has reached another member than the kept
    /// connection does.
    pub fn ask_again(self: &Arc<Self>, at: &NamedAddress) {
        self.prober.channels.close(at);
        drop(self.probe(at, Duration::ZERO));
    }

    /// Whether the server that has just shown its certificate at `target` is a wanted member. An earlier probe does
    /// not tell, since an address can change hands. So unless only a wanted one has shown that certificate before,
    /// new connections ask until they meet it again.
    pub async fn confirm(
        &self,
        target: &Target,
        server: &Verified,
        is_wanted: impl Fn(MemberKey) -> bool,
    ) -> Result<(), Unconfirmed> {
        for attempt in 0..=MAX_PROBES {
            let shown_by = self.snapshot().members_with(server.certificate());
            let wanted: Vec<_> = shown_by.iter().filter(|member| is_wanted(**member)).collect();
            let is_shared = shown_by.iter().any(|any| wanted.iter().all(|own| own.cluster != any.cluster));
            // With one certificate for two clusters, the last answer at the address is all there is to go by.
            if !wanted.is_empty() && (!is_shared || attempt > 0) {
                return Ok(());
            }
            let answer = self.probe_anew(target).await?;
            if !answer.responder.is_some_and(&is_wanted) {
                return Err(Unconfirmed::Other(answer.responder));
            }
            // After a renewal, full handshakes show the new certificate, and resumed ones go on showing the old.
            let own = server.certificate();
            let probed = answer.server.certificate();
            if own.fingerprint != probed.fingerprint {
                if server.is_resumed && own.is_like(probed) {
                    return Ok(());
                }
                if answer.server.is_resumed {
                    self.connector.forget_sessions(target.at.address, &answer.server);
                }
            }
        }
        Err(Unconfirmed::UnknownCertificate)
    }

    /// Reads the member list at an address that is new, or where an unknown member has answered.
    pub async fn discover(self: &Arc<Self>, at: &NamedAddress, has_replied: bool) -> Probe {
        let gives_list = |probe: Probe| probe.is_ok_and(|last| last.refusal.is_none() && last.responder.is_some());
        let is_news = has_replied && self.last_probe(at).is_none_or(gives_list);
        let answer = self.probe(at, if is_news { ANSWER_TTL } else { REFRESH_INTERVAL }).await?;
        if let Some(cluster) = answer.cluster() {
            self.settled(cluster).await;
        }
        Ok(answer)
    }

    /// Waits until a cluster that has a list is settled, which takes a second at most.
    pub async fn settled(&self, key: ClusterKey) {
        let is_done = |cluster: &Cluster| cluster.is_settled || cluster.members().is_empty();
        self.wait_for(|snapshot| snapshot.get(key).is_none_or(is_done).then_some(())).await;
    }

    /// Waits for as long as it takes until the member at an address has a name.
    pub async fn await_name(self: &Arc<Self>, at: &NamedAddress, responder: Option<MemberKey>) -> String {
        loop {
            let naming =
                self.wait_for(|snapshot| snapshot.name_of(responder.or_else(|| snapshot.member_at(at.address))?));
            match timeout(REFRESH_INTERVAL, naming).await {
                Ok(name) => return name,
                Err(_) => drop(self.probe(at, REFRESH_INTERVAL)),
            }
        }
    }

    /// A kept connection, or a new one.
    pub async fn channel(&self, at: &NamedAddress) -> Result<Channel, CallError> {
        match self.prober.channels.kept(at).filter(Channel::is_open) {
            Some(channel) => Ok(channel),
            None => self.prober.channels.open(&self.target(at.clone())).await,
        }
    }

    pub(super) fn close_idle_connections(&self) {
        self.prober.channels.close_idle(Instant::now());
    }

    pub async fn ask_on(&self, channel: &Channel) -> Probe {
        let probe::Report { ids, state, list } = probe::ask(channel).await?;
        let ids = match (ids, state, &list) {
            (None, State::Learner, Err(refusal)) => {
                Some(self.learner_at(channel.address).ok_or_else(|| refusal.clone())?)
            }
            _ => ids,
        };
        let mut answer = Answer { responder: None, state, server: channel.server.clone(), refusal: list.clone().err() };
        if let Some(ids) = ids {
            let certificate = channel.server.certificate().clone().into();
            let list = list.ok().map(|list| answer.list(list));
            answer.responder = self.apply(Event::Answered { ids, address: channel.address, certificate, list }).await;
        }
        Ok(answer)
    }

    /// The ids of the learner whose URLs lead to this address, by the other members' list.
    fn learner_at(&self, address: SocketAddr) -> Option<Responder> {
        let snapshot = self.snapshot();
        let MemberKey { cluster, member } = snapshot.member_at(address)?;
        snapshot.get(cluster)?.member(member)?.is_learner.then_some(Responder { cluster: cluster.id, member })
    }

    /// `target` is worked out only if a new probe is needed.
    fn probe_unless_fresh(
        self: &Arc<Self>,
        inquiry: Inquiry,
        max_age: Duration,
        target: impl FnOnce() -> Target,
    ) -> BoxFuture<'static, Probe> {
        match self.occupants().fresh(&inquiry, max_age, now()) {
            Some(outcome) => ready(outcome.probe.clone()).boxed(),
            None => self.start_probe(inquiry, target).map(|outcome| outcome.probe.clone()).boxed(),
        }
    }

    fn start_probe(
        self: &Arc<Self>,
        inquiry: Inquiry,
        target: impl FnOnce() -> Target,
    ) -> BoxFuture<'static, Arc<ProbeOutcome>> {
        self.prober.probes.join_or_start(inquiry.clone(), || self.clone().run_probe(inquiry, target())).boxed()
    }

    async fn run_probe(self: Arc<Self>, inquiry: Inquiry, target: Target) -> Arc<ProbeOutcome> {
        let outcome = ProbeOutcome::new(self.ask(&target).await);
        self.apply(Event::Probed(inquiry, outcome.clone())).await;
        outcome
    }

    async fn sample(&self, target: &Target, cluster: Option<ClusterKey>, member: MemberId) -> Sample {
        for _ in 0..STEADY_ANSWERS {
            match self.probe_anew(target).await {
                Ok(answer) if answer.is_from(cluster, member) => {}
                Err(error) if !error.is_answer() => return Sample::NoAnswer,
                _ => return Sample::SomeoneElse,
            }
        }
        Sample::AlwaysTheMember
    }

    async fn ask(&self, target: &Target) -> Probe {
        if let Some(kept) = self.prober.channels.kept(&target.at)
            && let Ok(Ok(answer)) = timeout(KEPT_TIMEOUT, self.ask_on(&kept)).await
        {
            return Ok(answer);
        }
        self.probe_anew(target).await
    }
}

/// By the state machine's clock, which tests may have stopped.
fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}
