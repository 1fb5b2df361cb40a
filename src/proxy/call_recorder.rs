//! Counts one connection's calls, watches and leases under its member, and tells `tap` of them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::etcd::access::{Access, Right, Verdict};
use crate::etcd::errors::EtcdError;
use crate::etcd::{Method, Operation};
use crate::protocol::{Call, Code, Fact, Phase, WatchEnd, WatchId};
use crate::telemetry::activity::{Caller, Holder, OpenWatch};
use crate::telemetry::{ConnectionSeries, Diagnosis, Problem, Renewal, Telemetry};

pub struct CallRecorder {
    pub series: ConnectionSeries,
    telemetry: Arc<Telemetry>,
    caller: Arc<Caller>,
    slow_call: Duration,
    watches: BTreeMap<WatchId, Arc<OpenWatch>>,
}

impl CallRecorder {
    pub fn new(series: ConnectionSeries, telemetry: Arc<Telemetry>, caller: Arc<Caller>, slow_call: Duration) -> Self {
        Self { series, telemetry, caller, slow_call, watches: BTreeMap::new() }
    }

    pub fn call(&mut self, call: &Call) {
        // The member had no chance to answer in time, so this must not count against it.
        if call.is_held_back && call.code.is_server_failure() {
            self.series.finished(&Call { code: Code::CANCELED, ..call.clone() });
            return self.tell(call, call.operation.is_long_lived());
        }
        self.series.finished(call);
        match call.error {
            Some(error) => self.telemetry.etcd_error(self.series.member(), call.operation.label(), error),
            None if call.code.is_server_failure() => self.telemetry.call_failed(self.series.member()),
            // A stream of watches ends well even if each of them was refused.
            None if call.code.is_success() && call.operation.method() != Some(Method::Watch) => {
                self.telemetry.problems.call_succeeded(call.operation);
            }
            None => {}
        }
        self.tell(call, call.operation.is_long_lived());
    }

    pub fn fact(&mut self, fact: Fact) {
        let activity = &self.telemetry.activity;
        match fact {
            Fact::Header { revision, term } => self.series.set_header(revision, term),
            Fact::WatchOpened { id, operation, key } => {
                let watch = OpenWatch { holder: self.holder(), operation, key, since: Instant::now() };
                self.watches.insert(id, activity.list_watch(watch));
                self.series.count_watches(1);
                self.telemetry.problems.call_succeeded(operation);
            }
            Fact::CallOpened(call) => self.telemetry.log_open_call(&self.holder(), &call),
            Fact::WatchJudged(operation, access) => self.tell(&Call::judged(operation, access), true),
            Fact::WatchEvents(count) => self.series.watch_events(count),
            Fact::WatchEnded(id, end) => self.watch_ended(id, end),
            Fact::LeaseGranted { id, ttl, at } => _ = activity.leases.lock().renew(id, ttl, self.holder(), at),
            Fact::LeaseRenewed { operation, id, ttl, at, duration } => {
                let renewal = activity.leases.lock().renew(id, ttl, self.holder(), at);
                self.lease_renewed(operation, renewal, duration);
            }
            Fact::LeaseRevoked(id) => activity.leases.lock().revoke(id),
        }
    }

    fn watch_ended(&mut self, id: WatchId, end: WatchEnd) {
        let Some(watch) = self.watches.remove(&id) else { return };
        self.series.watch_ended(end);
        if let WatchEnd::Cancelled(error) = end {
            self.telemetry.etcd_error(self.series.member(), watch.operation.label(), error);
            self.log_refusal(&watch, error);
            self.tell(
                &Call { key: watch.key.clone(), ..Call::inner(watch.operation, Some(error), watch.since.elapsed()) },
                true,
            );
        }
    }

    /// The access log has had the watch's line already, and `grants` must not take that for a need.
    fn log_refusal(&self, watch: &OpenWatch, error: EtcdError) {
        if !matches!(error, EtcdError::PermissionDenied | EtcdError::NoUser | EtcdError::InvalidAuthToken) {
            return;
        }
        let Some(ranges) = watch.key.as_ref().and_then(|key| key.touched.as_ref()) else { return };
        let operations = ranges.iter().map(|range| range.need(Right::Watch)).collect();
        let call = Call {
            access: Some(Access { operations, verdict: Verdict::Allowed }.into()),
            phase: Phase::Closed,
            ..Call::inner(watch.operation, Some(error), watch.since.elapsed())
        };
        self.telemetry.log_open_call(&self.holder(), &call);
    }

    fn lease_renewed(&self, operation: Operation, renewal: Renewal, duration: Option<Duration>) {
        self.series.lease_renewed(renewal, duration);
        let (member, method) = (self.series.member(), operation.label());
        match renewal {
            Renewal::Ok => self.telemetry.problems.call_succeeded(operation),
            Renewal::Late => self.telemetry.warn_of(Problem::Seen(Diagnosis::LeaseLate), member, Some(method)),
            Renewal::Expired => self.telemetry.etcd_error(member, method, EtcdError::LeaseNotFound),
        }
        let error = (renewal == Renewal::Expired).then_some(EtcdError::LeaseNotFound);
        self.tell(&Call::inner(operation, error, duration.unwrap_or_default()), false);
    }

    fn tell(&self, call: &Call, is_long_lived: bool) {
        if call.duration > self.slow_call && !is_long_lived {
            self.telemetry.slow_call(self.series.member(), call);
        }
        if call.access.is_some() || self.telemetry.activity.has_subscribers() {
            self.telemetry.publish_call(&self.holder(), call, is_long_lived);
        }
    }

    fn holder(&self) -> Holder {
        Holder { caller: self.caller.clone(), member: self.series.member().clone() }
    }
}
