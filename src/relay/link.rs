//! One socket, and the cheapest way that it has of reading and writing.

use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, Interest, ReadBuf};
use tokio::net::TcpStream;

use crate::net::Pipe;
use crate::tls::{Fault, KernelTls, Session, UserTls};

/// Room for a reply's headers and a full frame of the default size.
const MAX_HELD: usize = 20 * 1024;
/// In each direction.
const TRANSLATOR_BUFFER: usize = 64 * 1024;

pub struct Link {
    socket: TcpStream,
    layer: Layer,
    /// What the socket would not take yet, from `sent` on. Nothing more is read until it has.
    unsent: Vec<u8>,
    sent: usize,
    /// The same, for spliced bytes, which go first.
    pipe: Option<Pipe>,
    /// Plaintext that goes out with the next write.
    held: Vec<u8>,
    closing: bool,
}

/// What lies between the plaintext and the socket.
enum Layer {
    Plain,
    UserTls(Box<UserTls>),
    KernelTls(Box<KernelTls>),
    /// That has the connection, and the socket here only tells how it is doing.
    Translator(DuplexStream),
}

impl Link {
    pub fn plain(socket: TcpStream) -> Self {
        Self { socket, layer: Layer::Plain, unsent: Vec::new(), sent: 0, pipe: None, held: Vec::new(), closing: false }
    }

    /// A link that stands for this one, and the end at which a translator serves it.
    pub fn through_translator(&self) -> io::Result<(Self, DuplexStream)> {
        let socket = TcpStream::from_std(SockRef::from(&self.socket).try_clone()?.into())?;
        let (near, far) = tokio::io::duplex(TRANSLATOR_BUFFER);
        Ok((Self { layer: Layer::Translator(near), ..Self::plain(socket) }, far))
    }

    /// From here on, with the keys of a handshake that has just ended on the socket.
    pub fn encrypt(&mut self, session: Session, in_kernel: bool) -> Result<(), Fault> {
        self.layer = match in_kernel {
            true => Layer::KernelTls(KernelTls::install(&self.socket, session)?.into()),
            false => Layer::UserTls(UserTls::new(session).into()),
        };
        Ok(())
    }

    pub fn socket(&self) -> &TcpStream {
        &self.socket
    }

    /// For a handshake.
    pub fn socket_mut(&mut self) -> &mut TcpStream {
        &mut self.socket
    }

    /// Writes a few bytes of the sidecar's own.
    pub async fn write(&mut self, bytes: &[u8]) -> Result<(), Fault> {
        self.send(bytes, false, &mut Vec::new())?;
        self.flush().await
    }

    pub async fn flush(&mut self) -> Result<(), Fault> {
        std::future::poll_fn(|cx| self.poll_flush(cx)).await
    }

    pub fn is_encrypted(&self) -> bool {
        matches!(self.layer, Layer::UserTls(_) | Layer::KernelTls(_))
    }

    /// Whether TLS has records of its own to send.
    pub(super) fn has_control(&self) -> bool {
        match &self.layer {
            Layer::Plain | Layer::Translator(_) => false,
            Layer::UserTls(tls) => !tls.records.control.is_empty(),
            Layer::KernelTls(tls) => tls.has_control(),
        }
    }

    pub(super) fn can_splice(&self) -> bool {
        match &self.layer {
            Layer::Plain => true,
            Layer::UserTls(_) | Layer::Translator(_) => false,
            Layer::KernelTls(tls) => !tls.peer_closed,
        }
    }

    /// The next plaintext, which is empty at the end of the stream.
    pub(super) fn poll_read<'b>(&mut self, cx: &mut Context<'_>, wire: &'b mut [u8]) -> Poll<Result<&'b [u8], Fault>> {
        let socket = &mut self.socket;
        let length = match &mut self.layer {
            Layer::Plain => ready!(poll_receive(socket, cx, wire))?,
            Layer::Translator(stream) => ready!(poll_receive(stream, cx, wire))?,
            Layer::KernelTls(tls) => loop {
                if tls.peer_closed {
                    break 0;
                }
                // Here a short read does not mean that the socket is empty, so go on until EAGAIN.
                match ready!(poll_io(socket, cx, Interest::READABLE, || Ok(nix::unistd::read(&*socket, wire)?))) {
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
                    match ready!(poll_receive(socket, cx, &mut wire[start..]))? {
                        0 if tls.is_inside_record() => {
                            return Poll::Ready(Err(Fault::Io(io::ErrorKind::UnexpectedEof.into())));
                        }
                        // Go's clients, too, take a FIN between records for the end.
                        0 => break,
                        length => opened = tls.open(&mut wire[..start + length]),
                    }
                }
                opened
            }
        };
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
        if held.is_empty() { Ok(()) } else { self.send(&held, false, &mut Vec::new()) }
    }

    /// Sends `data`, and keeps what the socket does not take for the next flush.
    /// `more` says that bytes follow which may share its packet: the kernel waits up to 200 ms for them.
    pub(super) fn send(&mut self, data: &[u8], more: bool, sealed: &mut Vec<u8>) -> Result<(), Fault> {
        let mut wire = data;
        if let Layer::UserTls(tls) = &mut self.layer {
            // One record for both costs the peer less than two.
            let length = if self.held.is_empty() {
                tls.seal(data, sealed)?
            } else {
                self.held.extend_from_slice(data);
                tls.seal(&self.held, sealed)?
            };
            self.held.clear();
            self.unsent.append(&mut tls.records.control);
            wire = &sealed[..length];
        }
        if !self.is_flushed() || matches!(self.layer, Layer::Translator(_)) {
            self.unsent.append(&mut self.held);
            self.unsent.extend_from_slice(wire);
            return Ok(());
        }
        let flags = libc::MSG_NOSIGNAL | if more { libc::MSG_MORE } else { 0 };
        let (socket, held) = (SockRef::from(&self.socket), self.held.as_slice());
        let write = || match held {
            [] => socket.send_with_flags(wire, flags),
            _ => socket.send_vectored_with_flags(&[held, wire].map(IoSlice::new), flags),
        };
        let written = match self.socket.try_io(Interest::WRITABLE, write) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
            written => written?,
        };
        self.unsent = unwritten(held, wire, written);
        self.held.clear();
        self.count_write(written);
        Ok(())
    }

    /// Moves up to `limit` bytes to `sink`'s next flush. `None` means that a read is needed: for a TLS
    /// control record, the end, bytes that must go first, or want of a pipe.
    pub(super) fn poll_splice(
        &mut self,
        cx: &mut Context<'_>,
        sink: &mut Self,
        limit: usize,
    ) -> Poll<Result<Option<usize>, Fault>> {
        if !sink.held.is_empty() || !sink.is_flushed() {
            return Poll::Ready(Ok(None));
        }
        ready!(self.socket.poll_read_ready(cx))?;
        let Some(mut pipe) = Pipe::take() else { return Poll::Ready(Ok(None)) };
        let filled = poll_io(&self.socket, cx, Interest::READABLE, || pipe.fill(&self.socket, limit));
        if pipe.is_empty() {
            pipe.give_back();
        } else {
            sink.pipe = Some(pipe);
        }
        Poll::Ready(match ready!(filled) {
            Ok(count) => Ok((count > 0).then_some(count)),
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(None),
            Err(error) => Err(error.into()),
        })
    }

    pub(super) fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        loop {
            let socket = &self.socket;
            let written = if let Some(pipe) = &mut self.pipe {
                let written = ready!(poll_io(socket, cx, Interest::WRITABLE, || pipe.drain(socket)))?;
                if let Some(pipe) = self.pipe.take_if(|pipe| pipe.is_empty()) {
                    pipe.give_back();
                }
                written
            } else if !self.unsent.is_empty() {
                let rest = &self.unsent[self.sent..];
                let written = match &mut self.layer {
                    // If it has stopped reading, what it wrote last says why.
                    Layer::Translator(stream) => ready!(Pin::new(stream).poll_write(cx, rest)).unwrap_or(rest.len()),
                    _ => ready!(poll_io(socket, cx, Interest::WRITABLE, || {
                        SockRef::from(socket).send_with_flags(rest, libc::MSG_NOSIGNAL)
                    }))?,
                };
                self.sent += written;
                if self.sent == self.unsent.len() {
                    (self.unsent, self.sent) = (Vec::new(), 0);
                }
                written
            } else {
                match &mut self.layer {
                    Layer::UserTls(tls) if !tls.records.control.is_empty() => {
                        self.unsent = std::mem::take(&mut tls.records.control)
                    }
                    Layer::KernelTls(tls) if tls.has_control() => {
                        ready!(poll_io(socket, cx, Interest::WRITABLE, || tls.send_control(socket)))??;
                    }
                    _ => return Poll::Ready(Ok(())),
                }
                continue;
            };
            self.count_write(written);
        }
    }

    /// Tells the peer that nothing more will be sent.
    pub(super) fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        if !std::mem::replace(&mut self.closing, true) {
            self.release()?;
            match &mut self.layer {
                Layer::Plain | Layer::Translator(_) => {}
                Layer::UserTls(tls) => {
                    let alert = tls.close_notify()?;
                    tls.records.control.extend(alert);
                }
                Layer::KernelTls(tls) => tls.close_notify(),
            }
        }
        ready!(self.poll_flush(cx))?;
        match &mut self.layer {
            // A FIN could overtake records that the kernel has yet to push, and close_notify says it all.
            Layer::KernelTls(_) => {}
            Layer::Translator(stream) => ready!(Pin::new(stream).poll_shutdown(cx))?,
            Layer::Plain | Layer::UserTls(_) => SockRef::from(&self.socket).shutdown(Shutdown::Write)?,
        }
        Poll::Ready(Ok(()))
    }

    fn is_flushed(&self) -> bool {
        self.unsent.is_empty() && self.pipe.is_none()
    }

    fn count_write(&mut self, length: usize) {
        if let Layer::KernelTls(tls) = &mut self.layer {
            tls.count_write(length);
        }
    }
}

/// What a write of `first` and then `second` has left over.
fn unwritten(first: &[u8], second: &[u8], written: usize) -> Vec<u8> {
    match written.checked_sub(first.len()) {
        Some(of_second) => second[of_second..].to_vec(),
        None => [&first[written..], second].concat(),
    }
}

/// tokio takes a short read to mean that the socket is empty, which saves the read that says EAGAIN.
fn poll_receive(
    socket: &mut (impl AsyncRead + Unpin),
    cx: &mut Context<'_>,
    buffer: &mut [u8],
) -> Poll<io::Result<usize>> {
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
            assert_eq!(super::unwritten(b"held", b"next", written), &b"heldnext"[written..]);
        }
    }
}
