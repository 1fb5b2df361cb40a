//! What a process with no privilege can see of the rules that are in effect.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use super::{Policy, Verdict, canary};
use crate::config::CaptureSettings;
use crate::net::{Cache, loopbacks, own_addresses};

/// How soon a second `init` is noticed.
const OBSERVATION_TTL: Duration = Duration::from_secs(1);

/// Capture rules that are in effect, as the canaries show them.
#[derive(Clone)]
pub struct Observed {
    /// Whether `init` had the same capture flags. If not, what is captured is unknown.
    pub flags_match: bool,
    pub own_uid_is_captured: bool,
    /// Whether `--capture-uids` or `--exempt-uids` leaves any user out.
    pub some_uids_are_exempt: bool,
    policy: Policy,
    own_addresses: Vec<IpAddr>,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum NotInEffect {
    #[error(transparent)]
    Canary(#[from] canary::Missed),
    #[error(transparent)]
    Interfaces(#[from] Arc<std::io::Error>),
}

impl Observed {
    pub async fn now(settings: &CaptureSettings) -> Result<Self, NotInEffect> {
        let listed = tokio::task::spawn_blocking(own_addresses).await.unwrap_or_else(|error| Err(error.into()));
        let (own_addresses, port) = (listed.map_err(Arc::new)?, settings.canary_port());
        for ip in loopbacks(&own_addresses) {
            if !canary::probe(ip, port).await? {
                let problem = "the connection was refused".to_owned();
                return Err(canary::Missed { canary: SocketAddr::new(ip, port), problem }.into());
            }
        }
        let answers = |ip| canary::probe(ip, port);
        let (flags_match, own_uid_is_captured, some_uids_are_exempt) = tokio::join!(
            answers(settings.fingerprint()),
            answers(canary::UID_IS_CAPTURED),
            answers(canary::SOME_UIDS_ARE_EXEMPT)
        );
        Ok(Self {
            flags_match: flags_match?,
            own_uid_is_captured: own_uid_is_captured == Ok(true),
            // If the probe is inconclusive, assume exemptions, so that no plaintext is sent on the strength of it.
            some_uids_are_exempt: some_uids_are_exempt != Ok(false),
            policy: Policy::new(settings),
            own_addresses,
        })
    }

    /// What becomes of a captured user's connection, if the flags match.
    pub fn verdict(&self, destination: SocketAddr) -> Verdict {
        self.policy.verdict(destination, &self.own_addresses)
    }
}

/// Caches the canaries' results, for callers on the path of a request.
pub struct Monitor {
    settings: Arc<CaptureSettings>,
    observed: Cache<(), Result<Observed, NotInEffect>>,
    captured_uids: Cache<Option<u32>, bool>,
}

impl Monitor {
    pub fn new(settings: CaptureSettings) -> Self {
        Self { settings: settings.into(), observed: Cache::default(), captured_uids: Cache::default() }
    }

    /// Whether the rules capture a user's etcd connections. For an unknown user, true only if they capture everyone.
    /// If the canaries are inconclusive the last answer stands, and with none it is false.
    pub async fn captures(&self, uid: Option<u32>) -> bool {
        let port = self.settings.canary_port();
        let last = self.captured_uids.last_ever(&uid).unwrap_or(false);
        let ask = move || async move {
            let answers = |ip| canary::probe(ip, port);
            match (answers(canary::SOME_UIDS_ARE_EXEMPT).await, uid) {
                (Ok(false), _) => true,
                (Ok(true), Some(uid)) => {
                    let both = tokio::try_join!(answers(canary::of_listed_uid(uid)), answers(canary::ONLY_LISTED_UIDS));
                    both.map_or(last, |(is_listed, only_listed)| is_listed == only_listed)
                }
                (Ok(true), None) => false,
                (Err(_), _) => last,
            }
        };
        self.captured_uids.fresh(uid, OBSERVATION_TTL, ask).await
    }

    pub async fn observe(&self) -> Result<Observed, NotInEffect> {
        let settings = self.settings.clone();
        self.observed.fresh((), OBSERVATION_TTL, || async move { Observed::now(&settings).await }).await
    }
}
