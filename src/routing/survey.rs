//! Asks the members what `--prefer` needs to know. Only a new connection starts a survey.

use std::sync::{Arc, Once};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::STAGGER;
use super::preference::{Ranking, Reading};
use crate::client::{CallError, Leader};
use crate::config::Prefer;
use crate::etcd::MemberId;
use crate::etcd::messages::{StatusReply, StatusRequest};
use crate::membership::{ANSWER_TTL, InFlight, Membership};
use crate::net::NamedAddress;

/// The longest that a survey holds a connection up. etcdctl allows 2 s for a dial.
const TIME_LIMIT: Duration = Duration::from_secs(1);
const DISTANCE_TTL: Duration = Duration::from_secs(10);
/// Distances seldom change, so up to this age the old ones serve while new ones are measured.
const DISTANCE_HINT_TTL: Duration = Duration::from_secs(300);
/// The fastest of this many calls is a member's round trip.
const TIMED_CALLS: usize = 3;

pub struct Surveyor {
    pub prefer: Prefer,
    membership: Arc<Membership>,
    running: InFlight<(), ()>,
    last: Mutex<Survey>,
    refusal_warning: Once,
}

struct Survey {
    asked: Vec<NamedAddress>,
    ended: Instant,
    ranking: Ranking,
}

impl Surveyor {
    pub fn new(prefer: Prefer, membership: Arc<Membership>) -> Arc<Self> {
        let last = Survey { asked: Vec::new(), ended: Instant::now(), ranking: Ranking::default() };
        Arc::new(Self {
            prefer,
            membership,
            running: InFlight::default(),
            last: last.into(),
            refusal_warning: Once::new(),
        })
    }

    /// Returns once enough is known about the members at these addresses.
    pub async fn refresh(self: &Arc<Self>, members: Vec<NamedAddress>) {
        let age = self.age_of_news_about(&members);
        let ttl = if self.prefer == Prefer::Nearest { DISTANCE_TTL } else { ANSWER_TTL };
        if age < ttl || members.len() < 2 {
            return;
        }
        let survey = self.running.join_or_start((), || self.clone().survey(members));
        if self.prefer == Prefer::Leader || age >= DISTANCE_HINT_TTL {
            survey.await;
        }
    }

    pub fn arrange(&self, candidates: &mut [NamedAddress], turn: usize) {
        self.last.lock().ranking.arrange(self.prefer, candidates, turn);
    }

    fn age_of_news_about(&self, members: &[NamedAddress]) -> Duration {
        let last = self.last.lock();
        if members.iter().all(|at| last.asked.contains(at)) { last.ended.elapsed() } else { Duration::MAX }
    }

    async fn survey(self: Arc<Self>, members: Vec<NamedAddress>) {
        let readings = self.gather(&members).await;
        let mut last = self.last.lock();
        *last = Survey { asked: members, ended: Instant::now(), ranking: last.ranking.after(readings) };
    }

    /// Stops when those that have yet to answer cannot be the preferred ones.
    async fn gather(&self, members: &[NamedAddress]) -> Vec<(NamedAddress, Reading)> {
        let mut asking = FuturesUnordered::new();
        for at in members {
            asking.push(async move { Some((at.clone(), self.ask(at).await?)) });
        }
        let mut readings = Vec::new();
        let mut deadline = Instant::now() + TIME_LIMIT;
        while let Ok(Some(answer)) = timeout_at(deadline, asking.next()).await {
            let Some((at, reading)) = answer else { continue };
            readings.push((at, reading));
            if self.prefer == Prefer::Nearest {
                deadline = deadline.min(Instant::now() + STAGGER);
            } else if reading.is_leader {
                break;
            }
        }
        readings
    }

    async fn ask(&self, at: &NamedAddress) -> Option<Reading> {
        // The probe opens the connection, and goes on past this survey, so the balancer learns of a silent member.
        self.membership.probe(at, ANSWER_TTL).await.ok()?;
        let channel = self.membership.channel(at).await.ok()?;
        let calls = if self.prefer == Prefer::Nearest { TIMED_CALLS } else { 1 };
        let mut reading = Reading { round_trip: Duration::MAX, is_leader: false };
        for _ in 0..calls {
            let start = Instant::now();
            match channel.call(&StatusRequest {}, Leader::Optional).await {
                Ok(status) => reading.is_leader = is_from_leader(&status),
                // Some releases allow Status only to root. A refusal still makes the round trip.
                Err(refusal) if refusal.is_about_user() => self.warn_of(&refusal),
                Err(_) => return None,
            }
            reading.round_trip = reading.round_trip.min(start.elapsed());
        }
        Some(reading)
    }

    fn warn_of(&self, refusal: &CallError) {
        if self.prefer == Prefer::Leader {
            self.refusal_warning.call_once(|| {
                tracing::warn!(%refusal, "the leader cannot be preferred, since etcd refuses Status to this identity");
            });
        }
    }
}

fn is_from_leader(status: &StatusReply) -> bool {
    status.header.responder().is_some_and(|own| own.member == MemberId(status.leader))
}
