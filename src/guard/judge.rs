//! Applies the current policy to the calls of one app connection.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::HeaderMap;
use parking_lot::Mutex;

use super::Guard;
use super::lease_keys::{self, Opener, SideChannel};
use super::limiter::{Addressee, InFlight, Slot, Ticket};
use crate::client::{CallError, Channel};
use crate::etcd::access::{Need, Right, Verdict};
use crate::etcd::errors::EtcdError;
use crate::etcd::needs::Unreadable;
use crate::etcd::{MemberId, Method, Operation};
use crate::policy::Policy;
use crate::protocol::gate::{Judge, LeaseCheck, Ruling, WatchPlace};
use crate::protocol::{Code, Ending};

const REVOKE: Operation = Operation::Grpc(Some(Method::LeaseRevoke));

pub struct AppJudge {
    pub guard: Arc<Guard>,
    /// The owner of the app's socket, if that is known.
    uid: Option<u32>,
    /// The calls in flight to this connection's member.
    in_flight: Mutex<Arc<InFlight>>,
    side_channel: OnceLock<Box<SideChannel>>,
}

impl AppJudge {
    /// For a connection that has reached this address.
    pub fn new(guard: Arc<Guard>, uid: Option<u32>, address: SocketAddr) -> Arc<Self> {
        let in_flight = guard.limiter.in_flight_to(Addressee::Address(address)).into();
        Arc::new(Self { guard, uid, in_flight, side_channel: OnceLock::new() })
    }

    /// Several members may share an address, and one may have several.
    pub fn set_member(&self, member: MemberId) {
        *self.in_flight.lock() = self.guard.limiter.in_flight_to(Addressee::Member(member));
    }

    /// Says how a relayed connection's member is asked for a lease's keys.
    pub fn set_opener(&self, open: Opener) {
        self.side_channel.get_or_init(|| SideChannel::new(open).into());
    }

    /// For a revoke that the gateway is about to send on this channel.
    pub async fn check_lease_on(&self, channel: &Channel, lease: i64, metadata: HeaderMap) -> LeaseCheck {
        self.check_keys(lease_keys::keys_of(channel, lease, metadata).await)
    }

    /// For a revoke that the relay holds.
    pub async fn check_lease(&self, lease: i64, metadata: HeaderMap) -> LeaseCheck {
        match self.side_channel.get() {
            Some(channel) => self.check_keys(channel.keys_of(lease, metadata).await),
            None => LeaseCheck::Unknown(Unreadable("there is no member to ask for the lease's keys")),
        }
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

    fn check_keys(&self, keys: Result<Vec<Vec<u8>>, CallError>) -> LeaseCheck {
        let error = match keys {
            Ok(keys) => {
                let mut needs = keys.iter().map(|key| Need::new(Right::Delete, key, &[]));
                let barred = needs.find(|need| !self.allows(REVOKE, std::slice::from_ref(need)));
                return barred.map_or(LeaseCheck::Clear, LeaseCheck::Barred);
            }
            Err(error) => error,
        };
        match (error.etcd_error(), error) {
            (Some(EtcdError::PermissionDenied), _) => {
                LeaseCheck::Unknown(Unreadable("etcd lists a lease's keys only to a user who may read them all"))
            }
            (_, CallError::Unreadable(_)) => {
                LeaseCheck::Unknown(Unreadable("the list of the lease's keys cannot be read, or is larger than 4 MiB"))
            }
            // In etcd's own words, since a client goes by them to log in again or to try another member.
            (_, CallError::Status { code, message }) => LeaseCheck::Failed(Ending::Status { code, message }),
            (_, error) => {
                let message =
                    format!("etcd-sidecar: the policy needs the lease's keys, and asking for them failed: {error}");
                LeaseCheck::Failed(Ending::Status { code: Code::UNAVAILABLE, message })
            }
        }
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
            // The app may have no right to learn the key's name.
            (Verdict::Denied, Some((need, _))) if operation.method() == REVOKE.method() && need.op.has_keys() => {
                Ruling::Denied("etcd-sidecar: the policy denies write and delete of one of the lease's keys".to_owned())
            }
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

    fn checks_revokes(&self) -> bool {
        self.is_enforcing() && !self.allows(REVOKE, &[Need::prefix(Right::Delete, &[])])
    }

    fn rule(&self, operation: Operation, needs: &[Need]) -> Ruling {
        self.decide(operation, needs, None)
    }

    fn rule_on_watch(&self, operation: Operation, needs: &[Need]) -> (Ruling, WatchPlace) {
        let (place, count) = self.guard.watches.add();
        (self.decide(operation, needs, Some(count)), place)
    }
}
