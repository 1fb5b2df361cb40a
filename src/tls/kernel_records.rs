//! What is left to user space once the kernel encrypts: tickets, alerts and key updates.

use std::collections::VecDeque;
use std::io::{self, IoSliceMut};
use std::os::fd::AsRawFd;

use nix::sys::socket::{ControlMessageOwned, MsgFlags, TlsGetRecordType, recvmsg};
use rustls::client::ClientConnectionData;
use rustls::kernel::KernelConnection;
use rustls::server::ServerConnectionData;
use rustls::{AlertDescription, InvalidMessage, ProtocolVersion, SupportedCipherSuite};
use tokio::net::TcpStream;

use super::kernel_keys::{Direction, set_key};
use super::post_handshake::{KEY_UPDATE, Message, Reader};
use super::{Fault, Session};
use crate::net::sys::send_tls_record;

const MAX_RECORD: usize = 16 * 1024;
/// Room for the write that crosses the limit, and for the key update itself.
const LIMIT_MARGIN: u64 = 4096;

const ALERT: u8 = 21;
const HANDSHAKE: u8 = 22;
const WARNING: u8 = 1;
const CLOSE_NOTIFY: u8 = 0;

pub struct KernelTls {
    connection: Connection,
    version: ProtocolVersion,
    reader: Reader,
    queued: VecDeque<Control>,
    /// At least as many as the kernel has made with the current key.
    records_sent: u64,
    record_limit: u64,
    pub peer_closed: bool,
}

enum Connection {
    Client(KernelConnection<ClientConnectionData>),
    Server(KernelConnection<ServerConnectionData>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Control {
    /// Asked for by the peer, or due to the cipher's usage limit.
    KeyUpdate {
        at_limit: bool,
    },
    CloseNotify,
}

impl KernelTls {
    /// No byte past the handshake's last record may have been read from `socket`.
    pub fn install(socket: &TcpStream, session: Session) -> Result<Self, Fault> {
        let (secrets, version, suite, connection) = match session {
            Session::Client(connection) => {
                let (secrets, own) = connection.dangerous_into_kernel_connection().map_err(Fault::Tls)?;
                (secrets, own.protocol_version(), own.negotiated_cipher_suite(), Connection::Client(own))
            }
            Session::Server(connection) => {
                let (secrets, own) = connection.dangerous_into_kernel_connection().map_err(Fault::Tls)?;
                (secrets, own.protocol_version(), own.negotiated_cipher_suite(), Connection::Server(own))
            }
        };
        set_key(socket, Direction::Send, version.into(), secrets.tx)?;
        set_key(socket, Direction::Receive, version.into(), secrets.rx)?;
        let limit = match suite {
            SupportedCipherSuite::Tls12(suite) => suite.common.confidentiality_limit,
            SupportedCipherSuite::Tls13(suite) => suite.common.confidentiality_limit,
        };
        Ok(Self {
            connection,
            version,
            reader: Reader::default(),
            queued: VecDeque::new(),
            records_sent: 0,
            record_limit: limit.saturating_sub(LIMIT_MARGIN),
            peer_closed: false,
        })
    }

    /// Notes one write of `length` bytes, since the kernel does not watch the usage limit.
    pub fn count_write(&mut self, length: usize) {
        self.records_sent += (length / MAX_RECORD) as u64 + 1;
        if self.records_sent >= self.record_limit {
            self.queue(Control::KeyUpdate { at_limit: true });
        }
    }

    pub fn close_notify(&mut self) {
        self.queue(Control::CloseNotify);
    }

    pub fn has_control(&self) -> bool {
        !self.queued.is_empty()
    }

    /// Sends the first queued record. The outer error is the socket's, and may be `WouldBlock`.
    pub fn send_control(&mut self, socket: &TcpStream) -> io::Result<Result<(), Fault>> {
        match self.queued.front() {
            Some(Control::KeyUpdate { .. }) if !self.is_tls13() => return Ok(Err(Fault::KeyUsageLimit)),
            Some(Control::KeyUpdate { .. }) => send_tls_record(socket, HANDSHAKE, &[KEY_UPDATE, 0, 0, 1, 0])?,
            Some(Control::CloseNotify) => send_tls_record(socket, ALERT, &[WARNING, CLOSE_NOTIFY])?,
            None => {}
        }
        let Some(Control::KeyUpdate { at_limit }) = self.queued.pop_front() else { return Ok(Ok(())) };
        self.records_sent = 0;
        Ok(self.rekey(socket, Direction::Send).map_err(|fault| if at_limit { Fault::KeyUsageLimit } else { fault }))
    }

    /// Takes the record that made `read` fail with EIO.
    pub fn receive_control(&mut self, socket: &TcpStream) -> Result<(), Fault> {
        let mut record = vec![0; MAX_RECORD];
        let mut space = nix::cmsg_space!(u8);
        let mut buffers = [IoSliceMut::new(&mut record)];
        let message = recvmsg::<()>(socket.as_raw_fd(), &mut buffers, Some(&mut space), MsgFlags::MSG_DONTWAIT)
            .map_err(io::Error::from)?;
        let (length, kind) = (message.bytes, message.cmsgs().map_err(io::Error::from)?.next());
        match (kind, &record[..length]) {
            (Some(ControlMessageOwned::TlsGetRecordType(TlsGetRecordType::Alert)), &[level, description]) => {
                self.on_alert(level, description)
            }
            (Some(ControlMessageOwned::TlsGetRecordType(TlsGetRecordType::Handshake)), messages) => {
                self.on_handshake(socket, messages)
            }
            _ => Err(Fault::Tls(InvalidMessage::InvalidContentType.into())),
        }
    }

    fn on_alert(&mut self, level: u8, description: u8) -> Result<(), Fault> {
        match AlertDescription::from(description) {
            AlertDescription::CloseNotify => self.peer_closed = true,
            AlertDescription::UserCanceled => {}
            _ if level == WARNING && !self.is_tls13() => {}
            alert => return Err(Fault::Tls(rustls::Error::AlertReceived(alert))),
        }
        Ok(())
    }

    fn on_handshake(&mut self, socket: &TcpStream, record: &[u8]) -> Result<(), Fault> {
        for message in self.reader.read(record).map_err(|error| Fault::Tls(error.into()))? {
            match message {
                Message::Ticket(ticket) => match &mut self.connection {
                    Connection::Client(client) => client.handle_new_session_ticket(&ticket).map_err(Fault::Tls)?,
                    Connection::Server(_) => {
                        return Err(Fault::Tls(InvalidMessage::UnexpectedMessage("a ticket").into()));
                    }
                },
                Message::KeyUpdate { reply_requested } => {
                    self.rekey(socket, Direction::Receive)?;
                    if reply_requested {
                        self.queue(Control::KeyUpdate { at_limit: false });
                    }
                }
            }
        }
        Ok(())
    }

    fn rekey(&mut self, socket: &TcpStream, direction: Direction) -> Result<(), Fault> {
        let secrets = match (&mut self.connection, direction) {
            (Connection::Client(client), Direction::Send) => client.update_tx_secret(),
            (Connection::Client(client), Direction::Receive) => client.update_rx_secret(),
            (Connection::Server(server), Direction::Send) => server.update_tx_secret(),
            (Connection::Server(server), Direction::Receive) => server.update_rx_secret(),
        };
        set_key(socket, direction, libc::TLS_1_3_VERSION, secrets.map_err(Fault::Tls)?)
            .map_err(|_| Fault::KeyUpdateUnsupported)
    }

    fn queue(&mut self, control: Control) {
        if !self.queued.contains(&control) {
            self.queued.push_back(control);
        }
    }

    fn is_tls13(&self) -> bool {
        self.version == ProtocolVersion::TLSv1_3
    }
}
