//! TLS records in user space, through buffers that belong to the thread and not the connection.

use rustls::unbuffered::{ConnectionState, EncryptError, UnbufferedStatus};

use super::key_usage::{KeyState, KeyUsage};
use super::session::{Endpoint, Session, encode};
use super::{Fault, RECORD_HEADER};

/// Records are read this far into a buffer, so that their plaintext can gather at its start. It is the
/// most that rustls accepts in one record, so the plaintext never catches up with the records.
const HEADROOM: usize = 16 * 1024;
/// What TLS 1.3 adds to the data in a record: the head, the content type and the tag.
const RECORD_OVERHEAD: usize = RECORD_HEADER + 1 + 16;

pub struct UserTls {
    session: Session,
    pub records: Records,
    /// With TLS 1.2, which cannot change keys.
    usage: Option<KeyUsage>,
}

#[derive(Default)]
pub struct Records {
    /// The start of a record, or of a handshake message, whose end has not arrived.
    partial: Vec<u8>,
    /// Records that rustls wants sent, such as the answer to a key update.
    pub control: Vec<u8>,
    pub peer_closed: bool,
    /// Reported after the data that came before it.
    pub failure: Option<Fault>,
    /// Set if a record that was not data has come since the last write. It may have asked for a key update, whose answer
    /// rustls keeps out of sight until the next write.
    may_owe_key_update: bool,
}

impl UserTls {
    pub fn new(session: Session) -> Self {
        let suite = session.state().negotiated_cipher_suite().filter(|_| !session.is_tls13());
        Self { session, records: Records::default(), usage: suite.map(KeyUsage::new) }
    }

    pub fn key_state(&self) -> KeyState {
        self.usage.as_ref().map_or(KeyState::Fresh, KeyUsage::key_state)
    }

    /// Puts what was left over into `buffer`, and returns where the next bytes from the socket go.
    pub fn prefill(&self, buffer: &mut [u8]) -> usize {
        let end = HEADROOM + self.records.partial.len();
        buffer[HEADROOM..end].copy_from_slice(&self.records.partial);
        end
    }

    pub fn is_inside_record(&self) -> bool {
        !self.records.partial.is_empty()
    }

    /// How many more bytes end the record that has begun, if that is known.
    pub fn rest_of_record(&self) -> Option<usize> {
        let [.., high, low] = *self.records.partial.first_chunk::<RECORD_HEADER>()?;
        (RECORD_HEADER + usize::from(u16::from_be_bytes([high, low])))
            .checked_sub(self.records.partial.len())
            .filter(|rest| *rest > 0)
    }

    /// Whether the session's keys and sequence numbers are all that is left of its state.
    pub fn is_at_rest(&self) -> bool {
        let Records { partial, control, peer_closed, failure, may_owe_key_update } = &self.records;
        partial.is_empty()
            && control.is_empty()
            && !peer_closed
            && failure.is_none()
            && !may_owe_key_update
            && !self.session.state().wants_write()
    }

    pub fn into_session(self) -> Session {
        self.session
    }

    /// Decrypts a prefilled `buffer` into its own start, and returns the length of the data there.
    pub fn open(&mut self, buffer: &mut [u8]) -> usize {
        match &mut self.session {
            Session::Client(connection) => self.records.open(connection, buffer),
            Session::Server(connection) => self.records.open(connection, buffer),
        }
    }

    /// Encrypts `data` into the start of `wire`, which grows if it must, and returns the length.
    pub fn seal(&mut self, data: &[u8], wire: &mut Vec<u8>) -> Result<usize, Fault> {
        self.usage.iter_mut().for_each(|usage| usage.count_write(data.len()));
        self.records.may_owe_key_update &= data.is_empty();
        self.write(Some(data), wire)
    }

    pub fn close_notify(&mut self) -> Result<Vec<u8>, Fault> {
        let mut wire = vec![0; 256];
        let length = self.write(None, &mut wire)?;
        wire.truncate(length);
        Ok(wire)
    }

    fn write(&mut self, data: Option<&[u8]>, wire: &mut Vec<u8>) -> Result<usize, Fault> {
        match &mut self.session {
            Session::Client(connection) => self.records.write(connection, data, wire),
            Session::Server(connection) => self.records.write(connection, data, wire),
        }
    }
}

impl Records {
    fn open(&mut self, connection: &mut impl Endpoint, buffer: &mut [u8]) -> usize {
        let (mut opened, mut data_records, mut next_record) = (0, 0, HEADROOM);
        loop {
            let (plain, wire) = buffer.split_at_mut(next_record);
            let UnbufferedStatus { discard, state } = connection.process(wire);
            let more = match state {
                Ok(ConnectionState::ReadTraffic(mut traffic)) => {
                    while let Some(Ok(record)) = traffic.next_record() {
                        let Some(room) = plain[opened..].get_mut(..record.payload.len()) else {
                            self.failure = Some(Fault::Tls(rustls::Error::PeerSentOversizedRecord));
                            return opened;
                        };
                        room.copy_from_slice(record.payload);
                        opened += room.len();
                        data_records += 1;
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
                self.may_owe_key_update |= next_record - HEADROOM != opened + data_records * RECORD_OVERHEAD;
                self.partial = buffer[next_record..].to_vec();
                return opened;
            }
        }
    }

    /// With no `data`, the close_notify alert.
    fn write(
        &mut self,
        connection: &mut impl Endpoint,
        data: Option<&[u8]>,
        wire: &mut Vec<u8>,
    ) -> Result<usize, Fault> {
        loop {
            // rustls must be shown the same unfinished input every time.
            match connection.process(&mut self.partial).state.map_err(Fault::Tls)? {
                ConnectionState::WriteTraffic(mut traffic) => loop {
                    let written = match data {
                        Some(data) => traffic.encrypt(data, wire),
                        None => traffic.queue_close_notify(wire),
                    };
                    match written {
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
