//! The calls, watches and leases that `tap`, `top` and the access log show. Nothing else in the sidecar outputs etcd keys.

use std::borrow::Cow;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::leases::Leases;
use super::printable;
use crate::etcd::access::{Need, Verdict};
use crate::etcd::{Key, KeyRange, Method, Operation, Scope};
use crate::net::{Ends, canonical};
use crate::protocol::{Call, Phase};

/// How many calls are queued for a slow subscriber before further ones are dropped.
const BACKLOG: usize = 4096;
/// The most watches, and the most leases, in one listing.
const MAX_LISTED: usize = 500;

#[derive(Default)]
pub struct Activity {
    has_subscribers: AtomicBool,
    subscribers: Mutex<Vec<Subscriber>>,
    watches: Mutex<Vec<Weak<OpenWatch>>>,
    pub leases: Mutex<Leases<Holder>>,
}

/// A subscriber's queue, and the number of calls dropped because it was full.
type Subscriber = (mpsc::Sender<Arc<CallRecord>>, Arc<AtomicU64>);

/// The app's end of one connection.
pub struct Caller {
    /// Its own address, and the one that it dialled.
    addresses: Option<(SocketAddr, SocketAddr)>,
    uid: OnceLock<Option<u32>>,
}

#[derive(Clone)]
pub struct Holder {
    pub caller: Arc<Caller>,
    pub member: Arc<str>,
}

/// A watch that `top` lists until this is dropped.
pub struct OpenWatch {
    pub holder: Holder,
    pub operation: Operation,
    pub key: Option<Box<Key>>,
    pub since: Instant,
}

pub struct Subscription {
    pub calls: mpsc::Receiver<Arc<CallRecord>>,
    lost: Arc<AtomicU64>,
}

/// What both a line of the access log and a [`CallRecord`] are made from.
pub(super) struct SeenCall<'a> {
    pub call: &'a Call,
    pub time: SystemTime,
    pub uid: Option<u32>,
    pub member: &'a str,
    pub is_long_lived: bool,
}

/// Every text in these records is safe to print. `access_line.rs` writes the same JSON, so a new field goes there too.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CallRecord {
    pub time: String,
    #[serde(flatten)]
    pub subject: Subject,
    pub api: String,
    pub method: String,
    pub request_bytes: u64,
    pub response_bytes: u64,
    pub seconds: f64,
    /// A stream, or a call that blocks by design.
    pub long_lived: bool,
    pub code: String,
    /// etcd's error if there is one, or else the status code if the call failed.
    pub error: Option<String>,
    /// These two are set with a policy or an access log.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operations: Option<Vec<Need>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verdict: Option<Verdict>,
    /// Set for a call that has two lines in the access log.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<CallState>,
    /// `None` if the call has keys that could not be read.
    #[serde(skip)]
    pub touched: Option<Box<[KeyRange]>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CallState {
    Open,
    Closed,
}

/// Which calls, watches and leases a listener wants. The sidecar applies it, since only it has the whole keys.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Filter {
    pub prefix: Option<String>,
    /// Empty for all.
    pub members: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Subject {
    pub uid: Option<u32>,
    pub member: String,
    pub key: Option<String>,
    pub scope: Scope,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct OpenRecord {
    pub watch_count: usize,
    pub watches: Vec<WatchRecord>,
    pub lease_count: usize,
    pub leases: Vec<LeaseRecord>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WatchRecord {
    #[serde(flatten)]
    pub subject: Subject,
    pub seconds_open: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LeaseRecord {
    /// In hexadecimal, as etcdctl takes it.
    pub id: String,
    pub uid: Option<u32>,
    pub member: String,
    pub ttl_seconds: u64,
    pub seconds_left: f64,
}

impl Activity {
    pub fn has_subscribers(&self) -> bool {
        self.has_subscribers.load(Ordering::Relaxed)
    }

    pub fn subscribe(&self) -> Subscription {
        let ((sender, calls), lost) = (mpsc::channel(BACKLOG), Arc::<AtomicU64>::default());
        let mut subscribers = self.subscribers.lock();
        subscribers.retain(|(sender, _)| !sender.is_closed());
        subscribers.push((sender, lost.clone()));
        self.has_subscribers.store(true, Ordering::Relaxed);
        Subscription { calls, lost }
    }

    /// Never waits for a listener.
    pub(super) fn publish(&self, record: CallRecord) {
        let (record, mut subscribers) = (Arc::new(record), self.subscribers.lock());
        subscribers.retain(|(sender, lost)| {
            lost.fetch_add(sender.try_send(record.clone()).is_err().into(), Ordering::Relaxed);
            !sender.is_closed()
        });
        self.has_subscribers.store(!subscribers.is_empty(), Ordering::Relaxed);
    }

    pub fn list_watch(&self, watch: OpenWatch) -> Arc<OpenWatch> {
        let (watch, mut watches) = (Arc::new(watch), self.watches.lock());
        if watches.len() == watches.capacity() {
            watches.retain(|watch| watch.strong_count() > 0);
            // Doubles the capacity, so that the cost of pruning is amortised.
            let live = watches.len();
            watches.reserve(live);
        }
        watches.push(Arc::downgrade(&watch));
        watch
    }

    /// The oldest watches, and the leases that end first.
    pub fn open(&self, filter: &Filter, now: Instant) -> OpenRecord {
        let mut watches: Vec<_> = self.watches.lock().iter().filter_map(Weak::upgrade).collect();
        watches.retain(|watch| {
            filter.wants_member(&printable(&*watch.holder.member))
                && filter.wants_keys(watch.key.as_ref().and_then(|key| key.touched.as_deref()))
        });
        let left = |ttl: Duration, renewed| ttl.saturating_sub(now.saturating_duration_since(renewed));
        let mut leases: Vec<_> = self
            .leases
            .lock()
            .live(now)
            .map(|(id, lease)| (left(lease.ttl, lease.renewed), id, lease.ttl, lease.holder.clone()))
            .collect();
        leases.retain(|(.., holder)| filter.wants_member(&printable(&*holder.member)));
        leases.sort_by_key(|(left, id, ..)| (*left, *id));
        let watch = |watch: &Arc<OpenWatch>| WatchRecord {
            subject: Subject::new(watch.holder.caller.uid(), &watch.holder.member, watch.key.as_deref()),
            seconds_open: now.saturating_duration_since(watch.since).as_secs_f64(),
        };
        let lease = |(left, id, ttl, holder): &(Duration, i64, Duration, Holder)| LeaseRecord {
            id: format!("{id:x}"),
            uid: holder.caller.uid(),
            member: printable(&*holder.member),
            ttl_seconds: ttl.as_secs(),
            seconds_left: left.as_secs_f64(),
        };
        OpenRecord {
            watch_count: watches.len(),
            watches: watches.iter().take(MAX_LISTED).map(watch).collect(),
            lease_count: leases.len(),
            leases: leases.iter().take(MAX_LISTED).map(lease).collect(),
        }
    }
}

impl<'a> SeenCall<'a> {
    pub fn now(holder: &'a Holder, call: &'a Call, is_long_lived: bool) -> Self {
        Self { call, time: SystemTime::now(), uid: holder.caller.uid(), member: &holder.member, is_long_lived }
    }

    /// The key that the call is shown with.
    pub fn key(&self) -> Option<Cow<'a, Key>> {
        if let Some(key) = &self.call.key {
            return Some(Cow::Borrowed(key));
        }
        let first = self.first_keyed_need()?;
        Some(Cow::Owned(Key::new(&first.key.0, Some(&first.range_end.0))))
    }

    pub fn first_keyed_need(&self) -> Option<&'a Need> {
        self.call.access.as_ref()?.operations.iter().find(|need| need.op.has_keys())
    }

    pub fn state(&self) -> Option<CallState> {
        match self.call.phase {
            Phase::Whole => None,
            Phase::Opened => Some(CallState::Open),
            Phase::Closed => Some(CallState::Closed),
        }
    }
}

impl CallRecord {
    pub(super) fn new(seen: &SeenCall<'_>) -> Self {
        let call = seen.call;
        let needs = call.access.as_ref().map(|access| &access.operations);
        Self {
            time: humantime::format_rfc3339_millis(seen.time).to_string(),
            subject: Subject::new(seen.uid, seen.member, seen.key().as_deref()),
            api: call.operation.api().label().to_owned(),
            method: call.operation.label().to_owned(),
            request_bytes: call.request_bytes,
            response_bytes: call.response_bytes,
            seconds: call.duration.as_secs_f64(),
            long_lived: seen.is_long_lived,
            code: call.code.to_string(),
            error: call
                .error
                .map(|error| error.cause().label.to_owned())
                .or(call.code.is_error().then(|| call.code.to_string())),
            operations: needs.cloned(),
            verdict: call.access.as_ref().map(|access| access.verdict),
            state: seen.state(),
            touched: match (&call.key, needs) {
                (_, Some(needs)) if needs.iter().any(|need| need.op.has_keys()) => Some(KeyRange::all_in(needs)),
                (Some(key), _) => key.touched.clone(),
                (None, _) if call.operation.method().is_some_and(Method::has_keys) => None,
                (None, _) => Some([].into()),
            },
        }
    }

    /// The verdict, if the policy has denied the call or would.
    pub fn denial(&self) -> Option<&'static str> {
        self.verdict.filter(|verdict| *verdict != Verdict::Allowed).map(Verdict::label)
    }
}

impl Filter {
    pub fn wants_call(&self, call: &CallRecord) -> bool {
        self.wants_member(&call.subject.member) && self.wants_keys(call.touched.as_deref())
    }

    fn wants_member(&self, member: &String) -> bool {
        self.members.is_empty() || self.members.contains(member)
    }

    /// Keys that could not be read may match, so they are not hidden.
    fn wants_keys(&self, touched: Option<&[KeyRange]>) -> bool {
        self.prefix
            .as_ref()
            .zip(touched)
            .is_none_or(|(prefix, ranges)| ranges.iter().any(|range| range.meets(prefix.as_bytes())))
    }
}

impl Caller {
    pub fn new(addresses: Option<(SocketAddr, SocketAddr)>) -> Arc<Self> {
        Arc::new(Self { addresses, uid: OnceLock::new() })
    }

    /// Looked up on first use. That must happen before the app closes its socket.
    pub fn uid(&self) -> Option<u32> {
        *self.uid.get_or_init(|| {
            let (peer, dialled) = self.addresses?;
            Ends::of_served(canonical(peer), dialled)?.owner()?.uid()
        })
    }
}

impl Subject {
    fn new(uid: Option<u32>, member: &str, key: Option<&Key>) -> Self {
        Self {
            uid,
            member: printable(member),
            key: key.map(key_text),
            scope: key.map(|key| key.scope).unwrap_or_default(),
        }
    }
}

impl Subscription {
    /// The number of calls dropped since this was last called.
    pub fn take_lost(&self) -> u64 {
        self.lost.swap(0, Ordering::Relaxed)
    }
}

pub(super) fn key_text(key: &Key) -> String {
    printable(&key.bytes) + if key.is_cut() { "…" } else { "" }
}
