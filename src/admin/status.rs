//! The bodies of `/status` and `/members`.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use crate::config::Published;
use crate::membership::Listing;
use crate::proxy::Proxy;
use crate::relay::splice_trial;
use crate::telemetry::{PolicyInfo, ProblemCount, printable};

/// What `/status` shows. Its form may change between releases.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Status {
    pub settings: Published,
    pub ktls_enabled: bool,
    /// Set once `--ktls auto` has measured.
    pub splice_trial: Option<splice_trial::Outcome>,
    /// Whether the rules capture the sidecar's own connections, so that it can reach no member.
    pub is_captured: bool,
    pub members: Vec<Listing>,
    /// The names of those that an app has a connection to.
    pub members_in_use: Vec<String>,
    /// Whether a member has ever answered an app.
    pub has_served: bool,
    pub enforces_policy: bool,
    /// The reason for each avoided member, by its name.
    pub avoided: BTreeMap<String, String>,
    pub old_identity_connections: usize,
    pub counted: Vec<ProblemCount>,
    pub policy: Option<PolicyInfo>,
}

/// An entry of `/members`.
#[derive(serde::Serialize)]
pub struct MemberRow {
    name: String,
    id: String,
    cluster_id: String,
    learner: bool,
    client_urls: Vec<String>,
    peer_urls: Vec<String>,
    addresses: Vec<SocketAddr>,
    alias: Option<SocketAddr>,
}

impl Status {
    pub fn of(proxy: &Proxy, is_captured: bool) -> Self {
        let mut avoided = BTreeMap::new();
        for member in proxy.health.avoided() {
            avoided.insert(member.label.as_str().to_owned(), member.sickness.label().to_owned());
        }
        Self {
            avoided,
            old_identity_connections: proxy.telemetry.old_identity_connections(),
            settings: Published::of(&proxy.settings),
            ktls_enabled: proxy.membership.connector.handover.is_possible(),
            splice_trial: splice_trial::outcome(),
            is_captured,
            members: proxy.listings(),
            members_in_use: proxy.telemetry.members_in_use(),
            has_served: proxy.telemetry.problems.since_last_answered().is_some(),
            enforces_policy: proxy.enforces_policy(),
            counted: proxy.telemetry.counted(),
            policy: proxy.telemetry.policy(),
        }
    }

    /// The problems whose count has risen since `earlier`.
    pub fn counted_since(self, earlier: &Self) -> Vec<ProblemCount> {
        let is_old = |now: &ProblemCount| {
            earlier.counted.iter().any(|then| {
                (then.problem, &then.member, &then.address, then.count)
                    == (now.problem, &now.member, &now.address, now.count)
            })
        };
        self.counted.into_iter().filter(|counted| !is_old(counted)).collect()
    }
}

impl From<Listing> for MemberRow {
    fn from(Listing { label, cluster, member, addresses, alias, .. }: Listing) -> Self {
        Self {
            name: label.unwrap_or_default(),
            id: member.id.to_string(),
            cluster_id: cluster.id.to_string(),
            learner: member.is_learner,
            client_urls: member.client_urls.iter().map(printable).collect(),
            peer_urls: member.peer_urls.iter().map(printable).collect(),
            addresses,
            alias,
        }
    }
}
