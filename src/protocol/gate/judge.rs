//! What the gate asks of the policy and its limits.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use crate::etcd::Operation;
use crate::etcd::access::{Need, Verdict};
use crate::etcd::needs::Unreadable;
use crate::protocol::{Code, Ending};

/// Applies the current policy to one app's calls.
pub trait Judge {
    /// Whether there is a policy at all. Without one, nothing will ever be denied.
    fn has_policy(&self) -> bool;
    fn is_enforcing(&self) -> bool;
    /// Whether the rules allow it, whatever the policy's mode. Nothing is counted.
    fn allows(&self, operation: Operation, needs: &[Need]) -> bool;
    /// Whether a revoke must wait until its lease's keys are known.
    fn checks_revokes(&self) -> bool;
    /// Counts the verdict.
    fn rule(&self, operation: Operation, needs: &[Need]) -> Ruling;
    /// The same for a new watch, which also takes a place under the limit on watches.
    fn rule_on_watch(&self, operation: Operation, needs: &[Need]) -> (Ruling, WatchPlace);
}

/// Makes the calls of one HTTP/2 connection wait: for the policy's limits, and for what only etcd knows.
pub trait Scheduler: Send {
    fn judge(&self) -> &dyn Judge;
    /// Whether a call of this kind must ask for its turn.
    fn limits(&self, operation: Operation) -> bool;
    /// With `Pending`, the answer comes later from [`Self::poll_update`].
    fn ask_for_turn(&mut self, call: Applicant) -> Poll<Result<(), Ending>>;
    /// The answer comes from [`Self::poll_update`].
    fn check_lease(&mut self, stream: u32, lease: i64, metadata: Metadata);
    /// The call has been answered or has ended, so it neither waits nor is in flight.
    fn forget(&mut self, stream: u32);
    fn poll_update(&mut self, cx: &mut Context<'_>) -> Poll<Update>;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ruling {
    Allowed,
    WouldDeny,
    /// With the message for the app.
    Denied(String),
}

/// A call that asks for its turn.
pub struct Applicant {
    pub stream: u32,
    pub operation: Operation,
    /// The length of its request, which the member holds meanwhile.
    pub size: usize,
    pub timeout: Option<Duration>,
}

pub enum Update {
    PolicyChanged,
    Turn(u32, Result<(), Ending>),
    Lease(u32, LeaseCheck),
}

/// The headers of a call that say who makes it, and whether it may wait for a leader.
pub type Metadata = Vec<(&'static str, Vec<u8>)>;

/// What the keys of a lease mean for a call that would revoke it.
pub enum LeaseCheck {
    /// The app may delete them all.
    Clear,
    /// The need of the first one that it may not.
    Barred(Need),
    /// etcd will not tell.
    Unknown(Unreadable),
    /// etcd has not answered, or has failed as it would have for the revoke itself. The app may try again.
    Failed(Ending),
}

/// How many watches the pod has open.
#[derive(Clone, Default)]
pub struct WatchCount(Arc<AtomicU32>);

/// One watch's part of that count.
pub struct WatchPlace(WatchCount);

impl Ruling {
    pub fn verdict(&self) -> Verdict {
        match self {
            Self::Allowed => Verdict::Allowed,
            Self::WouldDeny => Verdict::WouldDeny,
            Self::Denied(_) => Verdict::Denied,
        }
    }
}

impl Ending {
    pub fn denial(message: String) -> Self {
        Self::Status { code: Code::PERMISSION_DENIED, message }
    }
}

impl WatchCount {
    /// Also returns how many are open with this one.
    pub fn add(&self) -> (WatchPlace, u32) {
        (WatchPlace(self.clone()), self.0.fetch_add(1, Ordering::Relaxed) + 1)
    }
}

impl Drop for WatchPlace {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Ordering::Relaxed);
    }
}
