//! A link as an ordinary stream, for the HTTP libraries.

use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::Link;
use super::scratch::{READ_SIZE, SCRATCH};
use crate::tls::{Fault, KeyState};

/// A failed write shows only in the reads that follow, since the peer's alert may still be among them.
pub struct LinkStream {
    link: Link,
    unread: Bytes,
    status: Arc<LinkStatus>,
}

/// What the reads found, of which the libraries keep only a text.
#[derive(Default)]
pub struct LinkStatus {
    has_data: AtomicBool,
    /// `None` for a clean end.
    end: OnceLock<Option<Fault>>,
}

impl LinkStream {
    pub fn new(link: Link) -> (Self, Arc<LinkStatus>) {
        let status = Arc::<LinkStatus>::default();
        (Self { link, unread: Bytes::new(), status: status.clone() }, status)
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
        self.has_ended() && !self.has_data.load(Ordering::Relaxed)
    }
}

impl AsyncRead for LinkStream {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Self { link, unread, status } = self.get_mut();
        if unread.is_empty() {
            let read = SCRATCH.with_borrow_mut(|scratch| {
                link.poll_read(cx, &mut scratch.wire, READ_SIZE).map_ok(Bytes::copy_from_slice)
            });
            match ready!(read) {
                Ok(data) if data.is_empty() => _ = status.end.set(None),
                Ok(data) => {
                    status.has_data.store(true, Ordering::Relaxed);
                    *unread = data;
                }
                Err(fault) => {
                    let error = io::Error::other(fault.to_string());
                    _ = status.end.set(Some(fault));
                    return Poll::Ready(Err(error));
                }
            }
        }
        let length = unread.len().min(buffer.remaining());
        buffer.put_slice(&unread[..length]);
        unread.advance(length);
        if unread.is_empty() {
            *unread = Bytes::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for LinkStream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        if self.link.key_state() == KeyState::Exhausted {
            _ = self.status.end.set(Some(Fault::KeyUsageLimit));
            return Poll::Ready(Err(io::Error::other(Fault::KeyUsageLimit.to_string())));
        }
        let data = &data[..data.len().min(READ_SIZE)];
        if ready!(self.link.poll_flush(cx)).is_ok() {
            _ = SCRATCH.with_borrow_mut(|scratch| self.link.send(data, &mut scratch.output.sealed));
        }
        Poll::Ready(Ok(data.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.link.poll_flush(cx).map(|_| Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.link.poll_close(cx).map(|_| Ok(()))
    }
}
