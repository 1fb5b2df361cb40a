//! Fills the registry: probes addresses, follows member lists, and notices when a cluster has been replaced.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::future::{BoxFuture, join_all};
use futures_util::stream::FuturesUnordered;
use tokio::time::timeout;

use super::cluster::Cluster;
use super::keys::{ClusterKey, MemberKey};
use super::probe::{self, Answer, Probe, State};
use super::registry::Registry;
use crate::client::{CallError, Channel, Channels, Connector, Target, Verified};
use crate::etcd::{Member, MemberId};
use crate::net::{Cache, NamedAddress};

/// How long an answer is good for where it decides a route.
pub const ANSWER_TTL: Duration = Duration::from_secs(2);
/// How often a cluster's list is read again when nothing else prompts it.
pub const REFRESH_INTERVAL: Duration = Duration::from_secs(60);
/// A kept connection that is slower than this may be dead, so a new one is tried.
const KEPT_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a new cluster's names wait for DNS, and for older clusters to show that they are alive.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(1);

/// Enough to meet each of five members behind a Service, but once in a thousand times.
const MAX_PROBES: usize = 32;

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

pub struct Discovery {
    pub connector: Arc<Connector>,
    pub registry: Registry,
    channels: Channels,
    /// The sidecar's own, which must not be taken for members.
    pub listeners: Vec<SocketAddr>,
    /// By address, and by the member whose names the server may prove, if any.
    probes: Cache<(NamedAddress, Option<MemberId>), Probe>,
    settling: Cache<ClusterKey, ()>,
}

impl Discovery {
    pub fn new(connector: Arc<Connector>, listeners: Vec<SocketAddr>) -> Arc<Self> {
        let (registry, channels) = (Registry::new(connector.clone()), Channels::new(connector.clone()));
        Arc::new(Self {
            connector,
            registry,
            channels,
            listeners,
            probes: Cache::default(),
            settling: Cache::default(),
        })
    }

    /// An answer no older than `max_age`. The asking starts at once, and goes on if nobody waits.
    pub fn probe(self: &Arc<Self>, at: &NamedAddress, max_age: Duration) -> BoxFuture<'static, Probe> {
        self.probes.fresh((at.clone(), None), max_age, || self.clone().ask(self.registry.target(at.clone())))
    }

    /// The same, where the server is thought to be `member`.
    pub fn probe_member(
        self: &Arc<Self>,
        cluster: &Cluster,
        member: &Member,
        at: &NamedAddress,
    ) -> BoxFuture<'static, Probe> {
        let ask = || self.clone().ask(self.registry.target_in(cluster, at.clone(), Some(member)));
        self.probes.fresh((at.clone(), Some(member.id)), ANSWER_TTL, ask)
    }

    /// Like [`Self::probe_member`], but an old answer stands in while a new one is fetched.
    pub fn recent_probe(
        self: &Arc<Self>,
        cluster: &Cluster,
        member: &Member,
        at: &NamedAddress,
    ) -> BoxFuture<'static, Probe> {
        let ask = || self.clone().ask(self.registry.target_in(cluster, at.clone(), Some(member)));
        self.probes.recent((at.clone(), Some(member.id)), REFRESH_INTERVAL, ask)
    }

    /// Asks on a new connection, which may lead elsewhere than a kept one.
    pub async fn probe_anew(self: &Arc<Self>, target: &Target) -> Probe {
        if self.listeners.contains(&target.at.address) {
            return Err(CallError::Broken("this is the sidecar's own listener".to_owned()));
        }
        let channel = self.channels.open(target).await?;
        self.ask_on(&channel, target.at.address).await.inspect_err(|_| self.channels.close(&target.at))
    }

    /// Whether the server that has just shown its certificate at `target` is a wanted member. An earlier probe does
    /// not tell, since an address can change hands. So unless only a wanted one has shown that certificate before,
    /// new connections ask until they meet it again.
    pub async fn confirm(
        self: &Arc<Self>,
        target: &Target,
        server: &Verified,
        is_wanted: impl Fn(MemberKey) -> bool,
    ) -> Result<(), Unconfirmed> {
        for attempt in 0..=MAX_PROBES {
            let shown_by = self.registry.members_with(server.certificate());
            let wanted: Vec<_> = shown_by.iter().filter(|member| is_wanted(**member)).collect();
            let is_shared = shown_by.iter().any(|any| wanted.iter().all(|own| own.cluster != any.cluster));
            // With one certificate for two clusters, the last answer at the address is all there is to go by.
            if !wanted.is_empty() && (!is_shared || attempt > 0) {
                return Ok(());
            }
            match self.probe_anew(target).await?.responder {
                Some(responder) if is_wanted(responder) => {}
                other => return Err(Unconfirmed::Other(other)),
            }
        }
        Err(Unconfirmed::UnknownCertificate)
    }

    /// Reads the member list at an address that is new, or where an unknown member has answered.
    pub async fn discover(self: &Arc<Self>, at: &NamedAddress, responder: Option<MemberKey>) -> Probe {
        let gives_list = |probe: Probe| probe.is_ok_and(|last| last.list.is_ok() && last.responder.is_some());
        let is_news = responder.is_some() && self.probes.last(&(at.clone(), None)).is_none_or(gives_list);
        let answer = self.probe(at, if is_news { ANSWER_TTL } else { REFRESH_INTERVAL }).await?;
        if let Some(cluster) = self.registry.get(answer.cluster()) {
            self.settle(cluster, ANSWER_TTL).await;
        }
        Ok(answer)
    }

    /// Waits for as long as it takes until the member at an address has a name.
    pub async fn await_name(self: &Arc<Self>, at: &NamedAddress, responder: Option<MemberKey>) -> String {
        let mut changes = self.registry.changes();
        loop {
            let known = responder.or_else(|| self.registry.member_at(at.address));
            if let Some(name) = known.and_then(|member| self.registry.name_of(member)) {
                return name;
            }
            if timeout(REFRESH_INTERVAL, changes.changed()).await.is_err() {
                drop(self.probe(at, REFRESH_INTERVAL));
            }
        }
    }

    /// Takes up a list that the server which gave `source` has sent, to the sidecar or to an app.
    pub fn adopt(self: &Arc<Self>, cluster: ClusterKey, list: &[Member], source: &Answer) {
        if self.registry.learn(cluster, &source.server.trusted.identity.name, list, source.state == State::Serving) {
            let (discovery, cluster) = (self.clone(), self.registry.get_or_add(cluster));
            tokio::spawn(async move {
                // One that is under way may have begun with no list, or the old one.
                discovery.settle(cluster.clone(), Duration::ZERO).await;
                discovery.settle(cluster.clone(), Duration::ZERO).await;
                // Names that are slow to resolve count too.
                discovery.resolve(&cluster).await;
            });
        }
    }

    /// Gives a cluster's addresses their names, and forgets the clusters that it has replaced.
    pub fn settle(self: &Arc<Self>, cluster: Arc<Cluster>, max_age: Duration) -> BoxFuture<'static, ()> {
        let discovery = self.clone();
        self.settling.fresh(cluster.key, max_age, || async move {
            let review = async {
                if !cluster.is_reviewed() && !cluster.list().is_empty() {
                    let others = discovery.registry.all().into_iter().filter(|other| other.key != cluster.key);
                    join_all(others.map(|other| discovery.review(other)).collect::<Vec<_>>()).await;
                    cluster.set_reviewed();
                    discovery.registry.changed();
                }
            };
            _ = tokio::join!(review, timeout(SETTLE_TIMEOUT, discovery.resolve(&cluster)));
        })
    }

    /// Follows members that join, move and leave, with one call on a kept connection if all is well.
    pub(super) async fn refresh(self: &Arc<Self>, cluster: Arc<Cluster>) {
        _ = timeout(self.connector.timeout, self.resolve(&cluster)).await;
        for at in self.registry.addresses_of(&cluster) {
            let probe = self.probe(&at, REFRESH_INTERVAL / 2).await;
            if probe.is_ok_and(|answer| answer.cluster() == cluster.key && answer.state == State::Serving) {
                return;
            }
        }
        self.review(cluster).await;
    }

    pub(super) async fn resolve(&self, cluster: &Cluster) {
        cluster.resolve(|| self.registry.changed()).await;
    }

    pub(super) fn close_idle_connections(&self) {
        self.channels.close_idle(Instant::now());
    }

    /// For an address where a new connection has met someone else than the kept one does.
    pub fn ask_again(self: &Arc<Self>, at: &NamedAddress) {
        self.channels.close(at);
        drop(self.probe(at, Duration::ZERO));
    }

    /// A kept connection, or a new one.
    pub async fn channel(&self, at: &NamedAddress) -> Result<Channel, CallError> {
        match self.channels.kept(at).filter(Channel::is_open) {
            Some(channel) => Ok(channel),
            None => self.channels.open(&self.registry.target(at.clone())).await,
        }
    }

    /// Looks for a cluster wherever it may be, and forgets it if it has been replaced.
    async fn review(self: &Arc<Self>, cluster: Arc<Cluster>) {
        let started = Instant::now();
        let ask_all = async |targets: Vec<Target>| {
            let probe = |target: Target| {
                self.probes.fresh((target.at.clone(), None), Duration::ZERO, || self.clone().ask(target))
            };
            let mut probes: FuturesUnordered<_> = targets.into_iter().map(probe).collect();
            while cluster.last_heard() < started && probes.next().await.is_some() {}
        };
        let addresses = self.registry.addresses_of(&cluster).into_iter();
        let at_addresses = ask_all(addresses.map(|at| self.registry.target_in(&cluster, at, None)).collect());
        let at_urls = async { ask_all(cluster.remembered_targets().await).await };
        _ = timeout(SETTLE_TIMEOUT, async { tokio::join!(at_addresses, at_urls) }).await;
        if cluster.last_heard() >= started {
            return;
        }
        let silence = cluster.silence(Instant::now());
        let newer = self.registry.all().into_iter().filter(|other| other.last_heard() > cluster.last_heard());
        let lists: Vec<_> = newer.map(|other| other.list()).collect();
        // Aliases that no list has claimed, while one has claimed others, are those of members that left.
        let were_left_out = cluster.key == ClusterKey::NONE && self.registry.has_claimed_aliases();
        let is_unused = silence.members.is_empty() && self.registry.home() != Some(cluster.key);
        if is_unused || were_left_out || silence.is_final(&lists) {
            self.registry.forget(&cluster);
        }
    }

    async fn ask(self: Arc<Self>, target: Target) -> Probe {
        if let Some(kept) = self.channels.kept(&target.at)
            && let Ok(Ok(answer)) = timeout(KEPT_TIMEOUT, self.ask_on(&kept, target.at.address)).await
        {
            return Ok(answer);
        }
        self.probe_anew(&target).await
    }

    pub(super) async fn ask_on(self: &Arc<Self>, channel: &Channel, address: SocketAddr) -> Probe {
        let answer = probe::ask(channel, &self.registry).await?;
        if let Some(responder) = answer.responder {
            if let Ok(list) = &answer.list {
                self.adopt(responder.cluster, list, &answer);
            }
            let cluster = self.registry.observe(address, responder);
            cluster.members.lock().probed(address, responder.member, channel.server.certificate());
        }
        Ok(answer)
    }
}
