//! What is known of one cluster. Plain data, which only the state machine changes.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;

use super::keys::ClusterKey;
use super::machine::List;
use crate::client::Claim;
use crate::etcd::{Member, MemberId};
use crate::net::{HostPort, is_local};
use crate::pki::Certificate;

const MAX_MEMBERS: usize = 64;
const MAX_OBSERVED: usize = 256;

#[derive(Clone)]
pub struct Cluster {
    pub key: ClusterKey,
    /// `None` until one has been read.
    pub(super) list: Option<List>,
    /// Rises whenever the list changes.
    pub list_version: u64,
    /// Members that the state file names. They stand in until there is a list.
    pub(super) remembered: Vec<Member>,
    /// What DNS has said of the endpoints that only one member advertises.
    dns: HashMap<HostPort, Vec<SocketAddr>>,
    /// The addresses of those endpoints. Behind a router, several members share one.
    resolved: BTreeSet<(SocketAddr, MemberId)>,
    /// Who last answered at each address. `None` is a member of another cluster.
    observed: BTreeMap<SocketAddr, Option<MemberId>>,
    /// The certificates that members have shown the sidecar's own calls, newest first.
    certificates: VecDeque<(Arc<Certificate>, MemberId)>,
    /// Where the sidecar's own call was last answered, and may still have a connection.
    pub(super) last_probed: Option<SocketAddr>,
    /// Whether it is known which older clusters this one replaces.
    pub(super) is_compared: bool,
    /// Whether it has been compared and its URLs have been resolved, or the time for that is up.
    pub is_settled: bool,
    /// It answered at none of its addresses when it was last looked for.
    pub is_silent: bool,
}

/// What a server has shown besides its ids.
#[derive(Clone, Copy)]
pub struct Sighting<'a> {
    pub address: SocketAddr,
    pub certificate: &'a Certificate,
    /// Empty if it has given none.
    pub list: &'a [Member],
}

impl Cluster {
    /// Empty until a list has been read.
    pub fn members(&self) -> &[Member] {
        self.list.as_ref().map_or(&[], |list| &list.members)
    }

    pub fn member(&self, id: MemberId) -> Option<&Member> {
        self.members().iter().find(|member| member.id == id)
    }

    /// The list, or until one is read, the members that the state file names.
    pub fn known_members(&self) -> &[Member] {
        self.list.as_ref().map_or(&self.remembered, |list| &list.members)
    }

    /// Whether the list came from a member with a leader, so that whoever it lacks has left.
    pub fn has_current_list(&self) -> bool {
        self.list.as_ref().is_some_and(|list| list.is_current)
    }

    /// Whether an app's list holds nothing new. One that is not complete may leave members out.
    pub fn agrees_with(&self, list: &[Member], is_complete: bool) -> bool {
        list.iter().all(|member| self.member(member.id).is_some_and(|known| known.client_urls == member.client_urls))
            && (!is_complete || self.members().len() <= list.len())
    }

    /// Newest first.
    pub fn certificates(&self) -> impl Iterator<Item = (&Certificate, MemberId)> {
        self.certificates.iter().map(|(certificate, member)| (&**certificate, *member))
    }

    /// The member that an address belongs to, unless another has answered there since.
    pub fn member_at(&self, address: SocketAddr) -> Option<MemberId> {
        let mut owners = self.resolved_at(address);
        let owner = owners.next().filter(|_| owners.next().is_none())?;
        self.observed.get(&address).is_none_or(|seen| *seen == Some(owner)).then_some(owner)
    }

    /// Whether the URLs of exactly one member lead to the address.
    pub fn is_members_own(&self, address: SocketAddr) -> bool {
        self.resolved_at(address).count() == 1
    }

    pub fn observed_at(&self, address: SocketAddr) -> Option<MemberId> {
        *self.observed.get(&address)?
    }

    /// A member that advertises `localhost` means its own machine, so loopback counts only once it has answered there.
    pub fn may_be_at(&self, member: MemberId, address: SocketAddr) -> bool {
        !is_local(address.ip()) || self.observed_at(address) == Some(member)
    }

    /// Where its own URLs lead, but for the addresses that someone else has taken.
    pub fn addresses_of(&self, member: MemberId) -> Vec<SocketAddr> {
        let is_its =
            |address: &SocketAddr| self.member_at(*address).is_some() || self.resolved_at(*address).count() > 1;
        self.resolved.iter().filter(|(_, id)| *id == member).map(|(address, _)| *address).filter(is_its).collect()
    }

    /// Where it has answered, such as at a load balancer.
    pub fn observed_addresses_of(&self, member: MemberId) -> Vec<SocketAddr> {
        self.observed.keys().copied().filter(|address| self.observed_at(*address) == Some(member)).collect()
    }

    pub fn voters_addresses(&self) -> Vec<(SocketAddr, MemberId)> {
        let votes = |id: &MemberId| self.member(*id).is_some_and(|member| !member.is_learner);
        self.resolved.iter().filter(|(_, id)| votes(id)).copied().collect()
    }

    /// Every address that the cluster is or was at. The first is where a connection may still be open.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        let mut addresses: Vec<_> =
            self.resolved.iter().map(|(address, _)| address).chain(self.observed.keys()).copied().collect();
        addresses.sort_by_key(|address| (Some(*address) != self.last_probed, *address));
        addresses.dedup();
        addresses
    }

    /// The names that the list lets a server prove, at each member's hosts.
    pub(super) fn claims(&self) -> Vec<Claim> {
        let of = |member| Member::endpoints(member).into_iter().map(move |endpoint| claim(member, endpoint.host));
        self.members().iter().flat_map(of).map(|claim| Claim { identity: self.identity(), ..claim }).collect()
    }

    /// The name of the identity that trusts the list's source.
    pub(super) fn identity(&self) -> Option<Arc<str>> {
        Some(self.list.as_ref()?.identity.clone())
    }

    /// Whether a server with this cluster's id is of another cluster all the same: it advertises other URLs for
    /// every member, or its certificate is for another server than the one that this member has shown.
    pub(super) fn is_twin(&self, member: MemberId, Sighting { address, certificate, list }: Sighting<'_>) -> bool {
        let known = self.known_members();
        let mut shown = self.certificates().filter(|(_, by)| *by == member).peekable();
        let last_shown = shown.peek().map(|(last, _)| *last);
        if self.observed_at(address) == Some(member)
            && shown.any(|(shown, _)| shown.fingerprint == certificate.fingerprint)
        {
            return false;
        }
        let has_same_urls = |listed: &Member| {
            let known = known.iter().find(|known| known.id == listed.id)?;
            // A member has none until it has started.
            (!known.client_urls.is_empty() && !listed.client_urls.is_empty())
                .then(|| known.client_urls == listed.client_urls)
        };
        let same_urls: Vec<_> = list.iter().filter_map(has_same_urls).collect();
        // A certificate for addresses alone changes whenever its member moves, and the list says where to.
        let has_moved = || {
            let own = list.iter().chain(known).filter(|listed| listed.id == member).flat_map(Member::endpoints);
            certificate.hosts().next().is_none()
                && own.filter(|own| !own.is_local()).any(|own| certificate.is_valid_for(&own.host))
        };
        !same_urls.is_empty() && !same_urls.contains(&true)
            || last_shown.is_some_and(|shown| !shown.is_like(certificate) && !has_moved())
    }

    /// At how many of its addresses another cluster answers.
    pub(super) fn taken_addresses(&self) -> usize {
        self.observed.values().filter(|occupant| occupant.is_none()).count()
    }

    /// The endpoints that only one member advertises.
    pub(super) fn own_endpoints(&self) -> Vec<HostPort> {
        self.members().iter().flat_map(|member| member.own_endpoints(self.members())).collect()
    }

    pub(super) fn is_resolved(&self) -> bool {
        self.own_endpoints().iter().all(|endpoint| self.dns.contains_key(endpoint))
    }

    fn resolved_at(&self, address: SocketAddr) -> impl Iterator<Item = MemberId> {
        self.resolved.iter().filter(move |(resolved, _)| *resolved == address).map(|(_, id)| *id)
    }
}

/// Each of these returns whether it has changed anything.
impl Cluster {
    pub(super) fn new(key: ClusterKey) -> Self {
        Self {
            key,
            list: None,
            list_version: 0,
            remembered: Vec::new(),
            dns: HashMap::new(),
            resolved: BTreeSet::new(),
            observed: BTreeMap::new(),
            certificates: VecDeque::new(),
            last_probed: None,
            is_compared: false,
            is_settled: false,
            is_silent: false,
        }
    }

    /// A list from a member that has no leader may be old, so it is used only while there is no other.
    pub(super) fn set_list(&mut self, mut list: List) -> bool {
        // MemberAdd's reply has the new member twice.
        list.members.truncate(MAX_MEMBERS);
        list.members.sort_by_key(|member| member.id);
        list.members.dedup_by_key(|member| member.id);
        if self.list.as_ref().is_some_and(|known| *known == list || !list.is_current) {
            return false;
        }
        self.observed.retain(|_, occupant| occupant.is_none_or(|id| list.members.iter().any(|member| member.id == id)));
        self.list = Some(list);
        self.list_version += 1;
        let endpoints = self.own_endpoints();
        self.dns.retain(|endpoint, _| endpoints.contains(endpoint));
        self.derive_addresses();
        true
    }

    pub(super) fn set_addresses(&mut self, endpoint: &HostPort, addresses: &[SocketAddr]) -> bool {
        if !self.own_endpoints().contains(endpoint) {
            return false;
        }
        self.dns.insert(endpoint.clone(), addresses.into());
        self.derive_addresses()
    }

    /// `occupant` is `None` for a member of another cluster, which matters only at this cluster's addresses.
    pub(super) fn observe(&mut self, address: SocketAddr, occupant: Option<MemberId>) -> bool {
        let is_its_address = || self.observed.contains_key(&address) || self.resolved_at(address).next().is_some();
        if self.observed.get(&address) == Some(&occupant) || occupant.is_none() && !is_its_address() {
            return false;
        }
        if self.observed.len() >= MAX_OBSERVED {
            self.observed.retain(|address, _| self.resolved.iter().any(|(resolved, _)| resolved == address));
        }
        self.observed.insert(address, occupant);
        if is_local(address.ip()) {
            self.derive_addresses();
        }
        true
    }

    /// For when the cluster has answered. Who has taken an address that it has left says nothing about a later outage.
    pub(super) fn drop_former_addresses(&mut self) -> bool {
        let before = self.observed.len();
        let resolved = &self.resolved;
        self.observed.retain(|address, occupant| occupant.is_some() || resolved.iter().any(|(own, _)| own == address));
        self.observed.len() != before
    }

    pub(super) fn add_certificate(&mut self, member: MemberId, certificate: Certificate) -> bool {
        let is_same = |shown: &Certificate| shown.fingerprint == certificate.fingerprint;
        if self.certificates().find(|(_, by)| *by == member).is_some_and(|(last, _)| is_same(last)) {
            return false;
        }
        self.certificates.retain(|(shown, by)| *by != member || !is_same(shown));
        self.certificates.truncate(MAX_MEMBERS - 1);
        self.certificates.push_front((certificate.into(), member));
        true
    }

    fn derive_addresses(&mut self) -> bool {
        let mut resolved = BTreeSet::new();
        for member in self.members() {
            let addresses = member.own_endpoints(self.members()).into_iter().filter_map(|own| self.dns.get(&own));
            let addresses = addresses.flatten().filter(|address| self.may_be_at(member.id, **address));
            resolved.extend(addresses.map(|address| (*address, member.id)));
        }
        std::mem::replace(&mut self.resolved, resolved) != self.resolved
    }
}

/// Lets the server at `host` prove any name of `member`'s but `localhost`, which any server may have.
pub fn claim(member: &Member, host: String) -> Claim {
    let names = member.endpoints().into_iter().filter(|endpoint| !endpoint.is_local() || endpoint.host == host);
    Claim { names: names.map(|endpoint| endpoint.host).collect(), host, identity: None }
}
