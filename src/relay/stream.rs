//! A link as an ordinary stream, for the HTTP libraries. It enforces the dead-path rule and the key's usage limit.

use std::borrow::BorrowMut;
use std::io;
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::Link;
use super::liveness::{Liveness, PathState};
use super::scratch::{READ_SIZE, SCRATCH};
use crate::net::reset_on_close;
use crate::protocol::Side;
use crate::tls::{Fault, KeyState};

const READ_AHEAD: usize = 4096;
/// Once this much has been written to an app, a flush also waits for room in its socket. The next reply then fits in
/// there, and is not left here if the app has stopped reading.
const ROOM_CHECK: usize = 16 * 1024;

pub struct LinkStream<L: BorrowMut<Link> = Link> {
    link: L,
    peer: Side,
    unread: Bytes,
    /// The most that one read takes from the link, unless there is a quota.
    read_size: usize,
    /// Bytes written since the last check for room.
    unchecked: usize,
    liveness: Liveness,
    status: Arc<LinkStatus>,
}

/// The state of a stream that a library has taken over. The libraries reduce its errors to text.
#[derive(Default)]
pub struct LinkStatus {
    has_data: AtomicBool,
    is_writing: AtomicBool,
    key_is_near_limit: AtomicBool,
    resets_on_close: AtomicBool,
    quota: Mutex<Quota>,
    traffic: Mutex<Traffic>,
    /// Set when the stream ends: to `None` for a clean end.
    end: OnceLock<Option<Fault>>,
}

/// Lets a stream's owner limit how much a library reads from it.
#[derive(Default)]
struct Quota {
    /// `None` for no limit.
    left: Option<usize>,
    /// A read has found none left. It has registered no waker.
    is_wanted: bool,
}

/// Plaintext byte counts, and the newest round-trip time.
#[derive(Default)]
pub struct Traffic {
    pub read: usize,
    pub written: usize,
    pub rtt: Option<Duration>,
}

impl LinkStream {
    /// To a member. A failed write shows only in later reads, so that the member's alert can still be read.
    pub fn new(link: Link) -> (Self, Arc<LinkStatus>) {
        Self::to(Side::Member, link)
    }
}

impl<L: BorrowMut<Link>> LinkStream<L> {
    pub fn to(peer: Side, link: L) -> (Self, Arc<LinkStatus>) {
        let status = Arc::<LinkStatus>::default();
        (
            Self {
                link,
                peer,
                unread: Bytes::new(),
                read_size: READ_SIZE,
                unchecked: 0,
                liveness: Liveness::default(),
                status: status.clone(),
            },
            status,
        )
    }

    pub fn set_read_size(&mut self, bytes: usize) {
        self.read_size = bytes;
    }

    /// Reads ahead a little, so that the stream's end shows in its status while nobody else reads.
    pub fn poll_ahead(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.unread.is_empty() || self.status.has_ended() {
            return Poll::Pending;
        }
        self.poll_link(cx, &mut ReadBuf::new(&mut []), READ_AHEAD)
    }

    /// The bytes that have been read from the link, and not from this stream.
    pub fn take_unread(&mut self) -> Bytes {
        std::mem::take(&mut self.unread)
    }

    pub fn link(&self) -> &Link {
        self.link.borrow()
    }

    fn poll_link(&mut self, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>, limit: usize) -> Poll<io::Result<()>> {
        let link: &mut Link = self.link.borrow_mut();
        let read = ready!(SCRATCH.with_borrow_mut(|scratch| {
            link.poll_read(cx, &mut scratch.wire, limit).map_ok(|data| {
                let (now, later) = data.split_at(data.len().min(buffer.remaining()));
                buffer.put_slice(now);
                self.unread = Bytes::copy_from_slice(later);
                data.len()
            })
        }));
        match read {
            Ok(0) => _ = self.status.end.set(None),
            Ok(length) => {
                self.status.has_data.store(true, Relaxed);
                self.status.quota.lock().left.iter_mut().for_each(|left| *left = left.saturating_sub(length));
                let mut traffic = self.status.traffic.lock();
                traffic.read += length;
                if self.peer == Side::Member {
                    traffic.rtt = self.liveness.sample_rtt(link.socket(), Instant::now()).or(traffic.rtt);
                }
            }
            Err(fault) => return Poll::Ready(Err(self.fail(fault))),
        }
        Poll::Ready(Ok(()))
    }

    fn check_liveness(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        while self.liveness.ticker.poll_tick(cx) {
            match Liveness::path_state(self.link().socket(), self.link().patience) {
                PathState::Alive => {}
                PathState::InDoubt => self.liveness.ticker.start(),
                PathState::Dead => {
                    self.status.reset_on_close();
                    return Err(self.fail(Fault::Io(io::ErrorKind::TimedOut.into())));
                }
            }
        }
        Ok(())
    }

    fn after_write(&self, written: Result<(), Fault>) -> io::Result<()> {
        match written {
            Err(fault) if self.peer == Side::App => Err(self.fail(fault)),
            _ => Ok(()),
        }
    }

    fn fail(&self, fault: Fault) -> io::Error {
        let error = io::Error::other(fault.to_string());
        _ = self.status.end.set(Some(fault));
        error
    }
}

impl LinkStatus {
    pub fn fault(&self) -> Option<&Fault> {
        self.end.get()?.as_ref()
    }

    pub fn has_ended(&self) -> bool {
        self.end.get().is_some()
    }

    pub fn ended_without_data(&self) -> bool {
        self.has_ended() && !self.has_data.load(Relaxed)
    }

    /// Whether some written bytes have not reached the socket yet.
    pub fn is_writing(&self) -> bool {
        self.is_writing.load(Relaxed)
    }

    pub fn key_is_near_limit(&self) -> bool {
        self.key_is_near_limit.load(Relaxed)
    }

    /// Sets how many more bytes may be read. True if the reader has been waiting for that, and must now be woken.
    pub fn set_quota(&self, bytes: usize) -> bool {
        let quota = &mut *self.quota.lock();
        quota.left = Some(bytes);
        bytes > 0 && std::mem::take(&mut quota.is_wanted)
    }

    pub fn wants_quota(&self) -> bool {
        self.quota.lock().is_wanted
    }

    /// The traffic since the last call.
    pub fn take_traffic(&self) -> Traffic {
        std::mem::take(&mut self.traffic.lock())
    }

    /// Makes dropping the stream discard the bytes that the kernel has not sent yet.
    pub fn reset_on_close(&self) {
        self.resets_on_close.store(true, Relaxed);
    }
}

impl<L: BorrowMut<Link> + Unpin> AsyncRead for LinkStream<L> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        this.check_liveness(cx)?;
        if !this.unread.is_empty() {
            let length = this.unread.len().min(buffer.remaining());
            buffer.put_slice(&this.unread[..length]);
            this.unread.advance(length);
            if this.unread.is_empty() {
                this.unread = Bytes::new();
            }
            return Poll::Ready(Ok(()));
        }
        let limit = {
            let quota = &mut *this.status.quota.lock();
            quota.is_wanted = quota.left == Some(0);
            quota.left.unwrap_or(this.read_size)
        };
        if limit == 0 { Poll::Pending } else { this.poll_link(cx, buffer, limit) }
    }
}

impl<L: BorrowMut<Link> + Unpin> AsyncWrite for LinkStream<L> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        if self.link.borrow().key_state() == KeyState::Exhausted {
            return Poll::Ready(Err(self.fail(Fault::KeyUsageLimit)));
        }
        if self.peer == Side::Member {
            self.liveness.ticker.start();
            self.check_liveness(cx)?;
        }
        self.status.is_writing.store(true, Relaxed);
        let (data, link): (_, &mut Link) = (&data[..data.len().min(READ_SIZE)], self.link.borrow_mut());
        let written = ready!(link.poll_flush(cx))
            .and_then(|()| SCRATCH.with_borrow_mut(|scratch| link.send(data, &mut scratch.output.sealed)));
        let is_near_limit = link.key_state() != KeyState::Fresh;
        self.status.key_is_near_limit.store(is_near_limit, Relaxed);
        self.status.traffic.lock().written += data.len();
        self.unchecked += data.len();
        Poll::Ready(self.after_write(written).map(|()| data.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut flushed = ready!(self.link.borrow_mut().poll_flush(cx));
        if self.peer == Side::App && self.unchecked >= ROOM_CHECK && flushed.is_ok() {
            flushed = ready!(self.link().poll_room(cx));
            self.unchecked = 0;
        }
        self.status.is_writing.store(false, Relaxed);
        Poll::Ready(self.after_write(flushed))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.link.borrow_mut().poll_close(cx).map(|_| Ok(()))
    }
}

impl<L: BorrowMut<Link>> Drop for LinkStream<L> {
    fn drop(&mut self) {
        // After a GOAWAY, h2 drops the stream without reading to its end.
        if self.peer == Side::Member {
            _ = self.status.end.set(None);
        }
        if self.status.resets_on_close.load(Relaxed) {
            reset_on_close(self.link.borrow().socket());
        }
    }
}
