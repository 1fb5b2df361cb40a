//! One call, from its request's head to its outcome, whichever HTTP carries it.

use std::time::{Duration, Instant};

use super::{Call, Code, Event, Notice, Report, grpc};
use crate::etcd::errors::HttpError;
use crate::etcd::{self, Api, Operation, Responder};

/// Enough of a reply to hold its header, or an error that the sidecar knows.
pub(super) const PEEK: usize = 256;
/// A longer key is not kept for [`Notice::V2KeyNotFound`].
const MAX_V2_KEY: usize = 256;

/// A call in flight. Finishing consumes it, so that it is reported exactly once.
pub(super) struct OpenCall {
    pub operation: Operation,
    pub status: Option<u16>,
    pub timeout: Option<Duration>,
    pub request_bytes: u64,
    pub response_bytes: u64,
    started: Instant,
    v2_key: Option<Box<[u8]>>,
    /// The start of the reply's body, for as long as it may tell something.
    peeked: Option<Vec<u8>>,
}

impl OpenCall {
    pub fn start(verb: &[u8], target: &[u8], grpc: bool, report: &mut Report) -> Self {
        let operation = Operation::of(verb, target, grpc);
        if operation.is_long_lived() {
            report.events.push(Event::StreamOpened(operation));
        }
        let v2_key = match (operation.api(), verb) {
            (Api::V2, b"GET") => etcd::v2_key(target).filter(|key| key.len() <= MAX_V2_KEY).map(Box::from),
            _ => None,
        };
        Self {
            operation,
            status: None,
            timeout: None,
            request_bytes: 0,
            response_bytes: 0,
            started: report.now,
            v2_key,
            peeked: None,
        }
    }

    pub fn answered(&mut self, status: u16, report: &Report) {
        self.status = Some(status);
        let telling = match (self.operation.api(), status) {
            (Api::Grpc | Api::Json, 200) => !report.identified,
            (Api::Json, 400) | (Api::V2, 404) => true,
            _ => false,
        };
        self.peeked = telling.then(Vec::new);
    }

    pub fn wants_body(&self) -> bool {
        self.peeked.is_some()
    }

    pub fn peek(&mut self, data: &[u8], report: &mut Report) {
        let Some(mut body) = self.peeked.take() else { return };
        body.extend_from_slice(&data[..data.len().min(PEEK - body.len())]);
        match self.read_body(&body) {
            Some(Notice::Identified(_)) if report.identified => {}
            Some(notice) => {
                report.identified |= matches!(notice, Notice::Identified(_));
                report.notice(notice);
            }
            None if body.len() < PEEK => self.peeked = Some(body),
            None => {}
        }
    }

    pub fn finish(self, code: Code, report: &mut Report) {
        report.events.push(Event::Finished(Call {
            operation: self.operation,
            code,
            duration: report.now.saturating_duration_since(self.started),
            request_bytes: self.request_bytes,
            response_bytes: self.response_bytes,
        }));
    }

    /// Ends a call that was cut short, as `code` unless it had run out of time.
    pub fn interrupt(self, code: Code, report: &mut Report) {
        let elapsed = report.now.saturating_duration_since(self.started);
        // The app's clock started before the request got here, so its deadline falls a little early.
        let expired = self.timeout.is_some_and(|timeout| {
            elapsed + (timeout / 10).clamp(Duration::from_millis(5), Duration::from_millis(100)) >= timeout
        });
        let code = match self.status {
            _ if expired => Code::DEADLINE_EXCEEDED,
            // Leaving is how an app ends an HTTP stream.
            Some(status) if self.operation.api() != Api::Grpc && code == Code::CANCELED => Code::Http(status),
            _ => code,
        };
        self.finish(code, report);
    }

    /// Takes time that the sidecar spent on something else out of the call's duration.
    pub fn discount(&mut self, waited: Duration, now: Instant) {
        self.started = now.min(self.started + waited);
    }

    fn read_body(&self, body: &[u8]) -> Option<Notice> {
        match (self.operation.api(), self.status?) {
            (Api::Grpc, _) => Responder::of_message(grpc::message_start(body)?).map(Notice::Identified),
            (Api::Json, 200) => Responder::of_json(body).map(Notice::Identified),
            (api, _) => match (api, HttpError::of(body)?) {
                (Api::Json, HttpError::GatewayCommonName) => Some(Notice::GatewayCommonName),
                (Api::V2, HttpError::NotServed) => Some(Notice::V2Disabled),
                (Api::V2, HttpError::V2KeyNotFound) => {
                    Some(Notice::V2KeyNotFound(percent_encoding::percent_decode(self.v2_key.as_ref()?).collect()))
                }
                _ => None,
            },
        }
    }
}
