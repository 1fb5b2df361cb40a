//! Asks servers who they are, and hands each answer to the state machine. Callers that overlap share one probe.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use tokio::time::timeout;

use super::cluster::Cluster;
use super::driver::Membership;
use super::keys::{ClusterKey, MemberKey};
use super::machine::{Event, List, REFRESH_INTERVAL};
use crate::client::probe::{self, State};
use crate::client::{CallError, Channel, Channels, Connector, Target, Verified};
use crate::etcd::{Member, MemberId, Responder};
use crate::net::{Age, Cache, NamedAddress};

/// How long an answer is good for where it decides a route.
pub const ANSWER_TTL: Duration = Duration::from_secs(2);
/// A kept connection that is slower than this may be dead, so a new one is tried.
const KEPT_TIMEOUT: Duration = Duration::from_secs(1);
/// With five members behind a Service, this many tries miss a given one only once in a thousand times.
const MAX_PROBES: usize = 32;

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
    /// By address, and by the member whose names the server may prove, if any.
    answers: Cache<(NamedAddress, Option<MemberId>), Probe>,
}

impl Prober {
    pub(super) fn new(connector: Arc<Connector>, listeners: Vec<SocketAddr>) -> Self {
        Self { channels: Channels::new(connector), listeners, answers: Cache::default() }
    }

    /// A probe that got no answer says nothing about the server, so it is reused only to ration the next.
    fn max_age(&self, key: &(NamedAddress, Option<MemberId>), wanted: Duration) -> Duration {
        match self.answers.last_ever(key) {
            Some(Err(error)) if !error.is_answer() => wanted.min(ANSWER_TTL),
            _ => wanted,
        }
    }
}

impl Answer {
    pub fn cluster(&self) -> Option<ClusterKey> {
        Some(self.responder?.cluster)
    }

    /// Wraps members that this server has sent, for the state machine.
    pub fn list(&self, members: Vec<Member>) -> List {
        List { members, identity: self.server.trusted.identity.name.clone(), is_current: self.state == State::Serving }
    }
}

impl Membership {
    /// An answer no older than `max_age`. The probe starts at once, and goes on if nobody waits for it.
    pub fn probe(self: &Arc<Self>, at: &NamedAddress, max_age: Duration) -> BoxFuture<'static, Probe> {
        let key = (at.clone(), None);
        let max_age = self.prober.max_age(&key, max_age);
        self.prober.answers.fresh(key, max_age, || self.clone().ask(self.target(at.clone())))
    }

    pub fn probe_target(self: &Arc<Self>, target: Target) -> BoxFuture<'static, Probe> {
        self.prober.answers.fresh((target.at.clone(), None), Duration::ZERO, || self.clone().ask(target))
    }

    /// Where the server is thought to be `member`. With `Age::Recent`, an old answer stands in while a new one is fetched.
    pub fn probe_member(
        self: &Arc<Self>,
        cluster: Option<ClusterKey>,
        member: &Member,
        at: &NamedAddress,
        age: Age,
    ) -> BoxFuture<'static, Probe> {
        let key = (at.clone(), Some(member.id));
        let ask = || self.clone().ask(self.target_in(cluster, at.clone(), Some(member)));
        match age {
            Age::New => self.prober.answers.fresh(key, Duration::ZERO, ask),
            Age::Fresh => self.prober.answers.fresh(key, ANSWER_TTL, ask),
            Age::Recent => {
                let max_age = self.prober.max_age(&key, REFRESH_INTERVAL);
                self.prober.answers.recent(key, max_age, ask)
            }
        }
    }

    /// Asks on a new connection, which may lead elsewhere than a kept one.
    pub async fn probe_anew(&self, target: &Target) -> Probe {
        if self.prober.listeners.contains(&target.at.address) {
            return Err(CallError::broken("this is the sidecar's own listener"));
        }
        let channel = self.prober.channels.open(target).await?;
        self.ask_on(&channel).await.inspect_err(|_| self.prober.channels.close(&target.at))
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
            let (own, probed) = (server.certificate(), answer.server.certificate());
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
        let is_news = has_replied && self.prober.answers.last(&(at.clone(), None)).is_none_or(gives_list);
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
            let (certificate, list) =
                (channel.server.certificate().clone().into(), list.ok().map(|list| answer.list(list)));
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

    async fn ask(self: Arc<Self>, target: Target) -> Probe {
        if let Some(kept) = self.prober.channels.kept(&target.at)
            && let Ok(Ok(answer)) = timeout(KEPT_TIMEOUT, self.ask_on(&kept)).await
        {
            return Ok(answer);
        }
        self.probe_anew(&target).await
    }
}
