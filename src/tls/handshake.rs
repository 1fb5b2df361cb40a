//! Drives a TLS handshake one record at a time, so that nothing after it is read: from there on
//! the kernel may be the one to decrypt.

use rustls::unbuffered::{ConnectionState, UnbufferedStatus};
use rustls::{Error, InvalidMessage};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::session::{Endpoint, encode};
use super::{Fault, RECORD_HEADER};

/// `incoming` was read from the socket already. `sending` is shown each flight before it leaves.
pub async fn complete(
    socket: &mut TcpStream,
    connection: &mut impl Endpoint,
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
        if needs_input {
            sending(&outgoing);
            socket.write_all(&std::mem::take(&mut outgoing)).await?;
            if may_write && !connection.state().is_handshaking() {
                return Ok(());
            }
            read_record(socket, &mut incoming).await?;
        }
    }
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
