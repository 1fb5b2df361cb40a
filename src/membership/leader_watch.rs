//! Knows whether each member that the app uses has a leader, and whether it is to be fenced.
//!
//! etcd ends an idle watch stream that requires a leader three election timeouts after the member has lost
//! it. So nothing is polled until that has happened.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::keys::MemberKey;
use super::{Membership, REFRESH_INTERVAL};
use crate::client::probe::{self, State, WATCHED_KEY};
use crate::client::{CallError, Channel, Leader};
use crate::etcd::Method;
use crate::etcd::errors::EtcdError;
use crate::etcd::messages::RangeRequest;
use crate::net::NamedAddress;
use crate::pki::Certificate;
use crate::telemetry::{Diagnosis, MemberLabel, Problem, Telemetry};

/// How long a member is followed after its last connection, so that short ones do not start it anew.
const LINGER: Duration = Duration::from_secs(60);
/// How often a member without a leader is asked, at first and after a minute.
const RECHECK: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(5)];
/// With five members behind a Service, this many tries reach a given one 97 times in 100.
const SERVICE_TRIES: usize = 16;
const QUORUM_TIMEOUT: Duration = Duration::from_secs(2);

pub struct LeaderWatch {
    membership: Arc<Membership>,
    telemetry: Arc<Telemetry>,
    fences: bool,
    followed: Mutex<HashMap<MemberKey, Followed>>,
}

/// The member is watched for as long as this is held.
pub struct Fence(watch::Receiver<bool>);

struct Followed {
    label: MemberLabel,
    /// Where the app last reached it.
    at: NamedAddress,
    has_leader: Option<bool>,
    is_fenced: watch::Sender<bool>,
    last_used: Instant,
}

impl Fence {
    pub fn is_fenced(&self) -> bool {
        *self.0.borrow()
    }

    pub async fn fenced(&mut self) {
        if self.0.wait_for(|is_fenced| *is_fenced).await.is_err() {
            std::future::pending().await
        }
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
            tokio::spawn(self.clone().run(member));
            Followed {
                label: label.clone(),
                at: at.clone(),
                has_leader: None,
                is_fenced: watch::Sender::new(false),
                last_used: Instant::now(),
            }
        });
        if followed.label != *label && matches!(label, MemberLabel::Name(_)) {
            self.telemetry.set_has_leader(&std::mem::replace(&mut followed.label, label.clone()), None);
            self.telemetry.set_has_leader(label, followed.has_leader);
        }
        (followed.at, followed.last_used) = (at.clone(), Instant::now());
        Fence(followed.is_fenced.subscribe())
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
        let fenced =
            followed.iter_mut().find(|(member, followed)| *followed.is_fenced.borrow() && is_its_alone(member));
        fenced.map(|(_, followed)| followed.last_used = Instant::now()).is_some()
    }

    async fn run(self: Arc<Self>, member: MemberKey) {
        let following = async {
            let mut pause = RECHECK[0];
            loop {
                let started = Instant::now();
                if let Some(channel) = self.connect(member).await {
                    _ = self.watch(member, &channel).await;
                }
                self.set(member, None, false);
                pause = if started.elapsed() > REFRESH_INTERVAL { RECHECK[0] } else { REFRESH_INTERVAL.min(pause * 2) };
                sleep(pause).await;
            }
        };
        let unused = async {
            loop {
                sleep(LINGER).await;
                let mut all = self.followed.lock();
                if all
                    .get(&member)
                    .is_none_or(|own| own.is_fenced.receiver_count() == 0 && own.last_used.elapsed() >= LINGER)
                {
                    break all.remove(&member);
                }
            }
        };
        tokio::select! {
            () = following => {}
            removed = unused => removed.into_iter().for_each(|followed| self.telemetry.set_has_leader(&followed.label, None)),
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
        for _ in 0..SERVICE_TRIES {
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
            while probe::ask(channel).await?.state == State::NoLeader {
                // Fence only after two rounds in which others have a quorum, so that an election is not taken for a partition.
                self.set(member, Some(false), rounds_with_quorum >= 2);
                rounds_with_quorum =
                    if self.fences && self.has_quorum_elsewhere(member).await { rounds_with_quorum + 1 } else { 0 };
                if rounds_with_quorum != 2 {
                    sleep(RECHECK[usize::from(since.elapsed() > REFRESH_INTERVAL)]).await;
                }
            }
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

    /// A linearizable read proves it, even if it is then denied. A member's own belief in a leader may be old.
    async fn has_quorum_elsewhere(&self, member: MemberKey) -> bool {
        let (membership, snapshot) = (&self.membership, self.membership.snapshot());
        let Some(cluster) = snapshot.get(member.cluster) else { return false };
        let read = async |at: NamedAddress| {
            // A kept connection through a Service may lead to the member in doubt every time.
            let channel = match snapshot.member_at(at.address).is_some() || at.name.is_some() {
                true => membership.channel(&at).await.ok()?,
                false => Channel::open(&membership.connector, &membership.target(at)).await.ok()?,
            };
            let answer = membership.ask_on(&channel).await.ok().filter(|answer| answer.state == State::Serving)?;
            answer.responder.filter(|other| other.cluster == member.cluster && *other != member)?;
            let request = RangeRequest { serializable: false, ..RangeRequest::count(WATCHED_KEY.into(), Vec::new()) };
            let refusal = channel.call(&request, Leader::Required).await.err();
            refusal.is_none_or(|error| error.is_about_user()).then_some(())
        };
        let mut reads = FuturesUnordered::new();
        let named = |address| membership.names_at(address).by_members(|any| any.cluster == member.cluster);
        for at in cluster.addresses().into_iter().flat_map(named) {
            match snapshot.member_at(at.address) {
                Some(owner) if owner == member => {}
                owner => reads.extend(vec![at; if owner.is_some() { 1 } else { 3 }].into_iter().map(read)),
            }
        }
        let any = async {
            while let Some(read) = reads.next().await {
                if read.is_some() {
                    return true;
                }
            }
            false
        };
        timeout(QUORUM_TIMEOUT, any).await.unwrap_or(false)
    }

    fn set(&self, member: MemberKey, has_leader: Option<bool>, is_fenced: bool) {
        let mut all = self.followed.lock();
        let Some(followed) = all.get_mut(&member) else { return };
        followed.is_fenced.send_if_modified(|current| std::mem::replace(current, is_fenced) != is_fenced);
        self.telemetry.set_has_leader(&followed.label, has_leader);
        match (std::mem::replace(&mut followed.has_leader, has_leader), has_leader) {
            (None | Some(true), Some(false)) => {
                self.telemetry.warn_of(Problem::Seen(Diagnosis::NoLeader), followed.label.as_str(), None)
            }
            (Some(false), Some(true)) => {
                tracing::info!(member = followed.label.as_str(), "the member has a leader again")
            }
            _ => {}
        }
    }
}
