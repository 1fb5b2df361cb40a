//! Routes that take a socket which is bound to an interface to the sidecar. Every socket to a link-local address is one.
//!
//! REDIRECT sends a connection to loopback. A bound socket may use only its own interface's routes, so its SYN would be
//! lost, and no rule can tell it from another to refuse it. So each interface gets a local route to loopback. That lets
//! nothing in: the kernel checks a packet for loopback before it looks for a route.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use socket2::{Domain, Protocol, Socket, Type};

use super::nftables::attribute;
use crate::net::interface_indexes;

/// Any number above 0 leaves loopback's own route first.
const METRIC: u32 = 2379;

pub fn add() {
    change(libc::RTM_NEWROUTE, libc::NLM_F_CREATE | libc::NLM_F_APPEND);
}

pub fn remove() {
    change(libc::RTM_DELROUTE, 0);
}

/// The kernel refuses a route that is there already, and one for an interface that is down or lacks the family. No
/// refusal is an error, since the rules serve every other socket without these routes.
fn change(kind: u16, flags: i32) {
    let protocol = Protocol::from(libc::NETLINK_ROUTE);
    let Ok(socket) = Socket::new(Domain::from(libc::AF_NETLINK), Type::RAW, Some(protocol)) else { return };
    for interface in interface_indexes().unwrap_or_default() {
        for loopback in [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()] {
            _ = socket.send(&message(kind, flags, &route(loopback, interface)));
        }
    }
}

/// An `rtmsg` and its attributes.
fn route(loopback: IpAddr, interface: u32) -> Vec<u8> {
    let (family, address) = match loopback {
        IpAddr::V4(ip) => (libc::AF_INET, ip.octets().to_vec()),
        IpAddr::V6(ip) => (libc::AF_INET6, ip.octets().to_vec()),
    };
    let prefix_length = address.len() as u8 * 8;
    [
        &[family as u8, prefix_length, 0, 0][..],
        &[libc::RT_TABLE_LOCAL, libc::RTPROT_STATIC, libc::RT_SCOPE_HOST, libc::RTN_LOCAL],
        &[0; 4],
        &attribute(libc::RTA_DST, &address),
        &attribute(libc::RTA_OIF, &interface.to_ne_bytes()),
        &attribute(libc::RTA_PRIORITY, &METRIC.to_ne_bytes()),
    ]
    .concat()
}

fn message(kind: u16, flags: i32, body: &[u8]) -> Vec<u8> {
    let length = (size_of::<libc::nlmsghdr>() + body.len()) as u32;
    let flags = (flags | libc::NLM_F_REQUEST) as u16;
    [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body].concat()
}
