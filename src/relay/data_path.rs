//! What the relay and the gateway have in common: how they are run, and where their events go.

use std::task::{Context, Poll};
use std::time::Duration;

use super::CloseReason;
use crate::etcd::{ClientUrls, Operation};
use crate::protocol::{Call, Event, Fact, ListId, Notice, Side, Streams};
use crate::telemetry::Path;

/// Carries one app's calls to one member.
pub trait DataPath {
    type Sink: EventSink;

    /// Makes progress until the caller has something to do.
    fn poll_run(&mut self, cx: &mut Context<'_>) -> Poll<Progress>;
    fn sink(&mut self) -> &mut Self::Sink;
    /// Answers [`Notice::MemberList`].
    fn rewrite(&mut self, list: ListId, urls: ClientUrls);
    /// Ends the connection at the next run. Open calls are counted as the member's failures.
    fn abort(&mut self);
    /// Whether the member's host has acknowledged nothing for several seconds. False where that is not known.
    fn member_is_silent(&self) -> bool {
        false
    }
    /// How long the oldest call has waited for a reply that a healthy member gives at once.
    fn longest_wait(&self) -> Option<Duration>;
    /// Sends a gRPC client a graceful GOAWAY. False if that cannot be done, or has been already.
    fn go_away(&mut self, _reason: &'static str) -> bool {
        false
    }
    /// Has the app's later calls go over a new connection to a member, and fails none of them.
    fn retire(&mut self, reason: &'static str);
    /// Closes the connection as soon as no call is open but streams, which clients open again.
    fn close_between_calls(&mut self);
    /// Ends a gRPC client's streams as a member's restart would.
    fn end_streams(&mut self, _streams: Streams, _reason: &str) {}
    /// The side that closed or failed first, if one has.
    fn first_closed(&self) -> Option<Side>;
}

/// Why a data path returns to its caller.
pub enum Progress {
    /// Later events are held back until the next run.
    Notice(Notice),
    /// The app's first call has this authority. The relay holds the call until it is told what to do with it.
    FirstCall(String),
    Ended(CloseReason),
}

/// Receives a connection's events. It cannot affect the connection.
pub trait EventSink {
    fn stream_opened(&mut self, operation: Operation);
    fn finished(&mut self, call: Call);
    fn learned(&mut self, fact: Fact);
    /// Whether to read the keys of unary requests. Asked before the app's bytes are parsed.
    fn wants_keys(&mut self) -> bool;
    fn moved(&mut self, from: Side, path: Path, count: usize);
    fn rtt(&mut self, rtt: Duration);

    /// Takes the events up to the first notice, and returns that notice.
    fn publish(&mut self, events: &mut Vec<Event>) -> Option<Notice> {
        let end = events.iter().position(|event| matches!(event, Event::Notice(_))).map_or(events.len(), |at| at + 1);
        let mut first_notice = None;
        for event in events.drain(..end) {
            match event {
                Event::StreamOpened(operation) => self.stream_opened(operation),
                Event::Finished(call) => self.finished(call),
                Event::Fact(fact) => self.learned(fact),
                Event::Notice(notice) => first_notice = Some(notice),
            }
        }
        if events.is_empty() && events.capacity() > 64 {
            *events = Vec::new();
        }
        first_notice
    }
}
