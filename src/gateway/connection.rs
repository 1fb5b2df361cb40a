//! Runs the app's connection and the member's in one task, and decides when both end.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;

use super::app_stream::{AppStream, Opening};
use super::budget::Budget;
use super::call::Backend;
use super::child::Child;
use super::events::Events;
use super::forward::{Dialer, Forwarder};
use super::memory::Memory;
use super::session::Session;
use super::{JsonCheck, http1, http2};
use crate::client::{CallError, Channel, Connected, Verified};
use crate::config::RunSettings;
use crate::etcd::{ClientUrls, Operation};
use crate::guard::AppJudge;
use crate::net::{Turns, Work};
use crate::protocol::{ListId, Side, Sides};
use crate::relay::{CloseReason, DataPath, EventSink, Link, LinkStatus, Progress, Ticker};
use crate::telemetry::Path;
use crate::tls::Fault;

/// How often the server and the client may wake each other before other connections get their turn.
const MAX_ROUNDS: usize = 4;
/// How much is read from the member in one poll. It is also about what an app that stops reading leaves behind here.
const QUOTA: usize = 64 * 1024;
/// The same for watches, of which there may be thousands.
const EVENTS_QUOTA: usize = 16 * 1024;

/// What a connection gets from the sidecar as a whole.
pub struct Shared<'a> {
    pub settings: &'a RunSettings,
    pub budget: Arc<Budget>,
    pub json_check: &'a JsonCheck,
    /// Set with a policy or an access log.
    pub judge: Option<Arc<AppJudge>>,
}

/// Dropping it closes the member's connection, which cancels every call.
pub struct Gateway<'a, S> {
    sink: &'a mut S,
    session: Arc<Session<'a>>,
    server: Child<'a, CloseReason>,
    /// Drives the gRPC connection to the member.
    client: Child<'static, ()>,
    is_http2: bool,
    closes_between_calls: bool,
    links: Sides<Arc<LinkStatus>>,
    turns: Turns,
    /// Runs while a call may need a line in the access log before it ends.
    ticker: Ticker,
    /// The bytes that the app has been sent since it last sent any.
    unasked: usize,
    first_closed: Option<Side>,
    /// Set while the last events are being published.
    close_reason: Option<CloseReason>,
}

impl<'a, S: EventSink> Gateway<'a, S> {
    /// `member` must have negotiated HTTP/2, and nothing may have been sent on it.
    pub async fn start(
        Shared { settings, budget, json_check, judge }: Shared<'a>,
        (app, opening): (&'a mut Link, Opening),
        member: (Connected, Verified),
        dialer: Dialer,
        sink: &'a mut S,
    ) -> Result<Self, CallError> {
        let (channel, client) = Channel::driven(&dialer.connector, member).await?;
        let is_http2 = matches!(opening, Opening::Http2(_));
        let (app, app_status) = AppStream::new(app, opening);
        let links = Sides { app: app_status.clone(), member: channel.status() };
        let session = Arc::new(Session {
            settings,
            json_check,
            backend: Backend { channel, memory: Memory::new(budget, is_http2) },
            forwarder: Forwarder::new(dialer),
            events: Events::new(app_status),
            judge,
            v2: Default::default(),
            websocket: Default::default(),
            is_retired: false.into(),
        });
        let shared = session.clone();
        let server = if is_http2 {
            async move { http2::serve(app, &shared).await }.boxed()
        } else {
            // Each future that it passes through would keep room for a copy.
            let app = Box::new(app);
            async move { http1::serve(app, &shared).await }.boxed()
        };
        Ok(Self {
            sink,
            session,
            server: Child::new(server),
            client: Child::new(client.boxed()),
            is_http2,
            closes_between_calls: false,
            links,
            turns: Turns::new(Work::Bulk),
            ticker: Ticker::default(),
            unasked: 0,
            first_closed: None,
            close_reason: None,
        })
    }

    /// Returns a reason once the connection must end.
    fn drive(&mut self, cx: &mut Context<'_>) -> Option<CloseReason> {
        self.session.events.set_wants_keys(self.sink.wants_keys());
        let served = self.poll_in_turn(cx);
        let Sides { app, member } = &self.links;
        let traffic = app.take_traffic();
        if traffic.read > 0 && self.session.judge.is_some() {
            self.ticker.start();
        }
        while self.ticker.poll_tick(cx) {
            if self.session.events.announce_old_calls() {
                self.ticker.start();
            }
        }
        self.unasked = if traffic.read > 0 { 0 } else { self.unasked + traffic.written };
        for (from, count) in [(Side::App, traffic.read), (Side::Member, traffic.written)] {
            if count > 0 {
                self.sink.moved(from, Path::Copy, count);
            }
        }
        if let Some(rtt) = member.take_traffic().rtt {
            self.sink.rtt(rtt);
        }
        let member_failed = self.client.is_finished() && (member.fault().is_some() || member.ended_without_data());
        let key_is_near_limit = app.key_is_near_limit() || member.key_is_near_limit();
        match (app.fault(), served) {
            (Some(Fault::KeyUsageLimit), _) => Some(CloseReason::KeyExhausted),
            (Some(_), _) => Some(CloseReason::Failed(Side::App, Fault::Io(ErrorKind::ConnectionReset.into()))),
            _ if member_failed => Some(self.session.member_failure(None)),
            (_, Poll::Ready(reason)) => Some(reason),
            _ if key_is_near_limit && self.is_between_calls() => Some(CloseReason::KeyNearLimit),
            _ if self.closes_between_calls && self.is_between_calls() => Some(CloseReason::Closed),
            _ => None,
        }
    }

    /// Reads from the member only as fast as the app takes it. Events and large replies also wait for their turn.
    fn poll_in_turn(&mut self, cx: &mut Context<'_>) -> Poll<CloseReason> {
        let only_events = self.session.events.has_only(Operation::waits_for_events);
        let needs_turn = only_events || self.unasked > QUOTA;
        let turn = (needs_turn || self.turns.is_waiting()).then(|| self.turns.poll_next(cx));
        let has_turn = || !needs_turn || matches!(turn, Some(Poll::Ready(_)));
        let quota = if only_events { EVENTS_QUOTA } else { QUOTA };
        let served = self.poll_connections(cx, if has_turn() && !self.is_stalled() { quota } else { 0 });
        if has_turn() && self.links.member.wants_quota() && !self.is_stalled() {
            cx.waker().wake_by_ref();
        }
        served
    }

    fn is_between_calls(&self) -> bool {
        self.session.events.is_quiet(|call| call.operation().is_resumable())
    }

    fn is_stalled(&self) -> bool {
        self.links.app.is_writing() || self.session.backend.memory.is_paused()
    }

    fn poll_connections(&mut self, cx: &mut Context<'_>, quota: usize) -> Poll<CloseReason> {
        self.client.unpark();
        self.server.unpark();
        if self.links.member.set_quota(quota) {
            self.client.wake();
        }
        for _ in 0..MAX_ROUNDS {
            // The servers get no wake-up when the member closes or sends GOAWAY: they look for it when polled.
            if self.client.poll_if_woken().is_some_and(|client| client.is_ready() || self.is_http2) {
                self.server.wake();
            }
            match self.server.poll_if_woken() {
                Some(Poll::Ready(reason)) => return Poll::Ready(reason),
                Some(Poll::Pending) => {}
                None => break,
            }
        }
        self.client.park(cx);
        self.server.park(cx);
        Poll::Pending
    }

    fn end(&mut self, reason: CloseReason) {
        let app_left = self.links.app.has_ended() && !matches!(reason, CloseReason::KeyExhausted);
        self.session.events.abandon(*self.first_closed.get_or_insert(if app_left { Side::App } else { Side::Member }));
        // Requests that the kernel still holds must not reach the member after the app has been told of a failure.
        if !matches!(reason, CloseReason::Closed | CloseReason::Diverted(_) | CloseReason::KeyNearLimit) {
            self.links.member.reset_on_close();
        }
        self.close_reason = Some(reason);
    }
}

impl<S: EventSink> DataPath for Gateway<'_, S> {
    type Sink = S;

    fn poll_run(&mut self, cx: &mut Context<'_>) -> Poll<Progress> {
        // Events that a notice held back come before any new request, since they may end the connection.
        if let Some(notice) = self.session.events.publish(self.sink) {
            return Poll::Ready(Progress::Notice(notice));
        }
        if self.close_reason.is_none()
            && let Some(reason) = self.drive(cx)
        {
            self.end(reason);
        }
        match self.session.events.publish(self.sink) {
            Some(notice) => Poll::Ready(Progress::Notice(notice)),
            None => self.close_reason.take().map_or(Poll::Pending, |reason| Poll::Ready(Progress::Ended(reason))),
        }
    }

    fn sink(&mut self) -> &mut S {
        self.sink
    }

    fn rewrite(&mut self, list: ListId, urls: ClientUrls) {
        self.session.events.rewrite(list, urls);
    }

    fn abort(&mut self) {
        self.end(CloseReason::Aborted);
    }

    fn longest_wait(&self) -> Option<Duration> {
        self.session.events.waiting_since().map(|since| since.elapsed())
    }

    fn retire(&mut self, _reason: &'static str) {
        self.session.is_retired.store(true, Ordering::Relaxed);
        self.server.wake();
    }

    fn close_between_calls(&mut self) {
        self.closes_between_calls = true;
    }

    fn first_closed(&self) -> Option<Side> {
        self.first_closed
    }
}
