//! One connection's series, looked up once so that a call costs only its increments.

use std::sync::Arc;
use std::time::Duration;

use prometheus::{Histogram, IntCounter, IntGauge};

use super::{Expiry, MemberLabel, Renewal, Telemetry};
use crate::etcd::Operation;
use crate::protocol::{Call, Code, Protocol, Side, Sides, WatchEnd};

/// More than any real client mixes on one connection.
const MAX_CACHED_CALLS: usize = 32;

/// How bytes crossed the sidecar.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    Copy,
    Splice,
}

/// What a finished TLS handshake showed.
#[derive(Clone, Debug)]
pub struct Handshake {
    pub duration: Duration,
    pub identity: Arc<str>,
    pub server_expiry: Arc<Expiry>,
}

/// Counts as an active connection until it is dropped.
pub struct ConnectionSeries {
    telemetry: Arc<Telemetry>,
    member: Arc<str>,
    protocol: Protocol,
    active: IntGauge,
    /// By sender, then by path.
    bytes: Sides<[IntCounter; 2]>,
    calls: Vec<CallSeries>,
    /// How many streams of each method are open.
    streams: Vec<(&'static str, i64)>,
    watches: i64,
    /// Created on first use, so that no series is exported with a false zero.
    revision: Option<IntGauge>,
    term: Option<IntGauge>,
    watch_events: Option<IntCounter>,
}

struct CallSeries {
    operation: Operation,
    code: Code,
    count: IntCounter,
    response_bytes: IntCounter,
    duration: Option<Histogram>,
}

impl ConnectionSeries {
    pub fn open(
        telemetry: &Arc<Telemetry>,
        member: &MemberLabel,
        protocol: Protocol,
        handshake: Option<&Handshake>,
    ) -> Self {
        let series = Self::attach(telemetry.clone(), member, protocol);
        let (families, member) = (&telemetry.families, &*series.member);
        families.connections.with_label_values(&[member, protocol.label()]).inc();
        if let Some(handshake) = handshake {
            families.handshake_duration.with_label_values(&[member]).observe(handshake.duration.as_secs_f64());
            telemetry.expiries.set(families, ["server", member, &handshake.identity], Some(&handshake.server_expiry));
        }
        series
    }

    /// Moves the connection, with its open streams, to the member that it turned out to lead to.
    pub fn relabel(&mut self, member: &MemberLabel) {
        if *self.member != *member.as_str() {
            let mut moved = Self::attach(self.telemetry.clone(), member, self.protocol);
            for &(method, open) in &self.streams {
                moved.count_streams(method, open);
            }
            moved.count_watches(self.watches);
            *self = moved;
        }
    }

    pub fn member(&self) -> &Arc<str> {
        &self.member
    }

    pub fn moved(&self, from: Side, path: Path, count: u64) {
        self.bytes[from][path as usize].inc_by(count);
    }

    pub fn set_rtt(&self, rtt: Duration) {
        self.telemetry.families.member_rtt.with_label_values(&[&*self.member]).set(rtt.as_secs_f64());
    }

    pub fn stream_opened(&mut self, operation: Operation) {
        self.count_streams(operation.label(), 1);
    }

    pub fn finished(&mut self, call: &Call) {
        if call.operation.is_long_lived() {
            self.count_streams(call.operation.label(), -1);
        }
        let cached =
            self.calls.iter().position(|series| series.code == call.code && series.operation == call.operation);
        let index = cached.unwrap_or_else(|| self.cache(call.operation, call.code));
        let series = &self.calls[index];
        series.count.inc();
        series.response_bytes.inc_by(call.response_bytes);
        if let Some(histogram) = &series.duration {
            histogram.observe(call.duration.as_secs_f64());
        }
    }

    pub fn set_header(&mut self, revision: i64, term: u64) {
        let (families, member) = (&self.telemetry.families, [&*self.member]);
        if revision != 0 {
            self.revision.get_or_insert_with(|| families.member_revision.with_label_values(&member)).set(revision);
        }
        if term != 0 {
            self.term.get_or_insert_with(|| families.member_raft_term.with_label_values(&member)).set(term as i64);
        }
    }

    pub fn count_watches(&mut self, change: i64) {
        if change != 0 {
            self.telemetry.families.watches_active.with_label_values(&[&*self.member]).add(change);
            self.watches += change;
        }
    }

    pub fn watch_events(&mut self, count: u32) {
        let family = &self.telemetry.families.watch_events;
        self.watch_events.get_or_insert_with(|| family.with_label_values(&[&*self.member])).inc_by(count.into());
    }

    pub fn watch_ended(&mut self, end: WatchEnd) {
        let reason = match end {
            WatchEnd::Client => "client",
            WatchEnd::Cancelled(error) | WatchEnd::StreamFailed(error) => error.cause().label,
            WatchEnd::ConnectionLost => "connection_lost",
        };
        self.telemetry.families.watch_cancels.with_label_values(&[&*self.member, reason]).inc();
        self.count_watches(-1);
    }

    pub fn lease_renewed(&self, renewal: Renewal, duration: Option<Duration>) {
        let families = &self.telemetry.families;
        families.lease_renewals.with_label_values(&[&*self.member, renewal.label()]).inc();
        if let Some(duration) = duration {
            families.lease_renewal_duration.with_label_values(&[&*self.member]).observe(duration.as_secs_f64());
        }
    }

    fn attach(telemetry: Arc<Telemetry>, member: &MemberLabel, protocol: Protocol) -> Self {
        let member = telemetry.member_value(member);
        let families = &telemetry.families;
        let active = families.connections_active.with_label_values(&[&*member, protocol.label()]);
        active.inc();
        telemetry.in_use.opened(&member);
        let [app, member_bytes] = ["sent", "received"].map(|direction| {
            ["copy", "splice"].map(|path| families.bytes.with_label_values(&[&*member, direction, path]))
        });
        Self {
            telemetry,
            member,
            protocol,
            active,
            bytes: Sides { app, member: member_bytes },
            calls: Vec::new(),
            streams: Vec::new(),
            watches: 0,
            revision: None,
            term: None,
            watch_events: None,
        }
    }

    fn cache(&mut self, operation: Operation, code: Code) -> usize {
        if self.calls.len() == MAX_CACHED_CALLS {
            self.calls.clear();
        }
        let families = &self.telemetry.families;
        let labels = [&self.member, operation.api().label(), operation.label(), &code.to_string()];
        let count = families.requests.with_label_values(&labels);
        let duration = (!operation.is_long_lived()).then(|| families.request_duration.with_label_values(&labels[..3]));
        let response_bytes = families.response_bytes.with_label_values(&[labels[0], labels[2]]);
        self.calls.push(CallSeries { operation, code, count, response_bytes, duration });
        self.calls.len() - 1
    }

    fn count_streams(&mut self, method: &'static str, change: i64) {
        self.telemetry.families.streams_active.with_label_values(&[&*self.member, method]).add(change);
        match self.streams.iter_mut().find(|(known, _)| *known == method) {
            Some((_, open)) => *open += change,
            None => self.streams.push((method, change)),
        }
    }
}

impl Drop for ConnectionSeries {
    fn drop(&mut self) {
        self.active.dec();
        self.telemetry.in_use.closed(&self.member);
        self.count_watches(-self.watches);
        for (method, open) in std::mem::take(&mut self.streams) {
            self.count_streams(method, -open);
        }
    }
}
