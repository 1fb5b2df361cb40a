//! Turns what a relay sees into metrics under the member's name.
//!
//! The name may come later than the first calls: the member list is read beside the data path, and
//! behind a Service only a reply tells who answered. Until then the calls wait here, not the app.

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time;

use super::Proxy;
use super::route::Connected;
use crate::config::Mode;
use crate::protocol::{ClientUrls, Event, Hint, Protocol, Responder, Side};
use crate::relay::Watcher;
use crate::telemetry::{ConnectionSeries, Finding, Handshake, MemberLabel, Path};

/// Past either of these, calls are counted under the address.
const MAX_WAITING: usize = 4096;
const NAME_TIMEOUT: Duration = Duration::from_secs(3);
/// How long an address that is no member's own waits for a reply that names one.
const REPLY_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Meter {
    proxy: Arc<Proxy>,
    address: SocketAddr,
    protocol: Protocol,
    handshake: Option<Handshake>,
    /// False where requests are parsed only to be routed.
    counts_calls: bool,
    series: Option<ConnectionSeries>,
    /// Whether the label is the address, for want of a name.
    nameless: bool,
    responder: Option<Responder>,
    pending: Option<Box<Pending>>,
    rewriting: Option<BoxFuture<'static, ClientUrls>>,
}

/// What was seen while the name is being looked up.
struct Pending {
    name: BoxFuture<'static, Option<MemberLabel>>,
    events: Vec<Event>,
    /// By sender, then by path.
    bytes: [[u64; 2]; 2],
    rtt: Option<Duration>,
}

impl Meter {
    pub fn for_member(proxy: &Arc<Proxy>, member: &Connected, protocol: Protocol) -> Self {
        let mut meter = Self::new(proxy, member, protocol, proxy.settings.mode == Mode::L7);
        match proxy.directory.name_at(member.address) {
            Some(name) => meter.label(Some(name)),
            None => meter.look_up(),
        }
        meter
    }

    pub fn for_http_proxy(proxy: &Arc<Proxy>, upstream: &Connected) -> Self {
        let mut meter = Self::new(proxy, upstream, Protocol::Http1, false);
        meter.label(Some(MemberLabel::HttpProxy));
        meter
    }

    /// The connection is over. If its name is still awaited, its calls are counted when that comes.
    pub fn finish(mut self) {
        if let Some(pending) = &mut self.pending {
            let name = std::mem::replace(&mut pending.name, std::future::pending().boxed());
            tokio::spawn(async move { self.label(name.await) });
        }
    }

    fn new(proxy: &Arc<Proxy>, member: &Connected, protocol: Protocol, counts_calls: bool) -> Self {
        Self {
            proxy: proxy.clone(),
            address: member.address,
            protocol,
            handshake: member.handshake,
            counts_calls,
            series: None,
            nameless: false,
            responder: None,
            pending: None,
            rewriting: None,
        }
    }

    fn look_up(&mut self) {
        let (directory, address, responder) = (self.proxy.directory.clone(), self.address, self.responder);
        let expects_reply =
            responder.is_none() && self.counts_calls && matches!(self.protocol, Protocol::Http1 | Protocol::Http2);
        let name = async move {
            let name = time::timeout(NAME_TIMEOUT, directory.discover(address, responder)).await.ok().flatten();
            if name.is_none() && expects_reply {
                time::sleep(REPLY_TIMEOUT).await;
            }
            name
        };
        match &mut self.pending {
            Some(pending) => pending.name = name.boxed(),
            None => {
                self.pending =
                    Some(Box::new(Pending { name: name.boxed(), events: Vec::new(), bytes: [[0; 2]; 2], rtt: None }))
            }
        }
    }

    /// Counts what has waited, and all that follows, under `name` or else the address.
    fn label(&mut self, name: Option<MemberLabel>) {
        self.nameless = name.is_none();
        let label = name.unwrap_or_else(|| MemberLabel::Address(self.address.to_string()));
        let series = self.series.get_or_insert_with(|| {
            ConnectionSeries::open(&self.proxy.telemetry, &label, self.protocol, self.handshake)
        });
        series.relabel(&label);
        let Some(pending) = self.pending.take() else { return };
        for from in [Side::App, Side::Member] {
            for path in [Path::Copy, Path::Splice] {
                series.moved(from, path, pending.bytes[from as usize][path as usize]);
            }
        }
        pending.rtt.inspect(|rtt| series.set_rtt(*rtt));
        pending.events.into_iter().for_each(|event| self.count(event));
    }

    fn count(&mut self, event: Event) {
        match (&mut self.pending, &mut self.series, event) {
            (Some(pending), _, event) => {
                pending.events.push(event);
                if pending.events.len() >= MAX_WAITING {
                    self.label(None);
                }
            }
            (None, Some(series), Event::StreamOpened(route)) => series.stream_opened(route),
            (None, Some(series), Event::Finished(call)) => {
                series.finished(&call);
                if call.duration > self.proxy.settings.slow_request && !call.route.long_lived {
                    self.proxy.telemetry.slow_call(series.member(), &call);
                }
            }
            _ => {}
        }
    }
}

impl Watcher for Meter {
    fn event(&mut self, event: Event) {
        let (proxy, address) = (&self.proxy, self.address);
        match event {
            _ if !self.counts_calls => {}
            Event::StreamOpened(_) | Event::Finished(_) => self.count(event),
            Event::Identified(responder) => {
                self.responder = Some(responder);
                match proxy.directory.answered(address, responder) {
                    Some(name) => self.label(Some(name)),
                    None => self.look_up(),
                }
            }
            Event::MemberList(list) => {
                self.rewriting = Some(proxy.directory.clone().client_urls(list, address).boxed())
            }
            Event::ListUnchanged(problem) => proxy.telemetry.finding(Finding::MemberListUnchanged, problem.0),
            Event::Unparsed(problem) => proxy.telemetry.finding(Finding::UnparsedTraffic, problem.0),
            Event::Hint(Hint::GatewayCommonName) => proxy.telemetry.finding(Finding::GatewayCommonName, ""),
            Event::Hint(Hint::V2Disabled) => proxy.telemetry.finding(Finding::V2Disabled, ""),
            Event::Hint(Hint::V2KeyNotFound(key)) => proxy.v2_check.consider(proxy, address, key),
        }
    }

    fn moved(&mut self, from: Side, path: Path, count: usize) {
        match (&mut self.pending, &self.series) {
            (Some(pending), _) => pending.bytes[from as usize][path as usize] += count as u64,
            (None, Some(series)) => series.moved(from, path, count as u64),
            (None, None) => {}
        }
    }

    fn rtt(&mut self, rtt: Duration) {
        // This comes once a second at most, which is often enough to look for a missing name.
        if self.nameless
            && let Some(name) = self.proxy.directory.name_later(self.address, self.responder)
        {
            self.label(Some(name));
        }
        match (&mut self.pending, &self.series) {
            (Some(pending), _) => pending.rtt = Some(rtt),
            (None, Some(series)) => series.set_rtt(rtt),
            (None, None) => {}
        }
    }

    fn poll_urls(&mut self, cx: &mut Context<'_>) -> Poll<ClientUrls> {
        if let Some(Poll::Ready(name)) = self.pending.as_mut().map(|pending| pending.name.poll_unpin(cx)) {
            self.label(name);
        }
        let urls = self.rewriting.as_mut().map_or(Poll::Pending, |rewriting| rewriting.poll_unpin(cx));
        self.rewriting.take_if(|_| urls.is_ready());
        urls
    }
}
