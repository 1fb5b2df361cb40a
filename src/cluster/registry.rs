//! Every cluster that is known, and the questions that take all of them to answer. It asks nobody.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::cluster::Cluster;
use super::keys::{ClusterKey, MemberKey};
use super::server_names::ServerNames;
use crate::client::{Claim, Connector, Target};
use crate::etcd::{Member, MemberId, Responder};
use crate::net::{HostPort, NamedAddress};
use crate::pki::Certificate;
use crate::telemetry::{MemberLabel, printable};

const MAX_CLUSTERS: usize = 16;
const MAX_NAME: usize = 128;

pub struct Registry {
    connector: Arc<Connector>,
    clusters: Mutex<BTreeMap<ClusterKey, Arc<Cluster>>>,
    /// The cluster that `--endpoints` last led to.
    home: Mutex<Option<ClusterKey>>,
    changes: watch::Sender<()>,
}

/// A member, and all that is known about it.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Listing {
    /// The `member` label, if it has one yet.
    pub label: Option<String>,
    pub cluster: ClusterKey,
    pub identity: String,
    pub member: Member,
    pub addresses: Vec<SocketAddr>,
    /// Where it has answered, such as at a balancer.
    pub observed: Vec<SocketAddr>,
    pub alias: Option<SocketAddr>,
}

/// What a server has shown besides its ids.
#[derive(Clone, Copy)]
pub struct Sighting<'a> {
    pub address: SocketAddr,
    pub certificate: &'a Certificate,
    /// Empty if it has given none.
    pub list: &'a [Member],
}

impl Registry {
    pub fn new(connector: Arc<Connector>) -> Self {
        Self { connector, clusters: Mutex::default(), home: Mutex::default(), changes: watch::Sender::new(()) }
    }

    /// Tells of every change to a name, an address or an alias.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub fn all(&self) -> Vec<Arc<Cluster>> {
        self.clusters.lock().values().cloned().collect()
    }

    pub fn get(&self, id: ClusterKey) -> Option<Arc<Cluster>> {
        self.clusters.lock().get(&id).cloned()
    }

    /// The member that has answered with these ids. It is of a new cluster if it is a twin of all that have its id.
    pub fn identify(&self, Responder { cluster: id, member }: Responder, server: &Sighting<'_>) -> MemberKey {
        let same_id: Vec<_> = self.all().into_iter().filter(|cluster| cluster.key.id == id).collect();
        let fitting = same_id.iter().filter(|cluster| !cluster.is_twin(server, member));
        let best = fitting.min_by_key(|cluster| cluster.members.lock().observed_at(server.address).is_none());
        let twin = same_id.last().map_or(0, |last| last.key.twin.wrapping_add(1));
        MemberKey { cluster: best.map_or(ClusterKey { id, twin }, |best| best.key), member }
    }

    /// Notes who answered at an address.
    pub fn observe(&self, address: SocketAddr, responder: MemberKey) -> Arc<Cluster> {
        let own = self.get_or_add(responder.cluster);
        let mut changed = own.members.lock().observe(address, responder.member, Instant::now());
        for other in self.all().iter().filter(|other| other.key != own.key) {
            changed |= other.members.lock().observe_other_cluster(address);
        }
        if self.claim_alias(&own, responder.member) || changed {
            self.changed();
        }
        own
    }

    /// Takes up a cluster's list, and returns whether it is new. One that is not `current` is a cut-off
    /// member's, which is only better than none.
    pub fn learn(&self, id: ClusterKey, identity: &Arc<str>, list: &[Member], current: bool) -> bool {
        let cluster = self.get_or_add(id);
        let is_new = (current || cluster.list().is_empty()) && {
            let mut members = cluster.members.lock();
            members.identity = identity.clone();
            members.set_list(list)
        };
        let claimed = list.iter().filter(|member| self.claim_alias(&cluster, member.id)).count();
        let withdrawn = current && cluster.aliases.lock().follow(list);
        if is_new || withdrawn || claimed > 0 {
            self.changed();
        }
        is_new
    }

    /// The members that have answered the sidecar under this certificate.
    pub fn members_with(&self, certificate: &Certificate) -> Vec<MemberKey> {
        let mut found = Vec::new();
        for cluster in self.all() {
            let members = cluster.members.lock();
            let same = members.certificates().filter(|(shown, _)| shown.fingerprint == certificate.fingerprint);
            found.extend(same.map(|(_, member)| MemberKey { cluster: cluster.key, member }));
        }
        found
    }

    /// The member that an address belongs to.
    pub fn member_at(&self, address: SocketAddr) -> Option<MemberKey> {
        self.all().iter().find_map(|cluster| {
            Some(MemberKey { cluster: cluster.key, member: cluster.members.lock().member_at(address)? })
        })
    }

    /// The etcd name, with the id added if it is not unique. A member has none until it starts, and a
    /// new cluster's has none until it is known whether its namesake is gone.
    pub fn name_of(&self, MemberKey { cluster, member }: MemberKey) -> Option<String> {
        let own = self.get(cluster)?;
        let name = Some(own.members.lock().get(member)?.name.clone()).filter(|name| !name.is_empty())?;
        let mut is_shared = false;
        for other in self.all() {
            let is_namesake = |known: &Member| known.name == name && (other.key, known.id) != (cluster, member);
            if other.members.lock().list().iter().any(is_namesake) {
                if !own.is_reviewed() {
                    return None;
                }
                is_shared |= other.is_reviewed();
            }
        }
        // A name that had to be escaped or cut might now be another's, so it gets the id too.
        let short: String = printable(&name).chars().take(MAX_NAME).collect();
        Some(match cluster.twin {
            _ if !is_shared && short == name => short,
            0 => format!("{short}-{member}"),
            twin => format!("{short}-{member}-{twin}"),
        })
    }

    pub fn name_at(&self, address: SocketAddr) -> Option<String> {
        self.name_of(self.member_at(address)?)
    }

    pub fn label_at(&self, address: SocketAddr) -> MemberLabel {
        self.name_at(address).map_or_else(|| MemberLabel::Address(address.to_string()), MemberLabel::Name)
    }

    /// Once a member has answered at the address, only its own cluster's list vouches for the server there.
    pub fn target(&self, at: NamedAddress) -> Target {
        let (address, clusters) = (at.address, self.all());
        let owner = clusters.iter().find(|cluster| cluster.members.lock().observed_at(address).is_some());
        // Behind a router, the last to answer says nothing about the next.
        match owner.filter(|_| at.name.is_none() || !self.names_at(address).is_ambiguous()) {
            Some(owner) => self.target_in(owner, at, None),
            None => self.with_claims(at, clusters.iter().flat_map(|cluster| cluster.claims(address, None)).collect()),
        }
    }

    /// Where the server is thought to be of `cluster`, and perhaps to be `member`.
    pub fn target_in(&self, cluster: &Cluster, at: NamedAddress, member: Option<&Member>) -> Target {
        let claims = cluster.claims(at.address, member);
        self.with_claims(at, claims)
    }

    /// By what DNS has said so far.
    pub fn names_at(&self, address: SocketAddr) -> ServerNames {
        let name_here = |endpoint: &HostPort| {
            endpoint.server_name().filter(|_| self.connector.dns.is_known_at(endpoint, address)).map(str::to_owned)
        };
        let mut of_members = Vec::new();
        for cluster in self.all() {
            for member in cluster.known_members() {
                let responder = MemberKey { cluster: cluster.key, member: member.id };
                of_members.extend(member.client_endpoints().iter().filter_map(name_here).map(|name| (responder, name)));
            }
        }
        let of_endpoints = self.connector.settings.endpoints.iter().filter_map(name_here).collect();
        ServerNames { address, of_endpoints, of_members }
    }

    /// Every address that a cluster is or was at, once for each of its members that has a name there.
    pub fn addresses_of(&self, cluster: &Cluster) -> Vec<NamedAddress> {
        let addresses = cluster.members.lock().addresses();
        let named = |address| self.names_at(address).by_members(|member| member.cluster == cluster.key);
        addresses.into_iter().flat_map(named).collect()
    }

    pub fn alias_at(&self, address: SocketAddr) -> Option<(Arc<Cluster>, Member)> {
        self.all().into_iter().find_map(|cluster| {
            let member = cluster.aliases.lock().member_at(address)?.clone();
            Some((cluster, member))
        })
    }

    pub fn listings(&self) -> Vec<Listing> {
        let mut listings = Vec::new();
        for cluster in self.all() {
            for member in cluster.list() {
                let label = self.name_of(MemberKey { cluster: cluster.key, member: member.id });
                let addresses = cluster.members.lock().addresses_of(member.id);
                let observed = cluster.members.lock().observed_addresses_of(member.id);
                let alias = cluster.aliases.lock().address_of(member.id);
                let identity = cluster.members.lock().identity.to_string();
                listings.push(Listing { label, cluster: cluster.key, identity, member, addresses, observed, alias });
            }
        }
        listings
    }

    pub fn home(&self) -> Option<ClusterKey> {
        *self.home.lock()
    }

    /// An app that kept the last home's aliases would go on writing there, so they are withdrawn.
    pub fn set_home(&self, home: ClusterKey) {
        let last = self.home.lock().replace(home);
        if last == Some(home) {
            return;
        }
        if let Some(last) = last.filter(|last| *last != ClusterKey::NONE).and_then(|last| self.get(last)) {
            last.aliases.lock().follow(&[]);
            last.is_former_home.store(true, Ordering::Relaxed);
        }
        self.get(home).inspect(|home| home.is_former_home.store(false, Ordering::Relaxed));
        self.changed();
    }

    /// Past the limit, the cluster that has been silent for longest goes.
    pub fn get_or_add(&self, id: ClusterKey) -> Arc<Cluster> {
        let (home, mut clusters) = (self.home(), self.clusters.lock());
        if !clusters.contains_key(&id) && clusters.len() >= MAX_CLUSTERS {
            let others = clusters.values().filter(|cluster| Some(cluster.key) != home);
            let stalest = others.min_by_key(|cluster| cluster.last_heard()).map(|cluster| cluster.key);
            stalest.inspect(|id| _ = clusters.remove(id).map(|cluster| cluster.aliases.lock().follow(&[])));
            self.changed();
        }
        clusters.entry(id).or_insert_with(|| Cluster::new(id, self.connector.clone()).into()).clone()
    }

    pub(super) fn forget(&self, cluster: &Cluster) {
        self.clusters.lock().remove(&cluster.key);
        self.home.lock().take_if(|home| *home == cluster.key);
        cluster.aliases.lock().follow(&[]);
        self.changed();
    }

    pub(super) fn has_claimed_aliases(&self) -> bool {
        self.all().iter().any(|cluster| !cluster.list().is_empty() && cluster.aliases.lock().iter().next().is_some())
    }

    pub(super) fn changed(&self) {
        self.changes.send_replace(());
    }

    fn with_claims(&self, at: NamedAddress, mut claims: Vec<Claim>) -> Target {
        claims.extend(at.name.as_deref().map(Claim::own));
        let default_name = at.name.is_none().then(|| self.names_at(at.address).first().map(str::to_owned)).flatten();
        Target { at, default_name, claims }
    }

    /// Gives a cluster the alias that was made for its member before it was known.
    pub(super) fn claim_alias(&self, cluster: &Cluster, member: MemberId) -> bool {
        let alias = self.get(ClusterKey::NONE).and_then(|unclaimed| unclaimed.aliases.lock().remove(member));
        alias.map(|alias| cluster.aliases.lock().insert(alias)).is_some()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::config::ClusterSettings;
    use crate::pki::Identity;

    fn registry() -> Registry {
        let settings: ClusterSettings = crate::config::parse("");
        Registry::new(Connector::new(
            settings,
            watch::channel(vec![Identity::self_signed().into()]).1,
            Duration::ZERO,
            false,
        ))
    }

    fn learn(registry: &Registry, id: u64, name: &str, host: &str) -> MemberKey {
        let client_urls = vec![format!("https://{host}:2379")];
        registry.learn(
            MemberKey::of(id, id).cluster,
            &Arc::default(),
            &[Member { id: MemberId(id), name: name.into(), client_urls, ..Member::default() }],
            true,
        );
        MemberKey::of(id, id)
    }

    #[test]
    fn a_name_gets_its_id_only_while_two_live_clusters_share_it() {
        let registry = registry();
        let review = |responder: MemberKey| registry.get(responder.cluster).unwrap().set_reviewed();
        let old = learn(&registry, 0xa, "etcd-0", "a");
        review(old);
        let new = learn(&registry, 0xb, "etcd-0", "b");
        let names = || [old, new].map(|member| registry.name_of(member).unwrap_or_default());
        assert_eq!(names(), ["etcd-0", ""]);
        review(new);
        assert_eq!(names(), ["etcd-0-a", "etcd-0-b"]);
        registry.forget(&registry.get(old.cluster).unwrap());
        assert_eq!(names(), ["", "etcd-0"]);
    }

    #[test]
    fn another_cluster_cannot_vouch_for_a_known_address() {
        let (registry, address) = (registry(), "10.0.0.1:2379".parse().unwrap());
        let own = learn(&registry, 1, "a", "a");
        learn(&registry, 2, "b", "10.0.0.1");
        registry.observe(address, own);
        assert_eq!(
            registry.target(address.into()).claims.into_iter().map(|claim| claim.host).collect::<Vec<_>>(),
            ["a"]
        );
    }

    #[test]
    fn the_same_answer_again_is_no_change() {
        let registry = registry();
        let own = learn(&registry, 1, "a", "a");
        let changes = registry.changes();
        registry.observe("10.0.0.1:2379".parse().unwrap(), own);
        learn(&registry, 1, "a", "a");
        assert!(!changes.has_changed().unwrap());
        learn(&registry, 1, "a", "moved");
        assert!(changes.has_changed().unwrap());
    }

    #[test]
    fn a_server_with_the_same_ids_is_a_twin_if_its_urls_or_its_certificate_are_anothers() {
        let registry = registry();
        let own = learn(&registry, 1, "a", "a");
        let cluster = registry.observe("10.0.0.1:2379".parse().unwrap(), own);
        cluster.members.lock().probed(
            "10.0.0.1:2379".parse().unwrap(),
            own.member,
            &Certificate::for_names(&["a", "a.one"]),
        );
        let twin_of = |host: &str, names: &[&str]| {
            let list = [Member { client_urls: vec![format!("https://{host}:2379")], ..cluster.list().remove(0) }];
            let certificate = &Certificate::for_names(names);
            let server = Sighting { address: "10.0.0.2:2379".parse().unwrap(), certificate, list: &list };
            registry.identify(Responder::new(1, 1).unwrap(), &server).cluster.twin
        };
        assert_eq!([twin_of("a", &["a", "a.one"]), twin_of("a", &["a"])], [0, 0]);
        assert_eq!([twin_of("b", &["a", "a.one"]), twin_of("a", &["a", "a.two"])], [1, 1]);
    }

    #[test]
    fn clusters_are_bounded() {
        let registry = registry();
        (1..100).for_each(|id| _ = learn(&registry, id, "a", "a"));
        assert!(registry.all().len() == MAX_CLUSTERS && registry.get(MemberKey::of(99, 99).cluster).is_some());
    }
}
