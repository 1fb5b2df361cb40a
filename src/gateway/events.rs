//! Reports the gateway's calls with the same events as the relay's observer.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use h2::Reason;
use http::HeaderMap;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Frame, SizeHint};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::oneshot;

use super::body::{Abort, Body};
use super::reply::Reply;
use crate::client::Piece;
use crate::etcd::access::Access;
use crate::etcd::errors::EtcdError;
use crate::etcd::messages::{Done, ResponseHeader};
use crate::etcd::{Api, ClientUrls, MemberList, Operation};
use crate::protocol::{Code, Event, Fact, ListId, Notice, OpenCall, Report, Side};
use crate::relay::{EventSink, LinkStatus};

/// One connection's open calls, and its events that have not been published yet.
#[derive(Clone)]
pub struct Events(Arc<Mutex<State>>);

struct State {
    report: Report,
    /// Boxed, since the map keeps room for eleven and most connections have one.
    calls: BTreeMap<u64, Box<OpenCall>>,
    /// The member lists that wait for their URLs.
    lists: Vec<(ListId, oneshot::Sender<ClientUrls>)>,
    last_id: u64,
    app: Arc<LinkStatus>,
}

/// Reports on one call. It does nothing once the call has ended.
#[derive(Clone)]
pub struct CallEvents {
    events: Events,
    id: u64,
}

/// Ends its call when it is dropped: as cancelled, unless it has seen the whole reply.
pub struct CallGuard {
    pub call: CallEvents,
    grpc_status: Option<(Code, Option<EtcdError>)>,
    is_complete: bool,
}

impl Events {
    pub fn new(app: Arc<LinkStatus>) -> Self {
        let report = Report::new(Instant::now());
        Self(Arc::new(Mutex::new(State { report, calls: BTreeMap::new(), lists: Vec::new(), last_id: 0, app })))
    }

    pub fn start(&self, open: impl FnOnce(&mut Report) -> OpenCall) -> CallGuard {
        let state = &mut *self.0.lock();
        state.report.now = Instant::now();
        state.last_id += 1;
        state.calls.insert(state.last_id, Box::new(open(&mut state.report)));
        let call = CallEvents { events: self.clone(), id: state.last_id };
        CallGuard { call, grpc_status: None, is_complete: false }
    }

    pub fn notice(&self, notice: Notice) {
        self.0.lock().report.events.push(Event::Notice(notice));
    }

    /// The URLs that the app is to see in `list`. They come through [`Self::rewrite`].
    pub async fn urls_for(&self, list: MemberList) -> Option<ClientUrls> {
        let (sender, urls) = oneshot::channel();
        let id = {
            let mut state = self.0.lock();
            state.last_id += 1;
            let id = ListId(state.last_id as u32);
            state.lists.push((id, sender));
            id
        };
        self.notice(Notice::MemberList(id, list));
        urls.await.ok()
    }

    pub fn rewrite(&self, list: ListId, urls: ClientUrls) {
        if let Some((_, sender)) = self.0.lock().lists.extract_if(.., |(id, _)| *id == list).next() {
            _ = sender.send(urls);
        }
    }

    pub fn set_wants_keys(&self, wants_keys: bool) {
        self.0.lock().report.wants_keys = wants_keys;
    }

    /// See [`OpenCall::announce_if_old`].
    pub fn announce_old_calls(&self) -> bool {
        let State { report, calls, .. } = &mut *self.0.lock();
        report.now = Instant::now();
        let mut has_young = false;
        for call in calls.values_mut() {
            has_young |= call.announce_if_old(report);
        }
        has_young
    }

    /// See [`OpenCall::waiting_since`].
    pub fn waiting_since(&self) -> Option<Instant> {
        self.0.lock().calls.values().filter_map(|call| call.waiting_since()).min()
    }

    pub fn publish(&self, sink: &mut impl EventSink) -> Option<Notice> {
        sink.publish(&mut self.0.lock().report.events)
    }

    /// Whether every reply has been written out, except those of the open calls that `may_stay` accepts.
    pub fn is_quiet(&self, may_stay: impl Fn(&OpenCall) -> bool) -> bool {
        let state = self.0.lock();
        !state.app.is_writing() && state.lists.is_empty() && state.calls.values().all(|call| may_stay(call))
    }

    /// Whether there are open calls, and `holds` is true of them all.
    pub fn has_only(&self, holds: impl Fn(Operation) -> bool) -> bool {
        let calls = &self.0.lock().calls;
        !calls.is_empty() && calls.values().all(|call| holds(call.operation()))
    }

    /// Ends the calls that are still open, because `gone` has left.
    pub fn abandon(&self, gone: Side) {
        let State { report, calls, .. } = &mut *self.0.lock();
        report.now = Instant::now();
        for call in std::mem::take(calls).into_values() {
            match call.status() {
                Some(101) => call.finish(Code::Http(101), None, report),
                _ => call.interrupt(if gone == Side::App { Code::CANCELED } else { Code::UNAVAILABLE }, report),
            }
        }
    }
}

impl CallEvents {
    /// A request or reply of a translated call, in protobuf.
    pub fn message(&self, from: Side, message: &[u8]) {
        self.with(|call, report| call.read_message(from, message, report));
    }

    pub fn access(&self, access: Access) {
        self.with(|call, report| call.judged(access, report));
    }

    /// The same for one watch of a stream, which gets a line of its own in the access log.
    pub fn watch_access(&self, access: Access) {
        self.with(|call, report| report.events.push(Event::Fact(Fact::WatchJudged(call.operation(), access.into()))));
    }

    /// The call waits for the policy's limits, with this much time left.
    pub fn hold(&self, access: Access, timeout: Option<Duration>) {
        self.with(|call, report| {
            call.timeout = timeout;
            call.hold(access, report.now);
        });
    }

    pub fn resume(&self) {
        self.with(|call, report| call.resume(report.now));
    }

    /// Tells which member has answered a v2 request.
    pub fn header(&self, header: ResponseHeader) {
        self.message(Side::Member, &Done { header }.encode_to_vec());
    }

    pub fn notice(&self, notice: Notice) {
        self.events.notice(notice);
    }

    pub fn reply_piece(&self, piece: &Piece) {
        self.with(|call, report| {
            if piece.is_first() {
                call.start_message(Side::Member, piece.length, report);
            }
            call.read(Side::Member, &piece.data, report);
        });
    }

    pub fn error(&self, error: Option<EtcdError>) {
        self.with(|call, _| call.set_error(error));
    }

    pub fn watch_request(&self, body: Body) -> Body {
        Watched { body, call: self.clone(), guard: None }.boxed_unsync()
    }

    fn with(&self, action: impl FnOnce(&mut OpenCall, &mut Report)) {
        let State { report, calls, .. } = &mut *self.events.0.lock();
        if let Some(call) = calls.get_mut(&self.id) {
            report.now = Instant::now();
            action(call, report);
        }
    }
}

impl CallGuard {
    /// The call ends when the reply's body is dropped.
    pub fn watch_reply(mut self, reply: Reply) -> Reply {
        self.call.with(|call, _| call.answered(reply.status().as_u16()));
        self.read_status(reply.headers());
        self.is_complete = reply.body().is_end_stream();
        reply.map(|body| Watched { body, call: self.call.clone(), guard: Some(self) }.boxed_unsync())
    }

    pub fn abort(&self, abort: &Abort) {
        let State { report, calls, app, .. } = &mut *self.call.events.0.lock();
        let code = match abort {
            _ if app.has_ended() => Code::CANCELED,
            Abort::Reset(Reason::CANCEL) => Code::CANCELED,
            Abort::Reset(Reason::REFUSED_STREAM) | Abort::Member(_) => Code::UNAVAILABLE,
            Abort::Reset(_) | Abort::BadRequest(_) => Code::INTERNAL,
        };
        report.now = Instant::now();
        calls.remove(&self.call.id).into_iter().for_each(|call| call.interrupt(code, report));
    }

    fn read_status(&mut self, headers: &HeaderMap) {
        let text = |name| headers.get(name)?.to_str().ok();
        let code = text("grpc-status").and_then(|code| code.parse().ok());
        self.grpc_status = code.map(|code| (Code::Grpc(code), text("grpc-message").and_then(EtcdError::of)));
    }
}

impl Drop for CallGuard {
    fn drop(&mut self) {
        let State { report, calls, .. } = &mut *self.call.events.0.lock();
        let Some(call) = calls.remove(&self.call.id) else { return };
        report.now = Instant::now();
        match (call.operation().api(), self.grpc_status, call.status().filter(|_| self.is_complete)) {
            // A watch that was upgraded to a WebSocket lasts as long as the connection.
            (_, _, Some(101)) if call.operation().is_long_lived() => _ = calls.insert(self.call.id, call),
            (_, _, None) => call.interrupt(Code::CANCELED, report),
            (Api::Grpc, Some((code, error)), _) => call.finish(code, error, report),
            (Api::Grpc, None, Some(200)) => call.finish(Code::UNKNOWN, None, report),
            (_, _, Some(status)) => call.finish(Code::Http(status), None, report),
        }
    }
}

/// A body that reports what passes through it.
struct Watched {
    body: Body,
    call: CallEvents,
    /// Set for a reply.
    guard: Option<CallGuard>,
}

impl hyper::body::Body for Watched {
    type Data = Bytes;
    type Error = Abort;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Abort>>> {
        let Self { body, call, guard } = self.get_mut();
        let frame = ready!(Pin::new(&mut *body).poll_frame(cx));
        if let Some(data) = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref()) {
            let from = if guard.is_some() { Side::Member } else { Side::App };
            call.with(|call, report| call.read_body(from, data, report));
        }
        if let Some(guard) = guard {
            match frame.as_ref().map(|frame| frame.as_ref().map(Frame::trailers_ref)) {
                Some(Err(abort)) => guard.abort(abort),
                Some(Ok(None)) => guard.is_complete = body.is_end_stream(),
                Some(Ok(Some(trailers))) => {
                    guard.read_status(trailers);
                    guard.is_complete = true;
                }
                None => guard.is_complete = true,
            }
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
