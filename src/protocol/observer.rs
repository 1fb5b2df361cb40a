//! Follows one connection in both directions.

use std::task::{Context, Poll};
use std::time::Instant;

use super::gate::{Scheduler, Update};
use super::own_tls::OwnTls;
use super::{Flow, Http1, Http2, ListId, Malformed, Protocol, Report, Side, Tape};
use crate::etcd::ClientUrls;

pub enum Observer {
    Blind,
    Tls(Box<OwnTls>),
    Http1(Box<Http1>),
    Http2(Box<Http2>),
}

impl Observer {
    pub fn new(protocol: Protocol, rewrite: bool) -> Self {
        match protocol {
            Protocol::Http2 => Self::Http2(Box::new(Http2::new(rewrite))),
            Protocol::Http1 => Self::Http1(Box::new(Http1::new(rewrite, None))),
            Protocol::Tls => Self::Tls(Box::default()),
            Protocol::Other => Self::Blind,
        }
    }

    /// Moves `tape` forward, to its end unless the answer is other than [`Flow::Open`].
    pub fn feed(&mut self, from: Side, tape: &mut Tape<'_>, report: &mut Report) -> Result<Flow, Malformed> {
        match self {
            Self::Blind => Ok(tape.pass_rest()),
            Self::Tls(observer) => Ok(observer.feed(from, tape, report)),
            Self::Http1(observer) => observer.feed(from, tape, report),
            Self::Http2(observer) => observer.feed(from, tape, report),
        }
    }

    /// Whether feeding an empty tape would produce output.
    pub fn has_output(&self, from: Side) -> bool {
        match self {
            Self::Blind | Self::Tls(_) => false,
            Self::Http1(observer) => observer.has_output(from),
            Self::Http2(observer) => observer.has_output(from),
        }
    }

    /// Whether the last feed's output may wait for the next: the app can do nothing with it yet, and
    /// the member needs nothing from the app to send the rest.
    pub fn can_wait(&self) -> bool {
        matches!(self, Self::Http2(observer) if observer.can_wait())
    }

    /// Whether the only open calls are streams, which apps reopen. `None` if calls cannot be observed.
    pub fn is_between_calls(&self) -> Option<bool> {
        match self {
            Self::Blind | Self::Tls(_) => None,
            Self::Http1(observer) => observer.is_between_calls(),
            Self::Http2(observer) => observer.is_between_calls(),
        }
    }

    /// Since when the oldest call has waited for a reply that a healthy member gives at once.
    pub fn waiting_since(&self) -> Option<Instant> {
        match self {
            Self::Blind | Self::Tls(_) => None,
            Self::Http1(observer) => observer.waiting_since(),
            Self::Http2(observer) => observer.waiting_since(),
        }
    }

    /// How many of the next bytes need not be seen.
    pub fn opaque(&self, from: Side) -> usize {
        match self {
            Self::Blind => usize::MAX,
            Self::Tls(observer) => observer.opaque(),
            Self::Http1(observer) => observer.opaque(from),
            Self::Http2(observer) => observer.opaque(from),
        }
    }

    /// Notes that `count` opaque bytes went by. Feed an empty tape next: they may have ended a call.
    pub fn skip(&mut self, from: Side, count: usize) {
        match self {
            Self::Blind | Self::Tls(_) => {}
            Self::Http1(observer) => observer.skip(from, count),
            Self::Http2(observer) => observer.skip(from, count),
        }
    }

    /// Answers [`super::Notice::MemberList`].
    pub fn rewrite(&mut self, list: ListId, urls: &ClientUrls) {
        match self {
            Self::Blind | Self::Tls(_) => {}
            Self::Http1(observer) => observer.rewrite(urls),
            Self::Http2(observer) => observer.rewrite(list, urls),
        }
    }

    /// See [`Http2::set_gate`].
    pub fn set_gate(&mut self, scheduler: Option<Box<dyn Scheduler>>) {
        if let Self::Http2(observer) = self {
            observer.set_gate(scheduler);
        }
    }

    /// Waits for news for the gate, which must then be given to [`Self::apply`].
    pub fn poll_update(&mut self, cx: &mut Context<'_>) -> Poll<Update> {
        match self {
            Self::Blind | Self::Tls(_) | Self::Http1(_) => Poll::Pending,
            Self::Http2(observer) => observer.poll_update(cx),
        }
    }

    pub fn apply(&mut self, update: Update, report: &mut Report) -> Result<(), Malformed> {
        match self {
            Self::Blind | Self::Tls(_) | Self::Http1(_) => Ok(()),
            Self::Http2(observer) => observer.apply(update, report),
        }
    }

    /// Call it about a second after the app's last bytes, and again for as long as it returns true.
    pub fn tick(&mut self, report: &mut Report) -> Result<bool, Malformed> {
        match self {
            Self::Blind | Self::Tls(_) => Ok(false),
            Self::Http1(observer) => Ok(observer.announce_old_calls(report)),
            Self::Http2(observer) => observer.tick(report),
        }
    }

    /// Ends the calls that are still open, because `gone` has left.
    pub fn abandon(&mut self, gone: Side, report: &mut Report) {
        match self {
            Self::Blind | Self::Tls(_) => {}
            Self::Http1(observer) => observer.abandon(gone, report),
            Self::Http2(observer) => observer.abandon(gone, report),
        }
    }
}
