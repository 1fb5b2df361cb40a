//! Who is at which address. Everything here runs beside the data path, on connections of its own.

mod aliases;
mod locate;
mod probe;
mod rewrite;
pub mod roster;
pub mod state;

use std::net::SocketAddr;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time;

use crate::config::RunSettings;
use crate::net::Cache;
use crate::protocol::{Member, Responder};
use crate::telemetry::{MemberLabel, Telemetry};
use crate::upstream::{Age, Claim, Upstream};
pub use aliases::{Aliases, NewAlias};
use probe::Probe;
pub use roster::Listing;
use roster::Roster;

/// How often a cluster's list is read again when nothing else prompts it.
const REFRESH_INTERVAL: Duration = Duration::from_secs(60);
/// How long a label waits for the members' names to resolve.
const SURVEY_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Directory {
    pub aliases: Aliases,
    settings: Arc<RunSettings>,
    upstream: Arc<Upstream>,
    telemetry: Arc<Telemetry>,
    roster: Mutex<Roster>,
    /// By address, and by the member whose names the server may prove, if any.
    probes: Cache<(SocketAddr, Option<u64>), Probe>,
    /// Whether an address has led to the same member many times over.
    steadiness: Cache<(SocketAddr, u64), bool>,
    /// The cluster that `--endpoints` lead to.
    home_cluster: Mutex<Option<u64>>,
    next_pick: OnceLock<AtomicUsize>,
}

impl Directory {
    pub fn new(
        settings: Arc<RunSettings>,
        upstream: Arc<Upstream>,
        telemetry: Arc<Telemetry>,
        aliases: Aliases,
    ) -> Arc<Self> {
        Arc::new(Self {
            aliases,
            settings,
            upstream,
            telemetry,
            roster: Mutex::default(),
            probes: Cache::default(),
            steadiness: Cache::default(),
            home_cluster: Mutex::default(),
            next_pick: OnceLock::new(),
        })
    }

    /// The name of the member that an address belongs to, if that is known.
    pub fn name_at(&self, address: SocketAddr) -> Option<MemberLabel> {
        let roster = self.roster.lock();
        roster.name_of(roster.member_at(address)?).map(MemberLabel::Name)
    }

    pub fn label_at(&self, address: SocketAddr) -> MemberLabel {
        self.name_at(address).unwrap_or_else(|| MemberLabel::Address(address.to_string()))
    }

    /// Notes who answered an app at `address`, and returns its name if that is known.
    pub fn answered(&self, address: SocketAddr, responder: Responder) -> Option<MemberLabel> {
        let mut roster = self.roster.lock();
        roster.saw(address, responder.member);
        roster.name_of(responder.member).map(MemberLabel::Name)
    }

    /// Reads the member list at an address that is new, or where an unknown member has answered.
    pub async fn discover(self: &Arc<Self>, address: SocketAddr, responder: Option<Responder>) -> Option<MemberLabel> {
        let max_age = if responder.is_some() { probe::BRIEFLY } else { REFRESH_INTERVAL };
        let probed = self.probe(address, None, max_age).await;
        if let Some(responder) = responder {
            return self.answered(address, responder);
        }
        let survey = self.survey(probed.ok()?.responder.cluster);
        _ = time::timeout(SURVEY_TIMEOUT, survey).await;
        self.name_at(address)
    }

    /// For a connection that got no name at first: the name if it has come, else asks again in time.
    pub fn name_later(self: &Arc<Self>, address: SocketAddr, responder: Option<Responder>) -> Option<MemberLabel> {
        let name = responder.map_or_else(|| self.name_at(address), |responder| self.answered(address, responder));
        if name.is_none() {
            drop(self.probe(address, None, REFRESH_INTERVAL));
        }
        name
    }

    /// The names that the member lists allow at an address.
    pub fn claims(&self, address: SocketAddr, member: Option<&Member>) -> Vec<Claim> {
        let mut claims = self.roster.lock().claims(address);
        claims.extend(member.map(|member| roster::claim(member, address.ip().to_string())));
        claims
    }

    pub fn listings(&self) -> Vec<Listing> {
        let mut listings = self.roster.lock().listings();
        for listing in &mut listings {
            listing.alias = u64::from_str_radix(&listing.id, 16).ok().and_then(|id| self.aliases.address_of(id));
        }
        listings
    }

    /// Follows members that join, move and leave, and lets departed ones' series go.
    pub async fn keep_current(self: Arc<Self>) {
        loop {
            time::sleep(REFRESH_INTERVAL).await;
            let clusters = self.roster.lock().cluster_ids();
            join_all(clusters.into_iter().map(|cluster| self.refresh(cluster))).await;
            self.telemetry.expire(Instant::now());
        }
    }

    async fn refresh(self: &Arc<Self>, cluster: u64) {
        self.survey(cluster).await;
        let addresses: Vec<_> = {
            let roster = self.roster.lock();
            let of = |member: &Member| [roster.homes_of(member.id), roster.sightings_of(member.id)].concat();
            roster.members(cluster).iter().flat_map(of).collect()
        };
        for address in addresses {
            if self.probe(address, None, REFRESH_INTERVAL / 2).await.is_ok_and(|answer| answer.serves) {
                return;
            }
        }
    }

    /// Resolves the members' own URLs, so that their addresses have names even while they are down.
    async fn survey(&self, cluster: u64) {
        let members = self.roster.lock().members(cluster).to_vec();
        let survey_one = async |member: &Member| {
            let resolve = async |place: crate::net::HostPort| {
                let mut addresses = self.upstream.dns.addresses(&place, Age::Recent).await;
                let mut roster = self.roster.lock();
                // Another host's `localhost` is not this pod's.
                addresses.retain(|address| !address.ip().is_loopback() || roster.seen_at(*address) == Some(member.id));
                addresses.iter().for_each(|address| roster.add_home(*address, member.id));
                addresses
            };
            let addresses = join_all(roster::own_places(member, &members).into_iter().map(resolve)).await.concat();
            self.roster.lock().retain_homes(member.id, &addresses);
        };
        self.publish();
        join_all(members.iter().map(survey_one)).await;
        self.publish();
    }

    fn publish(&self) {
        let mut rows = Vec::new();
        for Listing { name, id, cluster_id, addresses, .. } in self.roster.lock().listings() {
            let mut addresses: Vec<_> = addresses.iter().map(SocketAddr::to_string).collect();
            if addresses.is_empty() {
                addresses.push(String::new());
            }
            rows.extend(addresses.into_iter().map(|address| [name.clone(), id.clone(), cluster_id.clone(), address]));
        }
        rows.retain(|[name, ..]| !name.is_empty());
        self.telemetry.set_members(rows);
    }
}
