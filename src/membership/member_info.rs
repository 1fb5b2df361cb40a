//! Keeps `member_info` in step with the snapshot, and does the housekeeping that is due once a minute.

use std::sync::Arc;
use std::time::Instant;

use futures_util::FutureExt;
use tokio::time;

use super::{Listing, MemberKey, Membership, REFRESH_INTERVAL, Snapshot};
use crate::client::Connector;
use crate::net::Age;
use crate::telemetry::{MemberInfo, Telemetry};

pub async fn export_member_info(membership: Arc<Membership>, telemetry: Arc<Telemetry>) {
    let mut changes = membership.changes();
    let mut minutes = time::interval(REFRESH_INTERVAL);
    loop {
        tokio::select! {
            _ = changes.changed() => {
                let snapshot = membership.snapshot();
                telemetry.set_members(snapshot.listings(|_| None).into_iter().flat_map(rows).collect());
                telemetry.set_gone(gone(&snapshot));
            }
            _ = minutes.tick() => {
                // So that their names are known, for SNI, when an app dials their addresses.
                let Connector { dns, settings, .. } = &*membership.connector;
                for endpoint in &settings.endpoints {
                    _ = dns.addresses(endpoint, Age::Fresh).now_or_never();
                }
                membership.close_idle_connections();
                telemetry.expire(Instant::now());
            }
        }
    }
}

/// An app cannot dial a member whose name has gone, so no error would ever show it. Where no member has an address,
/// their names are simply not meant for this network.
fn gone(snapshot: &Snapshot) -> Vec<String> {
    let mut names = Vec::new();
    for cluster in snapshot.clusters().filter(|cluster| cluster.is_resolved()) {
        let members = cluster.members();
        if members.iter().all(|member| cluster.addresses_of(member.id).is_empty()) {
            continue;
        }
        for member in members {
            let has_name = member.own_endpoints(members).iter().any(|endpoint| !endpoint.is_local());
            if has_name && cluster.addresses_of(member.id).is_empty() {
                names.extend(snapshot.name_of(MemberKey { cluster: cluster.key, member: member.id }));
            }
        }
    }
    names
}

fn rows(Listing { label, cluster, member, addresses, .. }: Listing) -> Vec<MemberInfo> {
    let Some(name) = label else { return Vec::new() };
    let row = |address| MemberInfo { name: name.clone(), id: member.id, cluster: cluster.id, address };
    if addresses.is_empty() { vec![row(None)] } else { addresses.into_iter().map(Some).map(row).collect() }
}
