//! Aliases are loopback addresses that each lead to one member. This makes them, and keeps them across restarts.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use futures_util::future::join_all;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, mpsc, watch};
use tokio::time;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::alias_file::{AliasFile, SavedAlias};
use super::alias_table::{Alias, AliasTable, PORTS, address};
use super::election::DefaultCluster;
use crate::etcd::{Member, MemberId};
use crate::membership::{ClusterKey, Event, MemberKey, Membership, REFRESH_INTERVAL};
use crate::net::Listener;
use crate::state::StateError;

const MAX_ALIASES: usize = 64;

pub struct Aliases {
    membership: Arc<Membership>,
    table: Mutex<AliasTable>,
    changed: Notify,
    file: Option<AliasFile>,
    saved: watch::Sender<Vec<SavedAlias>>,
    opened: mpsc::UnboundedSender<NewAlias>,
}

/// A listener for the proxy to serve until it is `withdrawn`.
pub struct NewAlias {
    pub listener: Listener,
    pub address: SocketAddr,
    pub withdrawn: CancellationToken,
}

#[derive(Debug, thiserror::Error)]
pub enum NoAlias {
    #[error("a URL belongs to no known member")]
    UnknownMember,
    #[error("there are {MAX_ALIASES} aliases already")]
    TooMany,
    #[error("no port is free for an alias")]
    NoPort,
}

impl Aliases {
    /// Binds the aliases that `state_dir` remembers.
    pub async fn restore(
        membership: Arc<Membership>,
        state_dir: Option<&Path>,
    ) -> Result<(Arc<Self>, mpsc::UnboundedReceiver<NewAlias>), StateError> {
        let (file, entries) = state_dir.map(AliasFile::open).transpose()?.unzip();
        let entries = entries.unwrap_or_default();
        let (opened, listeners) = mpsc::unbounded_channel();
        let saved = watch::Sender::new(entries.clone());
        let aliases = Self { membership, table: Mutex::default(), changed: Notify::new(), file, saved, opened };
        let mut table = AliasTable::default();
        for SavedAlias { port, member, cluster, is_default } in entries.into_iter().take(MAX_ALIASES) {
            if let Some(cluster) = cluster {
                aliases.membership.apply(Event::Remembered(cluster, member.clone())).await;
                if is_default && table.default_cluster.is_none() {
                    table.default_cluster = Some(DefaultCluster::WithIds(cluster));
                }
            }
            let listener = aliases.listen(port);
            if listener.is_none() {
                let member = &member.name;
                tracing::warn!(member, port, "an alias's port is in use; the member gets a new one in the next list");
            }
            table.aliases.push(Alias { port, member, cluster, list_version: 0, listener });
        }
        *aliases.table.lock() = table;
        Ok((aliases.into(), listeners))
    }

    /// The member that an alias leads to, and its cluster if that is known.
    pub fn at(&self, address: SocketAddr) -> Option<(Option<ClusterKey>, Member)> {
        self.table().at(address).map(|alias| (alias.cluster, alias.member.clone()))
    }

    pub fn address_of(&self, key: MemberKey) -> Option<SocketAddr> {
        self.table().address_of(Some(key.cluster), key.member)
    }

    pub fn default_cluster(&self) -> Option<DefaultCluster> {
        self.table().default_cluster
    }

    pub(super) fn set_default_cluster(&self, default: DefaultCluster) {
        self.table().set_default_cluster(default);
        self.changed.notify_one();
    }

    pub(super) fn is_former_default(&self, cluster: ClusterKey) -> bool {
        self.table().former_default == Some(cluster)
    }

    /// The member's alias, which is made if it has none.
    pub(super) fn assign(&self, cluster: Option<ClusterKey>, member: &Member) -> Result<SocketAddr, NoAlias> {
        let mut table = self.table();
        let snapshot = self.membership.snapshot();
        let cluster = cluster.and_then(|key| snapshot.get(key));
        // Twins have the same member ids, so an id alone could lead to the wrong one.
        let is_in_twins = || snapshot.clusters().filter(|cluster| cluster.member(member.id).is_some()).count() > 1;
        if member.id == MemberId::NONE || cluster.is_none() && is_in_twins() {
            return Err(NoAlias::UnknownMember);
        }
        let key = cluster.map(|cluster| cluster.key);
        if let Some(address) = table.address_of(key, member.id) {
            return Ok(address);
        }
        table.aliases.retain(|alias| alias.member.id != member.id || alias.listener.is_some());
        if table.aliases.len() >= MAX_ALIASES {
            let is_silent = |other| Some(other) != key && snapshot.get(other).is_some_and(|other| other.is_silent);
            table.aliases.retain(|alias| !alias.cluster.is_some_and(is_silent));
        }
        if table.aliases.len() >= MAX_ALIASES {
            return Err(NoAlias::TooMany);
        }
        let (port, listener) = self.listen_for(member.id, &table)?;
        let list_version = cluster.map_or(0, |cluster| cluster.list_version);
        table.aliases.push(Alias {
            port,
            member: member.clone(),
            cluster: key,
            list_version,
            listener: Some(listener),
        });
        self.changed.notify_one();
        Ok(address(port))
    }

    /// Resolves once an alias is on disk, or cannot be.
    pub(super) async fn saved(&self, alias: SocketAddr) {
        if self.file.is_some() {
            _ = self.saved.subscribe().wait_for(|saved| saved.iter().any(|entry| entry.port == alias.port())).await;
        }
    }

    /// Follows the snapshot, and writes the file after every change. A write that fails is tried again.
    pub async fn keep_current(self: Arc<Self>) {
        let mut changes = self.membership.changes();
        let mut has_failed = false;
        loop {
            let entries = self.entries();
            let is_due = has_failed || entries != *self.saved.borrow();
            if is_due && let Some(file) = self.file.clone() {
                let written = entries.clone();
                let error = tokio::task::spawn_blocking(move || file.write(&written)).await.ok().and_then(Result::err);
                if let Some(error) = &error {
                    tracing::error!(%error, "cannot write the state file, so the newest aliases will not outlive a restart");
                }
                has_failed = error.is_some();
                self.saved.send_replace(entries);
            }
            tokio::select! {
                _ = time::timeout(REFRESH_INTERVAL, changes.changed()) => {}
                () = self.changed.notified() => {}
            }
        }
    }

    /// Looks for the members of aliases that have no cluster yet. Where some are found, the rest have left.
    pub async fn find_clusters(self: Arc<Self>) {
        loop {
            let sought = self.members_without_cluster();
            let targets = join_all(sought.iter().map(|member| self.membership.targets_of(None, member))).await;
            join_all(targets.into_iter().flatten().map(|target| self.membership.probe_target(target))).await;
            if !sought.is_empty() {
                let mut table = self.table();
                let snapshot = self.membership.snapshot();
                let is_listed = |alias: &Alias| alias.cluster.is_some_and(|key| !snapshot.members(key).is_empty());
                if table.aliases.iter().any(is_listed) {
                    table.aliases.retain(|alias| alias.cluster.is_some() || !sought.contains(&alias.member));
                }
                self.changed.notify_one();
            }
            time::sleep(REFRESH_INTERVAL).await;
        }
    }

    fn members_without_cluster(&self) -> Vec<Member> {
        let table = self.table();
        table.aliases.iter().filter(|alias| alias.cluster.is_none()).map(|alias| alias.member.clone()).collect()
    }

    /// Locks the table, and first updates it from the snapshot, so that no caller sees an alias that is about to go.
    fn table(&self) -> MutexGuard<'_, AliasTable> {
        let mut table = self.table.lock();
        table.follow(&self.membership.snapshot());
        table
    }

    fn entries(&self) -> Vec<SavedAlias> {
        let table = self.table();
        let default = table.default_cluster.and_then(DefaultCluster::key);
        let entry = |Alias { port, member, cluster, .. }: &Alias| SavedAlias {
            port: *port,
            member: member.clone(),
            cluster: *cluster,
            is_default: cluster.is_some() && *cluster == default,
        };
        table.aliases.iter().map(entry).collect()
    }

    /// The first port tried is derived from the id, so that even without a state file a port keeps its member.
    fn listen_for(&self, member: MemberId, table: &AliasTable) -> Result<(u16, DropGuard), NoAlias> {
        let first = (member.0 % PORTS.len() as u64) as usize;
        for port in PORTS.cycle().skip(first).take(PORTS.len()) {
            let is_free = table.aliases.iter().all(|alias| alias.port != port);
            if is_free && let Some(listener) = self.listen(port) {
                return Ok((port, listener));
            }
        }
        Err(NoAlias::NoPort)
    }

    fn listen(&self, port: u16) -> Option<DropGuard> {
        let address = address(port);
        let listener = Listener::bind(address, "an alias").ok()?;
        let withdrawn = CancellationToken::new();
        self.opened.send(NewAlias { listener, address, withdrawn: withdrawn.clone() }).ok()?;
        Some(withdrawn.drop_guard())
    }
}
