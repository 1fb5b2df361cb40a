//! One socket, plain or with TLS, and its read, write and splice operations.

use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::SockRef;
use tokio::io::{AsyncRead, Interest, ReadBuf};
use tokio::net::TcpStream;

use super::backlog::Backlog;
use super::liveness::{Patience, probe_when_silent};
use super::splice_trial;
use crate::net::sys::tcp_info;
use crate::net::{ReceiveBuffer, room_to_send};
use crate::tls::{Fault, Handover, KernelTls, KeyState, Session, UserTls, attach_kernel_tls};

/// Room for a reply's headers and a full frame of the default size.
const MAX_HELD: usize = 20 * 1024;
/// The smallest read, even when the receiving socket has no room.
const MIN_READ: usize = 4096;
const FULL_RECORD: usize = 16 * 1024;

pub struct Link {
    socket: TcpStream,
    layer: Layer,
    receive_buffer: ReceiveBuffer,
    backlog: Backlog,
    /// Plaintext that goes out with the next write.
    held: Vec<u8>,
    closing: bool,
    /// Whether its keys are to go to the kernel once it carries bulk.
    awaits_handover: bool,
    pub(super) patience: Patience,
}

/// How the plaintext is encrypted, if at all.
enum Layer {
    Plain {
        splices: bool,
    },
    UserTls(Box<UserTls>),
    KernelTls(Box<KernelTls>),
    /// A handover has failed, and the keys are gone.
    Broken,
}

pub(super) enum Spliced {
    /// `may_go_on` is false if the source is known to be empty, or the pipe full.
    Moved { count: usize, may_go_on: bool },
    /// EAGAIN: the source is empty or the pipe is full. Flush the pipe to find out which.
    NeedsFlush,
    /// Use a normal read: a TLS control record or EOF is next, buffered bytes must go first, or no pipe is free.
    NeedsRead,
}

impl Link {
    pub fn plain(socket: TcpStream) -> Self {
        let (receive_buffer, backlog) = Default::default();
        Self {
            socket,
            layer: Layer::Plain { splices: true },
            receive_buffer,
            backlog,
            held: Vec::new(),
            closing: false,
            awaits_handover: false,
            patience: Patience::Long,
        }
    }

    pub(super) fn plain_without_splice(socket: TcpStream) -> Self {
        Self { layer: Layer::Plain { splices: false }, ..Self::plain(socket) }
    }

    /// Switches to TLS, with the keys of the handshake that has just finished on this socket.
    pub fn encrypt(&mut self, session: Session, handover: Handover) -> Result<(), Fault> {
        // With TLS 1.2, rustls and the kernel make AES-GCM's explicit nonces in different ways, so the kernel
        // could repeat one that the handshake used. That would break the cipher.
        let handover = if session.is_tls13() { handover } else { Handover::Never };
        self.awaits_handover = handover == Handover::AfterBulk;
        self.layer = match handover == Handover::AtOnce && attach_kernel_tls(&self.socket).is_ok() {
            true => Layer::KernelTls(KernelTls::install(&self.socket, session)?.into()),
            false => Layer::UserTls(UserTls::new(session).into()),
        };
        Ok(())
    }

    pub(super) fn awaits_handover(&self) -> bool {
        self.awaits_handover
    }

    /// Gives the keys to the kernel if splice has proved cheaper, unless a record is part read or part sent. Then it
    /// returns the size of the read that would end at a record boundary, if that is known.
    #[cold]
    pub(super) fn try_handover(&mut self) -> Result<Option<usize>, Fault> {
        let Layer::UserTls(tls) = &self.layer else { return Ok(None) };
        let Some(chooses_splice) = splice_trial::chooses_splice() else { return Ok(None) };
        self.awaits_handover &= chooses_splice;
        if !self.awaits_handover {
            return Ok(None);
        }
        // The backlog is encrypted already.
        if !tls.is_at_rest() || !self.backlog.is_empty() || self.closing {
            return Ok(tls.rest_of_record());
        }
        self.awaits_handover = false;
        if attach_kernel_tls(&self.socket).is_ok()
            && let Layer::UserTls(tls) = std::mem::replace(&mut self.layer, Layer::Broken)
        {
            self.layer = Layer::KernelTls(KernelTls::install(&self.socket, tls.into_session())?.into());
        }
        Ok(None)
    }

    /// Has the link fail within 10 s once the peer's host is silent.
    pub fn be_impatient(&mut self) {
        self.patience = Patience::Short;
        _ = probe_when_silent(&self.socket, self.patience);
    }

    pub fn socket(&self) -> &TcpStream {
        &self.socket
    }

    /// For a handshake.
    pub fn socket_mut(&mut self) -> &mut TcpStream {
        &mut self.socket
    }

    /// Writes and flushes a short message from the sidecar itself, such as a GOAWAY.
    pub async fn write(&mut self, bytes: &[u8]) -> Result<(), Fault> {
        self.send(bytes, &mut Vec::new())?;
        self.flush().await
    }

    pub async fn flush(&mut self) -> Result<(), Fault> {
        std::future::poll_fn(|cx| self.poll_flush(cx)).await
    }

    /// Closes the sending side, and discards what the peer still sends for up to `linger`. Closing a socket that has
    /// unread bytes resets it, which could destroy the last reply.
    pub async fn close(&mut self, linger: Duration) {
        if std::future::poll_fn(|cx| self.poll_close(cx)).await.is_ok() {
            _ = tokio::time::timeout(linger, tokio::io::copy(&mut self.socket, &mut tokio::io::sink())).await;
        }
    }

    pub fn is_encrypted(&self) -> bool {
        !matches!(self.layer, Layer::Plain { .. })
    }

    /// Whether TLS has records of its own to send.
    pub(super) fn has_control(&self) -> bool {
        match &self.layer {
            Layer::Plain { .. } | Layer::Broken => false,
            Layer::UserTls(tls) => !tls.records.control.is_empty(),
            Layer::KernelTls(tls) => tls.has_control(),
        }
    }

    pub(super) fn can_splice(&self) -> bool {
        match &self.layer {
            Layer::Plain { splices } => *splices,
            Layer::UserTls(_) | Layer::Broken => false,
            Layer::KernelTls(tls) => !tls.peer_closed,
        }
    }

    /// How close the sending key is to its usage limit. A key that can be updated is always fresh.
    pub(super) fn key_state(&self) -> KeyState {
        match &self.layer {
            Layer::Plain { .. } | Layer::Broken => KeyState::Fresh,
            Layer::UserTls(tls) => tls.key_state(),
            Layer::KernelTls(tls) => tls.key_state(),
        }
    }

    /// How much may be read now for `sink`.
    pub(super) fn read_limit(&self, cx: &mut Context<'_>, sink: &Self) -> usize {
        match Backlog::is_over_limit() {
            false => usize::MAX,
            // `room` costs a system call, so skip it while there is nothing to read.
            true if self.socket.poll_read_ready(cx).is_pending() => MIN_READ,
            true => sink.room().max(MIN_READ),
        }
    }

    /// The free space in the send buffer, less the bytes that wait in the pipe.
    fn room(&self) -> usize {
        room_to_send(&self.socket).saturating_sub(self.backlog.piped().unwrap_or(0))
    }

    /// Whether closing would discard nothing.
    pub(super) fn has_sent_all(&self) -> bool {
        self.backlog.is_empty() && self.held.is_empty() && tcp_info(&self.socket).is_ok_and(|info| info.unsent == 0)
    }

    /// Whether the pipe holds bytes, and more may join them.
    pub(super) fn is_gathering(&self) -> bool {
        self.backlog.piped().is_some_and(|piped| piped > 0) && (!Backlog::is_over_limit() || self.room() > 0)
    }

    /// The next plaintext, from reads of up to `limit` bytes. It is empty at the end of the stream.
    pub(super) fn poll_read<'b>(
        &mut self,
        cx: &mut Context<'_>,
        wire: &'b mut [u8],
        limit: usize,
    ) -> Poll<Result<&'b [u8], Fault>> {
        let limit = limit.min(wire.len());
        let socket = &mut self.socket;
        let length = match &mut self.layer {
            Layer::Plain { .. } => ready!(poll_receive(socket, cx, &mut wire[..limit]))?,
            Layer::Broken => return Poll::Ready(Err(broken())),
            Layer::KernelTls(tls) => loop {
                if tls.peer_closed {
                    break 0;
                }
                // Here a short read does not mean that the socket is empty, so go on until EAGAIN.
                let read = || Ok(nix::unistd::read(&*socket, &mut wire[..limit])?);
                match ready!(poll_io(socket, cx, Interest::READABLE, read)) {
                    Err(error) if error.raw_os_error() == Some(libc::EIO) => tls.receive_control(socket)?,
                    read => break read?,
                }
            },
            Layer::UserTls(tls) => {
                let mut opened = 0;
                while opened == 0 && !tls.records.peer_closed {
                    tls.records.failure.take().map_or(Ok(()), Err)?;
                    ready!(socket.poll_read_ready(cx))?;
                    let start = tls.prefill(wire);
                    // A small limit means that memory is short, so no further record is begun.
                    let wanted = match tls.rest_of_record() {
                        Some(rest) if limit <= FULL_RECORD => rest,
                        _ => limit,
                    };
                    let end = wire.len().min(start + wanted);
                    match ready!(poll_receive(socket, cx, &mut wire[start..end]))? {
                        0 if tls.is_inside_record() => {
                            return Poll::Ready(Err(Fault::Io(io::ErrorKind::UnexpectedEof.into())));
                        }
                        // Like Go's TLS, treat a FIN between records as a clean end.
                        0 => break,
                        length => opened = tls.open(&mut wire[..start + length]),
                    }
                }
                opened
            }
        };
        self.receive_buffer.note_read(socket, length, Backlog::is_over_limit());
        Poll::Ready(Ok(&wire[..length]))
    }

    /// Keeps `data` until the next [`Self::send`] or [`Self::release`], if there is room.
    pub(super) fn hold(&mut self, data: &[u8]) -> bool {
        let fits = self.held.len() + data.len() <= MAX_HELD;
        if fits {
            self.held.extend_from_slice(data);
        }
        fits
    }

    /// Sends what is held, and frees its buffer.
    pub(super) fn release(&mut self) -> Result<(), Fault> {
        let held = std::mem::take(&mut self.held);
        if held.is_empty() { Ok(()) } else { self.send(&held, &mut Vec::new()) }
    }

    /// Puts a few bytes into the pipe, among spliced ones. False if they must be sent instead.
    pub(super) fn gather(&mut self, data: &[u8]) -> bool {
        let may_pipe = self.held.is_empty() && data.len() <= libc::PIPE_BUF;
        may_pipe && self.backlog.fill_pipe(|pipe| pipe.write(data)).is_some_and(|written| written.is_ok())
    }

    /// Sends `data`, and keeps what the socket does not take for the next flush.
    pub(super) fn send(&mut self, data: &[u8], sealed: &mut Vec<u8>) -> Result<(), Fault> {
        if matches!(self.layer, Layer::Broken) {
            return Err(broken());
        }
        let mut wire = data;
        if let Layer::UserTls(tls) = &mut self.layer {
            // Seal the held bytes and `data` together, since one record is cheaper for the peer than two.
            let length = if self.held.is_empty() {
                tls.seal(data, sealed)?
            } else {
                self.held.extend_from_slice(data);
                tls.seal(&self.held, sealed)?
            };
            self.held.clear();
            self.backlog.push(&std::mem::take(&mut tls.records.control));
            wire = &sealed[..length];
        }
        let may_write = self.backlog.is_empty();
        let (socket, held) = (SockRef::from(&self.socket), self.held.as_slice());
        let write = || match held {
            [] => socket.send_with_flags(wire, libc::MSG_NOSIGNAL),
            _ => socket.send_vectored_with_flags(&[held, wire].map(IoSlice::new), libc::MSG_NOSIGNAL),
        };
        let written = match may_write.then(|| self.socket.try_io(Interest::WRITABLE, write)) {
            Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => 0,
            written => written.unwrap_or(Ok(0))?,
        };
        unwritten(held, wire, written).into_iter().for_each(|rest| self.backlog.push(rest));
        self.held.clear();
        self.count_write(written);
        Ok(())
    }

    /// Adds up to `limit` bytes to `sink`'s pipe, which its next flush sends.
    pub(super) fn poll_splice(
        &mut self,
        cx: &mut Context<'_>,
        sink: &mut Self,
        limit: usize,
    ) -> Poll<Result<Spliced, Fault>> {
        let Some(piped) = sink.backlog.piped().filter(|_| sink.held.is_empty()) else {
            return Poll::Ready(Ok(Spliced::NeedsRead));
        };
        let socket = &self.socket;
        ready!(socket.poll_read_ready(cx))?;
        let filled = sink.backlog.fill_pipe(|pipe| match piped {
            0 => poll_io(socket, cx, Interest::READABLE, || pipe.fill(socket, limit)),
            _ => Poll::Ready(pipe.fill(socket, limit)),
        });
        Poll::Ready(Ok(match ready!(filled.unwrap_or(Poll::Ready(Ok(0)))) {
            Ok(0) => Spliced::NeedsRead,
            Ok(count) => {
                self.receive_buffer.note_read(socket, count, Backlog::is_over_limit());
                // The kernel's TLS splices one record at a time.
                Spliced::Moved { count, may_go_on: count == limit || self.is_encrypted() }
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Spliced::NeedsFlush,
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Spliced::NeedsRead,
            Err(error) => return Poll::Ready(Err(error.into())),
        }))
    }

    pub(super) fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        loop {
            let Self { socket, backlog, layer, .. } = self;
            match layer {
                _ if !backlog.is_empty() => {
                    let written = ready!(poll_io(socket, cx, Interest::WRITABLE, || backlog.write_to(socket)))?;
                    self.count_write(written);
                }
                Layer::UserTls(tls) if !tls.records.control.is_empty() => {
                    backlog.push(&std::mem::take(&mut tls.records.control));
                }
                Layer::KernelTls(tls) if tls.has_control() => {
                    ready!(poll_io(socket, cx, Interest::WRITABLE, || tls.send_control(socket)))??;
                }
                _ => return Poll::Ready(Ok(())),
            }
        }
    }

    /// Waits until the socket counts as writable, which is when at least half of its room for unsent bytes is free.
    pub(super) fn poll_room(&self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        let check = || match poll(&mut [PollFd::new(self.socket.as_fd(), PollFlags::POLLOUT)], PollTimeout::ZERO)? {
            0 => Err(io::ErrorKind::WouldBlock.into()),
            _ => Ok(()),
        };
        poll_io(&self.socket, cx, Interest::WRITABLE, check).map_err(Fault::Io)
    }

    /// Tells the peer that nothing more will be sent.
    pub(super) fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        if !std::mem::replace(&mut self.closing, true) {
            self.release()?;
            match &mut self.layer {
                Layer::Plain { .. } | Layer::Broken => {}
                Layer::UserTls(tls) => {
                    let alert = tls.close_notify()?;
                    tls.records.control.extend(alert);
                    if self.backlog.is_empty() {
                        let sent = send_ahead_of_fin(&self.socket, &tls.records.control)?;
                        tls.records.control.drain(..sent);
                    }
                }
                Layer::KernelTls(tls) => tls.close_notify(),
            }
        }
        ready!(self.poll_flush(cx))?;
        match &mut self.layer {
            // Send no FIN: it could overtake records that the kernel has queued, and close_notify is enough.
            Layer::KernelTls(_) => {}
            Layer::Plain { .. } | Layer::UserTls(_) | Layer::Broken => {
                SockRef::from(&self.socket).shutdown(Shutdown::Write)?
            }
        }
        Poll::Ready(Ok(()))
    }

    fn count_write(&mut self, length: usize) {
        if let Layer::KernelTls(tls) = &mut self.layer {
            tls.count_write(length);
        }
    }
}

fn broken() -> Fault {
    Fault::Io(io::ErrorKind::ConnectionAborted.into())
}

/// Sends what the socket takes now, in one packet with the FIN that is to follow.
fn send_ahead_of_fin(socket: &TcpStream, bytes: &[u8]) -> io::Result<usize> {
    match SockRef::from(socket).send_with_flags(bytes, libc::MSG_MORE | libc::MSG_NOSIGNAL) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
        sent => sent,
    }
}

/// What a write of `first` and then `second` has left over.
fn unwritten<'a>(first: &'a [u8], second: &'a [u8], written: usize) -> [&'a [u8]; 2] {
    [&first[written.min(first.len())..], &second[written.saturating_sub(first.len())..]]
}

/// tokio takes a short read to mean that the socket is empty, which saves the read that says EAGAIN.
fn poll_receive(socket: &mut TcpStream, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
    let mut buffer = ReadBuf::new(buffer);
    Pin::new(socket).poll_read(cx, &mut buffer).map_ok(|()| buffer.filled().len())
}

fn poll_io<T>(
    socket: &TcpStream,
    cx: &mut Context<'_>,
    interest: Interest,
    mut operation: impl FnMut() -> io::Result<T>,
) -> Poll<io::Result<T>> {
    loop {
        ready!(if interest.is_readable() { socket.poll_read_ready(cx) } else { socket.poll_write_ready(cx) })?;
        match socket.try_io(interest, &mut operation) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            result => return Poll::Ready(result),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_write_of_two_parts_may_stop_at_any_byte() {
        for written in 0..=8 {
            assert_eq!(super::unwritten(b"held", b"next", written).concat(), &b"heldnext"[written..]);
        }
    }
}
