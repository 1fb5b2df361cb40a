//! What is known about who is where. Plain data: it asks nobody.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::time::Instant;

use crate::net::HostPort;
use crate::protocol::Member;
use crate::upstream::Claim;

const MAX_CLUSTERS: usize = 16;
const MAX_MEMBERS: usize = 64;
const MAX_SIGHTINGS: usize = 1024;
const MAX_NAME: usize = 128;

#[derive(Default)]
pub struct Roster {
    clusters: BTreeMap<u64, Cluster>,
    /// Addresses that a member's own URLs lead to.
    homes: BTreeMap<SocketAddr, u64>,
    /// Who last answered at an address.
    sightings: HashMap<SocketAddr, u64>,
}

struct Cluster {
    members: Vec<Member>,
    heard: Instant,
}

/// A member as `/members` shows it.
#[derive(serde::Serialize)]
pub struct Listing {
    pub name: String,
    pub id: String,
    pub cluster_id: String,
    pub learner: bool,
    pub client_urls: Vec<String>,
    pub peer_urls: Vec<String>,
    pub addresses: Vec<SocketAddr>,
    pub alias: Option<SocketAddr>,
}

impl Roster {
    /// Replaces a cluster's list, and returns the ids of those that have left.
    pub fn learn(&mut self, cluster: u64, mut members: Vec<Member>, now: Instant) -> Vec<u64> {
        members.truncate(MAX_MEMBERS);
        let stays = |id: &u64| members.iter().any(|member| member.id == *id);
        let departed = self.members(cluster).iter().map(|member| member.id).filter(|id| !stays(id)).collect();
        self.clusters.insert(cluster, Cluster { members, heard: now });
        if self.clusters.len() > MAX_CLUSTERS
            && let Some((&stalest, _)) = self.clusters.iter().min_by_key(|(_, cluster)| cluster.heard)
        {
            self.clusters.remove(&stalest);
        }
        let known: Vec<_> = self.everyone().map(|(_, member)| member.id).collect();
        self.homes.retain(|_, id| known.contains(id));
        departed
    }

    pub fn saw(&mut self, address: SocketAddr, member: u64) {
        if self.sightings.len() >= MAX_SIGHTINGS {
            self.sightings.retain(|address, _| self.homes.contains_key(address));
        }
        self.sightings.insert(address, member);
    }

    pub fn add_home(&mut self, address: SocketAddr, member: u64) {
        if self.member(member).is_some() {
            self.homes.insert(address, member);
        }
    }

    pub fn retain_homes(&mut self, member: u64, current: &[SocketAddr]) {
        self.homes.retain(|address, id| *id != member || current.contains(address));
    }

    /// The member that an address belongs to, unless another has answered there since.
    pub fn member_at(&self, address: SocketAddr) -> Option<u64> {
        let home = *self.homes.get(&address)?;
        self.sightings.get(&address).is_none_or(|seen| *seen == home).then_some(home)
    }

    pub fn homes_of(&self, member: u64) -> Vec<SocketAddr> {
        self.homes.keys().copied().filter(|address| self.member_at(*address) == Some(member)).collect()
    }

    pub fn seen_at(&self, address: SocketAddr) -> Option<u64> {
        self.sightings.get(&address).copied()
    }

    pub fn sightings_of(&self, member: u64) -> Vec<SocketAddr> {
        self.sightings.iter().filter(|(_, seen)| **seen == member).map(|(address, _)| *address).collect()
    }

    pub fn cluster_ids(&self) -> Vec<u64> {
        self.clusters.keys().copied().collect()
    }

    pub fn members(&self, cluster: u64) -> &[Member] {
        self.clusters.get(&cluster).map_or(&[], |cluster| &cluster.members)
    }

    /// A member and its cluster's id.
    pub fn member(&self, id: u64) -> Option<(u64, &Member)> {
        self.everyone().find(|(_, member)| member.id == id)
    }

    /// The etcd name, with the id added if it is not unique. A member has none until it starts.
    pub fn name_of(&self, id: u64) -> Option<String> {
        let name = Some(&self.member(id)?.1.name).filter(|name| !name.is_empty())?;
        let shared = self.everyone().any(|(_, other)| other.id != id && other.name == *name);
        let short: String = name.chars().take(MAX_NAME).collect();
        Some(if shared || short != *name { format!("{short}-{id:x}") } else { short })
    }

    /// What the member lists say about the names at an address. Once a member has answered there,
    /// only its own cluster's list counts.
    pub fn claims(&self, address: SocketAddr) -> Vec<Claim> {
        let owner = self.seen_at(address).and_then(|id| self.member(id)).map(|(cluster, _)| cluster);
        let members = self.everyone().filter(|(cluster, _)| owner.is_none_or(|owner| owner == *cluster));
        members.flat_map(|(_, member)| places(member).into_iter().map(|place| claim(member, place.host))).collect()
    }

    pub fn listings(&self) -> Vec<Listing> {
        let listing = |(cluster, member): (u64, &Member)| Listing {
            name: self.name_of(member.id).unwrap_or_default(),
            id: format!("{:x}", member.id),
            cluster_id: format!("{cluster:x}"),
            learner: member.is_learner,
            client_urls: member.client_urls.clone(),
            peer_urls: member.peer_urls.clone(),
            addresses: self.homes_of(member.id),
            alias: None,
        };
        self.everyone().map(listing).collect()
    }

    fn everyone(&self) -> impl Iterator<Item = (u64, &Member)> {
        self.clusters.iter().flat_map(|(id, cluster)| cluster.members.iter().map(|member| (*id, member)))
    }
}

/// Where a member's URLs say that it is: at each client URL, and at its peer URLs' hosts.
pub fn places(member: &Member) -> Vec<HostPort> {
    let clients = parse_all(&member.client_urls);
    let mut places = clients.clone();
    for peer in parse_all(&member.peer_urls) {
        for client in &clients {
            let place = HostPort { host: peer.host.clone(), port: client.port };
            if !places.contains(&place) {
                places.push(place);
            }
        }
    }
    places.retain(|place| !place.ip().is_some_and(|ip| ip.is_unspecified()));
    places
}

/// The places that no other member of `list` names too, as all do with a Service or `localhost`.
pub fn own_places(member: &Member, list: &[Member]) -> Vec<HostPort> {
    let others: Vec<_> = list.iter().filter(|other| other.id != member.id).flat_map(places).collect();
    places(member).into_iter().filter(|place| !others.contains(place)).collect()
}

/// Lets the server at `host` prove any name of `member`'s but `localhost`, which says nothing.
pub fn claim(member: &Member, host: String) -> Claim {
    let names = places(member).into_iter().filter(|place| !place.is_local() || place.host == host);
    Claim { names: names.map(|place| place.host).collect(), host }
}

fn parse_all(urls: &[String]) -> Vec<HostPort> {
    urls.iter().take(16).filter_map(|url| HostPort::from_url(url)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn member(id: u64, name: &str, client: &str) -> Member {
        let peer_urls = vec![format!("https://peer-{id}:2380")];
        Member { id, name: name.into(), peer_urls, client_urls: vec![client.into()], is_learner: false }
    }

    #[test]
    fn a_name_that_two_clusters_share_gets_its_id() {
        let mut roster = Roster::default();
        roster.learn(1, vec![member(0xa, "etcd-0", "https://a:2379")], Instant::now());
        assert_eq!(roster.name_of(0xa).unwrap(), "etcd-0");
        roster.learn(2, vec![member(0xb, "etcd-0", "https://b:2379")], Instant::now());
        assert_eq!([0xa, 0xb].map(|id| roster.name_of(id).unwrap()), ["etcd-0-a", "etcd-0-b"]);
    }

    #[test]
    fn a_url_that_all_advertise_is_nobodys_own() {
        let list = [member(1, "a", "https://service:2379"), member(2, "b", "https://service:2379")];
        assert_eq!(own_places(&list[0], &list), [HostPort { host: "peer-1".into(), port: 2379 }]);
    }

    #[test]
    fn another_cluster_cannot_vouch_for_a_known_address() {
        let (mut roster, address) = (Roster::default(), "10.0.0.1:2379".parse().unwrap());
        roster.learn(1, vec![member(1, "a", "https://a:2379")], Instant::now());
        roster.learn(2, vec![member(2, "b", "https://10.0.0.1:2379")], Instant::now());
        roster.saw(address, 1);
        let hosts: Vec<_> = roster.claims(address).into_iter().map(|claim| claim.host).collect();
        assert_eq!(hosts, ["a", "peer-1"]);
    }
}
