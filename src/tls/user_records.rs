//! TLS records in user space, through buffers that belong to the thread and not the connection.

use rustls::client::UnbufferedClientConnection;
use rustls::unbuffered::{ConnectionState, EncodeError, EncodeTlsData, EncryptError, UnbufferedStatus, WriteTraffic};

use super::Fault;

/// Records are read this far into a buffer, so that their plaintext can gather at its start. It is the
/// most that rustls accepts in one record, so the plaintext never catches up with the records.
const HEADROOM: usize = 16 * 1024;

pub struct UserTls {
    connection: UnbufferedClientConnection,
    /// The start of a record, or of a handshake message, whose end has not arrived.
    partial: Vec<u8>,
    /// Records that rustls wants sent, such as the answer to a key update.
    pub control: Vec<u8>,
    pub peer_closed: bool,
    /// Reported after the data that came before it.
    pub failure: Option<Fault>,
}

impl UserTls {
    pub fn new(connection: UnbufferedClientConnection) -> Self {
        Self { connection, partial: Vec::new(), control: Vec::new(), peer_closed: false, failure: None }
    }

    /// Puts what was left over into `buffer`, and returns where the next bytes from the socket go.
    pub fn prefill(&self, buffer: &mut [u8]) -> usize {
        let end = HEADROOM + self.partial.len();
        buffer[HEADROOM..end].copy_from_slice(&self.partial);
        end
    }

    pub fn is_inside_record(&self) -> bool {
        !self.partial.is_empty()
    }

    /// Decrypts a prefilled `buffer` into its own start, and returns the length of the data there.
    pub fn open(&mut self, buffer: &mut [u8]) -> usize {
        let (mut opened, mut next_record) = (0, HEADROOM);
        loop {
            let (plain, wire) = buffer.split_at_mut(next_record);
            let UnbufferedStatus { discard, state } = self.connection.process_tls_records(wire);
            let more = match state {
                Ok(ConnectionState::ReadTraffic(mut traffic)) => {
                    while let Some(Ok(record)) = traffic.next_record() {
                        let Some(room) = plain[opened..].get_mut(..record.payload.len()) else {
                            self.failure = Some(Fault::Tls(rustls::Error::PeerSentOversizedRecord));
                            return opened;
                        };
                        room.copy_from_slice(record.payload);
                        opened += room.len();
                    }
                    discard < wire.len()
                }
                Ok(ConnectionState::EncodeTlsData(mut record)) => {
                    encode(&mut record, &mut self.control);
                    true
                }
                Ok(ConnectionState::TransmitTlsData(transmit)) => {
                    transmit.done();
                    true
                }
                Ok(ConnectionState::PeerClosed | ConnectionState::Closed) => {
                    self.peer_closed = true;
                    false
                }
                Ok(_) => false,
                Err(error) => {
                    self.failure = Some(Fault::Tls(error));
                    false
                }
            };
            next_record += discard;
            if !more {
                self.partial = buffer[next_record..].to_vec();
                return opened;
            }
        }
    }

    /// Encrypts `data` into the start of `wire`, which grows if it must, and returns the length.
    pub fn seal(&mut self, data: &[u8], wire: &mut Vec<u8>) -> Result<usize, Fault> {
        self.write(wire, |traffic, wire| traffic.encrypt(data, wire))
    }

    pub fn close_notify(&mut self) -> Result<Vec<u8>, Fault> {
        let mut wire = vec![0; 256];
        let length = self.write(&mut wire, |traffic, wire| traffic.queue_close_notify(wire))?;
        wire.truncate(length);
        Ok(wire)
    }

    fn write(
        &mut self,
        wire: &mut Vec<u8>,
        encrypt: impl Fn(
            &mut WriteTraffic<'_, rustls::client::ClientConnectionData>,
            &mut [u8],
        ) -> Result<usize, EncryptError>,
    ) -> Result<usize, Fault> {
        loop {
            // rustls must be shown the same unfinished input every time.
            match self.connection.process_tls_records(&mut self.partial).state.map_err(Fault::Tls)? {
                ConnectionState::WriteTraffic(mut traffic) => loop {
                    match encrypt(&mut traffic, wire) {
                        Ok(length) => return Ok(length),
                        Err(EncryptError::InsufficientSize(size)) => wire.resize(size.required_size, 0),
                        Err(EncryptError::EncryptExhausted) => return Err(Fault::KeyUsageLimit),
                    }
                },
                ConnectionState::EncodeTlsData(mut record) => encode(&mut record, &mut self.control),
                ConnectionState::TransmitTlsData(transmit) => transmit.done(),
                ConnectionState::PeerClosed => self.peer_closed = true,
                _ => return Err(Fault::Io(std::io::ErrorKind::BrokenPipe.into())),
            }
        }
    }
}

/// Appends a record that rustls made itself.
pub fn encode<Data>(record: &mut EncodeTlsData<'_, Data>, output: &mut Vec<u8>) {
    let start = output.len();
    if let Err(EncodeError::InsufficientSize(size)) = record.encode(&mut []) {
        output.resize(start + size.required_size, 0);
        _ = record.encode(&mut output[start..]);
    }
}
