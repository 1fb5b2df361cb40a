//! Makes aliases, for all clusters from one range of ports, and keeps them across restarts.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::alias_file::{AliasFile, Entry};
use super::aliases::{self, Alias, PORTS};
use super::cluster::Cluster;
use super::discovery::{Discovery, REFRESH_INTERVAL};
use super::keys::ClusterKey;
use crate::etcd::{Member, MemberId};
use crate::net::Listener;
use crate::state::StateError;

const MAX_ALIASES: usize = 64;
/// At the limit, a cluster that has been silent for this long gives up its aliases.
const SILENT_TTL: Duration = REFRESH_INTERVAL.saturating_mul(2);

pub struct AliasStore {
    discovery: Arc<Discovery>,
    file: Option<AliasFile>,
    saved: watch::Sender<Vec<Entry>>,
    opened: mpsc::UnboundedSender<NewAlias>,
    /// Held while one is made, so that a member gets only one.
    assigning: Mutex<()>,
}

/// A listener for the proxy to serve until it is `withdrawn`.
pub struct NewAlias {
    pub listener: Listener,
    pub address: SocketAddr,
    pub withdrawn: CancellationToken,
}

impl AliasStore {
    /// Binds the aliases that `state_dir` remembers.
    pub fn restore(
        discovery: Arc<Discovery>,
        state_dir: Option<&Path>,
    ) -> Result<(Arc<Self>, mpsc::UnboundedReceiver<NewAlias>), StateError> {
        let (file, entries) = state_dir.map(AliasFile::open).transpose()?.unzip();
        let (entries, (opened, listeners)) = (entries.unwrap_or_default(), mpsc::unbounded_channel());
        let store =
            Self { discovery, file, saved: watch::Sender::new(entries.clone()), opened, assigning: Mutex::default() };
        let registry = &store.discovery.registry;
        entries.iter().find(|entry| entry.from_endpoints).inspect(|entry| registry.set_home(entry.cluster()));
        for entry in entries.into_iter().take(MAX_ALIASES) {
            let (cluster, Entry { port, member, .. }) = (entry.cluster(), entry);
            let listener = store.listen(port);
            if listener.is_none() {
                let member = &member.name;
                tracing::warn!(member, port, "an alias's port is in use; the member gets a new one in the next list");
            }
            registry.get_or_add(cluster).aliases.lock().insert(Alias { port, member, listener });
        }
        Ok((store.into(), listeners))
    }

    /// The member's alias, which is made if it has none.
    pub fn assign(&self, cluster: &Cluster, member: &Member) -> Result<SocketAddr, String> {
        if member.id == MemberId::NONE {
            return Err("a URL belongs to no known member".to_owned());
        }
        let _assigning = self.assigning.lock();
        let registry = &self.discovery.registry;
        registry.claim_alias(cluster, member.id);
        let mut holders =
            registry.all().into_iter().filter(|any| cluster.key == ClusterKey::NONE || any.key == cluster.key);
        if let Some(address) = holders.find_map(|holder| holder.aliases.lock().address_of(member.id)) {
            return Ok(address);
        }
        cluster.aliases.lock().remove(member.id);
        if self.entries().len() >= MAX_ALIASES {
            let silent = registry.all().into_iter().filter(|other| other.last_heard().elapsed() > SILENT_TTL);
            silent.filter(|other| other.key != cluster.key).for_each(|other| registry.forget(&other));
        }
        let taken: Vec<_> = self.entries().iter().map(|entry| entry.port).collect();
        if taken.len() >= MAX_ALIASES {
            return Err(format!("there are {MAX_ALIASES} aliases already"));
        }
        // Derived from the id, so that even without a state file a port keeps its member.
        let ports = PORTS.cycle().skip((member.id.0 % PORTS.len() as u64) as usize).take(PORTS.len());
        let mut free = ports.filter(|port| !taken.contains(port));
        let (port, listener) =
            free.find_map(|port| Some((port, self.listen(port)?))).ok_or("no port is free for an alias")?;
        cluster.aliases.lock().insert(Alias { port, member: member.clone(), listener: Some(listener) });
        registry.changed();
        Ok(aliases::address(port))
    }

    /// Resolves once an alias is on disk, or cannot be.
    pub async fn saved(&self, alias: SocketAddr) {
        if self.file.is_some() {
            _ = self.saved.subscribe().wait_for(|saved| saved.iter().any(|entry| entry.port == alias.port())).await;
        }
    }

    /// Writes the file after every change, and tries again if that failed.
    pub(super) async fn keep_saved(self: Arc<Self>) {
        let Some(file) = &self.file else { return };
        let (mut changes, mut failed) = (self.discovery.registry.changes(), false);
        loop {
            let entries = self.entries();
            if std::mem::take(&mut failed) || entries != *self.saved.borrow() {
                let (file, written) = (file.clone(), entries.clone());
                if let Ok(Err(error)) = tokio::task::spawn_blocking(move || file.write(&written)).await {
                    tracing::error!(%error, "cannot write the state file, so the newest aliases will not outlive a restart");
                    failed = true;
                }
                self.saved.send_replace(entries);
            }
            _ = tokio::time::timeout(REFRESH_INTERVAL, changes.changed()).await;
        }
    }

    fn entries(&self) -> Vec<Entry> {
        let (registry, mut entries) = (&self.discovery.registry, Vec::new());
        for cluster in registry.all() {
            let (ClusterKey { id: cluster_id, twin }, from_endpoints) =
                (cluster.key, registry.home() == Some(cluster.key));
            let entry = |alias: &Alias| Entry {
                port: alias.port,
                member: alias.member.clone(),
                cluster_id,
                from_endpoints,
                twin,
            };
            entries.extend(cluster.aliases.lock().iter().map(entry));
        }
        entries
    }

    fn listen(&self, port: u16) -> Option<DropGuard> {
        let address = aliases::address(port);
        let listener = Listener::bind(address, "an alias").ok()?;
        let withdrawn = CancellationToken::new();
        self.opened.send(NewAlias { listener, address, withdrawn: withdrawn.clone() }).ok()?;
        Some(withdrawn.drop_guard())
    }
}
