//! The state machine: `handle(event, now)` returns what is to be done. It has no sockets and no clock.
//!
//! A cluster becomes known when one of its members answers. Its URLs are then resolved, and the older clusters are
//! looked for, in case it has replaced one. From then on it is refreshed once a minute.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::cluster::{Cluster, Sighting};
use super::keys::{ClusterKey, MemberKey};
use super::occupants::{Inquiry, Occupants, ProbeOutcome, Sample};
use super::replacement::{Silence, Successor};
use super::snapshot::Snapshot;
use crate::etcd::{Member, Responder};
use crate::net::HostPort;
use crate::pki::Certificate;

/// How often a cluster's list is read again when nothing else prompts it. Other slow, periodic work keeps the same pace.
pub const REFRESH_INTERVAL: Duration = Duration::from_secs(60);
/// How long probes are waited for, and how long a new list waits for DNS before its members count as settled.
pub(super) const PATIENCE: Duration = Duration::from_secs(1);
const MAX_CLUSTERS: usize = 16;

#[derive(Clone, PartialEq, Eq)]
pub struct List {
    pub members: Vec<Member>,
    /// The name of the identity that trusts the server which gave it.
    pub identity: Arc<str>,
    /// Whether that server had a leader.
    pub is_current: bool,
}

pub enum Event {
    /// A server has answered the sidecar's own call. `list` is `None` if etcd refused to give it.
    Answered { ids: Responder, address: SocketAddr, certificate: Box<Certificate>, list: Option<List> },
    /// A probe has ended, whoever wanted it.
    Probed(Inquiry, Arc<ProbeOutcome>),
    /// A series of new connections has looked for one member at an address.
    Sampled(Inquiry, Sample),
    /// A member has answered an app.
    Replied { member: MemberKey, address: SocketAddr },
    /// A list has come some other way, such as in a reply to an app.
    Listed(ClusterKey, List),
    /// The state file has an alias for this member.
    Remembered(ClusterKey, Member),
    /// DNS has answered. No addresses mean that the name does not exist.
    Resolved(HostPort, Vec<SocketAddr>),
    /// A member was not where its URLs led, so they may lead elsewhere by now.
    Moved(ClusterKey),
    /// The probe of an [`Action::Probe`] has ended, with or without an answer.
    ProbeEnded(ClusterKey, Round),
    /// The time of [`Machine::next_wake`] has come.
    Wake,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    /// The snapshot has changed.
    Publish,
    /// The occupants have changed. They do so with every probe, so they are published apart, and wake nobody.
    PublishOccupants,
    /// The member that an [`Event::Answered`] came from.
    Identified(MemberKey),
    Resolve(HostPort),
    Probe(ClusterKey, Round, Place),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Place {
    Address(SocketAddr),
    UrlsOf(Member),
}

/// Tells one round of probes from the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Round(u64);

#[derive(Default)]
pub struct Machine {
    snapshot: Snapshot,
    occupants: Occupants,
    timers: BTreeMap<ClusterKey, Timers>,
    rounds: u64,
    /// The actions so far of the event that is being handled.
    actions: Vec<Action>,
    has_changed: bool,
}

/// What the machine keeps of a cluster, and does not publish.
struct Timers {
    last_heard: Instant,
    last_listed: Option<Instant>,
    refresh_at: Instant,
    settle_at: Option<Instant>,
    probes: Option<Probes>,
}

struct Probes {
    round: Round,
    purpose: Purpose,
    pending: usize,
    until: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    /// One probe, which reads the list again.
    Refresh,
    /// A probe to each of the cluster's addresses.
    Search,
}

impl Machine {
    pub fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    pub fn occupants(&self) -> &Occupants {
        &self.occupants
    }

    pub fn next_wake(&self) -> Option<Instant> {
        let times = |timers: &Timers| {
            [Some(timers.refresh_at), timers.settle_at, timers.probes.as_ref().map(|probes| probes.until)]
        };
        self.timers.values().flat_map(times).flatten().min()
    }

    pub fn handle(&mut self, event: Event, now: Instant) -> Vec<Action> {
        let mut identified = None;
        match event {
            Event::Answered { ids, address, certificate, list } => {
                let members = list.as_ref().map_or(&[][..], |list| &list.members);
                let member =
                    self.snapshot.identify(ids, Sighting { address, certificate: &certificate, list: members });
                if let Some(list) = list {
                    self.listed(member.cluster, list, now);
                }
                self.heard(member, address, now);
                let (cluster, _) = self.entry(member.cluster, now);
                cluster.last_probed = Some(address);
                self.has_changed |= cluster.add_certificate(member.member, *certificate);
                identified = Some(Action::Identified(member));
            }
            Event::Probed(inquiry, outcome) => {
                self.occupants.add_outcome(inquiry, outcome, now);
                self.actions.push(Action::PublishOccupants);
            }
            Event::Sampled(inquiry, sample) => {
                self.occupants.add_sample(inquiry, sample, now);
                self.actions.push(Action::PublishOccupants);
            }
            Event::Replied { member, address } => self.heard(member, address, now),
            Event::Listed(key, list) => self.listed(key, list, now),
            Event::Remembered(key, member) => {
                let (cluster, timers) = self.entry(key, now);
                cluster.remembered.push(member);
                // Its members may have left while the sidecar was down. The wait lets the file's other entries come.
                timers.refresh_at = now + Duration::from_millis(10);
                self.has_changed = true;
            }
            Event::Resolved(endpoint, addresses) => {
                for cluster in self.snapshot.clusters.values_mut() {
                    self.has_changed |= cluster.set_addresses(&endpoint, &addresses);
                }
            }
            Event::Moved(key) => self.resolve(key),
            Event::ProbeEnded(key, round) => {
                let probes = self.timers.get_mut(&key).and_then(|timers| timers.probes.as_mut());
                if let Some(probes) = probes
                    && probes.round == round
                {
                    probes.pending -= 1;
                }
            }
            Event::Wake => {}
        }
        self.advance(now);
        // The snapshot comes first, so that whoever acts on the rest sees it.
        let publish = std::mem::take(&mut self.has_changed).then_some(Action::Publish);
        publish.into_iter().chain(identified).chain(self.actions.drain(..)).collect()
    }

    fn heard(&mut self, member: MemberKey, address: SocketAddr, now: Instant) {
        let (cluster, timers) = self.entry(member.cluster, now);
        timers.last_heard = now;
        if timers.is_probing(Purpose::Search) {
            timers.probes = None;
        }
        self.has_changed |= std::mem::take(&mut cluster.is_silent) | cluster.drop_former_addresses();
        for cluster in self.snapshot.clusters.values_mut() {
            self.has_changed |= cluster.observe(address, (cluster.key == member.cluster).then_some(member.member));
        }
    }

    fn listed(&mut self, key: ClusterKey, list: List, now: Instant) {
        let (cluster, timers) = self.entry(key, now);
        if list.is_current {
            timers.last_listed = Some(now);
            if timers.is_probing(Purpose::Refresh) {
                timers.probes = None;
            }
        }
        let is_first = cluster.list.is_none();
        if !cluster.set_list(list) {
            return;
        }
        cluster.is_settled = false;
        timers.settle_at = Some(now + PATIENCE);
        self.has_changed = true;
        self.resolve(key);
        if is_first {
            let others: Vec<_> = self.timers.keys().copied().filter(|other| *other != key).collect();
            for other in others {
                self.probe(other, Purpose::Search, now);
            }
        }
    }

    /// Does whatever is due.
    fn advance(&mut self, now: Instant) {
        for key in Vec::from_iter(self.timers.keys().copied()) {
            if self.timers[&key].refresh_at <= now {
                self.refresh(key, now);
            }
            while let Some(timers) = self.timers.get_mut(&key)
                && let Some(probes) = timers.probes.take_if(|probes| probes.pending == 0 || probes.until <= now)
            {
                match probes.purpose {
                    Purpose::Refresh => self.probe(key, Purpose::Search, now),
                    Purpose::Search => self.not_found(key, now),
                }
            }
        }
        let is_searching = self.timers.values().any(|timers| timers.is_probing(Purpose::Search));
        for (cluster, timers) in self.snapshot.clusters.values_mut().zip(self.timers.values_mut()) {
            let Some(deadline) = timers.settle_at else { continue };
            if !cluster.is_compared && (!is_searching || deadline <= now) {
                cluster.is_compared = true;
                self.has_changed = true;
            }
            if deadline <= now || cluster.is_compared && cluster.is_resolved() {
                cluster.is_settled = true;
                timers.settle_at = None;
                self.has_changed = true;
            }
        }
    }

    /// Follows members that join, move and leave. If all is well, that takes one call on a kept connection.
    fn refresh(&mut self, key: ClusterKey, now: Instant) {
        self.resolve(key);
        let (cluster, timers) = self.entry(key, now);
        timers.refresh_at = now + REFRESH_INTERVAL;
        let purpose =
            if cluster.list.is_none() && !cluster.remembered.is_empty() { Purpose::Search } else { Purpose::Refresh };
        if timers.probes.is_none() && timers.last_listed.is_none_or(|listed| now >= listed + REFRESH_INTERVAL / 2) {
            self.probe(key, purpose, now);
        }
    }

    fn resolve(&mut self, key: ClusterKey) {
        let endpoints = self.snapshot.get(key).map(Cluster::own_endpoints).unwrap_or_default();
        self.actions.extend(endpoints.into_iter().map(Action::Resolve));
    }

    fn probe(&mut self, key: ClusterKey, purpose: Purpose, now: Instant) {
        self.rounds += 1;
        let round = Round(self.rounds);
        let (cluster, timers) = self.entry(key, now);
        let mut places: Vec<_> = cluster.addresses().into_iter().map(Place::Address).collect();
        match (purpose, &cluster.list) {
            (Purpose::Refresh, _) => places.truncate(1),
            (Purpose::Search, None) => places.extend(cluster.remembered.iter().cloned().map(Place::UrlsOf)),
            (Purpose::Search, Some(_)) => {}
        }
        timers.probes = Some(Probes { round, purpose, pending: places.len(), until: now + PATIENCE });
        self.actions.extend(places.into_iter().map(|place| Action::Probe(key, round, place)));
    }

    /// The cluster has answered nowhere. An outage alone ends nothing, so it is forgotten only if it has been replaced.
    fn not_found(&mut self, key: ClusterKey, now: Instant) {
        let cluster = &self.snapshot.clusters[&key];
        let last_heard = self.timers[&key].last_heard;
        let silence = Silence {
            members: cluster.known_members(),
            duration: now.saturating_duration_since(last_heard),
            addresses: cluster.addresses().len(),
            taken: cluster.taken_addresses(),
        };
        let newer = self.snapshot.clusters().filter(|other| self.timers[&other.key].last_heard > last_heard);
        let successors: Vec<_> =
            newer.map(|other| Successor { members: other.members(), is_twin: other.key.id == key.id }).collect();
        if silence.is_final(&successors) {
            self.forget(key);
        } else {
            self.has_changed |= !std::mem::replace(&mut self.entry(key, now).0.is_silent, true);
        }
    }

    /// Past the limit, the cluster that has been silent for longest makes room.
    fn entry(&mut self, key: ClusterKey, now: Instant) -> (&mut Cluster, &mut Timers) {
        if !self.timers.contains_key(&key) {
            let stalest = self.timers.iter().min_by_key(|(_, timers)| timers.last_heard).map(|(key, _)| *key);
            if self.timers.len() >= MAX_CLUSTERS
                && let Some(stalest) = stalest
            {
                self.forget(stalest);
            }
            self.has_changed = true;
        }
        let timers = self.timers.entry(key).or_insert(Timers {
            last_heard: now,
            last_listed: None,
            refresh_at: now + REFRESH_INTERVAL,
            settle_at: None,
            probes: None,
        });
        (self.snapshot.clusters.entry(key).or_insert_with(|| Cluster::new(key)), timers)
    }

    fn forget(&mut self, key: ClusterKey) {
        self.snapshot.clusters.remove(&key);
        self.timers.remove(&key);
        self.has_changed = true;
    }
}

impl Timers {
    fn is_probing(&self, purpose: Purpose) -> bool {
        self.probes.as_ref().is_some_and(|probes| probes.purpose == purpose)
    }
}
