//! One connection's part in steering: it raises the suspicion, and a gRPC client is told to leave a sick member.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use tokio::time::sleep;

use super::{Interruption, Supervisor, Traffic};
use crate::membership::Avoided;
use crate::protocol::Streams;
use crate::proxy::recorder::Recorder;
use crate::proxy::steering::{Dialled, Presence, SUSPICIOUS_WAIT, Stuck, Way};
use crate::relay::DataPath;
use crate::routing::UnnamedClient;

/// After a search that found nowhere else for the client.
const SEARCH_PAUSE: Duration = Duration::from_millis(500);
/// Two stuck calls that are further apart belong to different stalls.
const STALL_GAP: Duration = Duration::from_secs(2);
/// A lease stream is ended once a renewal has waited this long.
const RENEWAL_PATIENCE: Duration = Duration::from_millis(500);
/// Not every client resumes a watch, so the member gets this long to come back.
const WATCH_PATIENCE: Duration = Duration::from_secs(15);
const REASON: &str = "etcd-sidecar: the member does not serve, while another does";

/// Kept for a gRPC connection.
pub struct Steerable {
    client: UnnamedClient,
    authority: String,
    presence: Option<Arc<Presence>>,
    opened: Instant,
    last_stuck: Option<Instant>,
    has_gone_away: bool,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    /// No search for another way starts before this time.
    Staying(Instant),
    Searching,
    /// The client had another way at this time. That says nothing of a later sickness.
    Steered(Instant),
}

/// The result of a search for another way.
pub struct Search {
    stuck: Stuck,
    way: Option<Way>,
}

impl Supervisor<'_> {
    /// For an HTTP/2 connection, before it is run.
    pub fn allow_steering(&mut self, client: UnnamedClient, recorder: &mut Recorder) {
        if self.stalls.is_none() {
            return;
        }
        let opened = Instant::now();
        let stage = Stage::Staying(opened);
        let steerable = Steerable {
            client,
            authority: String::new(),
            presence: None,
            opened,
            last_stuck: None,
            has_gone_away: false,
            stage,
        };
        self.steerable = Some(steerable.into());
        self.join_clients(recorder);
    }

    pub fn note_authority(&mut self, authority: &str) {
        let Some(steerable) = &mut self.steerable else { return };
        authority.clone_into(&mut steerable.authority);
        if let Some(presence) = &steerable.presence {
            presence.note_authority(authority);
        }
    }

    /// Call it whenever the member may have become known.
    pub(super) fn join_clients(&mut self, recorder: &mut Recorder) {
        let (Some(steerable), Some(verdicts)) = (&mut self.steerable, &self.verdicts) else { return };
        if steerable.has_gone_away {
            return;
        }
        let presence = self.proxy.steering.join(steerable.client.greeting, verdicts.member);
        presence.note_authority(&steerable.authority);
        recorder.signs.presence = Some(presence.clone());
        steerable.presence = Some(presence);
    }

    pub(super) fn suspect(&self) {
        match &self.verdicts {
            Some(verdicts) => self.proxy.health.suspect(verdicts.member),
            None => self.proxy.health.suspect_at(&self.at),
        }
    }

    /// A call has waited this long.
    pub(super) fn on_stall(&mut self, wait: Duration, path: &mut impl DataPath<Sink = Recorder>) {
        if wait >= SUSPICIOUS_WAIT {
            self.suspect();
        }
        let avoided = self.avoided();
        let kind = self.dialled_kind();
        let (Some(steerable), Traffic::Grpc) = (&mut self.steerable, &self.traffic) else { return };
        let now = Instant::now();
        let signs = &mut path.sink().signs;
        let is_new_stall = steerable.last_stuck.replace(now).is_none_or(|last| now > last + STALL_GAP);
        let was_sick_all_along = avoided.as_ref().is_some_and(|avoided| avoided.since < steerable.opened);
        if is_new_stall && !was_sick_all_along {
            signs.read_was_served = false;
        }
        let Some(avoided) = avoided else { return };
        if matches!(steerable.stage, Stage::Steered(at) if at < avoided.since) {
            steerable.stage = Stage::Staying(now);
        }
        match steerable.stage {
            Stage::Staying(until) if now >= until => {
                steerable.stage = Stage::Searching;
                let stuck = Stuck {
                    client: steerable.client,
                    member: avoided.member,
                    at: self.at.clone(),
                    kind,
                    authority: steerable.authority.clone(),
                    is_partly_served: signs.read_was_served,
                };
                let steering = &self.proxy.steering;
                let searching = async move {
                    let way = steering.find_way(&stuck).await;
                    Some(Interruption::Searched(Search { stuck, way }.into()))
                };
                self.interruptions.push(searching.boxed());
            }
            Stage::Staying(_) | Stage::Searching => {}
            Stage::Steered(_) => path.end_streams(Streams::LeasesWaiting(RENEWAL_PATIENCE), REASON),
        }
    }

    pub(super) fn on_searched(&mut self, Search { stuck, way }: Search, path: &mut impl DataPath<Sink = Recorder>) {
        let avoided = self.avoided();
        let Some(steerable) = &mut self.steerable else { return };
        steerable.stage = Stage::Staying(Instant::now() + SEARCH_PAUSE);
        let (Some(way), Some(avoided)) = (way, avoided) else { return };
        if !steerable.has_gone_away {
            if !path.go_away(REASON) {
                return;
            }
            if matches!(way, Way::OtherConnections) {
                self.proxy.steering.expect_replacement(&stuck);
            }
            steerable.has_gone_away = true;
            // The client makes no more calls here, so this is no longer a place for it to go.
            steerable.presence = None;
            path.sink().signs.presence = None;
            self.proxy.telemetry.steered(&avoided.label, avoided.sickness);
        }
        steerable.stage = Stage::Steered(Instant::now());
        path.end_streams(Streams::LeasesWaiting(RENEWAL_PATIENCE), REASON);
        self.interruptions.push(sleep(WATCH_PATIENCE).map(|()| Some(Interruption::WatchesOverdue)).boxed());
    }

    /// Ends the watches of a steered connection if its member has been sick ever since.
    pub(super) fn on_watches_overdue(&mut self, path: &mut impl DataPath<Sink = Recorder>) {
        if self.avoided().is_some_and(|avoided| avoided.since.elapsed() >= WATCH_PATIENCE) {
            path.end_streams(Streams::Resumable, REASON);
        }
    }

    /// Behind a Service, a member that has not replied yet is taken for the avoided one. A wrong GOAWAY does no harm.
    fn avoided(&self) -> Option<Avoided> {
        let health = &self.proxy.health;
        match &self.verdicts {
            Some(verdicts) => {
                verdicts.current().sickness?;
                health.avoided().into_iter().find(|avoided| avoided.member == verdicts.member)
            }
            None => health.avoided_at(self.at.address),
        }
    }

    fn dialled_kind(&self) -> Dialled {
        match self.listener {
            Some((address, _)) if self.proxy.settings.listen.contains(&address) => Dialled::Listener,
            Some(_) => Dialled::Alias,
            None => Dialled::Network,
        }
    }
}
