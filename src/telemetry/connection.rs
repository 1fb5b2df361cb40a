//! One connection's series, looked up once so that a call costs only its increments.

use std::sync::Arc;
use std::time::Duration;

use prometheus::{Histogram, IntCounter, IntGauge};

use super::{Expiry, MemberLabel, Telemetry};
use crate::etcd::Operation;
use crate::protocol::{Call, Code, Protocol, Side, Sides};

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
}

struct CallSeries {
    operation: Operation,
    code: Code,
    count: IntCounter,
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
            *self = moved;
        }
    }

    pub fn member(&self) -> &str {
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
        if let Some(histogram) = &series.duration {
            histogram.observe(call.duration.as_secs_f64());
        }
    }

    fn attach(telemetry: Arc<Telemetry>, member: &MemberLabel, protocol: Protocol) -> Self {
        let member = telemetry.member_value(member);
        let families = &telemetry.families;
        let active = families.connections_active.with_label_values(&[&member, protocol.label()]);
        active.inc();
        let [app, member_bytes] = ["sent", "received"].map(|direction| {
            ["copy", "splice"].map(|path| families.bytes.with_label_values(&[&member, direction, path]))
        });
        Self {
            telemetry,
            member,
            protocol,
            active,
            bytes: Sides { app, member: member_bytes },
            calls: Vec::new(),
            streams: Vec::new(),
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
        self.calls.push(CallSeries { operation, code, count, duration });
        self.calls.len() - 1
    }

    fn count_streams(&mut self, method: &'static str, change: i64) {
        self.telemetry.families.streams_active.with_label_values(&[&self.member, method]).add(change);
        match self.streams.iter_mut().find(|(known, _)| *known == method) {
            Some((_, open)) => *open += change,
            None => self.streams.push((method, change)),
        }
    }
}

impl Drop for ConnectionSeries {
    fn drop(&mut self) {
        self.active.dec();
        for (method, open) in std::mem::take(&mut self.streams) {
            self.count_streams(method, -open);
        }
    }
}
