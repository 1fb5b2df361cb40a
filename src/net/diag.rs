//! Asks the kernel about the TCP sockets in this network namespace. It needs no privilege.

use std::cell::Cell;
use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use socket2::{Domain, Protocol, Socket, Type};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// The attribute that holds `tcp_info`.
const INET_DIAG_INFO: u16 = 2;
/// The sizes of `nlmsghdr`, `inet_diag_req_v2` and `inet_diag_msg`.
const HEADER_LENGTH: usize = 16;
const QUERY_LENGTH: usize = 56;
const SOCKET_LENGTH: usize = 72;
/// The kernel sends a list in pieces of at most this size.
const LIST_BUFFER: usize = 32 * 1024;

const FIN_WAIT1: u8 = 4;
const FIN_WAIT2: u8 = 5;
const TIME_WAIT: u8 = 6;
const CLOSE_WAIT: u8 = 8;
const LAST_ACK: u8 = 9;
const LISTEN: u8 = 10;
const CLOSING: u8 = 11;

thread_local! {
    /// Opening a socket costs more than a question.
    static NETLINK: Cell<Option<Socket>> = const { Cell::new(None) };
}

#[derive(Clone, Copy, Debug)]
pub struct SocketFacts {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    /// `None` once its process has closed it.
    pub uid: Option<u32>,
    pub has_sent_fin: bool,
    pub has_received_fin: bool,
    /// `None` for what the kernel keeps of a socket that is closed and has sent everything.
    pub traffic: Option<Traffic>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub bytes_sent: u64,
    pub bytes_acked: u64,
    pub bytes_received: u64,
    /// Both count from the handshake until there is data.
    pub ms_since_sent: u32,
    pub ms_since_received: u32,
}

/// The socket at `local` that is connected to `remote`, unless it is bound to an interface other than `remote`'s scope.
pub fn find(local: SocketAddr, remote: SocketAddr) -> Option<SocketFacts> {
    let socket = ask(&request(libc::NLM_F_REQUEST, local, remote))?;
    let mut reply = [0; 1024];
    let length = (&socket).read(&mut reply).ok()?;
    // It is kept only once its reply has been read, so that no question gets an earlier one's answer.
    NETLINK.set(Some(socket));
    parse(&reply[..length])
}

/// The sockets that are connected to `remote`. The kernel walks all of the node's sockets for this, so it is slow.
pub fn connected_to(remote: SocketAddr) -> Option<Vec<SocketFacts>> {
    let mut sockets = Vec::new();
    if remote.is_ipv4() {
        sockets = list(Ipv4Addr::UNSPECIFIED.into(), remote.port())?;
    }
    // An IPv6 socket can be connected to an IPv4 address. The kernel may have no IPv6 at all.
    match list(Ipv6Addr::UNSPECIFIED.into(), remote.port()) {
        Some(more) => sockets.extend(more),
        None if remote.is_ipv4() => {}
        None => return None,
    }
    sockets.retain(|socket| socket.remote.ip() == remote.ip());
    Some(sockets)
}

fn list(any: IpAddr, remote_port: u16) -> Option<Vec<SocketFacts>> {
    let flags = libc::NLM_F_REQUEST | libc::NLM_F_DUMP;
    let socket = ask(&request(flags, SocketAddr::new(any, 0), SocketAddr::new(any, remote_port)))?;
    let mut buffer = vec![0; LIST_BUFFER];
    let mut sockets = Vec::new();
    loop {
        let length = (&socket).read(&mut buffer).ok()?;
        let mut rest = &buffer[..length];
        while !rest.is_empty() {
            let length = u32::from_ne_bytes(field(rest, 0)?) as usize;
            let message = rest.get(..length)?;
            match i32::from(u16::from_ne_bytes(field(message, 4)?)) {
                libc::NLMSG_DONE => {
                    NETLINK.set(Some(socket));
                    let error = i32::from_ne_bytes(field(message, HEADER_LENGTH)?);
                    return (error == 0).then_some(sockets);
                }
                libc::NLMSG_ERROR => return None,
                _ => sockets.extend(parse(message)),
            }
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

/// The kernel has answered by the time that the request is sent.
fn ask(request: &[u8]) -> Option<Socket> {
    let kind = Type::DGRAM.nonblocking();
    let open = || Socket::new(Domain::from(libc::AF_NETLINK), kind, Some(Protocol::from(libc::NETLINK_SOCK_DIAG))).ok();
    let socket = NETLINK.take().or_else(open)?;
    socket.send(request).ok()?;
    Some(socket)
}

fn request(flags: i32, local: SocketAddr, remote: SocketAddr) -> Vec<u8> {
    let family = if local.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let states: u32 = !(1 << TIME_WAIT | 1 << LISTEN);
    let interface = match remote {
        SocketAddr::V4(_) => 0,
        SocketAddr::V6(remote) => remote.scope_id(),
    };
    let no_cookie = [255; 8];
    [
        &((HEADER_LENGTH + QUERY_LENGTH) as u32).to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(flags as u16).to_ne_bytes(),
        &[0; 8],
        &[family as u8, libc::IPPROTO_TCP as u8, 1 << (INET_DIAG_INFO - 1), 0],
        &states.to_ne_bytes(),
        &local.port().to_be_bytes(),
        &remote.port().to_be_bytes(),
        &padded(local.ip()),
        &padded(remote.ip()),
        &interface.to_ne_bytes(),
        &no_cookie,
    ]
    .concat()
}

fn padded(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

/// Reads a message that holds an `inet_diag_msg`.
fn parse(message: &[u8]) -> Option<SocketFacts> {
    let body = message.get(HEADER_LENGTH..)?;
    let [family, state] = field(body, 0)?;
    // With no such connection, the kernel answers for a listener on that port, if there is one.
    if u16::from_ne_bytes(field(message, 4)?) != SOCK_DIAG_BY_FAMILY || state == LISTEN {
        return None;
    }
    let address = |port_offset, ip_offset| {
        let ip = match i32::from(family) {
            libc::AF_INET => IpAddr::from(field::<4>(body, ip_offset)?),
            _ => IpAddr::from(field::<16>(body, ip_offset)?).to_canonical(),
        };
        Some(SocketAddr::new(ip, u16::from_be_bytes(field(body, port_offset)?)))
    };
    let uid = u32::from_ne_bytes(field(body, 64)?);
    let inode = u32::from_ne_bytes(field(body, 68)?);
    Some(SocketFacts {
        local: address(4, 8)?,
        remote: address(6, 24)?,
        uid: (inode != 0).then_some(uid),
        has_sent_fin: matches!(state, FIN_WAIT1 | FIN_WAIT2 | TIME_WAIT | LAST_ACK | CLOSING),
        has_received_fin: matches!(state, TIME_WAIT | CLOSE_WAIT | LAST_ACK | CLOSING),
        traffic: traffic(body.get(SOCKET_LENGTH..)?),
    })
}

fn traffic(mut attributes: &[u8]) -> Option<Traffic> {
    loop {
        let length = usize::from(u16::from_ne_bytes(field(attributes, 0)?));
        let value = attributes.get(4..length)?;
        if u16::from_ne_bytes(field(attributes, 2)?) == INET_DIAG_INFO {
            // The offsets are those of `tcp_info`.
            return Some(Traffic {
                ms_since_sent: u32::from_ne_bytes(field(value, 44)?),
                ms_since_received: u32::from_ne_bytes(field(value, 52)?),
                bytes_acked: u64::from_ne_bytes(field(value, 120)?),
                bytes_received: u64::from_ne_bytes(field(value, 128)?),
                bytes_sent: u64::from_ne_bytes(field(value, 200)?),
            });
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}

fn field<const LENGTH: usize>(bytes: &[u8], offset: usize) -> Option<[u8; LENGTH]> {
    bytes.get(offset..)?.first_chunk().copied()
}
