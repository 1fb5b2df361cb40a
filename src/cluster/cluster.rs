//! One cluster: its id, its members, their aliases, and the way to them.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use futures_util::future::join_all;
use parking_lot::Mutex;

use super::aliases::Aliases;
use super::keys::ClusterKey;
use super::members::{Members, claim};
use super::registry::Sighting;
use super::succession::Silence;
use crate::client::{Claim, Connector, Target};
use crate::etcd::{Member, MemberId};
use crate::net::{Age, HostPort, NamedAddress};

pub struct Cluster {
    /// [`ClusterKey::NONE`] holds the aliases whose cluster is not known yet.
    pub key: ClusterKey,
    pub members: Mutex<Members>,
    pub aliases: Mutex<Aliases>,
    connector: Arc<Connector>,
    /// Whether it is known which other clusters it replaces.
    reviewed: AtomicBool,
    /// `--endpoints` led here, and now lead elsewhere.
    pub is_former_home: AtomicBool,
}

impl Cluster {
    pub(super) fn new(key: ClusterKey, connector: Arc<Connector>) -> Self {
        let members = Mutex::new(Members::new(Instant::now()));
        Self {
            key,
            members,
            aliases: Mutex::default(),
            connector,
            reviewed: false.into(),
            is_former_home: false.into(),
        }
    }

    pub fn list(&self) -> Vec<Member> {
        self.members.lock().list().to_vec()
    }

    /// Whether a server with this cluster's id is of another cluster all the same: it advertises other URLs for
    /// every member, or has another server's certificate than the one that this member has shown.
    pub(super) fn is_twin(&self, server: &Sighting<'_>, member: MemberId) -> bool {
        let (known, members) = (self.known_members(), self.members.lock());
        let Sighting { address, certificate, list } = *server;
        if members.observed_at(address) == Some(member) && members.has_shown(certificate.fingerprint, Some(member)) {
            return false;
        }
        let started = list.iter().filter(|listed| !listed.client_urls.is_empty());
        let same_urls: Vec<_> = started
            .filter_map(|listed| {
                let known = known.iter().find(|known| known.id == listed.id && !known.client_urls.is_empty())?;
                Some(known.client_urls == listed.client_urls)
            })
            .collect();
        // A certificate for addresses alone changes whenever its member moves, and the list says where to.
        let has_moved = || {
            let own = list.iter().chain(&known).filter(|listed| listed.id == member).flat_map(Member::endpoints);
            certificate.hosts().next().is_none()
                && own.filter(|own| !own.is_local()).any(|own| certificate.is_valid_for(&own.host))
        };
        let last_shown = members.certificates().find(|(_, by)| *by == member);
        !same_urls.is_empty() && !same_urls.contains(&true)
            || last_shown.is_some_and(|(shown, _)| !shown.is_like(certificate) && !has_moved())
    }

    /// Only this cluster's list vouches for the server. If that is thought to be `member`, it may prove its names.
    pub(super) fn claims(&self, address: SocketAddr, member: Option<&Member>) -> Vec<Claim> {
        let members = self.members.lock();
        let identity = Some(members.identity.clone()).filter(|_| !members.list().is_empty());
        let own = member.map(|member| Claim { identity, ..claim(member, address.ip().to_string()) });
        members.claims().into_iter().chain(own).collect()
    }

    /// The list, or until one is read, the members that have aliases.
    pub(super) fn known_members(&self) -> Vec<Member> {
        match self.list() {
            list if list.is_empty() => self.aliases.lock().iter().map(|alias| alias.member.clone()).collect(),
            list => list,
        }
    }

    /// Resolves the members' own URLs, so that their addresses have names even while they are down.
    /// `changed` is called as answers come, since one slow name must not hold up the others.
    pub(super) async fn resolve(&self, changed: impl Fn()) {
        let list = self.list();
        let note = |member: &Member, addresses: &[SocketAddr], all| {
            if self.members.lock().resolve(member.id, addresses, all) {
                changed();
            }
        };
        let resolve_member = async |member: &Member| {
            let resolve = async |endpoint: HostPort| {
                let addresses = self.connector.dns.addresses(&endpoint, Age::Fresh).await;
                note(member, &addresses, false);
                addresses
            };
            note(member, &join_all(member.own_endpoints(&list).into_iter().map(resolve)).await.concat(), true);
        };
        join_all(list.iter().map(resolve_member)).await;
    }

    /// Where its URLs lead, for a cluster that is known only from its aliases.
    pub(super) async fn remembered_targets(&self) -> Vec<Target> {
        let members = if self.list().is_empty() { self.known_members() } else { Vec::new() };
        let resolve = async |(endpoint, member): (HostPort, &Member)| {
            let addresses = self.connector.dns.addresses(&endpoint, Age::Recent).await;
            let target = |address| Target {
                at: NamedAddress { address, name: endpoint.server_name().map(str::to_owned) },
                default_name: None,
                claims: self.claims(address, Some(member)),
            };
            addresses.into_iter().map(target).collect::<Vec<_>>()
        };
        let endpoints = members.iter().flat_map(|member| member.endpoints().into_iter().map(move |url| (url, member)));
        join_all(endpoints.filter(|(endpoint, _)| !endpoint.is_local()).map(resolve).collect::<Vec<_>>()).await.concat()
    }

    pub(super) fn silence(&self, now: Instant) -> Silence {
        let known = self.known_members();
        let members = self.members.lock();
        Silence {
            members: known,
            duration: now.saturating_duration_since(members.last_heard()),
            addresses: members.addresses().len(),
            taken: members.taken_addresses(),
        }
    }

    pub(super) fn last_heard(&self) -> Instant {
        self.members.lock().last_heard()
    }

    pub(super) fn is_reviewed(&self) -> bool {
        self.reviewed.load(Ordering::Relaxed)
    }

    pub fn set_reviewed(&self) {
        self.reviewed.store(true, Ordering::Relaxed);
    }
}
