//! The part of nftables' netlink protocol that `init --watch` needs. The numbers are from `linux/netfilter/nf_tables.h`.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::sys::socket::{self, AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType};

const NEW_TABLE: u16 = 0x0a00;
const NEW_CHAIN: u16 = 0x0a03;
const NEW_RULE: u16 = 0x0a06;
const HEADER_SIZE: usize = 16;
/// The register that every expression here loads into or reads.
const REGISTER: u32 = 1;

/// A socket on which the kernel announces every change to the ruleset.
pub fn subscribe() -> io::Result<OwnedFd> {
    open(1 << (libc::NFNLGRP_NFTABLES - 1))
}

/// Makes an `inet` table with one chain of NAT rules for outgoing connections. The table belongs to the socket
/// that is returned: `nft flush ruleset` skips it, no other process can change it, and it goes when that closes.
pub fn create_owned_table(name: &str, priority: i32, rules: &[Vec<Expression>]) -> io::Result<OwnedFd> {
    const OWNER: u32 = 2;
    const CHAIN: &str = "output";
    let hook = [number(1, libc::NF_INET_LOCAL_OUT as u32), number(2, priority as u32)];
    let mut requests = vec![
        (NEW_TABLE, libc::NLM_F_EXCL, [text(1, name), number(2, OWNER)].concat()),
        (NEW_CHAIN, 0, [text(1, name), text(3, CHAIN), nested(4, &hook), text(7, "nat")].concat()),
    ];
    for rule in rules {
        let expressions: Vec<_> = rule.iter().map(Expression::encode).collect();
        requests.push((
            NEW_RULE,
            libc::NLM_F_APPEND,
            [text(1, name), text(2, CHAIN), nested(4, &expressions)].concat(),
        ));
    }
    let mut batch = message(libc::NFNL_MSG_BATCH_BEGIN as u16, 0, &[]);
    for (kind, flags, attributes) in requests {
        batch.extend(message(kind, flags | libc::NLM_F_CREATE, &attributes));
    }
    batch.extend(message(libc::NFNL_MSG_BATCH_END as u16, 0, &[]));

    let socket = open(0)?;
    socket::setsockopt(&socket, socket::sockopt::SndBufForce, &batch.len().max(64 * 1024)).ok();
    socket::send(socket.as_raw_fd(), &batch, MsgFlags::empty())?;
    // The kernel has handled the batch by now. It was asked for no acknowledgement, so any reply is an error.
    let mut reply = [0; HEADER_SIZE + 4];
    match socket::recv(socket.as_raw_fd(), &mut reply, MsgFlags::empty()) {
        Err(nix::Error::EAGAIN) => Ok(socket),
        Err(error) => Err(error.into()),
        Ok(_) => {
            let [.., a, b, c, d] = reply;
            Err(io::Error::from_raw_os_error(-i32::from_ne_bytes([a, b, c, d])))
        }
    }
}

/// A rule's expressions run in order, until a comparison fails.
#[derive(Clone)]
pub enum Expression {
    LoadFamily,
    LoadProtocol,
    LoadUid,
    LoadMark,
    /// Loads whether the destination is local, remote or a broadcast address.
    LoadAddressType,
    LoadIpHeader {
        offset: u32,
        length: u32,
    },
    LoadDestinationPort,
    Load(Vec<u8>),
    Mask(Vec<u8>),
    Equals(Vec<u8>),
    Accept,
    /// To the port that was loaded last.
    Redirect,
}

impl Expression {
    fn encode(&self) -> Vec<u8> {
        let value = |kind, bytes: &[u8]| nested(kind, &[attribute(1, bytes)]);
        let meta = |key: i32| ("meta", vec![number(1, REGISTER), number(2, key as u32)]);
        let payload = |base: i32, offset, length| {
            ("payload", vec![number(1, REGISTER), number(2, base as u32), number(3, offset), number(4, length)])
        };
        let (name, attributes) = match self {
            Self::LoadFamily => meta(libc::NFT_META_NFPROTO),
            Self::LoadProtocol => meta(libc::NFT_META_L4PROTO),
            Self::LoadUid => meta(libc::NFT_META_SKUID),
            Self::LoadMark => meta(libc::NFT_META_MARK),
            Self::LoadAddressType => {
                const RESULT_ADDRESS_TYPE: u32 = 3;
                const OF_DESTINATION: u32 = 2;
                ("fib", vec![number(1, REGISTER), number(2, RESULT_ADDRESS_TYPE), number(3, OF_DESTINATION)])
            }
            Self::LoadIpHeader { offset, length } => payload(libc::NFT_PAYLOAD_NETWORK_HEADER, *offset, *length),
            Self::LoadDestinationPort => payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2),
            Self::Load(bytes) => ("immediate", vec![number(1, REGISTER), value(2, bytes)]),
            Self::Mask(mask) => {
                let (length, xor) = (number(3, mask.len() as u32), value(5, &vec![0; mask.len()]));
                ("bitwise", vec![number(1, REGISTER), number(2, REGISTER), length, value(4, mask), xor])
            }
            Self::Equals(bytes) => {
                ("cmp", vec![number(1, REGISTER), number(2, libc::NFT_CMP_EQ as u32), value(3, bytes)])
            }
            Self::Accept => {
                let verdict = nested(2, &[number(1, libc::NF_ACCEPT as u32)]);
                ("immediate", vec![number(1, libc::NFT_REG_VERDICT as u32), nested(2, &[verdict])])
            }
            Self::Redirect => ("redir", vec![number(1, REGISTER)]),
        };
        nested(1, &[text(1, name), nested(2, &attributes)])
    }
}

fn open(groups: u32) -> io::Result<OwnedFd> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let socket = socket::socket(AddressFamily::Netlink, SockType::Raw, flags, SockProtocol::NetlinkNetFilter)?;
    socket::bind(socket.as_raw_fd(), &NetlinkAddr::new(0, groups))?;
    Ok(socket)
}

fn message(kind: u16, flags: i32, attributes: &[u8]) -> Vec<u8> {
    let subsystem = (libc::NFNL_SUBSYS_NFTABLES as u16).to_be_bytes();
    let body = [&[libc::NFPROTO_INET as u8, 0][..], &subsystem, attributes].concat();
    let (length, flags) = ((HEADER_SIZE + body.len()) as u32, (flags | libc::NLM_F_REQUEST) as u16);
    [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body].concat()
}

fn attribute(kind: u16, payload: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + payload.len() as u16).to_ne_bytes()[..], &kind.to_ne_bytes(), payload].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | libc::NLA_F_NESTED as u16, &attributes.concat())
}

fn number(kind: u16, number: u32) -> Vec<u8> {
    attribute(kind, &number.to_be_bytes())
}

fn text(kind: u16, text: &str) -> Vec<u8> {
    attribute(kind, &[text.as_bytes(), &[0]].concat())
}
