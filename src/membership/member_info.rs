//! Keeps `member_info` in step with the snapshot, and does the housekeeping that is due once a minute.

use std::sync::Arc;
use std::time::Instant;

use futures_util::FutureExt;
use tokio::time;

use super::{Listing, Membership, REFRESH_INTERVAL};
use crate::client::Connector;
use crate::net::Age;
use crate::telemetry::{MemberInfo, Telemetry};

pub async fn export_member_info(membership: Arc<Membership>, telemetry: Arc<Telemetry>) {
    let mut changes = membership.changes();
    let mut minutes = time::interval(REFRESH_INTERVAL);
    loop {
        tokio::select! {
            _ = changes.changed() => {
                telemetry.set_members(membership.snapshot().listings(|_| None).into_iter().flat_map(rows).collect());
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

fn rows(Listing { label, cluster, member, addresses, .. }: Listing) -> Vec<MemberInfo> {
    let Some(name) = label else { return Vec::new() };
    let row = |address| MemberInfo { name: name.clone(), id: member.id, cluster: cluster.id, address };
    if addresses.is_empty() { vec![row(None)] } else { addresses.into_iter().map(Some).map(row).collect() }
}
