//! Knows whether each member that the app uses has a leader, and whether it is to be fenced.
//!
//! etcd ends an idle watch stream that requires a leader three election timeouts after the member has lost
//! it. So nothing is polled until that has happened.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use super::keys::MemberKey;
use super::quorum::Others;
use super::{Membership, REFRESH_INTERVAL, Snapshot};
use crate::client::probe::{self, State};
use crate::client::{CallError, Channel, Leader};
use crate::etcd::Method;
use crate::etcd::errors::EtcdError;
use crate::net::{DialError, NamedAddress};
use crate::pki::Certificate;
use crate::telemetry::{Diagnosis, MemberLabel, Problem, Telemetry};

/// How long a member is followed after its last connection, so that short ones do not start it anew.
const LINGER: Duration = Duration::from_secs(60);
/// How often a member without a leader is asked, at first and after a minute.
const RECHECK: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(5)];
/// How often an app's connection may cut short the pause before the next try.
const SHORTCUT_INTERVAL: Duration = Duration::from_secs(10);
const DIAL_TIMEOUT: Duration = Duration::from_millis(500);
/// With five members behind a Service, this many tries reach a given one 97 times in 100.
const SERVICE_TRIES: usize = 16;

pub struct LeaderWatch {
    membership: Arc<Membership>,
    telemetry: Arc<Telemetry>,
    fences: bool,
    followed: Mutex<HashMap<MemberKey, Followed>>,
}

/// The member is watched for as long as this is held.
pub struct Fence(watch::Receiver<Standing>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Usable,
    Fenced,
    /// Its host is silent, while another member serves.
    Unreachable,
}

struct Followed {
    label: MemberLabel,
    /// Where the app last reached it.
    at: NamedAddress,
    has_leader: Option<bool>,
    standing: watch::Sender<Standing>,
    last_used: Instant,
    /// Tells that an app has reached it, so that a member which is back is watched at once.
    reached: Arc<Notify>,
}

impl Fence {
    pub fn is_fenced(&self) -> bool {
        *self.0.borrow() == Standing::Fenced
    }

    /// Waits until the member is fenced, or is found unreachable once more.
    pub async fn next_trouble(&mut self) -> Standing {
        while self.0.changed().await.is_ok() {
            let standing = *self.0.borrow_and_update();
            if standing != Standing::Usable {
                return standing;
            }
        }
        std::future::pending().await
    }
}

impl LeaderWatch {
    pub fn new(membership: Arc<Membership>, telemetry: Arc<Telemetry>, fences: bool) -> Arc<Self> {
        Arc::new(Self { membership, telemetry, fences, followed: Mutex::default() })
    }

    /// For a connection that has reached `member` at this address.
    pub fn follow(self: &Arc<Self>, member: MemberKey, label: &MemberLabel, at: &NamedAddress) -> Fence {
        let mut all = self.followed.lock();
        let followed = all.entry(member).or_insert_with(|| {
            let reached = Arc::new(Notify::new());
            tokio::spawn(self.clone().run(member, reached.clone()));
            Followed {
                reached,
                label: label.clone(),
                at: at.clone(),
                has_leader: None,
                standing: watch::Sender::new(Standing::Usable),
                last_used: Instant::now(),
            }
        });
        (followed.at, followed.last_used) = (at.clone(), Instant::now());
        followed.reached.notify_waiters();
        let mut fence = Fence(followed.standing.subscribe());
        fence.0.mark_changed();
        if followed.label != *label && matches!(label, MemberLabel::Name(_)) {
            let before = std::mem::replace(&mut followed.label, label.clone());
            [&before, label].into_iter().for_each(|label| self.export(&all, label));
        }
        fence
    }

    /// Whether only a fenced member is known to have this certificate. Behind a Service, that is the only way to
    /// know the member before its first reply.
    pub fn fences_certificate(&self, fingerprint: u64) -> bool {
        let snapshot = self.membership.snapshot();
        let is_its_alone = |member: &MemberKey| {
            let Some(cluster) = snapshot.get(member.cluster) else { return false };
            let listed = cluster.certificates().filter(|(_, by)| cluster.member(*by).is_some());
            let (own, others): (Vec<_>, Vec<_>) = listed.partition(|(_, by)| *by == member.member);
            let has_it = |shown: &[(&Certificate, _)]| shown.iter().any(|(shown, _)| shown.fingerprint == fingerprint);
            // Another member's certificate must have been seen, since all members might share this one.
            has_it(&own) && !others.is_empty() && !has_it(&others)
        };
        let mut followed = self.followed.lock();
        let fenced = followed
            .iter_mut()
            .find(|(member, followed)| *followed.standing.borrow() == Standing::Fenced && is_its_alone(member));
        fenced.map(|(_, followed)| followed.last_used = Instant::now()).is_some()
    }

    /// Follows a member until the app no longer uses it, or it has left its cluster.
    async fn run(self: Arc<Self>, member: MemberKey, reached: Arc<Notify>) {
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
                    |own: &Followed| own.standing.receiver_count() == 0 && own.last_used.elapsed() >= LINGER;
                if all.get(&member).is_none_or(is_unused) {
                    break all.remove(&member);
                }
            }
        };
        let removed = tokio::select! {
            () = self.keep_watching(member, &reached) => None,
            removed = left => removed,
            removed = unused => removed,
        };
        removed.inspect(|removed| self.export(&self.followed.lock(), &removed.label));
    }

    async fn keep_watching(&self, member: MemberKey, reached: &Notify) {
        let (mut pause, mut next_shortcut) = (RECHECK[0], Instant::now());
        loop {
            let started = Instant::now();
            if let Some(mut channel) = self.connect(member).await {
                let own = channel.clone();
                // A member that shuts down waits for its open streams.
                tokio::select! {
                    _ = self.watch(member, &own) => {}
                    () = channel.going_away() => {}
                }
                if own.has_timed_out() {
                    self.set(member, None, false);
                    self.report_silence(member, own.address).await;
                }
            }
            self.set(member, None, false);
            pause = if started.elapsed() > REFRESH_INTERVAL { RECHECK[0] } else { REFRESH_INTERVAL.min(pause * 2) };
            // The shortcut is rationed, since apps may reach a member that the sidecar's own calls keep failing at.
            if Instant::now() < next_shortcut {
                sleep(pause).await;
            } else if timeout(pause, reached.notified()).await.is_ok() {
                (pause, next_shortcut) = (RECHECK[0] / 2, Instant::now() + SHORTCUT_INTERVAL);
            }
        }
    }

    /// For as long as the member's host is silent, tells its connections whenever another member serves. An outage of
    /// the pod's whole network tells them nothing, since their clients would have nowhere to go.
    async fn report_silence(&self, member: MemberKey, address: SocketAddr) {
        let dialer = &self.membership.connector.dialer;
        let mut others = Others::of(&self.membership, member);
        let mut pause = RECHECK[0];
        loop {
            let others_serve = others.have_quorum().await;
            // This comes second, since the network may have come back for all members at once.
            match dialer.dial(address, DIAL_TIMEOUT).await {
                Err(DialError::Timeout) => {}
                Err(DialError::Io(error)) if error.kind() != ErrorKind::ConnectionRefused => {}
                Ok(_) | Err(_) => return,
            }
            if others_serve && let Some(followed) = self.followed.lock().get(&member) {
                followed.standing.send_replace(Standing::Unreachable);
            }
            sleep(pause).await;
            pause = RECHECK[1].min(pause * 2);
        }
    }

    /// At the member's own addresses, or else where the app reached it, which may be a Service.
    async fn connect(&self, member: MemberKey) -> Option<Channel> {
        let (membership, apps) = (&self.membership, self.followed.lock().get(&member)?.at.clone());
        let own = membership.snapshot().get(member.cluster)?.addresses_of(member.member);
        let mut places: Vec<_> = own
            .into_iter()
            .flat_map(|address| membership.names_at(address).by_members(|other| other == member))
            .collect();
        places.sort_by_key(|at| at.address != apps.address);
        let is_member = async |channel: Result<Channel, CallError>| {
            let channel = channel?;
            let answer = membership.ask_on(&channel).await?;
            Ok::<_, CallError>((answer.responder == Some(member)).then_some(channel))
        };
        for at in places.iter().chain([&apps]) {
            if let Ok(Some(channel)) = is_member(membership.channel(at).await).await {
                return Some(channel);
            }
        }
        // A member's own address leads to the same server every time.
        let is_shared = membership.snapshot().clusters().all(|cluster| !cluster.is_members_own(apps.address));
        for _ in (0..SERVICE_TRIES).filter(|_| is_shared) {
            let target = membership.target(apps.clone());
            if let Some(channel) = is_member(Channel::open(&membership.connector, &target).await).await.ok()? {
                return Some(channel);
            }
        }
        None
    }

    /// Until the connection fails.
    async fn watch(&self, member: MemberKey, channel: &Channel) -> Result<(), CallError> {
        loop {
            let (since, mut rounds_with_quorum) = (Instant::now(), 0);
            let mut others = Others::of(&self.membership, member);
            while probe::ask(channel).await?.state == State::NoLeader {
                // Fence only after two rounds in which others have a quorum, so that an election is not taken for a partition.
                self.set(member, Some(false), rounds_with_quorum >= 2);
                rounds_with_quorum = if self.fences && others.have_quorum().await { rounds_with_quorum + 1 } else { 0 };
                if rounds_with_quorum != 2 {
                    sleep(RECHECK[usize::from(since.elapsed() > REFRESH_INTERVAL)]).await;
                }
            }
            drop(others);
            self.set(member, Some(true), false);
            let (_requests, mut replies) = channel.start(Method::Watch, Leader::Required.metadata(), 0).await?;
            match replies.next().await {
                Err(error) if error.etcd_error() == Some(EtcdError::NoLeader) => {}
                // A learner serves no streams.
                Err(CallError::Status { .. }) => sleep(REFRESH_INTERVAL).await,
                ended => return ended.map(drop),
            }
        }
    }

    /// A member and its replacement can share a label. The gauge shows whichever is known.
    fn export(&self, all: &HashMap<MemberKey, Followed>, label: &MemberLabel) {
        let has_leader =
            all.values().filter(|followed| followed.label == *label).find_map(|followed| followed.has_leader);
        self.telemetry.set_has_leader(label, has_leader);
    }

    fn set(&self, member: MemberKey, has_leader: Option<bool>, is_fenced: bool) {
        let mut all = self.followed.lock();
        let Some(followed) = all.get_mut(&member) else { return };
        let standing = if is_fenced { Standing::Fenced } else { Standing::Usable };
        followed.standing.send_if_modified(|current| std::mem::replace(current, standing) != standing);
        let (before, label) = (std::mem::replace(&mut followed.has_leader, has_leader), followed.label.clone());
        self.export(&all, &label);
        match (before, has_leader) {
            (None | Some(true), Some(false)) => {
                self.telemetry.warn_of(Problem::Seen(Diagnosis::NoLeader), label.as_str(), None)
            }
            (Some(false), Some(true)) => tracing::info!(member = label.as_str(), "the member has a leader again"),
            _ => {}
        }
    }
}
