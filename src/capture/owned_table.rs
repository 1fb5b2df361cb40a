//! A second copy of the redirect rules, in an nftables table that a firewall cannot flush.
//!
//! Putting flushed rules back leaves a gap, however fast it is done. In that gap new connections would leave in
//! plaintext, and so would the next packets of open ones, because the kernel stops translating addresses when its
//! last NAT chain goes.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use ipnet::IpNet;

use super::netlink::{self, Expression};
use super::policy::{Clause, Hosts};
use super::{Policy, Verdict};
use crate::config::InitSettings;

const NAME: &str = "etcd_sidecar_watch";
/// Just before iptables' `nat` table, where a Service's or a mesh's rule could take the connection.
const PRIORITY: i32 = libc::NF_IP_PRI_NAT_DST - 1;

/// The table exists until this is dropped, or the process ends.
pub struct OwnedTable {
    _socket: OwnedFd,
}

impl OwnedTable {
    /// Needs Linux 5.12.
    pub fn create(settings: &InitSettings) -> io::Result<Self> {
        let exempt = [&settings.proxy_uid].into_iter().chain(&settings.exempt_uids);
        let mut rules: Vec<_> = exempt.map(|uid| [from_uid(*uid), vec![Expression::Accept]].concat()).collect();
        rules.extend(settings.exempt_marks.iter().map(|mark| {
            let [mask, value] = [mark.mask, mark.value].map(|number| number.to_ne_bytes().into());
            vec![Expression::LoadMark, Expression::Mask(mask), Expression::Equals(value), Expression::Accept]
        }));
        let redirect = vec![Expression::Load(settings.capture.capture_port.to_be_bytes().into()), Expression::Redirect];
        let senders = match settings.capture_uids.as_slice() {
            [] => vec![Vec::new()],
            uids => uids.iter().copied().map(from_uid).collect(),
        };
        for clause in Policy::new(&settings.capture).clauses() {
            match clause.verdict {
                Verdict::Exempt(_) => rules.push([matching(clause), vec![Expression::Accept]].concat()),
                Verdict::Etcd | Verdict::HttpProxy => {
                    rules.extend(senders.iter().map(|sender| [&matching(clause)[..], sender, &redirect].concat()));
                }
            }
        }
        Ok(Self { _socket: netlink::create_owned_table(NAME, PRIORITY, &rules)? })
    }
}

fn matching(clause: &Clause) -> Vec<Expression> {
    let mut expressions = vec![Expression::LoadProtocol, Expression::Equals(vec![libc::IPPROTO_TCP as u8])];
    if let Some(port) = clause.port {
        expressions.extend([Expression::LoadDestinationPort, Expression::Equals(port.to_be_bytes().into())]);
    }
    expressions.extend(match clause.hosts {
        Hosts::Any => Vec::new(),
        Hosts::Local => {
            vec![Expression::LoadAddressType, Expression::Equals(u32::from(libc::RTN_LOCAL).to_ne_bytes().into())]
        }
        Hosts::In(network) => to_network(network),
    });
    expressions
}

fn to_network(network: IpNet) -> Vec<Expression> {
    let (family, offset, length) = match network {
        IpNet::V4(_) => (libc::NFPROTO_IPV4, 16, 4),
        IpNet::V6(_) => (libc::NFPROTO_IPV6, 24, 16),
    };
    let octets = |ip| match ip {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    vec![
        Expression::LoadFamily,
        Expression::Equals(vec![family as u8]),
        Expression::LoadIpHeader { offset, length },
        Expression::Mask(octets(network.netmask())),
        Expression::Equals(octets(network.network())),
    ]
}

fn from_uid(uid: u32) -> Vec<Expression> {
    vec![Expression::LoadUid, Expression::Equals(uid.to_ne_bytes().into())]
}
