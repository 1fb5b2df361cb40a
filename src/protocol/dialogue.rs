//! What the messages of one call mean: its key, its error, and the watches and leases on it.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use super::deframer::Piece;
use super::{Fact, Notice, Report, WatchEnd, WatchId};
use crate::etcd::errors::{EtcdError, HttpError};
use crate::etcd::{Api, Content, Key, Method, Operation, ReplyStart, RequestStart};

/// The limit on one stream's watches and unanswered requests. Past it, the stream is no longer followed.
const MAX_TRACKED: usize = 65_536;

pub(super) struct Dialogue {
    pub operation: Operation,
    /// Otherwise the messages are JSON.
    pub is_protobuf: bool,
    pub status: Option<u16>,
    pub key: Option<Box<Key>>,
    pub error: Option<EtcdError>,
    stream: Option<Box<Stream>>,
}

/// etcd answers a stream's requests in order.
#[derive(Default)]
struct Stream {
    asked_watches: VecDeque<Key>,
    asked_renewals: VecDeque<Instant>,
    /// Keyed by etcd's watch id.
    watches: BTreeMap<i64, WatchId>,
    is_lost: bool,
}

impl Dialogue {
    pub fn new(operation: Operation, is_protobuf: bool) -> Self {
        Self { operation, is_protobuf, status: None, key: None, error: None, stream: None }
    }

    pub fn request(&mut self, piece: Piece<'_>, report: &mut Report) {
        let (Piece::Start(start), Some(method)) = (piece, self.operation.method()) else { return };
        let request = match self.is_protobuf {
            true => RequestStart::of_proto(method, start),
            false => RequestStart::of_json(method, start),
        };
        match (method, request) {
            (Method::Watch, RequestStart::Key(key)) => {
                // A stream is shown with its first watch's key, but may have had any others.
                match &mut self.key {
                    Some(first) => first.touched = None,
                    None => self.key = Some(key.clone().into()),
                }
                self.stream().into_iter().for_each(|stream| stream.asked_watches.push_back(key.clone()));
            }
            (Method::LeaseKeepAlive, _) => {
                self.stream().into_iter().for_each(|stream| stream.asked_renewals.push_back(report.now))
            }
            (_, RequestStart::Lease(id)) => report.fact(Fact::LeaseRevoked(id)),
            (_, RequestStart::Key(key)) => self.key = Some(key.into()),
            (_, RequestStart::Other) => {}
        }
    }

    pub fn reply(&mut self, piece: Piece<'_>, report: &mut Report) {
        let (start, method) = match piece {
            Piece::Start(start) => (start, self.operation.method()),
            Piece::Events(count) => return report.fact(Fact::WatchEvents(count)),
        };
        let reply = match (self.operation.api(), self.status) {
            _ if self.is_protobuf => ReplyStart::of_proto(method, start),
            (Api::Json, Some(200)) => ReplyStart::of_json(method, start),
            _ => return self.refusal(start, report),
        };
        if let Some(responder) = reply.responder.filter(|_| !report.identified) {
            report.identified = true;
            report.notice(Notice::Identified(responder));
        }
        if reply.revision != 0 || reply.term != 0 {
            report.fact(Fact::Header { revision: reply.revision, term: reply.term });
        }
        match reply.content {
            Content::Watch { id, created, canceled, error } => self.watch(id, created, canceled, error, report),
            Content::Lease { id, ttl } if method == Some(Method::LeaseGrant) => {
                report.fact(Fact::LeaseGranted { id, ttl, at: report.now })
            }
            Content::Lease { id, ttl } => {
                let asked = self.stream().and_then(|stream| stream.asked_renewals.pop_front());
                let duration = asked.map(|asked| report.now.saturating_duration_since(asked));
                report.fact(Fact::LeaseRenewed { operation: self.operation, id, ttl, at: report.now, duration });
            }
            Content::Error(error) => self.error = error,
            Content::Other => {}
        }
    }

    /// When the oldest renewal that has no answer was sent.
    pub fn unanswered_renewal(&self) -> Option<Instant> {
        self.stream.as_ref()?.asked_renewals.front().copied()
    }

    /// Its watches end with the call.
    pub fn end(&mut self, by_app: bool, report: &mut Report) {
        let end =
            self.error.map_or(if by_app { WatchEnd::Client } else { WatchEnd::ConnectionLost }, WatchEnd::StreamFailed);
        for id in self.stream.take().into_iter().flat_map(|stream| stream.watches.into_values()) {
            report.fact(Fact::WatchEnded(id, end));
        }
    }

    fn watch(&mut self, id: i64, created: bool, canceled: bool, error: Option<EtcdError>, report: &mut Report) {
        let operation = self.operation;
        let Some(stream) = self.stream() else { return };
        // A watch that etcd has cancelled is cancelled again when the app gives it up.
        let own = if created { Some(report.next_watch_id()) } else { stream.watches.remove(&id) };
        let Some(own) = own else { return };
        if created {
            report.fact(Fact::WatchOpened { id: own, operation, key: stream.asked_watches.pop_front().map(Box::new) });
        }
        if canceled {
            report.fact(Fact::WatchEnded(own, error.map_or(WatchEnd::Client, WatchEnd::Cancelled)));
        } else if let Some(replaced) = stream.watches.insert(id, own) {
            report.fact(Fact::WatchEnded(replaced, WatchEnd::Client));
        }
    }

    /// Reads the body of an HTTP error reply.
    fn refusal(&mut self, body: &[u8], report: &mut Report) {
        let notice = match (self.operation, HttpError::of(body)) {
            (Operation::Json(_), Some(HttpError::GatewayCommonName)) => Notice::GatewayCommonName,
            (Operation::Json(Some(_)), Some(HttpError::NotServed)) => Notice::GatewayDisabled,
            (Operation::Json(method), _) => match ReplyStart::of_json(method, body).content {
                Content::Error(None) if self.status == Some(503) => Notice::GatewayBroken,
                Content::Error(error) => return self.error = error,
                _ => return,
            },
            (Operation::V2 { .. }, Some(HttpError::NotServed)) => Notice::V2Disabled,
            (Operation::V2 { verb: "GET", .. }, Some(HttpError::V2KeyNotFound)) => match &self.key {
                Some(key) if !key.is_cut() => Notice::V2KeyNotFound(key.bytes.to_vec()),
                _ => return,
            },
            _ => return,
        };
        report.notice(notice);
    }

    fn stream(&mut self) -> Option<&mut Stream> {
        let stream = self.stream.get_or_insert_default();
        if stream.asked_watches.len() + stream.asked_renewals.len() + stream.watches.len() > MAX_TRACKED {
            (stream.asked_watches, stream.asked_renewals, stream.is_lost) = (VecDeque::new(), VecDeque::new(), true);
        }
        Some(&mut **stream).filter(|stream| !stream.is_lost)
    }
}
