//! The app's link, as the HTTP servers see it.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::HTTP1_READ;
use crate::capture::app_socket;
use crate::protocol::{FrameFilter, LegReader, Malformed, PREFACE, ProxyLeg, Side, Sides, Takeover};
use crate::relay::{Link, LinkStatus, LinkStream};

/// Small pieces are joined into one write of up to this size. It is also the size of a filtered read.
const BATCH: usize = 32 * 1024;

/// What happened on the app's link before the gateway got it.
pub enum Opening {
    /// These bytes were read. With a leg, the app takes the sidecar for its HTTP proxy.
    Http1(Vec<u8>, Option<ProxyLeg>),
    Http2(Takeover),
}

pub struct AppStream<'a> {
    link: LinkStream<&'a mut Link>,
    /// Filtered already, and not yet given to the server.
    unread: Bytes,
    /// Reading pauses once, when this much of `unread` is left: right after the HTTP/2 preface. h2 opens its
    /// connection window only while a read is pending, and the app may already have used the member's larger one.
    pause_at: Option<usize>,
    is_http1: bool,
    pub status: Arc<LinkStatus>,
    filters: Sides<FrameFilter>,
    leg: Option<LegReader>,
    /// Set when the next proxy request is for another upstream. Reads then stay pending.
    pub is_diverted: Arc<AtomicBool>,
    /// Why a proxy request could not be read.
    pub malformed: Option<Malformed>,
}

impl<'a> AppStream<'a> {
    pub fn new(link: &'a mut Link, opening: Opening) -> (Self, Arc<LinkStatus>) {
        let (link, status) = LinkStream::to(Side::App, link);
        let (unread, filters, is_diverted) = Default::default();
        let is_http1 = matches!(opening, Opening::Http1(..));
        let mut stream = Self {
            link,
            unread,
            pause_at: None,
            is_http1,
            status: status.clone(),
            filters,
            leg: None,
            is_diverted,
            malformed: None,
        };
        match opening {
            Opening::Http1(bytes, leg) => {
                stream.link.set_read_size(HTTP1_READ);
                stream.leg = leg.map(LegReader::new);
                stream.filter(&bytes);
            }
            Opening::Http2(Takeover { replay, filters }) => {
                stream.filters = filters;
                stream.pause_at = Some(replay.len() - PREFACE.len());
                stream.unread = replay.into();
            }
        }
        (stream, status)
    }

    /// Stops looking for proxy requests, and returns the bytes that the server has not read.
    pub fn take_unread(&mut self) -> Vec<u8> {
        let held = self.leg.take().map(LegReader::into_held).unwrap_or_default();
        [&std::mem::take(&mut self.unread)[..], &held, &self.link.take_unread()].concat()
    }

    /// hyper does not read while it answers, since it is told that apps may half-close. An app that has closed its socket
    /// must be noticed all the same, so that its call is cancelled.
    fn check_for_close(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        if self.link.poll_ahead(cx)?.is_ready() {
            if self.status.has_ended() && app_socket::has_left(self.link.link().socket()) {
                return Err(io::ErrorKind::ConnectionReset.into());
            }
            // This read has used up the wake-up that hyper may be waiting for.
            cx.waker().wake_by_ref();
        }
        Ok(())
    }

    fn filter(&mut self, input: &[u8]) {
        let Some(leg) = &mut self.leg else {
            self.unread = self.filters.app.apply(input).into();
            return;
        };
        match leg.push(input) {
            Ok(requests) => self.unread = requests.into(),
            Err(problem) => self.malformed = Some(problem),
        }
        self.is_diverted.store(leg.is_diverted(), Ordering::Relaxed);
    }
}

impl AsyncRead for AppStream<'_> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.pause_at == Some(self.unread.len()) {
            self.pause_at = None;
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        while self.unread.is_empty() {
            self.unread = Bytes::new();
            match (&self.leg, self.malformed) {
                (_, Some(problem)) => return Poll::Ready(Err(io::Error::other(problem))),
                (Some(leg), _) if leg.is_diverted() => return Poll::Pending,
                (None, _) if self.filters.app.is_done() => {
                    return Pin::new(&mut self.link).poll_read(cx, buffer);
                }
                _ => {}
            }
            let mut space = vec![MaybeUninit::uninit(); BATCH];
            let mut input = ReadBuf::uninit(&mut space);
            ready!(Pin::new(&mut self.link).poll_read(cx, &mut input))?;
            if input.filled().is_empty() {
                break;
            }
            self.filter(input.filled());
        }
        let length = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread[..length]);
        self.unread.advance(length);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for AppStream<'_> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        if self.filters.member.is_done() {
            return Pin::new(&mut self.link).poll_write(cx, data);
        }
        // The filter must see each byte once. A link that has been flushed takes a whole batch.
        ready!(Pin::new(&mut self.link).poll_flush(cx))?;
        let data = &data[..data.len().min(BATCH)];
        let filtered = self.filters.member.apply(data);
        Pin::new(&mut self.link).poll_write(cx, &filtered).map_ok(|_| data.len())
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if let Some(first) = pieces.first().filter(|first| pieces.len() == 1 || first.len() >= BATCH) {
            return self.poll_write(cx, first);
        }
        let mut batch = Vec::with_capacity(BATCH.min(pieces.iter().map(|piece| piece.len()).sum()));
        for piece in pieces {
            batch.extend_from_slice(&piece[..piece.len().min(BATCH - batch.len())]);
        }
        self.poll_write(cx, &batch)
    }

    /// Otherwise hyper would copy each reply, however large, into a buffer of its own.
    fn is_write_vectored(&self) -> bool {
        true
    }

    /// hyper calls this whenever it is polled.
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.is_http1 {
            self.check_for_close(cx)?;
        }
        Pin::new(&mut self.link).poll_flush(cx)
    }

    /// Only flushes. The link's owner decides whether to close it, reset it, or go on with another upstream.
    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(cx)
    }
}
