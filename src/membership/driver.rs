//! The one task that runs the state machine, and the handle by which everyone else reaches it.

use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use arc_swap::ArcSwap;
use futures_util::future::{OptionFuture, join_all};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep_until};

use super::keys::MemberKey;
use super::machine::{Action, Event, Machine, Place};
use super::occupants::Occupants;
use super::prober::Prober;
use super::snapshot::Snapshot;
use crate::client::Connector;
use crate::net::Age;

pub struct Membership {
    pub connector: Arc<Connector>,
    pub(super) prober: Prober,
    snapshot: ArcSwap<Snapshot>,
    occupants: ArcSwap<Occupants>,
    changes: watch::Sender<()>,
    events: mpsc::UnboundedSender<Message>,
}

/// An event, and whom to tell once it has been handled.
type Message = (Event, Option<oneshot::Sender<Option<MemberKey>>>);

impl Membership {
    /// The caller runs the task. It ends when the handle is dropped. `listeners` are the sidecar's own.
    pub fn new(connector: Arc<Connector>, listeners: Vec<SocketAddr>) -> (Arc<Self>, impl Future<Output = ()>) {
        let (events, received) = mpsc::unbounded_channel();
        let prober = Prober::new(connector.clone(), listeners);
        let membership = Arc::new(Self {
            connector,
            prober,
            snapshot: ArcSwap::default(),
            occupants: ArcSwap::default(),
            changes: watch::Sender::new(()),
            events,
        });
        let task = drive(Arc::downgrade(&membership), received);
        (membership, task)
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshot.load_full()
    }

    pub(super) fn occupants(&self) -> Arc<Occupants> {
        self.occupants.load_full()
    }

    /// Tells of every new snapshot.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Waits for a snapshot in which `find` finds something.
    pub async fn wait_for<T>(&self, find: impl Fn(&Snapshot) -> Option<T>) -> T {
        let mut changes = self.changes();
        loop {
            if let Some(found) = find(&self.snapshot()) {
                return found;
            }
            _ = changes.changed().await;
        }
    }

    pub fn send(&self, event: Event) {
        _ = self.events.send((event, None));
    }

    /// Returns once the snapshot shows the event. For [`Event::Answered`], it also tells who that was.
    pub async fn apply(&self, event: Event) -> Option<MemberKey> {
        let (sender, handled) = oneshot::channel();
        self.events.send((event, Some(sender))).ok()?;
        handled.await.ok()?
    }

    async fn perform(self: Arc<Self>, action: Action) {
        match action {
            Action::Resolve(endpoint) => {
                let addresses = self.connector.dns.addresses(&endpoint, Age::Fresh).await;
                self.send(Event::Resolved(endpoint, addresses));
            }
            Action::Probe(cluster, round, place) => {
                let targets = match place {
                    Place::Address(address) => {
                        let named = self.names_at(address).by_members(|member| member.cluster == cluster);
                        named.into_iter().map(|at| self.target_in(Some(cluster), at, None)).collect()
                    }
                    Place::UrlsOf(member) => self.targets_of(Some(cluster), &member).await,
                };
                join_all(targets.into_iter().map(|target| self.probe_target(target))).await;
                self.send(Event::ProbeEnded(cluster, round));
            }
            Action::Publish | Action::PublishOccupants | Action::Identified(_) => {}
        }
    }
}

async fn drive(membership: Weak<Membership>, mut events: mpsc::UnboundedReceiver<Message>) {
    let mut machine = Machine::default();
    loop {
        let wake = OptionFuture::from(machine.next_wake().map(|at| sleep_until(at.into())));
        let message = tokio::select! {
            biased;
            message = events.recv() => message,
            Some(()) = wake => Some((Event::Wake, None)),
        };
        let Some((event, waiting)) = message else { return };
        let Some(membership) = membership.upgrade() else { return };
        let mut identified = None;
        for action in machine.handle(event, Instant::now().into_std()) {
            match action {
                Action::Publish => {
                    membership.snapshot.store(machine.snapshot().clone().into());
                    membership.changes.send_replace(());
                }
                Action::PublishOccupants => membership.occupants.store(machine.occupants().clone().into()),
                Action::Identified(member) => identified = Some(member),
                Action::Resolve(_) | Action::Probe(..) => _ = tokio::spawn(membership.clone().perform(action)),
            }
        }
        if let Some(waiting) = waiting {
            _ = waiting.send(identified);
        }
    }
}
