//! What every connection shares.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::capacity::Capacity;
use super::steering::Steering;
use super::v2_check::V2Check;
use crate::capture::{Monitor, Policy};
use crate::config::RunSettings;
use crate::gateway::{Budget, JsonCheck};
use crate::guard::Guard;
use crate::membership::{HealthWatch, Listing, Membership};
use crate::routing::{Aliases, Balancer, Locator, Router, UrlChooser};
use crate::telemetry::Telemetry;
use crate::tls::AppServer;

const STOP_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Proxy {
    pub settings: Arc<RunSettings>,
    pub telemetry: Arc<Telemetry>,
    pub membership: Arc<Membership>,
    pub aliases: Arc<Aliases>,
    pub capacity: Capacity,
    /// Set if apps' TLS is ended here.
    pub(super) app_server: Option<AppServer>,
    /// When an app last finished a TLS handshake with the sidecar.
    pub(super) last_app_handshake: Mutex<Option<Instant>>,
    pub(super) budget: Arc<Budget>,
    pub(super) json_check: JsonCheck,
    /// Set with a policy or an access log.
    pub(super) guard: Option<Arc<Guard>>,
    pub(super) capture_policy: Policy,
    pub(super) router: Arc<Router>,
    pub(super) balancer: Arc<Balancer>,
    pub health: Arc<HealthWatch>,
    pub(super) steering: Arc<Steering>,
    pub(super) locator: Locator,
    pub(super) urls: UrlChooser,
    pub(super) v2_check: V2Check,
    pub(super) stopping: CancellationToken,
    /// Connections that have ended, and whose calls wait for their member's name.
    pub(super) late_counts: TaskTracker,
}

impl Proxy {
    pub fn new(
        settings: Arc<RunSettings>,
        telemetry: Arc<Telemetry>,
        membership: Arc<Membership>,
        aliases: Arc<Aliases>,
        app_server: Option<AppServer>,
        guard: Option<Arc<Guard>>,
    ) -> Arc<Self> {
        let capture = (!settings.no_capture).then(|| Monitor::new(settings.capture.clone()));
        let router = Router::new(membership.clone());
        let health = HealthWatch::new(membership.clone(), telemetry.clone());
        Arc::new(Self {
            capacity: Capacity::new(
                settings.max_connections,
                settings.always_translates() || settings.policy.is_some(),
            ),
            guard,
            budget: Budget::new(settings.gateway_memory, telemetry.gateway_memory()),
            json_check: JsonCheck::default(),
            capture_policy: Policy::new(&settings.capture),
            balancer: Balancer::new(
                router.clone(),
                health.clone(),
                aliases.clone(),
                telemetry.clone(),
                settings.prefer,
            ),
            steering: Steering::new(membership.clone(), health.clone(), router.clone()),
            router,
            health,
            locator: Locator::new(membership.clone(), telemetry.clone()),
            urls: UrlChooser {
                membership: membership.clone(),
                aliases: aliases.clone(),
                listener: settings.listen.first().copied(),
                telemetry: telemetry.clone(),
                capture,
            },
            aliases,
            v2_check: V2Check::new(membership.clone(), telemetry.clone()),
            stopping: CancellationToken::new(),
            late_counts: TaskTracker::new(),
            app_server,
            last_app_handshake: Mutex::default(),
            settings,
            telemetry,
            membership,
        })
    }

    /// Ends the connections that are still open, and waits a moment until their calls are in the access log.
    pub async fn stop(&self) {
        self.stopping.cancel();
        self.late_counts.close();
        let ended = async {
            self.capacity.idle().await;
            self.late_counts.wait().await;
        };
        _ = tokio::time::timeout(STOP_TIMEOUT, ended).await;
    }

    /// Whether the rules capture the sidecar's own uid.
    pub async fn is_captured(&self) -> bool {
        let Some(rules) = &self.urls.capture else { return false };
        rules.observe().await.is_ok_and(|rules| rules.own_uid_is_captured)
    }

    pub fn enforces_policy(&self) -> bool {
        self.guard.as_ref().is_some_and(|guard| guard.is_enforcing())
    }

    /// Whether `--listen` or an alias is at this address.
    pub(super) fn listens_at(&self, address: SocketAddr) -> bool {
        self.settings.listen.contains(&address) || self.aliases.at(address).is_some()
    }

    pub fn listings(&self) -> Vec<Listing> {
        self.membership.snapshot().listings(|member| self.aliases.address_of(member))
    }
}
