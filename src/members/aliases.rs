//! Loopback addresses that each lead to one member.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::state::{Entry, StateError, StateFile};
use crate::net::Listener;
use crate::protocol::Member;

/// Below the ephemeral ports, so that no outgoing connection takes one during a restart.
const PORTS: Range<u16> = 15400..15900;
const MAX_ALIASES: usize = 64;

pub struct Aliases {
    /// By member id.
    table: Arc<Mutex<BTreeMap<u64, Alias>>>,
    unsaved: Arc<AtomicBool>,
    file: Option<Arc<tokio::sync::Mutex<StateFile>>>,
    opened: mpsc::UnboundedSender<NewAlias>,
}

struct Alias {
    entry: Entry,
    /// Dropping it closes the listener. `None` while another program has the port.
    open: Option<oneshot::Sender<()>>,
}

/// A listener for the proxy to serve until `withdrawn` resolves.
pub struct NewAlias {
    pub listener: Listener,
    pub member: u64,
    pub withdrawn: oneshot::Receiver<()>,
}

impl Aliases {
    /// Binds the aliases that `state_dir` remembers.
    pub fn restore(state_dir: Option<&Path>) -> Result<(Self, mpsc::UnboundedReceiver<NewAlias>), StateError> {
        let (file, entries) = state_dir.map(StateFile::open).transpose()?.unzip();
        let (opened, listeners) = mpsc::unbounded_channel();
        let file = file.map(|file| Arc::new(file.into()));
        let aliases = Self { table: Arc::default(), unsaved: Arc::default(), file, opened };
        for entry in entries.into_iter().flatten().take(MAX_ALIASES) {
            let open = aliases.open(entry.port, entry.member.id);
            if open.is_none() {
                tracing::warn!(
                    member = entry.member.name,
                    port = entry.port,
                    "an alias's port is in use; the member gets a new one in the next list"
                );
            }
            aliases.table.lock().insert(entry.member.id, Alias { entry, open });
        }
        Ok((aliases, listeners))
    }

    /// Whether an alias is, or once was, or could be at this address.
    pub fn may_be_at(at: SocketAddr) -> bool {
        PORTS.contains(&at.port()) && at == address(at.port())
    }

    pub fn address_of(&self, member: u64) -> Option<SocketAddr> {
        self.table.lock().get(&member).filter(|alias| alias.open.is_some()).map(|alias| address(alias.entry.port))
    }

    pub fn member(&self, id: u64) -> Option<Member> {
        self.table.lock().get(&id).map(|alias| alias.entry.member.clone())
    }

    pub fn member_at(&self, at: SocketAddr) -> Option<u64> {
        let table = self.table.lock();
        table.iter().find(|(_, alias)| alias.open.is_some() && address(alias.entry.port) == at).map(|(id, _)| *id)
    }

    /// The member's alias, which is made if it has none. Call [`Self::save`] before handing it out.
    pub(super) fn assign(&self, member: &Member) -> Result<SocketAddr, String> {
        if member.id == 0 {
            return Err("a URL belongs to no known member".to_owned());
        }
        let mut table = self.table.lock();
        match table.get(&member.id) {
            Some(Alias { entry, open: Some(_) }) => return Ok(address(entry.port)),
            None if table.len() >= MAX_ALIASES => return Err(format!("there are {MAX_ALIASES} aliases already")),
            _ => {}
        }
        // Derived from the id, so that even without a state file a port keeps its member.
        let ports = PORTS.cycle().skip((member.id % PORTS.len() as u64) as usize).take(PORTS.len());
        let mut free = ports.filter(|port| table.values().all(|alias| alias.entry.port != *port));
        let (port, open) =
            free.find_map(|port| Some((port, self.open(port, member.id)?))).ok_or("no port is free for an alias")?;
        table.insert(member.id, Alias { entry: Entry { port, member: member.clone() }, open: Some(open) });
        self.unsaved.store(true, Ordering::SeqCst);
        Ok(address(port))
    }

    /// Takes up the members' new URLs, and withdraws the aliases of those that have left.
    pub(super) async fn follow(&self, list: &[Member], departed: &[u64]) {
        self.table.lock().retain(|id, alias| {
            let changed = list.iter().find(|member| member.id == *id && **member != alias.entry.member);
            if let Some(member) = changed {
                alias.entry.member = member.clone();
            }
            self.unsaved.fetch_or(changed.is_some() || departed.contains(id), Ordering::SeqCst);
            !departed.contains(id)
        });
        self.save().await;
    }

    /// Returns once every change so far is on disk. The write goes on if the caller gives up.
    pub(super) async fn save(&self) {
        let Some(file) = self.file.clone() else { return };
        if !self.unsaved.load(Ordering::SeqCst) && file.try_lock().is_ok() {
            return;
        }
        let (table, unsaved) = (self.table.clone(), self.unsaved.clone());
        _ = tokio::spawn(async move {
            let file = file.lock_owned().await;
            if !unsaved.swap(false, Ordering::SeqCst) {
                return;
            }
            let entries: Vec<_> = table.lock().values().map(|alias| alias.entry.clone()).collect();
            if let Ok(Err(error)) = tokio::task::spawn_blocking(move || file.write(&entries)).await {
                tracing::error!(%error, "cannot write the state file, so the newest aliases will not outlive a restart");
            }
        })
        .await;
    }

    fn open(&self, port: u16, member: u64) -> Option<oneshot::Sender<()>> {
        let listener = Listener::bind(address(port), "an alias").ok()?;
        let (open, withdrawn) = oneshot::channel();
        self.opened.send(NewAlias { listener, member, withdrawn }).ok()?;
        Some(open)
    }
}

fn address(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}
