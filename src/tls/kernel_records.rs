//! What is left to user space once the kernel encrypts: tickets, alerts and key updates.

use std::collections::VecDeque;
use std::io::{self, IoSliceMut};
use std::os::fd::AsRawFd;

use nix::sys::socket::{ControlMessageOwned, MsgFlags, TlsGetRecordType, recvmsg};
use rustls::client::ClientConnectionData;
use rustls::kernel::KernelConnection;
use rustls::server::ServerConnectionData;
use rustls::{AlertDescription, InvalidMessage};
use tokio::net::TcpStream;

use super::kernel_keys::{Direction, can_change_keys, set_key};
use super::key_usage::{KeyState, KeyUsage, MAX_RECORD};
use super::post_handshake::{KEY_UPDATE, Message, Reader};
use super::{Fault, Session};
use crate::net::sys::{expect_no_tls_padding, send_tls_record};

const ALERT: u8 = 21;
const HANDSHAKE: u8 = 22;
const WARNING: u8 = 1;
const CLOSE_NOTIFY: u8 = 0;

pub struct KernelTls {
    connection: Connection,
    reader: Reader,
    queued: VecDeque<Control>,
    usage: KeyUsage,
    pub peer_closed: bool,
}

enum Connection {
    Client(KernelConnection<ClientConnectionData>),
    Server(KernelConnection<ServerConnectionData>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Control {
    /// Asked for by the peer, or due to the cipher's usage limit.
    KeyUpdate,
    CloseNotify,
}

impl KernelTls {
    /// For TLS 1.3 only. All that was read from `socket` must be whole records that `session` has seen.
    pub fn install(socket: &TcpStream, session: Session) -> Result<Self, Fault> {
        let (secrets, suite, connection) = match session {
            Session::Client(connection) => {
                let (secrets, own) = connection.dangerous_into_kernel_connection().map_err(Fault::Tls)?;
                (secrets, own.negotiated_cipher_suite(), Connection::Client(own))
            }
            Session::Server(connection) => {
                let (secrets, own) = connection.dangerous_into_kernel_connection().map_err(Fault::Tls)?;
                (secrets, own.negotiated_cipher_suite(), Connection::Server(own))
            }
        };
        let mut usage = KeyUsage::new(suite);
        // rustls knows only how many records this key has sent, so they count as full ones.
        usage.count_write(usize::try_from(secrets.tx.0).unwrap_or(usize::MAX).saturating_mul(MAX_RECORD));
        set_key(socket, Direction::Send, secrets.tx)?;
        set_key(socket, Direction::Receive, secrets.rx)?;
        // Linux before 6.0 does not know it.
        _ = expect_no_tls_padding(socket);
        Ok(Self { connection, reader: Reader::default(), queued: VecDeque::new(), usage, peer_closed: false })
    }

    pub fn count_write(&mut self, length: usize) {
        self.usage.count_write(length);
        if self.usage.key_state() != KeyState::Fresh && can_change_keys() {
            self.queue(Control::KeyUpdate);
        }
    }

    /// The usage of a key that this kernel cannot change.
    pub fn key_state(&self) -> KeyState {
        if self.queued.contains(&Control::KeyUpdate) { KeyState::Fresh } else { self.usage.key_state() }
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
            Some(Control::KeyUpdate) => send_tls_record(socket, HANDSHAKE, &[KEY_UPDATE, 0, 0, 1, 0])?,
            Some(Control::CloseNotify) => send_tls_record(socket, ALERT, &[WARNING, CLOSE_NOTIFY])?,
            None => {}
        }
        if self.queued.pop_front() != Some(Control::KeyUpdate) {
            return Ok(Ok(()));
        }
        self.usage.key_changed();
        Ok(self.rekey(socket, Direction::Send))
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
            (Some(ControlMessageOwned::TlsGetRecordType(TlsGetRecordType::Alert)), &[_level, description]) => {
                self.on_alert(description)
            }
            (Some(ControlMessageOwned::TlsGetRecordType(TlsGetRecordType::Handshake)), messages) => {
                self.on_handshake(socket, messages)
            }
            _ => Err(Fault::Tls(InvalidMessage::InvalidContentType.into())),
        }
    }

    fn on_alert(&mut self, description: u8) -> Result<(), Fault> {
        match AlertDescription::from(description) {
            AlertDescription::CloseNotify => self.peer_closed = true,
            AlertDescription::UserCanceled => {}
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
                        self.queue(Control::KeyUpdate);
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
        set_key(socket, direction, secrets.map_err(Fault::Tls)?).map_err(|_| Fault::KeyUpdateUnsupported)
    }

    fn queue(&mut self, control: Control) {
        if !self.queued.contains(&control) {
            self.queued.push_back(control);
        }
    }
}
