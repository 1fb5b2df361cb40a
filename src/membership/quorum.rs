//! Asks the other members whether they have a quorum. It runs during outages, in every pod, so it keeps its connections.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::time::{Instant, timeout};

use super::{MemberKey, Membership};
use crate::client::probe::WATCHED_KEY;
use crate::client::{Channel, Leader};
use crate::etcd::messages::RangeRequest;
use crate::net::NamedAddress;

const TIMEOUT: Duration = Duration::from_secs(2);
/// The time between two searches for members that have no connection. It doubles from the first to the second.
const SEARCH_PAUSE: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(16)];
/// How many new connections one search makes to an address that leads to any member, such as a Service.
const SHARED_TRIES: usize = 3;

/// The connections to the other members of one member's cluster.
pub(super) struct Others<'a> {
    membership: &'a Membership,
    member: MemberKey,
    channels: HashMap<MemberKey, Channel>,
    next_search: Instant,
    pause: Duration,
}

impl<'a> Others<'a> {
    pub fn of(membership: &'a Membership, member: MemberKey) -> Self {
        Self { membership, member, channels: HashMap::new(), next_search: Instant::now(), pause: SEARCH_PAUSE[0] }
    }

    /// It takes a read to know, since a member's own belief in a leader may be old.
    pub async fn have_quorum(&mut self) -> bool {
        self.channels.retain(|_, channel| channel.is_open());
        let mut reads: FuturesUnordered<_> = self.channels.values().cloned().map(read).collect();
        let mut dials = FuturesUnordered::new();
        for (at, is_shared) in self.places_to_search() {
            dials.push(dial(self.membership, at, is_shared).boxed());
        }
        let asking = async {
            loop {
                tokio::select! {
                    Some(has_quorum) = reads.next() => if has_quorum { return true },
                    Some(dialled) = dials.next() => {
                        let is_new = |other: &MemberKey| {
                            other.cluster == self.member.cluster && *other != self.member && !self.channels.contains_key(other)
                        };
                        if let Some((other, channel)) = dialled.filter(|(other, _)| is_new(other)) {
                            reads.push(read(channel.clone()));
                            self.channels.insert(other, channel);
                        }
                    }
                    else => return false,
                }
            }
        };
        timeout(TIMEOUT, asking).await.unwrap_or(false)
    }

    /// Where members with no connection may be, and whether several share that address. Empty between two searches.
    fn places_to_search(&mut self) -> Vec<(NamedAddress, bool)> {
        let (snapshot, now) = (self.membership.snapshot(), Instant::now());
        let is_missing = |key: MemberKey| key != self.member && !self.channels.contains_key(&key);
        let Some(cluster) = snapshot.get(self.member.cluster).filter(|_| now >= self.next_search) else {
            return Vec::new();
        };
        let mut voters = cluster.members().iter().filter(|member| !member.is_learner).peekable();
        if voters.peek().is_some() && !voters.any(|voter| is_missing(MemberKey { member: voter.id, ..self.member })) {
            return Vec::new();
        }
        let named = |address| self.membership.names_at(address).by_members(|any| any.cluster == cluster.key);
        let mut places = Vec::new();
        for at in cluster.addresses().into_iter().flat_map(named) {
            match snapshot.member_at(at.address) {
                Some(owner) => places.extend(is_missing(owner).then_some((at, false))),
                None if at.name.is_some() => places.push((at, false)),
                None => places.extend(vec![(at, true); SHARED_TRIES]),
            }
        }
        (self.next_search, self.pause) = (now + self.pause, SEARCH_PAUSE[1].min(self.pause * 2));
        places
    }
}

/// Whether a linearizable read gets as far as the check of its user.
async fn read(channel: Channel) -> bool {
    let request = RangeRequest { serializable: false, ..RangeRequest::count(WATCHED_KEY.into(), Vec::new()) };
    channel.call(&request, Leader::Required).await.err().is_none_or(|error| error.is_about_user())
}

async fn dial(membership: &Membership, at: NamedAddress, is_shared: bool) -> Option<(MemberKey, Channel)> {
    // A kept connection to a shared address would lead to the same member every time.
    let channel = match is_shared {
        true => Channel::open(&membership.connector, &membership.target(at)).await.ok()?,
        false => membership.channel(&at).await.ok()?,
    };
    Some((membership.ask_on(&channel).await.ok()?.responder?, channel))
}
