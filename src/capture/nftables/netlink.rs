//! nftables' netlink protocol, for tables of the family `inet`. The numbers are from `linux/netfilter/nf_tables.h`.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::sys::socket::{self, AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType};

const NEW_TABLE: u16 = 0x0a00;
const DELETE_TABLE: u16 = 0x0a02;
const NEW_CHAIN: u16 = 0x0a03;
const NEW_RULE: u16 = 0x0a06;
const GET_RULE: u16 = 0x0a07;
const HEADER_SIZE: usize = 16;
/// The kernel sends no larger reply.
const MAX_REPLY: usize = 64 * 1024;

/// Changes to one table. The kernel makes all of them at once, or none.
pub struct Transaction {
    table: &'static str,
    messages: Vec<u8>,
}

impl Transaction {
    pub fn on(table: &'static str) -> Self {
        Self { table, messages: message(libc::NFNL_MSG_BATCH_BEGIN as u16, 0, &[]) }
    }

    /// Does nothing if the table exists.
    pub fn add_table(&mut self) {
        self.push(NEW_TABLE, libc::NLM_F_CREATE, &[]);
    }

    /// The table belongs to the socket that `commit` returns: `nft flush ruleset` skips it, no other process can change
    /// it, and it goes when that closes.
    pub fn add_owned_table(&mut self) {
        const OWNER: u32 = 2;
        self.push(NEW_TABLE, libc::NLM_F_CREATE | libc::NLM_F_EXCL, &[number(2, OWNER)]);
    }

    pub fn delete_table(&mut self) {
        self.push(DELETE_TABLE, 0, &[]);
    }

    /// With a `hook`, which is a type and a priority, the chain sees outgoing packets.
    pub fn add_chain(&mut self, name: &str, hook: Option<(&str, i32)>) {
        let mut attributes = vec![text(3, name)];
        if let Some((kind, priority)) = hook {
            let hook = nested(4, &[number(1, libc::NF_INET_LOCAL_OUT as u32), number(2, priority as u32)]);
            attributes.extend([hook, text(7, kind)]);
        }
        self.push(NEW_CHAIN, libc::NLM_F_CREATE, &attributes);
    }

    pub fn add_rule(&mut self, chain: &str, expressions: &[Vec<u8>], comment: &str) {
        // The user data is a type, which is 0 for a comment, a length and the text.
        let user_data = [&[0, comment.len() as u8 + 1], comment.as_bytes(), &[0]].concat();
        let attributes = [text(2, chain), nested(4, expressions), attribute(7, &user_data)];
        self.push(NEW_RULE, libc::NLM_F_CREATE | libc::NLM_F_APPEND, &attributes);
    }

    pub fn commit(mut self) -> io::Result<OwnedFd> {
        self.messages.extend(message(libc::NFNL_MSG_BATCH_END as u16, 0, &[]));
        let socket = open(0)?;
        socket::setsockopt(&socket, socket::sockopt::SndBufForce, &self.messages.len().max(MAX_REPLY)).ok();
        request(&socket, &self.messages).map(|_| socket)
    }

    fn push(&mut self, kind: u16, flags: i32, attributes: &[Vec<u8>]) {
        self.messages.extend(message(kind, flags, &[text(1, self.table), attributes.concat()].concat()));
    }
}

/// The messages that describe a table's rules. Each has the table's name once. There are none if the table is missing.
pub fn dump_rules(table: &str) -> io::Result<Vec<u8>> {
    request(&open(0)?, &message(GET_RULE, libc::NLM_F_DUMP, &text(1, table)))
}

/// A socket on which the kernel announces every change to the ruleset.
pub fn subscribe() -> io::Result<OwnedFd> {
    open(1 << (libc::NFNLGRP_NFTABLES - 1))
}

pub fn attribute(kind: u16, payload: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + payload.len() as u16).to_ne_bytes()[..], &kind.to_ne_bytes(), payload].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | libc::NLA_F_NESTED as u16, &attributes.concat())
}

pub fn number(kind: u16, number: u32) -> Vec<u8> {
    attribute(kind, &number.to_be_bytes())
}

pub fn text(kind: u16, text: &str) -> Vec<u8> {
    attribute(kind, &[text.as_bytes(), &[0]].concat())
}

/// Returns all replies. The kernel makes them during these calls, so none has to be waited for.
fn request(socket: &OwnedFd, messages: &[u8]) -> io::Result<Vec<u8>> {
    socket::send(socket.as_raw_fd(), messages, MsgFlags::empty())?;
    let (mut replies, mut buffer) = (Vec::new(), vec![0; MAX_REPLY]);
    loop {
        let reply = match socket::recv(socket.as_raw_fd(), &mut buffer, MsgFlags::empty()) {
            Err(nix::Error::EAGAIN) => return Ok(replies),
            received => &buffer[..received?],
        };
        // No acknowledgement is asked for, so a message of this type is always a failure.
        if let Some(&[_, _, _, _, low, high, .., a, b, c, d]) = reply.first_chunk::<{ HEADER_SIZE + 4 }>()
            && u16::from_ne_bytes([low, high]) == libc::NLMSG_ERROR as u16
        {
            return Err(io::Error::from_raw_os_error(i32::from_ne_bytes([a, b, c, d]).wrapping_neg()));
        }
        replies.extend_from_slice(reply);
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
