//! Drives a TLS handshake, and leaves all that follows it in the socket: from there on the kernel may be the one
//! to decrypt.

use std::io;

use rustls::unbuffered::{ConnectionState, UnbufferedStatus};
use rustls::{Error, InvalidMessage};
use socket2::SockRef;
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::TcpStream;

use super::session::{Endpoint, encode};
use super::{Fault, RECORD_HEADER};

/// A TLS 1.3 client sends this as soon as it has the ServerHello, and nobody waits for it.
const CHANGE_CIPHER_SPEC: [u8; 6] = [20, 3, 3, 0, 1, 1];
/// Room for a flight with a chain of a few certificates. A longer one takes several looks.
const PEEK_SIZE: usize = 8 * 1024;

/// `incoming` was read from the socket already. `sending` is shown each flight before it leaves.
pub async fn complete<E: Endpoint>(
    socket: &mut TcpStream,
    connection: &mut E,
    mut incoming: Vec<u8>,
    mut sending: impl FnMut(&[u8]),
) -> Result<(), Fault> {
    let mut outgoing = Vec::new();
    let mut flight = PeekedFlight::default();
    loop {
        let UnbufferedStatus { discard, state } = connection.process(&mut incoming);
        let mut may_write = false;
        let needs_input = match state {
            Ok(ConnectionState::EncodeTlsData(mut record)) => {
                encode(&mut record, &mut outgoing);
                false
            }
            Ok(ConnectionState::TransmitTlsData(transmit)) => {
                transmit.done();
                false
            }
            Ok(ConnectionState::BlockedHandshake) => true,
            Ok(ConnectionState::WriteTraffic(_)) => {
                may_write = true;
                true
            }
            Ok(_) => return Err(Fault::Io(io::ErrorKind::UnexpectedEof.into())),
            Err(error) => {
                // The alert tells the member's log why.
                if let Ok(ConnectionState::EncodeTlsData(mut alert)) = connection.process(&mut incoming).state {
                    encode(&mut alert, &mut outgoing);
                    _ = socket.try_write(&outgoing);
                }
                // Closing a socket that has unread bytes resets it, which could destroy the alert.
                _ = flight.consume(socket).await;
                return Err(Fault::Tls(error));
            }
        };
        incoming.drain(..discard);
        if !needs_input {
            continue;
        }
        let is_last = may_write && !connection.state().is_handshaking();
        if is_last {
            flight.consume(socket).await?;
        }
        // Each packet costs both ends a wake-up. So a client's last flight shares one with its first request, unless
        // that takes over 200 ms to come.
        if is_last || outgoing != CHANGE_CIPHER_SPEC {
            sending(&outgoing);
            let flags = if is_last && E::IS_CLIENT { libc::MSG_MORE } else { 0 };
            send_all(socket, &std::mem::take(&mut outgoing), flags).await?;
        }
        if is_last {
            return Ok(());
        }
        flight.take_record(socket, &mut incoming).await?;
    }
}

async fn send_all(socket: &TcpStream, mut bytes: &[u8], flags: libc::c_int) -> io::Result<()> {
    while !bytes.is_empty() {
        let send = || SockRef::from(socket).send_with_flags(bytes, flags | libc::MSG_NOSIGNAL);
        bytes = &bytes[socket.async_io(Interest::WRITABLE, send).await?..];
    }
    Ok(())
}

/// A copy of the bytes that wait in the socket. So a flight costs two system calls, however many records it has.
#[derive(Default)]
struct PeekedFlight {
    bytes: Vec<u8>,
    /// How many of them the handshake has used.
    taken: usize,
}

impl PeekedFlight {
    async fn take_record(&mut self, socket: &mut TcpStream, incoming: &mut Vec<u8>) -> Result<(), Fault> {
        let start = incoming.len();
        self.take(socket, RECORD_HEADER, incoming).await?;
        let [20..=23, 3, _, high, low] = incoming[start..] else {
            return Err(Fault::Tls(Error::InvalidMessage(InvalidMessage::InvalidContentType)));
        };
        let length = u16::from_be_bytes([high, low]);
        Ok(self.take(socket, length.into(), incoming).await?)
    }

    async fn take(&mut self, socket: &mut TcpStream, mut count: usize, incoming: &mut Vec<u8>) -> io::Result<()> {
        while count > 0 {
            if self.taken == self.bytes.len() {
                self.consume(socket).await?;
                self.peek(socket).await?;
            }
            let length = count.min(self.bytes.len() - self.taken);
            incoming.extend_from_slice(&self.bytes[self.taken..][..length]);
            self.taken += length;
            count -= length;
        }
        Ok(())
    }

    async fn peek(&mut self, socket: &TcpStream) -> io::Result<()> {
        // A handshake that waits holds no buffer.
        socket.readable().await?;
        let mut bytes = vec![0; PEEK_SIZE];
        let length = socket.peek(&mut bytes).await?;
        if length == 0 {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "early eof"));
        }
        bytes.truncate(length);
        self.bytes = bytes;
        Ok(())
    }

    /// Removes the bytes that were used from the socket, and no others.
    async fn consume(&mut self, socket: &mut TcpStream) -> io::Result<()> {
        let Self { mut bytes, taken } = std::mem::take(self);
        socket.read_exact(&mut bytes[..taken]).await?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn records_are_taken_whole_wherever_they_are_split_and_what_follows_stays_in_the_socket() {
        let long = [&[23, 3, 3, 0x30, 0][..], &[7; 0x3000]].concat();
        let records = [&CHANGE_CIPHER_SPEC[..], &long].concat();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        for split in (0..14).chain([PEEK_SIZE, records.len()]) {
            let mut sender = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
            let (mut socket, _) = listener.accept().await.unwrap();
            let send = async {
                sender.write_all(&records[..split]).await.unwrap();
                tokio::task::yield_now().await;
                sender.write_all(&[&records[split..], b"next"].concat()).await.unwrap();
                sender.shutdown().await.unwrap();
            };
            let mut incoming = Vec::new();
            let mut rest = Vec::new();
            let receive = async {
                let mut flight = PeekedFlight::default();
                for _ in 0..2 {
                    flight.take_record(&mut socket, &mut incoming).await.unwrap();
                }
                flight.consume(&mut socket).await.unwrap();
                socket.read_to_end(&mut rest).await.unwrap();
            };
            tokio::join!(send, receive);
            assert!(incoming == records, "split at {split}");
            assert_eq!(rest, b"next");
        }
    }
}
