//! Who is in one cluster, and where. Plain data: it asks nobody, and is handed the time.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use crate::client::Claim;
use crate::etcd::{Member, MemberId};
use crate::pki::Certificate;

const MAX_MEMBERS: usize = 64;
const MAX_OBSERVED: usize = 256;

pub struct Members {
    /// Empty until one has been read.
    list: Vec<Member>,
    /// The name of the identity that trusts the list's source.
    pub identity: Arc<str>,
    /// Addresses that a member's own URLs lead to. Behind a router, several share one.
    resolved: BTreeSet<(SocketAddr, MemberId)>,
    observed: BTreeMap<SocketAddr, Occupant>,
    /// The certificates that members have answered under, newest last.
    certificates: VecDeque<(Certificate, MemberId)>,
    last_heard: Instant,
    last_address: Option<SocketAddr>,
}

/// Who last answered at an address.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Occupant {
    Member(MemberId),
    OtherCluster,
}

impl Members {
    pub fn new(now: Instant) -> Self {
        Self {
            list: Vec::new(),
            identity: Arc::default(),
            resolved: BTreeSet::new(),
            observed: BTreeMap::new(),
            certificates: VecDeque::new(),
            last_heard: now,
            last_address: None,
        }
    }

    pub fn list(&self) -> &[Member] {
        &self.list
    }

    pub fn get(&self, id: MemberId) -> Option<&Member> {
        self.list.iter().find(|member| member.id == id)
    }

    pub fn last_heard(&self) -> Instant {
        self.last_heard
    }

    /// Returns whether the list has changed.
    pub fn set_list(&mut self, list: &[Member]) -> bool {
        // MemberAdd's reply has the new member twice.
        let list: BTreeMap<_, _> = list.iter().take(MAX_MEMBERS).map(|member| (member.id, member)).collect();
        if list.values().copied().eq(&self.list) {
            return false;
        }
        self.resolved.retain(|(_, id)| list.contains_key(id));
        self.observed.retain(|_, occupant| !matches!(occupant, Occupant::Member(id) if !list.contains_key(id)));
        self.list = list.into_values().cloned().collect();
        true
    }

    /// Whether an app's list holds nothing new. One that is not `complete` may leave members out.
    pub fn agrees_with(&self, list: &[Member], complete: bool) -> bool {
        list.iter().all(|member| self.get(member.id).is_some_and(|known| known.client_urls == member.client_urls))
            && (!complete || self.list.len() <= list.len())
    }

    /// Notes that a member answered. Returns whether the address has changed hands.
    pub fn observe(&mut self, address: SocketAddr, member: MemberId, now: Instant) -> bool {
        self.last_heard = now;
        if self.observed.len() >= MAX_OBSERVED {
            self.observed.retain(|address, _| self.resolved.iter().any(|(resolved, _)| resolved == address));
        }
        self.occupy(address, Occupant::Member(member))
    }

    /// The same, for a member of another cluster.
    pub fn observe_other_cluster(&mut self, address: SocketAddr) -> bool {
        (self.resolved_at(address).next().is_some() || self.observed.contains_key(&address))
            && self.occupy(address, Occupant::OtherCluster)
    }

    /// Notes where the sidecar's own call was answered, and under which certificate.
    pub fn probed(&mut self, address: SocketAddr, member: MemberId, certificate: &Certificate) {
        self.last_address = Some(address);
        self.certificates.retain(|(shown, by)| (shown.fingerprint, *by) != (certificate.fingerprint, member));
        self.certificates.push_back((certificate.clone(), member));
        self.certificates.drain(..self.certificates.len().saturating_sub(MAX_MEMBERS));
    }

    /// Whether `member`, or else any, has answered under this certificate.
    pub fn has_shown(&self, fingerprint: u64, member: Option<MemberId>) -> bool {
        self.certificates()
            .any(|(shown, by)| shown.fingerprint == fingerprint && member.is_none_or(|member| member == by))
    }

    /// Newest first.
    pub fn certificates(&self) -> impl Iterator<Item = (&Certificate, MemberId)> {
        self.certificates.iter().rev().map(|(certificate, member)| (certificate, *member))
    }

    pub fn has_shown_any(&self, member: MemberId) -> bool {
        self.certificates.iter().any(|(_, by)| *by == member)
    }

    /// Notes addresses of a member's own URLs. If they are `all`, its others go. Returns whether anything changed.
    pub fn resolve(&mut self, member: MemberId, addresses: &[SocketAddr], all: bool) -> bool {
        let before = self.resolved.clone();
        self.resolved.retain(|(address, id)| !all || *id != member || addresses.contains(address));
        for address in addresses {
            if self.get(member).is_some() && self.may_be_at(member, *address) {
                self.resolved.insert((*address, member));
            }
        }
        self.resolved != before
    }

    /// Another host's `localhost` is not this pod's.
    pub fn may_be_at(&self, member: MemberId, address: SocketAddr) -> bool {
        !(address.ip().is_loopback() || address.ip().is_unspecified()) || self.observed_at(address) == Some(member)
    }

    /// The member that an address belongs to, unless another has answered there since.
    pub fn member_at(&self, address: SocketAddr) -> Option<MemberId> {
        let mut owners = self.resolved_at(address);
        let owner = owners.next().filter(|_| owners.next().is_none())?;
        self.observed.get(&address).is_none_or(|seen| *seen == Occupant::Member(owner)).then_some(owner)
    }

    pub fn observed_at(&self, address: SocketAddr) -> Option<MemberId> {
        match self.observed.get(&address)? {
            Occupant::Member(id) => Some(*id),
            Occupant::OtherCluster => None,
        }
    }

    pub fn addresses_of(&self, member: MemberId) -> Vec<SocketAddr> {
        let is_its =
            |address: &SocketAddr| self.member_at(*address).is_some() || self.resolved_at(*address).count() > 1;
        self.resolved.iter().filter(|(_, id)| *id == member).map(|(address, _)| *address).filter(is_its).collect()
    }

    pub fn observed_addresses_of(&self, member: MemberId) -> Vec<SocketAddr> {
        self.observed.keys().copied().filter(|address| self.observed_at(*address) == Some(member)).collect()
    }

    pub fn voters_addresses(&self) -> Vec<(SocketAddr, MemberId)> {
        let votes = |id: &MemberId| self.get(*id).is_some_and(|member| !member.is_learner);
        self.resolved.iter().filter(|(_, id)| votes(id)).copied().collect()
    }

    /// Every address that the cluster is or was at. The first is where a connection may still be open.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        let mut addresses: Vec<_> =
            self.resolved.iter().map(|(address, _)| address).chain(self.observed.keys()).copied().collect();
        addresses.sort_by_key(|address| (Some(*address) != self.last_address, *address));
        addresses.dedup();
        addresses
    }

    /// How many of those another cluster has.
    pub fn taken_addresses(&self) -> usize {
        self.observed.values().filter(|occupant| **occupant == Occupant::OtherCluster).count()
    }

    /// What the list says about the names at each member's hosts.
    pub fn claims(&self) -> Vec<Claim> {
        let of = |member| Member::endpoints(member).into_iter().map(move |endpoint| claim(member, endpoint.host));
        self.list.iter().flat_map(of).map(|claim| Claim { identity: Some(self.identity.clone()), ..claim }).collect()
    }

    fn resolved_at(&self, address: SocketAddr) -> impl Iterator<Item = MemberId> {
        self.resolved.range((address, MemberId::NONE)..=(address, MemberId(u64::MAX))).map(|(_, id)| *id)
    }

    fn occupy(&mut self, address: SocketAddr, occupant: Occupant) -> bool {
        let before = self.member_at(address);
        self.observed.insert(address, occupant);
        self.member_at(address) != before
    }
}

/// Lets the server at `host` prove any name of `member`'s but `localhost`, which says nothing.
pub fn claim(member: &Member, host: String) -> Claim {
    let names = member.endpoints().into_iter().filter(|endpoint| !endpoint.is_local() || endpoint.host == host);
    Claim { names: names.map(|endpoint| endpoint.host).collect(), host, identity: None }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const A: MemberId = MemberId(0xa);
    const B: MemberId = MemberId(0xb);

    fn list(ids: &[MemberId]) -> Vec<Member> {
        ids.iter()
            .map(|id| Member { id: *id, client_urls: vec![format!("https://{id}:2379")], ..Member::default() })
            .collect()
    }

    fn at(host: u8) -> SocketAddr {
        ([10, 0, 0, host], 2379).into()
    }

    fn two(now: Instant) -> Members {
        let mut members = Members::new(now);
        members.set_list(&list(&[A, B]));
        members.resolve(A, &[at(1)], true);
        members.resolve(B, &[at(2)], true);
        members
    }

    #[test]
    fn an_address_is_nobodys_while_a_stranger_answers_there() {
        let now = Instant::now();
        let mut members = two(now);
        assert!(members.observe_other_cluster(at(1)) && !members.observe_other_cluster(at(9)));
        assert_eq!((members.member_at(at(1)), members.taken_addresses(), members.last_heard()), (None, 1, now));

        let later = now + Duration::from_secs(5);
        assert!(members.observe(at(1), A, later) && members.observe(at(2), A, later));
        assert_eq!((members.member_at(at(1)), members.member_at(at(2)), members.last_heard()), (Some(A), None, later));
    }

    #[test]
    fn a_member_takes_its_addresses_with_it_when_it_moves_or_leaves() {
        let mut members = two(Instant::now());
        assert!(members.resolve(A, &[at(7)], true) && !members.resolve(A, &[at(7)], true));
        assert!(!members.set_list(&list(&[B, A, B])), "order and repeats are no change");
        assert!(members.set_list(&list(&[A])));
        assert_eq!(members.addresses(), [at(7)]);
    }

    #[test]
    fn loopback_is_a_members_only_once_it_has_answered_there() {
        let (mut members, local) = (two(Instant::now()), "127.0.0.1:2379".parse().unwrap());
        assert!(!members.resolve(A, &[local], false));
        members.observe(local, A, Instant::now());
        assert!(!members.resolve(B, &[local], false) && members.resolve(A, &[local], false));
    }

    #[test]
    fn only_a_complete_list_shows_that_a_member_has_left() {
        let members = two(Instant::now());
        assert!(members.agrees_with(&list(&[A]), false) && !members.agrees_with(&list(&[A]), true));
        assert!(!members.agrees_with(&list(&[A, B, MemberId(3)]), true));
    }

    #[test]
    fn the_address_that_last_answered_is_asked_first() {
        let mut members = two(Instant::now());
        let certificate = Certificate::for_names(&["b"]);
        members.probed(at(2), B, &certificate);
        assert_eq!(members.addresses(), [at(2), at(1)]);
        let has_shown = |member| members.has_shown(certificate.fingerprint, member);
        assert!(has_shown(None) && has_shown(Some(B)) && !has_shown(Some(A)));
    }
}
