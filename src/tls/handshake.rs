//! Drives a TLS handshake one record at a time, so that nothing after it is read: from there on
//! the kernel may be the one to decrypt.

use rustls::unbuffered::{ConnectionState, UnbufferedStatus};
use rustls::{Error, InvalidMessage};
use socket2::SockRef;
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::TcpStream;

use super::session::{Endpoint, encode};
use super::{Fault, RECORD_HEADER};

/// A TLS 1.3 client sends this as soon as it has the ServerHello, and nobody waits for it.
const CHANGE_CIPHER_SPEC: [u8; 6] = [20, 3, 3, 0, 1, 1];

/// `incoming` was read from the socket already. `sending` is shown each flight before it leaves.
pub async fn complete<E: Endpoint>(
    socket: &mut TcpStream,
    connection: &mut E,
    mut incoming: Vec<u8>,
    mut sending: impl FnMut(&[u8]),
) -> Result<(), Fault> {
    let mut outgoing = Vec::new();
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
            Ok(_) => return Err(Fault::Io(std::io::ErrorKind::UnexpectedEof.into())),
            Err(error) => {
                // The alert tells the member's log why.
                if let Ok(ConnectionState::EncodeTlsData(mut alert)) = connection.process(&mut incoming).state {
                    encode(&mut alert, &mut outgoing);
                    _ = socket.try_write(&outgoing);
                }
                return Err(Fault::Tls(error));
            }
        };
        incoming.drain(..discard);
        if !needs_input {
            continue;
        }
        let is_last = may_write && !connection.state().is_handshaking();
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
        read_record(socket, &mut incoming).await?;
    }
}

async fn send_all(socket: &TcpStream, mut bytes: &[u8], flags: libc::c_int) -> std::io::Result<()> {
    while !bytes.is_empty() {
        let send = || SockRef::from(socket).send_with_flags(bytes, flags | libc::MSG_NOSIGNAL);
        bytes = &bytes[socket.async_io(Interest::WRITABLE, send).await?..];
    }
    Ok(())
}

async fn read_record(socket: &mut TcpStream, incoming: &mut Vec<u8>) -> Result<(), Fault> {
    let mut header = [0; RECORD_HEADER];
    socket.read_exact(&mut header).await?;
    let [20..=23, 3, _, high, low] = header else {
        return Err(Fault::Tls(Error::InvalidMessage(InvalidMessage::InvalidContentType)));
    };
    incoming.extend_from_slice(&header);
    let start = incoming.len();
    incoming.resize(start + usize::from(u16::from_be_bytes([high, low])), 0);
    socket.read_exact(&mut incoming[start..]).await?;
    Ok(())
}
