//! Turns a connection's events into metrics. Events are queued until the member's label is known; traffic is not.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::call_recorder::CallRecorder;
use super::steering::Presence;
use crate::etcd::Operation;
use crate::etcd::errors::EtcdError;
use crate::protocol::{Call, Code, Fact, Protocol, Side, Sides};
use crate::relay::EventSink;
use crate::telemetry::activity::Caller;
use crate::telemetry::{ConnectionSeries, Handshake, Loss, MemberLabel, Path, Telemetry};

/// With this many events queued, the member's address is used as its label.
const MAX_WAITING: usize = 4096;

pub struct Recorder {
    telemetry: Arc<Telemetry>,
    connection: Connection,
    calls: Option<CallRecorder>,
    /// Set while the label is being looked up.
    backlog: Option<Box<Backlog>>,
    is_answered: bool,
    pub signs: Signs,
}

/// What steering needs to know of the events. It clears each flag as it reads it.
#[derive(Default)]
pub struct Signs {
    pub app_has_sent: bool,
    /// A call has failed in a way that a sick member would cause.
    pub call_has_timed_out: bool,
    pub read_was_served: bool,
    /// Is told of each call.
    pub presence: Option<Arc<Presence>>,
}

/// The facts that do not change during a connection.
pub struct Connection {
    pub address: SocketAddr,
    pub caller: Arc<Caller>,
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
    Fact(Fact),
    Rtt(Duration),
    Lost(Loss),
    Answered,
}

impl Recorder {
    pub fn new(telemetry: Arc<Telemetry>, connection: Connection) -> Self {
        Self { telemetry, connection, calls: None, backlog: None, is_answered: false, signs: Signs::default() }
    }

    /// Records the queued events, and all later ones, under `label`. With `None`, later events are queued.
    pub fn label(&mut self, label: Option<MemberLabel>) {
        let Some(label) = label else {
            self.backlog.get_or_insert_default();
            return;
        };
        let Connection { protocol, ref handshake, ref caller, slow_call, .. } = self.connection;
        let open = || {
            let series = ConnectionSeries::open(&self.telemetry, &label, protocol, handshake.as_ref());
            CallRecorder::new(series, self.telemetry.clone(), caller.clone(), slow_call)
        };
        let series = &mut self.calls.get_or_insert_with(open).series;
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

    fn answered(&mut self) {
        if !self.is_answered {
            self.is_answered = true;
            self.record(Entry::Answered);
        }
    }

    fn record(&mut self, entry: Entry) {
        if let Some(backlog) = &mut self.backlog {
            backlog.entries.push(entry);
            if backlog.entries.len() >= MAX_WAITING {
                self.label(Some(MemberLabel::Address(self.connection.address.to_string())));
            }
            return;
        }
        let Some(calls) = &mut self.calls else { return };
        let series = &mut calls.series;
        match entry {
            Entry::StreamOpened(_) | Entry::Finished(_) | Entry::Fact(_) if !self.connection.counts_calls => {}
            Entry::StreamOpened(operation) => series.stream_opened(operation),
            Entry::Finished(call) => calls.call(&call),
            Entry::Fact(fact) => calls.fact(fact),
            Entry::Rtt(rtt) => series.set_rtt(rtt),
            Entry::Answered => {
                self.telemetry.problems.connection_answered(series.member(), &self.connection.address.to_string());
            }
            Entry::Lost(loss) => self.telemetry.lost(series.member(), &self.connection.address.to_string(), loss),
        }
    }
}

impl Signs {
    fn note_call(&self) {
        if let Some(presence) = &self.presence {
            presence.note_call();
        }
    }

    fn note_end(&mut self, call: &Call) {
        self.note_call();
        if call.code == Code::OK {
            self.read_was_served |= call.operation.is_prompt();
            return;
        }
        let ran_out = call.code == Code::DEADLINE_EXCEEDED && call.operation.is_prompt() && !call.is_held_back;
        self.call_has_timed_out |= ran_out || matches!(call.error, Some(EtcdError::NoLeader | EtcdError::Timeout));
    }
}

impl EventSink for Recorder {
    fn stream_opened(&mut self, operation: Operation) {
        self.signs.note_call();
        self.record(Entry::StreamOpened(operation));
    }

    fn finished(&mut self, call: Call) {
        self.signs.note_end(&call);
        if !call.code.is_server_failure() && call.code != Code::CANCELED {
            self.answered();
        }
        self.record(Entry::Finished(call));
    }

    fn learned(&mut self, fact: Fact) {
        if matches!(fact, Fact::Header { .. } | Fact::WatchOpened { .. }) {
            self.answered();
        }
        self.record(Entry::Fact(fact));
    }

    fn wants_keys(&mut self) -> bool {
        let has_subscribers = self.telemetry.activity.has_subscribers();
        // Look the uid up now: the app's socket may be gone when the call is published.
        if has_subscribers {
            self.connection.caller.uid();
        }
        has_subscribers
    }

    fn moved(&mut self, from: Side, path: Path, count: usize) {
        self.signs.app_has_sent |= from == Side::App;
        // Over HTTP/1, the bytes may be the gateway's own word that the member has failed.
        if from == Side::Member && (self.connection.protocol != Protocol::Http1 || !self.connection.counts_calls) {
            self.answered();
        }
        match (&mut self.backlog, &self.calls) {
            (Some(backlog), _) => backlog.bytes[from][path as usize] += count as u64,
            (None, Some(calls)) => calls.series.moved(from, path, count as u64),
            (None, None) => {}
        }
    }

    fn rtt(&mut self, rtt: Duration) {
        self.record(Entry::Rtt(rtt));
    }
}
