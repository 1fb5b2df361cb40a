//! The background work that keeps the registry, `member_info` and the state file current.

use std::sync::Arc;
use std::time::Instant;

use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::time;

use super::alias_store::AliasStore;
use super::discovery::{Discovery, REFRESH_INTERVAL};
use super::registry::Listing;
use crate::client::Connector;
use crate::net::Age;
use crate::telemetry::{MemberInfo, Telemetry};

pub fn start_upkeep(discovery: &Arc<Discovery>, aliases: &Arc<AliasStore>, telemetry: &Arc<Telemetry>) {
    telemetry.health.spawn("refresh", refresh(discovery.clone(), telemetry.clone()));
    telemetry.health.spawn("member_info", publish(discovery.clone(), telemetry.clone()));
    telemetry.health.spawn("state file", aliases.clone().keep_saved());
}

/// The first round is for restored aliases, whose members may have left meanwhile.
async fn refresh(discovery: Arc<Discovery>, telemetry: Arc<Telemetry>) {
    loop {
        // So that their names are known, for SNI, when an app dials their addresses.
        let Connector { dns, settings, .. } = &*discovery.connector;
        settings.endpoints.iter().for_each(|endpoint| _ = dns.addresses(endpoint, Age::Fresh).now_or_never());
        join_all(discovery.registry.all().into_iter().map(|cluster| discovery.refresh(cluster))).await;
        discovery.close_idle_connections();
        telemetry.expire(Instant::now());
        time::sleep(REFRESH_INTERVAL).await;
    }
}

async fn publish(discovery: Arc<Discovery>, telemetry: Arc<Telemetry>) {
    let mut changes = discovery.registry.changes();
    loop {
        telemetry.set_members(discovery.registry.listings().into_iter().flat_map(rows).collect());
        _ = changes.changed().await;
    }
}

fn rows(Listing { label, cluster, member, addresses, .. }: Listing) -> Vec<MemberInfo> {
    let Some(name) = label else { return Vec::new() };
    let row = |address| MemberInfo { name: name.clone(), id: member.id, cluster: cluster.id, address };
    if addresses.is_empty() { vec![row(None)] } else { addresses.into_iter().map(Some).map(row).collect() }
}
