//! One verdict on each member that the app uses: healthy, or avoided. Steering, the balancer and `--fence-leaderless`
//! all read it.
//!
//! `machine.rs` decides. `leader.rs` tells it when a member loses its leader, and `checks.rs` makes the reads that it
//! asks for. Nothing is polled while the app's calls are answered.

mod checks;
mod leader;
mod machine;
mod others;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::sleep;

use super::keys::MemberKey;
use super::{Membership, Snapshot};
use crate::client::Channel;
use crate::net::NamedAddress;
use crate::telemetry::{Diagnosis, MemberLabel, Problem, Sickness, Telemetry};
use machine::Health;
pub use machine::Verdict;

/// How long a member is followed after its last connection, so that short ones do not start it anew.
const LINGER: Duration = Duration::from_secs(60);

pub struct HealthWatch {
    membership: Arc<Membership>,
    telemetry: Arc<Telemetry>,
    followed: Mutex<HashMap<MemberKey, Followed>>,
}

/// The member is followed for as long as this is held.
pub struct Verdicts {
    pub member: MemberKey,
    receiver: watch::Receiver<Verdict>,
}

#[derive(Clone)]
pub struct Avoided {
    pub member: MemberKey,
    pub label: MemberLabel,
    pub sickness: Sickness,
    pub since: Instant,
}

struct Followed {
    label: MemberLabel,
    /// Where the app last reached it.
    at: NamedAddress,
    health: Health,
    verdicts: watch::Sender<Verdict>,
    /// The leader watch's connection, while it has one.
    channel: Option<Channel>,
    /// Where the leader watch last had one.
    watched_at: Option<SocketAddr>,
    last_used: Instant,
    signals: Arc<Signals>,
}

#[derive(Default)]
struct Signals {
    /// An app has reached the member, so one that is back is watched at once.
    reached: Notify,
    check_is_due: Notify,
    has_leader_again: Notify,
}

impl Verdicts {
    pub fn current(&self) -> Verdict {
        *self.receiver.borrow()
    }

    /// Waits until the member is avoided, or is found sick once more.
    pub async fn next_trouble(&mut self) -> Verdict {
        while self.receiver.changed().await.is_ok() {
            let verdict = *self.receiver.borrow_and_update();
            if verdict.sickness.is_some() {
                return verdict;
            }
        }
        std::future::pending().await
    }
}

impl HealthWatch {
    pub fn new(membership: Arc<Membership>, telemetry: Arc<Telemetry>) -> Arc<Self> {
        Arc::new(Self { membership, telemetry, followed: Mutex::default() })
    }

    /// For a connection that has reached `member` at this address.
    pub fn follow(self: &Arc<Self>, member: MemberKey, label: &MemberLabel, at: &NamedAddress) -> Verdicts {
        let mut all = self.followed.lock();
        let followed = all.entry(member).or_insert_with(|| self.start(member, label.clone(), at.clone()));
        followed.at = at.clone();
        followed.last_used = Instant::now();
        followed.signals.reached.notify_waiters();
        let mut receiver = followed.verdicts.subscribe();
        receiver.mark_changed();
        if followed.label != *label && matches!(label, MemberLabel::Name(_)) {
            let before = std::mem::replace(&mut followed.label, label.clone());
            self.export(&all, &before);
            self.export(&all, label);
        }
        Verdicts { member, receiver }
    }

    /// A call to this member has waited too long.
    pub fn suspect(&self, member: MemberKey) {
        self.update(member, Health::suspect);
    }

    /// The same, for whichever member is at the address. Behind a Service that may be any.
    pub fn suspect_at(self: &Arc<Self>, at: &NamedAddress) {
        let snapshot = self.membership.snapshot();
        for member in members_at(&snapshot, at.address) {
            let Some(name) = snapshot.name_of(member) else { continue };
            let start = || self.start(member, MemberLabel::Name(name), at.clone());
            self.followed.lock().entry(member).or_insert_with(start).last_used = Instant::now();
            self.suspect(member);
        }
    }

    pub fn avoided(&self) -> Vec<Avoided> {
        let mut avoided = Vec::new();
        for (member, followed) in self.followed.lock().iter() {
            if let Some(sickness) = followed.health.verdict().sickness {
                let since = followed.health.avoided_since();
                avoided.push(Avoided { member: *member, label: followed.label.clone(), sickness, since });
            }
        }
        avoided
    }

    /// A member that is asked about stays followed, since an app would still like to use it.
    pub fn avoids(&self, member: MemberKey) -> bool {
        let mut all = self.followed.lock();
        let avoided = all.get_mut(&member).filter(|followed| followed.health.verdict().sickness.is_some());
        avoided.map(|followed| followed.last_used = Instant::now()).is_some()
    }

    /// Whether the address is an avoided member's own.
    pub fn avoids_address(&self, address: SocketAddr) -> bool {
        self.membership.snapshot().member_at(address).is_some_and(|member| self.avoids(member))
    }

    /// An avoided member that may be at the address.
    pub fn avoided_at(&self, address: SocketAddr) -> Option<Avoided> {
        let avoided = self.avoided();
        if avoided.is_empty() {
            return None;
        }
        let members = members_at(&self.membership.snapshot(), address);
        avoided.into_iter().find(|avoided| members.contains(&avoided.member) && self.avoids(avoided.member))
    }

    /// The avoided member that alone is known to have this certificate. Behind a Service, that is the only way to know
    /// the member before its first reply.
    pub fn avoided_with(&self, fingerprint: u64) -> Option<Avoided> {
        let snapshot = self.membership.snapshot();
        let has_it = |avoided: &Avoided| is_its_alone(&snapshot, avoided.member, fingerprint);
        self.avoided().into_iter().find(|avoided| has_it(avoided) && self.avoids(avoided.member))
    }

    fn start(self: &Arc<Self>, member: MemberKey, label: MemberLabel, at: NamedAddress) -> Followed {
        let signals = Arc::new(Signals::default());
        tokio::spawn(self.clone().run(member, signals.clone()));
        let now = Instant::now();
        Followed {
            label,
            at,
            health: Health::new(now),
            verdicts: watch::Sender::new(Verdict::default()),
            channel: None,
            watched_at: None,
            last_used: now,
            signals,
        }
    }

    /// Follows a member until the app no longer uses it, or it has left its cluster.
    async fn run(self: Arc<Self>, member: MemberKey, signals: Arc<Signals>) {
        let is_listed =
            |snapshot: &Snapshot| snapshot.get(member.cluster).is_some_and(|own| own.member(member.member).is_some());
        let left = async {
            self.membership.wait_for(|snapshot| is_listed(snapshot).then_some(())).await;
            self.membership.wait_for(|snapshot| (!is_listed(snapshot)).then_some(())).await;
            self.followed.lock().remove(&member)
        };
        let unused = async {
            loop {
                sleep(LINGER).await;
                let mut all = self.followed.lock();
                let is_unused =
                    |own: &Followed| own.verdicts.receiver_count() == 0 && own.last_used.elapsed() >= LINGER;
                if all.get(&member).is_none_or(is_unused) {
                    break all.remove(&member);
                }
            }
        };
        let removed = tokio::select! {
            () = self.keep_watching_leader(member, &signals) => None,
            () = Box::pin(self.keep_checking(member, &signals)) => None,
            removed = left => removed,
            removed = unused => removed,
        };
        if let Some(removed) = removed {
            removed.verdicts.send_replace(Verdict::default());
            self.export(&self.followed.lock(), &removed.label);
        }
    }

    /// Tells the member's machine something, and acts on what that changes.
    fn update(&self, member: MemberKey, tell: impl FnOnce(&mut Health, Instant)) {
        let mut all = self.followed.lock();
        let Some(Followed { label, health, verdicts, signals, .. }) = all.get_mut(&member) else { return };
        let before = health.verdict();
        let had_leader = health.has_leader();
        let was_resting = health.next_check().is_none();
        tell(health, Instant::now());
        if was_resting && health.next_check().is_some() {
            signals.check_is_due.notify_one();
        }
        if health.verdict() == before && health.has_leader() == had_leader {
            return;
        }
        verdicts.send_replace(health.verdict());
        match (had_leader, health.has_leader()) {
            (None | Some(true), Some(false)) => {
                self.telemetry.warn_of(Problem::Seen(Diagnosis::NoLeader), label.as_str(), None);
            }
            (Some(false), Some(true)) => {
                signals.has_leader_again.notify_waiters();
                tracing::info!(member = label.as_str(), "the member has a leader again");
            }
            _ => {}
        }
        match (before.sickness, health.verdict().sickness) {
            (None, Some(sickness)) => {
                let reason = sickness.label();
                tracing::warn!(member = label.as_str(), reason, "the member is avoided: {}", sickness.cause());
            }
            (Some(_), None) => tracing::info!(member = label.as_str(), "the member is no longer avoided"),
            _ => {}
        }
        let label = label.clone();
        self.export(&all, &label);
    }

    /// A member and its replacement can share a label. The gauges show whichever is known.
    fn export(&self, all: &HashMap<MemberKey, Followed>, label: &MemberLabel) {
        let named = || all.values().filter(|followed| followed.label == *label).map(|followed| &followed.health);
        self.telemetry.set_has_leader(label, named().find_map(Health::has_leader));
        self.telemetry.set_avoided(label, named().find_map(|health| health.verdict().sickness));
    }
}

/// The member whose own address it is, or else every voter of the clusters that have answered there.
fn members_at(snapshot: &Snapshot, address: SocketAddr) -> Vec<MemberKey> {
    if let Some(owner) = snapshot.member_at(address) {
        return vec![owner];
    }
    let mut members = Vec::new();
    for cluster in snapshot.clusters().filter(|cluster| cluster.addresses().contains(&address)) {
        for member in cluster.members().iter().filter(|member| !member.is_learner) {
            members.push(MemberKey { cluster: cluster.key, member: member.id });
        }
    }
    members
}

fn is_its_alone(snapshot: &Snapshot, member: MemberKey, fingerprint: u64) -> bool {
    let Some(cluster) = snapshot.get(member.cluster) else { return false };
    let mut has_it = false;
    // Another member's certificate must have been seen, since all members might share this one.
    let mut has_seen_another = false;
    for (certificate, by) in cluster.certificates().filter(|(_, by)| cluster.member(*by).is_some()) {
        match (by == member.member, certificate.fingerprint == fingerprint) {
            (true, is_same) => has_it |= is_same,
            (false, true) => return false,
            (false, false) => has_seen_another = true,
        }
    }
    has_it && has_seen_another
}
