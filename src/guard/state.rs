//! What all calls share: the current policy, and the state of its limits.

use std::io;
use std::sync::Arc;

use tokio::sync::watch;

use super::PolicyFile;
use super::limiter::Limiter;
use crate::etcd::Operation;
use crate::etcd::access::{Access, Need, Right, Verdict};
use crate::policy::{Mode, Policy};
use crate::protocol::Call;
use crate::protocol::gate::WatchCount;
use crate::telemetry::Telemetry;
use crate::telemetry::activity::Holder;

pub struct Guard {
    /// `None` with only an access log.
    pub(super) policy: Option<watch::Receiver<Arc<Policy>>>,
    pub(super) limiter: Limiter,
    pub(super) telemetry: Arc<Telemetry>,
    pub(super) watches: WatchCount,
}

impl Guard {
    pub fn start(policy: Option<PolicyFile>, telemetry: &Arc<Telemetry>) -> io::Result<Arc<Self>> {
        let policy = policy.map(|file| file.keep_loaded(telemetry)).transpose()?;
        Ok(Arc::new(Self {
            policy,
            limiter: Limiter::default(),
            telemetry: telemetry.clone(),
            watches: WatchCount::default(),
        }))
    }

    pub fn is_enforcing(&self) -> bool {
        self.mode() == Some(Mode::Enforce)
    }

    /// Counts and returns the verdict on what the policy does or does not allow.
    pub(super) fn decide(&self, method: &'static str, allows: impl FnOnce(&Policy) -> bool) -> Verdict {
        let Some(policy) = self.current() else { return Verdict::Allowed };
        let verdict = match (allows(&policy), policy.mode) {
            (true, _) => Verdict::Allowed,
            (false, Mode::Enforce) => Verdict::Denied,
            (false, Mode::Audit) => Verdict::WouldDeny,
        };
        drop(policy);
        self.telemetry.policy_decision(method, verdict);
        verdict
    }

    /// For a connection whose calls cannot be read, such as one with the app's own TLS.
    pub fn judge_connection(&self, holder: &Holder) -> Verdict {
        let operation = Operation::Http { path: "other" };
        let verdict = self.decide(operation.label(), |_| false);
        let access = Access { operations: vec![Need::keyless(Right::Unknown)], verdict };
        self.telemetry.publish_call(holder, &Call::judged(operation, access.into()), true);
        verdict
    }

    /// Resolves once an enforced policy is in force that `allows` is false of.
    pub async fn denies(&self, allows: impl Fn(&Policy) -> bool) {
        let Some(mut policy) = self.policy.clone() else { return std::future::pending().await };
        if policy.wait_for(|policy| policy.mode == Mode::Enforce && !allows(policy)).await.is_err() {
            std::future::pending().await
        }
    }

    /// `None` with only an access log.
    pub fn mode(&self) -> Option<Mode> {
        Some(self.current()?.mode)
    }

    pub fn has_policy(&self) -> bool {
        self.policy.is_some()
    }

    /// Tells of each new policy. `None` with only an access log.
    pub fn changes(&self) -> Option<watch::Receiver<Arc<Policy>>> {
        let mut changes = self.policy.clone()?;
        changes.mark_unchanged();
        Some(changes)
    }

    pub(super) fn current(&self) -> Option<watch::Ref<'_, Arc<Policy>>> {
        Some(self.policy.as_ref()?.borrow())
    }
}
