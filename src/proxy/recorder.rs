//! Turns what a relay sees into metrics. Until the member has a label the calls wait here, not the app.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::etcd::Operation;
use crate::protocol::{Call, Protocol, Side, Sides};
use crate::relay::EventSink;
use crate::telemetry::{ConnectionSeries, Handshake, Loss, MemberLabel, Path, Telemetry};

/// Past this, calls are counted under the address.
const MAX_WAITING: usize = 4096;

pub struct Recorder {
    telemetry: Arc<Telemetry>,
    connection: Connection,
    series: Option<ConnectionSeries>,
    /// Set while the label is being looked up.
    backlog: Option<Box<Backlog>>,
}

/// What is the same throughout.
pub struct Connection {
    pub address: SocketAddr,
    pub protocol: Protocol,
    pub handshake: Option<Handshake>,
    /// False where requests are parsed only to be routed.
    pub counts_calls: bool,
    pub slow_call: Duration,
}

#[derive(Default)]
struct Backlog {
    entries: Vec<Entry>,
    /// By sender, then by path.
    bytes: Sides<[u64; 2]>,
}

enum Entry {
    StreamOpened(Operation),
    Finished(Call),
    Rtt(Duration),
    Lost(Loss),
}

impl Recorder {
    pub fn new(telemetry: Arc<Telemetry>, connection: Connection) -> Self {
        Self { telemetry, connection, series: None, backlog: None }
    }

    /// Counts what has waited, and all that follows, under `label`. With `None`, what follows waits.
    pub fn label(&mut self, label: Option<MemberLabel>) {
        let Some(label) = label else {
            self.backlog.get_or_insert_default();
            return;
        };
        let Connection { protocol, ref handshake, .. } = self.connection;
        let series = self
            .series
            .get_or_insert_with(|| ConnectionSeries::open(&self.telemetry, &label, protocol, handshake.as_ref()));
        series.relabel(&label);
        let Some(backlog) = self.backlog.take() else { return };
        for from in Side::BOTH {
            for path in [Path::Copy, Path::Splice] {
                series.moved(from, path, backlog.bytes[from][path as usize]);
            }
        }
        backlog.entries.into_iter().for_each(|entry| self.record(entry));
    }

    pub fn awaits_label(&self) -> bool {
        self.backlog.is_some()
    }

    pub fn lost(&mut self, loss: Loss) {
        self.record(Entry::Lost(loss));
    }

    fn record(&mut self, entry: Entry) {
        if let Some(backlog) = &mut self.backlog {
            backlog.entries.push(entry);
            if backlog.entries.len() >= MAX_WAITING {
                self.label(Some(MemberLabel::Address(self.connection.address.to_string())));
            }
            return;
        }
        let Some(series) = &mut self.series else { return };
        match entry {
            Entry::StreamOpened(_) | Entry::Finished(_) if !self.connection.counts_calls => {}
            Entry::StreamOpened(operation) => series.stream_opened(operation),
            Entry::Finished(call) => {
                series.finished(&call);
                if call.duration > self.connection.slow_call && !call.operation.is_long_lived() {
                    self.telemetry.slow_call(series.member(), &call);
                }
            }
            Entry::Rtt(rtt) => series.set_rtt(rtt),
            Entry::Lost(loss) => self.telemetry.lost(series.member(), &self.connection.address.to_string(), loss),
        }
    }
}

impl EventSink for Recorder {
    fn stream_opened(&mut self, operation: Operation) {
        self.record(Entry::StreamOpened(operation));
    }

    fn finished(&mut self, call: Call) {
        self.record(Entry::Finished(call));
    }

    fn moved(&mut self, from: Side, path: Path, count: usize) {
        match (&mut self.backlog, &self.series) {
            (Some(backlog), _) => backlog.bytes[from][path as usize] += count as u64,
            (None, Some(series)) => series.moved(from, path, count as u64),
            (None, None) => {}
        }
    }

    fn rtt(&mut self, rtt: Duration) {
        self.record(Entry::Rtt(rtt));
    }
}
