//! Asks the kernel which user a socket in this network namespace belongs to. It needs no privilege.

use std::cell::Cell;
use std::io::Read;
use std::net::{IpAddr, SocketAddr};

use socket2::{Domain, Protocol, Socket, Type};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// The size of `nlmsghdr` plus `inet_diag_req_v2`.
const REQUEST_LENGTH: u32 = 16 + 56;
/// The offset of `idiag_uid` in the reply. `idiag_inode` follows it.
const UID_OFFSET: usize = 16 + 64;
/// The offset of `idiag_state` in the reply.
const STATE_OFFSET: usize = 16 + 1;
const TCP_LISTEN: u8 = 10;

thread_local! {
    /// Each new connection asks, and opening a socket costs more than the question.
    static NETLINK: Cell<Option<Socket>> = const { Cell::new(None) };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// A process has it open, though it may have shut down its sending side.
    User(u32),
    /// Its process has closed it, and only the kernel still keeps it.
    Closed,
}

impl Owner {
    pub fn uid(self) -> Option<u32> {
        match self {
            Self::User(uid) => Some(uid),
            Self::Closed => None,
        }
    }
}

/// The owner of the TCP socket at `local` that is connected to `remote`. `None` if there is no such socket, or the
/// kernel does not say.
pub fn socket_owner(local: SocketAddr, remote: SocketAddr) -> Option<Owner> {
    let padded = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(ip) => ip.octets().into(),
    };
    let family = if local.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let header = [
        &REQUEST_LENGTH.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
    ];
    // In any state, on any interface, and with no cookie.
    let (query, rest) =
        ([family as u8, libc::IPPROTO_TCP as u8, 0, 0, 255, 255, 255, 255], [&[0; 4][..], &[255; 8]].concat());
    let ports = [local.port().to_be_bytes(), remote.port().to_be_bytes()].concat();
    let request = [&header.concat(), &query[..], &ports, &padded(local), &padded(remote), &rest].concat();

    // The kernel has answered by the time that the request is sent.
    let kind = Type::DGRAM.nonblocking();
    let open = || Socket::new(Domain::from(libc::AF_NETLINK), kind, Some(Protocol::from(libc::NETLINK_SOCK_DIAG))).ok();
    let socket = NETLINK.take().or_else(open)?;
    socket.send(&request).ok()?;
    let mut reply = [0; 512];
    let length = (&socket).read(&mut reply).ok()?;
    // It is kept only once its reply has been read, so that no question gets an earlier one's answer.
    NETLINK.set(Some(socket));
    let number = |offset: usize| reply[..length].get(offset..)?.first_chunk().copied().map(u32::from_ne_bytes);
    // With no such connection, the kernel answers for a listener on that port, if there is one.
    if reply[4..6] != SOCK_DIAG_BY_FAMILY.to_ne_bytes() || reply[STATE_OFFSET] == TCP_LISTEN {
        return None;
    }
    Some(if number(UID_OFFSET + 4)? == 0 { Owner::Closed } else { Owner::User(number(UID_OFFSET)?) })
}
