//! One call, from its request's head to its outcome, whichever HTTP carries it.

use std::fmt;
use std::time::{Duration, Instant};

use memchr::memmem;
use prost::encoding::decode_varint;

use super::route::split_query;
use super::{Api, Event, Report, Route, decimal};

/// Enough of a reply to hold its header, or an error that the sidecar knows.
pub(super) const PEEK: usize = 256;
/// A longer key is not kept for [`Hint::V2KeyNotFound`].
const MAX_V2_KEY: usize = 256;

/// A finished call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub route: Route,
    pub code: Code,
    pub duration: Duration,
    pub request_bytes: u64,
    pub response_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    Grpc(u8),
    Http(u16),
}

impl Code {
    pub(super) const CANCELED: Self = Self::Grpc(1);
    pub(super) const UNKNOWN: Self = Self::Grpc(2);
    pub(super) const DEADLINE_EXCEEDED: Self = Self::Grpc(4);
    pub(super) const INTERNAL: Self = Self::Grpc(13);
    pub(super) const UNAVAILABLE: Self = Self::Grpc(14);
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const NAMES: [&str; 17] = [
            "OK",
            "Canceled",
            "Unknown",
            "InvalidArgument",
            "DeadlineExceeded",
            "NotFound",
            "AlreadyExists",
            "PermissionDenied",
            "ResourceExhausted",
            "FailedPrecondition",
            "Aborted",
            "OutOfRange",
            "Unimplemented",
            "Internal",
            "Unavailable",
            "DataLoss",
            "Unauthenticated",
        ];
        match *self {
            Self::Grpc(code) => f.write_str(NAMES.get(usize::from(code)).unwrap_or(&"Unknown")),
            Self::Http(status @ 100..600) => write!(f, "{status}"),
            Self::Http(_) => f.write_str("other"),
        }
    }
}

/// The member that wrote a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Responder {
    pub cluster: u64,
    pub member: u64,
}

/// A reply that points to a mistake in the set-up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hint {
    GatewayCommonName,
    V2Disabled,
    V2KeyNotFound(Vec<u8>),
}

/// A call in flight. Finishing consumes it, so that it is reported exactly once.
pub(super) struct OpenCall {
    pub route: Route,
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
        let route = Route::of(verb, target, grpc);
        if route.long_lived {
            report.events.push(Event::StreamOpened(route));
        }
        let v2_key = match (route.api, verb) {
            (Api::V2, b"GET") => {
                split_query(target).0.strip_prefix(b"/v2/keys").filter(|key| key.len() <= MAX_V2_KEY).map(Box::from)
            }
            _ => None,
        };
        Self {
            route,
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
        let telling = match (self.route.api, status) {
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
            Some(Event::Identified(_)) if report.identified => {}
            Some(event) => {
                report.identified |= matches!(event, Event::Identified(_));
                report.events.push(event);
            }
            None if body.len() < PEEK => self.peeked = Some(body),
            None => {}
        }
    }

    pub fn finish(self, code: Code, report: &mut Report) {
        report.events.push(Event::Finished(Call {
            route: self.route,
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
            Some(status) if self.route.api != Api::Grpc && code == Code::CANCELED => Code::Http(status),
            _ => code,
        };
        self.finish(code, report);
    }

    fn read_body(&self, body: &[u8]) -> Option<Event> {
        match (self.route.api, self.status?) {
            (Api::Grpc, _) => grpc_responder(body).map(Event::Identified),
            (Api::Json, 200) => Some(Event::Identified(Responder {
                cluster: json_number(body, b"\"cluster_id\"")?,
                member: json_number(body, b"\"member_id\"")?,
            })),
            (Api::Json, _) => body
                .starts_with(b"CommonName of client sending a request against gateway")
                .then_some(Event::Hint(Hint::GatewayCommonName)),
            _ if body.starts_with(b"404 page not found") => Some(Event::Hint(Hint::V2Disabled)),
            _ => {
                let key = self.v2_key.as_ref().filter(|_| body.starts_with(b"{\"errorCode\":100,"))?;
                Some(Event::Hint(Hint::V2KeyNotFound(percent_encoding::percent_decode(key).collect())))
            }
        }
    }
}

/// Every etcd reply starts with field 1, its header, which starts with the two ids.
fn grpc_responder(body: &[u8]) -> Option<Responder> {
    let [0, _, _, _, _, 0x0a, ..0x80, 0x08, rest @ ..] = body else { return None };
    let mut rest = rest;
    let cluster = decode_varint(&mut rest).ok()?;
    let member = decode_varint(&mut rest.strip_prefix(&[0x10])?).ok()?;
    Some(Responder { cluster, member })
}

/// The gateway writes 64-bit numbers as strings.
fn json_number(body: &[u8], key: &[u8]) -> Option<u64> {
    let after_key = &body[memmem::find(body, key)? + key.len()..];
    let digits = after_key.trim_ascii_start().strip_prefix(b":")?.trim_ascii_start().strip_prefix(b"\"")?;
    decimal(&digits[..memchr::memchr(b'"', digits)?])
}
