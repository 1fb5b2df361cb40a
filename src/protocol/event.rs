//! What an observer reports.

use std::time::{Duration, Instant};

use super::{Code, Malformed};
use crate::etcd::access::{Access, Verdict};
use crate::etcd::errors::EtcdError;
use crate::etcd::{Key, MemberList, Operation, Responder};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A stream, or a call that blocks by design, has begun.
    StreamOpened(Operation),
    Finished(Call),
    Fact(Fact),
    Notice(Notice),
}

/// Something learned from one message of a call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fact {
    /// Either may be 0, for none.
    Header {
        revision: i64,
        term: u64,
    },
    WatchOpened {
        id: WatchId,
        operation: Operation,
        key: Option<Box<Key>>,
    },
    /// For the access log: a call that has not ended.
    CallOpened(Box<Call>),
    /// One watch of a stream has been judged.
    WatchJudged(Operation, Box<Access>),
    WatchEvents(u32),
    WatchEnded(WatchId, WatchEnd),
    LeaseGranted {
        id: i64,
        ttl: i64,
        at: Instant,
    },
    /// With no TTL, it has expired.
    LeaseRenewed {
        operation: Operation,
        id: i64,
        ttl: i64,
        at: Instant,
        duration: Option<Duration>,
    },
    LeaseRevoked(i64),
}

/// Tells apart the watches of one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WatchId(u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WatchEnd {
    Client,
    /// By etcd, or refused from the start.
    Cancelled(EtcdError),
    /// The whole stream failed with this error.
    StreamFailed(EtcdError),
    ConnectionLost,
}

/// An event that the connection's owner must act on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    /// A reply's header named the member. Reported once per connection.
    Identified(Responder),
    /// The reply is held until its new URLs are given. Over HTTP/2, other calls go on meanwhile.
    MemberList(ListId, MemberList),
    ListUnchanged(Malformed),
    /// The rest of the connection is relayed blind.
    Unparsed(Malformed),
    /// The member ended the app's own handshake with an alert.
    AppTlsRefused,
    GatewayCommonName,
    GatewayDisabled,
    GatewayBroken,
    /// The member answered HTTP/1 with HTTP/2.
    GrpcOnlyPort,
    V2Disabled,
    V2KeyNotFound(Vec<u8>),
    V2HidesData,
}

/// Tells apart the member lists that wait on one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ListId(pub u32);

/// A finished call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    pub operation: Operation,
    pub code: Code,
    pub error: Option<EtcdError>,
    pub key: Option<Box<Key>>,
    /// Set with a policy or an access log.
    pub access: Option<Box<Access>>,
    pub phase: Phase,
    /// Set if it has ended while it waited for the policy's limits, or has run out of time because of them.
    pub is_held_back: bool,
    pub duration: Duration,
    pub request_bytes: u64,
    pub response_bytes: u64,
}

/// A call that stays open has two lines in the access log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Whole,
    Opened,
    Closed,
}

impl Call {
    /// One watch or renewal, inside a stream that goes on.
    pub fn inner(operation: Operation, error: Option<EtcdError>, duration: Duration) -> Self {
        let code = if matches!(operation, Operation::Grpc(_)) { Code::OK } else { Code::Http(200) };
        Self {
            operation,
            code,
            error,
            key: None,
            access: None,
            phase: Phase::Whole,
            is_held_back: false,
            duration,
            request_bytes: 0,
            response_bytes: 0,
        }
    }

    /// Something that has been judged, and has no outcome of its own.
    pub fn judged(operation: Operation, access: Box<Access>) -> Self {
        let call = Self::inner(operation, None, Duration::ZERO);
        let code = match (access.verdict, operation) {
            (Verdict::Denied, Operation::Grpc(_)) => Code::PERMISSION_DENIED,
            (Verdict::Denied, _) => Code::Http(403),
            _ => call.code,
        };
        Self { code, access: Some(access), ..call }
    }
}

/// Hands an observer the time and collects what it saw.
pub struct Report {
    pub now: Instant,
    /// Whether a unary request is read for its key.
    pub wants_keys: bool,
    /// Set if calls that no gate judges are read for the access log, with the verdict that they get.
    pub relayed_verdict: Option<Verdict>,
    pub events: Vec<Event>,
    pub(super) identified: bool,
    watches: u64,
}

impl Report {
    pub fn new(now: Instant) -> Self {
        Self { now, wants_keys: false, relayed_verdict: None, events: Vec::new(), identified: false, watches: 0 }
    }

    pub(super) fn fact(&mut self, fact: Fact) {
        self.events.push(Event::Fact(fact));
    }

    pub(super) fn next_watch_id(&mut self) -> WatchId {
        self.watches += 1;
        WatchId(self.watches)
    }

    pub(super) fn notice(&mut self, notice: Notice) {
        self.events.push(Event::Notice(notice));
    }
}
