//! Asks whether any other member serves. It runs during outages, in every pod, so it keeps its connections.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::time::{Instant, timeout};

use super::checks::read;
use super::machine::Reply;
use crate::client::Channel;
use crate::membership::{MemberKey, Membership};
use crate::net::NamedAddress;

const TIMEOUT: Duration = Duration::from_secs(2);
const WITNESS_TIMEOUT: Duration = Duration::from_millis(250);
/// The time between two searches for members that have no connection. It doubles from the first to the second.
const SEARCH_PAUSE: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(16)];
/// How many new connections one search makes to an address that leads to any member, such as a Service.
const SHARED_TRIES: usize = 3;

/// The connections to the other members of one member's cluster.
pub(super) struct Others<'a> {
    membership: &'a Membership,
    member: MemberKey,
    channels: HashMap<MemberKey, Channel>,
    /// The member that passed the last read. It is asked alone for as long as it does.
    witness: Option<MemberKey>,
    next_search: Instant,
    pause: Duration,
}

impl<'a> Others<'a> {
    pub fn of(membership: &'a Membership, member: MemberKey) -> Self {
        let channels = HashMap::new();
        Self { membership, member, channels, witness: None, next_search: Instant::now(), pause: SEARCH_PAUSE[0] }
    }

    /// Returns whether it was wanted.
    pub fn add(&mut self, other: MemberKey, channel: Channel) -> bool {
        let is_wanted =
            other.cluster == self.member.cluster && other != self.member && !self.channels.contains_key(&other);
        if is_wanted {
            self.channels.insert(other, channel);
        }
        is_wanted
    }

    /// How long the first read that passed took. It takes a read to know, since a member's own belief in a leader may
    /// be old.
    pub async fn read(&mut self) -> Option<Duration> {
        self.channels.retain(|_, channel| channel.is_open());
        if let Some(witness) = self.witness
            && let Some(channel) = self.channels.get(&witness)
            && let Ok(Some((_, latency))) = timeout(WITNESS_TIMEOUT, timed_read(witness, channel.clone())).await
        {
            return Some(latency);
        }
        let passed = timeout(TIMEOUT, self.read_all()).await.unwrap_or(None);
        self.witness = passed.map(|(witness, _)| witness);
        passed.map(|(_, latency)| latency)
    }

    async fn read_all(&mut self) -> Option<(MemberKey, Duration)> {
        let mut reads = FuturesUnordered::new();
        for (other, channel) in &self.channels {
            reads.push(timed_read(*other, channel.clone()));
        }
        let mut dials = FuturesUnordered::new();
        for (at, is_shared) in self.places_to_search() {
            dials.push(dial(self.membership, at, is_shared).boxed());
        }
        loop {
            tokio::select! {
                Some(passed) = reads.next() => if passed.is_some() { return passed },
                Some(dialled) = dials.next() => {
                    if let Some((other, channel)) = dialled
                        && self.add(other, channel.clone())
                    {
                        reads.push(timed_read(other, channel));
                    }
                }
                else => return None,
            }
        }
    }

    /// Where members with no connection may be, and whether several share that address. Empty between two searches.
    fn places_to_search(&mut self) -> Vec<(NamedAddress, bool)> {
        let snapshot = self.membership.snapshot();
        let now = Instant::now();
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
        self.next_search = now + self.pause;
        self.pause = SEARCH_PAUSE[1].min(self.pause * 2);
        places
    }
}

/// `None` if it does not pass.
async fn timed_read(member: MemberKey, channel: Channel) -> Option<(MemberKey, Duration)> {
    let started = Instant::now();
    (read(channel).await == Reply::Served).then(|| (member, started.elapsed()))
}

async fn dial(membership: &Membership, at: NamedAddress, is_shared: bool) -> Option<(MemberKey, Channel)> {
    // A kept connection to a shared address would lead to the same member every time.
    let channel = match is_shared {
        true => Channel::open(&membership.connector, &membership.target(at)).await.ok()?,
        false => membership.channel(&at).await.ok()?,
    };
    Some((membership.ask_on(&channel).await.ok()?.responder?, channel))
}
