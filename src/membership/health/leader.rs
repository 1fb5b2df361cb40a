//! Keeps a connection to a member, and learns when the member loses its leader.
//!
//! etcd ends an idle watch stream that requires a leader three election timeouts after the member has lost
//! it. So nothing is polled until that has happened.

use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};

use super::{HealthWatch, Signals};
use crate::client::probe::{self, State};
use crate::client::{CallError, Channel, Leader};
use crate::etcd::Method;
use crate::etcd::errors::EtcdError;
use crate::membership::{MemberKey, REFRESH_INTERVAL};

/// Before the connection is made again. It doubles.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// How often an app's connection may cut short the pause before the next try.
const SHORTCUT_INTERVAL: Duration = Duration::from_secs(10);
/// With five members behind a Service, this many tries reach a given one 97 times in 100.
const SERVICE_TRIES: usize = 16;

impl HealthWatch {
    pub(super) async fn keep_watching_leader(&self, member: MemberKey, signals: &Signals) {
        let mut pause = FIRST_PAUSE;
        let mut next_shortcut = Instant::now();
        loop {
            let started = Instant::now();
            if let Some(mut channel) = self.connect(member).await {
                let own = channel.clone();
                self.set_channel(member, Some(own.clone()));
                // A member that shuts down waits for its open streams.
                tokio::select! {
                    _ = self.watch_leader(member, &own, signals) => {}
                    () = channel.going_away() => {}
                }
                self.set_channel(member, None);
                if own.has_timed_out() {
                    self.suspect(member);
                }
            }
            self.update(member, |health, now| health.note_leader(None, now));
            pause = if started.elapsed() > REFRESH_INTERVAL { FIRST_PAUSE } else { REFRESH_INTERVAL.min(pause * 2) };
            // The shortcut is rationed, since apps may reach a member that the sidecar's own calls keep failing at.
            if Instant::now() < next_shortcut {
                sleep(pause).await;
            } else if timeout(pause, signals.reached.notified()).await.is_ok() {
                pause = FIRST_PAUSE / 2;
                next_shortcut = Instant::now() + SHORTCUT_INTERVAL;
            }
        }
    }

    /// At the member's own addresses, or else where the app reached it, which may be a Service.
    pub(super) async fn connect(&self, member: MemberKey) -> Option<Channel> {
        let membership = &self.membership;
        let apps = self.followed.lock().get(&member)?.at.clone();
        let mut places = Vec::new();
        for address in membership.snapshot().get(member.cluster)?.addresses_of(member.member) {
            places.extend(membership.names_at(address).by_members(|other| other == member));
        }
        places.sort_by_key(|at| at.address != apps.address);
        for at in places.iter().chain([&apps]) {
            if let Ok(channel) = membership.channel(at).await
                && membership.ask_on(&channel).await.is_ok_and(|answer| answer.responder == Some(member))
            {
                return Some(channel);
            }
        }
        // A member's own address leads to the same server every time.
        if membership.snapshot().clusters().any(|cluster| cluster.is_members_own(apps.address)) {
            return None;
        }
        for _ in 0..SERVICE_TRIES {
            let channel = Channel::open(&membership.connector, &membership.target(apps.clone())).await.ok()?;
            if membership.ask_on(&channel).await.ok()?.responder == Some(member) {
                return Some(channel);
            }
        }
        None
    }

    fn set_channel(&self, member: MemberKey, channel: Option<Channel>) {
        if let Some(followed) = self.followed.lock().get_mut(&member) {
            followed.watched_at = channel.as_ref().map(|channel| channel.address).or(followed.watched_at);
            followed.channel = channel;
        }
    }

    /// Until the connection fails.
    async fn watch_leader(&self, member: MemberKey, channel: &Channel, signals: &Signals) -> Result<(), CallError> {
        loop {
            let asked = Instant::now();
            if probe::ask(channel).await?.state == State::NoLeader {
                let has_leader_again = signals.has_leader_again.notified();
                self.update(member, |health, now| health.note_leader(Some(false), now));
                has_leader_again.await;
                continue;
            }
            self.update(member, |health, now| {
                health.note_usual_latency(now - asked);
                health.note_leader(Some(true), now);
            });
            let (_requests, mut replies) = channel.start(Method::Watch, Leader::Required.metadata(), 0).await?;
            match replies.next().await {
                Err(error) if error.etcd_error() == Some(EtcdError::NoLeader) => {}
                // A learner serves no streams.
                Err(CallError::Status { .. }) => sleep(REFRESH_INTERVAL).await,
                ended => return ended.map(drop),
            }
        }
    }
}
