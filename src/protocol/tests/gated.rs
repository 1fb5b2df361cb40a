//! An observer with a gate, and what its two ends make of its output. The fuzz target uses it too.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};

use crate::etcd::access::{Need, Right};
use crate::etcd::{Method, Operation, needs};
use crate::protocol::gate::{Applicant, Judge, Metadata, Ruling, Scheduler, Update, WatchCount, WatchPlace};
use crate::protocol::http2::frame::{
    self, CONTINUATION, DATA, END_HEADERS, END_STREAM, HEADERS, RST_STREAM, WINDOW_UPDATE,
};
use crate::protocol::http2::hpack::Decoder;
use crate::protocol::{Ending, Observer, PREFACE, Protocol, grpc};

/// Allows leases, and the keys that start with `a`. Each delete has to wait for its turn, and each revoke for
/// its lease's keys.
#[derive(Clone, Default)]
pub struct Rules {
    pub is_audit: Arc<AtomicBool>,
    /// Whether the keys that start with `ab` have been taken away.
    pub is_narrowed: Arc<AtomicBool>,
    watches: WatchCount,
}

/// What one end has been sent on one stream.
#[derive(Debug, Default, PartialEq)]
pub struct Received {
    /// Each as `name: value`.
    pub fields: Vec<String>,
    pub body: Vec<u8>,
    pub has_ended: bool,
    pub reset: Option<u32>,
    pub credit: usize,
    /// The length of its DATA frames, which for stream 0 is the sum over all streams.
    pub spent: usize,
}

impl Rules {
    pub fn observer(&self) -> Observer {
        let mut observer = Observer::new(Protocol::Http2, false);
        observer.set_gate(Some(Box::new(self.clone())));
        observer
    }
}

impl Judge for Rules {
    fn has_policy(&self) -> bool {
        true
    }

    fn is_enforcing(&self) -> bool {
        !self.is_audit.load(Ordering::Relaxed)
    }

    fn allows(&self, _: Operation, needs: &[Need]) -> bool {
        let is_narrowed = self.is_narrowed.load(Ordering::Relaxed);
        let is_own = |key: &[u8]| key.starts_with(b"a") && !(is_narrowed && key.starts_with(b"ab"));
        needs.iter().all(|need| need.op == Right::Lease || is_own(&need.key.0) && need.range_end.0.is_empty())
    }

    fn checks_revokes(&self) -> bool {
        self.is_enforcing()
    }

    fn rule(&self, operation: Operation, needs: &[Need]) -> Ruling {
        match (self.allows(operation, needs), self.is_enforcing()) {
            (true, _) => Ruling::Allowed,
            (false, true) => Ruling::Denied("etcd-sidecar: denied, for a reason that is longer than etcd's".to_owned()),
            (false, false) => Ruling::WouldDeny,
        }
    }

    fn rule_on_watch(&self, operation: Operation, needs: &[Need]) -> (Ruling, WatchPlace) {
        (self.rule(operation, needs), self.watches.add().0)
    }
}

impl Scheduler for Rules {
    fn judge(&self) -> &dyn Judge {
        self
    }

    fn limits(&self, operation: Operation) -> bool {
        self.is_enforcing() && operation.method() == Some(Method::DeleteRange)
    }

    fn ask_for_turn(&mut self, _: Applicant) -> Poll<Result<(), Ending>> {
        Poll::Pending
    }

    fn check_lease(&mut self, _: u32, _: i64, _: Metadata) {}

    fn forget(&mut self, _: u32) {}

    fn poll_update(&mut self, _: &mut Context<'_>) -> Poll<Update> {
        Poll::Pending
    }
}

impl Received {
    pub fn field(&self, name: &str) -> Option<&str> {
        self.fields.iter().find_map(|field| field.strip_prefix(name)?.strip_prefix(": "))
    }

    /// The whole ones, each with whether it is compressed.
    pub fn messages(&self) -> Vec<(bool, &[u8])> {
        let mut messages = Vec::new();
        let mut rest = &self.body[..];
        while let Some((is_compressed, message, after)) = grpc::split_message(rest) {
            messages.push((is_compressed, message));
            rest = after;
        }
        messages
    }
}

/// Reads frames as a peer would, with one HPACK table. It stops at a frame that cannot be read.
pub fn receive(bytes: &[u8]) -> BTreeMap<u32, Received> {
    let mut streams = BTreeMap::<u32, Received>::new();
    let mut decoder = Decoder::default();
    let mut block = Vec::new();
    for (head, payload) in frame::frames(bytes.strip_prefix(PREFACE).unwrap_or(bytes)) {
        let Some(payload) = payload else { break };
        if head.kind == DATA {
            streams.entry(0).or_default().spent += head.length;
        }
        let stream = streams.entry(head.stream).or_default();
        let number = frame::leading_number(payload).ok();
        match (head.kind, head.content(payload)) {
            (DATA | HEADERS | CONTINUATION, Err(_)) => break,
            (DATA, Ok(content)) => {
                stream.body.extend_from_slice(content);
                stream.spent += head.length;
            }
            (HEADERS | CONTINUATION, Ok(content)) => block.extend_from_slice(content),
            (RST_STREAM, _) => stream.reset = number,
            (WINDOW_UPDATE, _) => stream.credit += number.unwrap_or(0) as usize,
            _ => {}
        }
        stream.has_ended |= matches!(head.kind, DATA | HEADERS) && head.has(END_STREAM);
        if matches!(head.kind, HEADERS | CONTINUATION) && head.has(END_HEADERS) {
            let note = |name: &[u8], value: &[u8]| {
                stream.fields.push(format!("{}: {}", name.escape_ascii(), value.escape_ascii()))
            };
            if decoder.decode(&std::mem::take(&mut block), note).is_err() {
                break;
            }
        }
    }
    streams
}

/// Checks what the member was sent under enforced [`Rules`].
pub fn assert_member_has_no_denied_request(sent: &[u8]) {
    for stream in receive(sent).values().filter(|stream| !stream.fields.is_empty()) {
        let field = |name| stream.field(name).unwrap_or_default().as_bytes();
        let is_grpc = field("content-type").starts_with(b"application/grpc");
        let operation = Operation::of(field(":method"), field(":path"), is_grpc);
        let Operation::Grpc(Some(method)) = operation else {
            assert_eq!(needs::of_path(operation, field(":method"), field(":path")), [], "{stream:?}");
            continue;
        };
        for (_, message) in stream.messages().into_iter().filter(|(is_compressed, _)| !is_compressed) {
            let needs = needs::read(method, message).expect("an unreadable request is denied").needs;
            let is_hopeless = needs == [Need::new(Right::Watch, &[0xff], &[1])];
            let is_probe = needs::is_health_probe(Some(method), &needs);
            assert!(is_hopeless || is_probe || Rules::default().allows(operation, &needs), "{stream:?}");
        }
    }
}
