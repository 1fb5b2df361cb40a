//! Applies the current policy to the calls of one app connection.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::Guard;
use super::limiter::{Addressee, InFlight, Slot, Ticket};
use crate::etcd::access::{Need, Verdict};
use crate::etcd::{MemberId, Method, Operation};
use crate::policy::Policy;
use crate::protocol::Ending;
use crate::protocol::gate::{Judge, Ruling, WatchPlace};

pub struct AppJudge {
    pub guard: Arc<Guard>,
    /// The owner of the app's socket, if that is known.
    uid: Option<u32>,
    /// The calls in flight to this connection's member.
    in_flight: Mutex<Arc<InFlight>>,
}

impl AppJudge {
    /// For a connection that has reached this address.
    pub fn new(guard: Arc<Guard>, uid: Option<u32>, address: SocketAddr) -> Arc<Self> {
        let in_flight = guard.limiter.in_flight_to(Addressee::Address(address)).into();
        Arc::new(Self { guard, uid, in_flight })
    }

    /// Several members may share an address, and one may have several.
    pub fn set_member(&self, member: MemberId) {
        *self.in_flight.lock() = self.guard.limiter.in_flight_to(Addressee::Member(member));
    }

    /// Whether a call of this kind must wait for its turn. Nothing that keeps a lease alive does, and a client with a
    /// password logs in before it opens the stream of renewals.
    pub fn limits(&self, operation: Operation) -> bool {
        let limits = self.guard.current().map(|policy| policy.enforced_limits()).unwrap_or_default();
        let is_for_lease = matches!(operation.method(), Some(Method::LeaseKeepAlive | Method::Authenticate));
        limits.in_flight.or(limits.per_second).is_some() && !is_for_lease
    }

    /// Resolves once the limits let a call go. `size` is the length of its request. A call that blocks by design
    /// gets no slot.
    pub fn wait_for_turn(
        &self,
        operation: Operation,
        size: usize,
        timeout: Option<Duration>,
    ) -> impl Future<Output = Result<Option<Slot>, Ending>> + use<> {
        let guard = self.guard.clone();
        let in_flight = (!operation.is_long_lived()).then(|| self.in_flight.lock().clone());
        async move {
            let Some(policy) = guard.policy.clone() else { return Ok(None) };
            guard
                .limiter
                .admit(Ticket { policy, in_flight, size, timeout }, |limit| guard.telemetry.call_delayed(limit))
                .await
        }
    }

    /// Resolves once an enforced policy denies these needs.
    pub async fn revoked(&self, operation: Operation, needs: &[Need]) {
        self.guard.denies(|policy| self.first_denied(policy, operation, needs).is_none()).await;
    }

    fn first_denied<'n>(&self, policy: &Policy, operation: Operation, needs: &'n [Need]) -> Option<&'n Need> {
        needs.iter().find(|need| !policy.allows(self.uid, operation.method(), need))
    }

    /// `watches` is how many would be open, if the call opens one.
    fn decide(&self, operation: Operation, needs: &[Need], watches: Option<u32>) -> Ruling {
        let mut denied = None;
        let verdict = self.guard.decide(operation.label(), |policy| {
            let is_over = watches.zip(policy.limits.watches).is_some_and(|(count, limit)| count > limit.get());
            denied = match self.first_denied(policy, operation, needs) {
                Some(need) => Some((need, "")),
                None if is_over => needs.first().map(|need| (need, ", since the pod has reached its limit on watches")),
                None => None,
            };
            denied.is_none()
        });
        match (verdict, denied) {
            (Verdict::Denied, Some((need, why))) => {
                Ruling::Denied(format!("etcd-sidecar: the policy denies {need}{why}"))
            }
            (Verdict::WouldDeny, _) => Ruling::WouldDeny,
            _ => Ruling::Allowed,
        }
    }
}

impl Judge for AppJudge {
    fn has_policy(&self) -> bool {
        self.guard.has_policy()
    }

    fn is_enforcing(&self) -> bool {
        self.guard.is_enforcing()
    }

    fn allows(&self, operation: Operation, needs: &[Need]) -> bool {
        self.guard.current().is_none_or(|policy| self.first_denied(&policy, operation, needs).is_none())
    }

    fn rule(&self, operation: Operation, needs: &[Need]) -> Ruling {
        self.decide(operation, needs, None)
    }

    fn rule_on_watch(&self, operation: Operation, needs: &[Need]) -> (Ruling, WatchPlace) {
        let (place, count) = self.guard.watches.add();
        (self.decide(operation, needs, Some(count)), place)
    }
}
