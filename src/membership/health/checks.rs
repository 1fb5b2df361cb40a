//! Makes the reads that a member's machine asks for.

use std::io::ErrorKind;
use std::time::Duration;

use tokio::time::{sleep_until, timeout};

use super::machine::{Check, Reply};
use super::others::Others;
use super::{HealthWatch, Signals};
use crate::client::probe::WATCHED_KEY;
use crate::client::{Channel, Leader};
use crate::etcd::errors::EtcdError;
use crate::etcd::messages::RangeRequest;
use crate::membership::MemberKey;
use crate::net::DialError;

const DIAL_TIMEOUT: Duration = Duration::from_millis(500);
/// How long the connections to the other members are kept after the last check.
const KEEP_OTHERS: Duration = Duration::from_secs(10);

impl HealthWatch {
    pub(super) async fn keep_checking(&self, member: MemberKey, signals: &Signals) {
        loop {
            signals.check_is_due.notified().await;
            let mut others = Others::of(&self.membership, member);
            loop {
                self.check_until_settled(member, &mut others).await;
                if timeout(KEEP_OTHERS, signals.check_is_due.notified()).await.is_err() {
                    break;
                }
            }
        }
    }

    async fn check_until_settled(&self, member: MemberKey, others: &mut Others<'_>) {
        loop {
            let next = self.followed.lock().get(&member).and_then(|followed| followed.health.next_check());
            let Some((due, check)) = next else { return };
            sleep_until(due.into()).await;
            match check {
                Check::Own(limit) => {
                    let reply = self.read_own(member, limit).await;
                    self.update(member, |health, now| health.note_own(reply, now));
                }
                Check::Others => {
                    self.lend_channels(others);
                    let latency = others.read().await;
                    self.update(member, |health, now| health.note_others(latency, now));
                    self.repeat_trouble(member);
                }
            }
        }
    }

    /// A connection is reset only once it has been silent for a while itself, so it must hear the verdict again.
    fn repeat_trouble(&self, member: MemberKey) {
        if let Some(followed) = self.followed.lock().get(&member) {
            followed.verdicts.send_if_modified(|verdict| verdict.is_unreachable);
        }
    }

    fn lend_channels(&self, others: &mut Others<'_>) {
        for (member, followed) in self.followed.lock().iter() {
            if let Some(channel) = &followed.channel {
                others.add(*member, channel.clone());
            }
        }
    }

    async fn read_own(&self, member: MemberKey, limit: Duration) -> Reply {
        let channel = self.followed.lock().get(&member).and_then(|followed| followed.channel.clone());
        if let Some(channel) = channel {
            return timeout(limit, read(channel)).await.unwrap_or(Reply::TimedOut);
        }
        if let Some(reply) = self.knock(member).await {
            return reply;
        }
        let reading = async {
            match self.connect(member).await {
                Some(channel) => read(channel).await,
                None => Reply::Unclear,
            }
        };
        // The handshake takes several round trips.
        timeout(limit * 2, reading).await.unwrap_or(Reply::TimedOut)
    }

    /// `None` if the member's host accepts a connection.
    async fn knock(&self, member: MemberKey) -> Option<Reply> {
        let watched_at = self.followed.lock().get(&member).and_then(|followed| followed.watched_at);
        let own = self.membership.snapshot().get(member.cluster).map(|cluster| cluster.addresses_of(member.member));
        let own = own.unwrap_or_default();
        let dialer = &self.membership.connector.dialer;
        let mut reply = Reply::Unclear;
        if let Some(address) = watched_at {
            reply = match dialer.dial(address, DIAL_TIMEOUT).await {
                Ok(_) => return None,
                Err(DialError::Timeout) => Reply::HostSilent,
                Err(DialError::Io(error)) if error.kind() != ErrorKind::ConnectionRefused => Reply::HostSilent,
                Err(_) => Reply::Unclear,
            };
            if own.contains(&address) {
                return Some(reply);
            }
        }
        // The member may have moved. Silence at this address proves nothing: the pod may never have had a route to it.
        match own.first() {
            Some(address) if dialer.dial(*address, DIAL_TIMEOUT).await.is_ok() => None,
            _ => Some(reply),
        }
    }
}

/// A linearizable read. It needs no rights, since etcd checks the user only after it has heard from the leader.
pub(super) async fn read(channel: Channel) -> Reply {
    let request = RangeRequest { serializable: false, ..RangeRequest::count(WATCHED_KEY.into(), Vec::new()) };
    match channel.call(&request, Leader::Required).await {
        Ok(_) => Reply::Served,
        Err(error) if error.is_about_user() => Reply::Served,
        Err(error) => match error.etcd_error() {
            Some(EtcdError::NoLeader) => Reply::NoLeader,
            Some(EtcdError::Timeout) => Reply::TimedOut,
            _ if channel.has_timed_out() => Reply::TimedOut,
            _ => Reply::Unclear,
        },
    }
}
