//! The parts of a rule, each as `nft` spells it and as the kernel's expressions.

use std::net::IpAddr;

use ipnet::IpNet;

use super::netlink::{attribute, nested, number, text};
use crate::capture::rules::{Action, Condition, Rule};
use crate::config::Mark;

/// The register that every expression here loads into or reads.
const REGISTER: u32 = 1;

#[derive(Default)]
pub struct Statement {
    pub text: String,
    /// They run in order, until a comparison fails.
    pub expressions: Vec<Vec<u8>>,
}

impl Statement {
    pub fn of(rule: &Rule) -> Self {
        let conditions = rule.conditions.iter().fold(Self::tcp(), |all, condition| all.and(Self::test(*condition)));
        conditions.and(Self::take(rule.action))
    }

    /// Jumps to a chain if the packet is a SYN, or with `is_reply`, the reply to one.
    pub fn jump_on_syn(is_reply: bool, chain: &str) -> Self {
        Self::syn(is_reply).and(Self::new(format!("jump {chain}"), [verdict(libc::NFT_JUMP, Some(chain))]))
    }

    /// Copies both ports of a captured SYN into its acknowledgement number, which means nothing without the ACK flag.
    /// `nft` could not load a saved ruleset that copied the source port alone, because of that field's type.
    pub fn note_source_port(capture_port: u16) -> Self {
        const ACKNOWLEDGEMENT: u32 = 8;
        const CHECKSUM: u32 = 16;
        let store = expression(
            "payload",
            &[
                number(5, REGISTER),
                number(2, libc::NFT_PAYLOAD_TRANSPORT_HEADER as u32),
                number(3, ACKNOWLEDGEMENT),
                number(4, 4),
                number(6, libc::NFT_PAYLOAD_CSUM_INET as u32),
                number(7, CHECKSUM),
            ],
        );
        let captured = Self::test(Condition::ToPort(capture_port)).and(Self::test(Condition::Redirected));
        Self::syn(false).and(captured).and(Self::new("tcp ackseq set @th,0,32", [tcp_header(0, 4), store]))
    }

    fn syn(is_reply: bool) -> Self {
        const FIN_SYN_RST_ACK: u8 = 0x17;
        let (words, flags) = if is_reply { ("syn | ack", 0x12) } else { ("syn", 0x02) };
        let expressions = [tcp_header(13, 1), mask(&[FIN_SYN_RST_ACK]), equals(&[flags])];
        let test = Self::new(format!("tcp flags & (fin | syn | rst | ack) == {words}"), expressions);
        Self::tcp().and(test)
    }

    fn new(text: impl Into<String>, expressions: impl Into<Vec<Vec<u8>>>) -> Self {
        Self { text: text.into(), expressions: expressions.into() }
    }

    fn and(self, next: Self) -> Self {
        Self::new(format!("{} {}", self.text, next.text).trim(), [self.expressions, next.expressions].concat())
    }

    fn tcp() -> Self {
        Self::new("meta l4proto tcp", [meta(libc::NFT_META_L4PROTO), equals(&[libc::IPPROTO_TCP as u8])])
    }

    fn test(condition: Condition) -> Self {
        let port = |port: u16| equals(&port.to_be_bytes());
        let original_port = || original(libc::NFT_CT_PROTO_DST);
        match condition {
            Condition::To(network) => Self::in_network("", network, [ip_header(16, 4), ip_header(24, 16)]),
            Condition::ToPort(to) => Self::new(format!("tcp dport {to}"), [tcp_header(2, 2), port(to)]),
            Condition::FromPort(from) => Self::new(format!("tcp sport {from}"), [tcp_header(0, 2), port(from)]),
            Condition::ToLocal => {
                const ADDRESS_TYPE: u32 = 3;
                const OF_DESTINATION: u32 = 2;
                let load =
                    expression("fib", &[number(1, REGISTER), number(2, ADDRESS_TYPE), number(3, OF_DESTINATION)]);
                Self::new("fib daddr type local", [load, equals(&u32::from(libc::RTN_LOCAL).to_ne_bytes())])
            }
            Condition::Uid(uid) => {
                Self::new(format!("meta skuid {uid}"), [meta(libc::NFT_META_SKUID), equals(&uid.to_ne_bytes())])
            }
            Condition::Mark(Mark { value, mask: bits }) => Self::new(
                format!("meta mark & {bits:#x} == {value:#x}"),
                [meta(libc::NFT_META_MARK), mask(&bits.to_ne_bytes()), equals(&value.to_ne_bytes())],
            ),
            Condition::Redirected => {
                const DESTINATION_NAT: u32 = 1 << 5;
                let load = expression("ct", &[number(1, REGISTER), number(2, libc::NFT_CT_STATUS as u32)]);
                Self::new("ct status dnat", [load, mask(&DESTINATION_NAT.to_ne_bytes()), differs(&[0; 4])])
            }
            Condition::RedirectedFrom(network, to) => {
                let loads = [libc::NFT_CT_DST_IP, libc::NFT_CT_DST_IP6].map(original);
                let network = network.map(|network| Self::in_network("ct original ", network, loads));
                let to = to.map(|to| Self::new(format!("ct original proto-dst {to}"), [original_port(), port(to)]));
                Self::test(Condition::Redirected).and(network.unwrap_or_default()).and(to.unwrap_or_default())
            }
            Condition::RedirectedFromOtherPort(to) => Self::test(Condition::Redirected).and(Self::new(
                format!("ct original proto-dst != {to}"),
                [original_port(), differs(&to.to_be_bytes())],
            )),
        }
    }

    /// The two expressions load the destination of IPv4 and of IPv6.
    fn in_network(source: &str, network: IpNet, [load_v4, load_v6]: [Vec<u8>; 2]) -> Self {
        let (word, family, load) = match network {
            IpNet::V4(_) => ("ip", libc::NFPROTO_IPV4, load_v4),
            IpNet::V6(_) => ("ip6", libc::NFPROTO_IPV6, load_v6),
        };
        let [bits, address] = [network.netmask(), network.network()].map(|ip| match ip {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        });
        let expressions = [meta(libc::NFT_META_NFPROTO), equals(&[family as u8]), load, mask(&bits), equals(&address)];
        Self::new(format!("{source}{word} daddr {network}"), expressions)
    }

    fn take(action: Action) -> Self {
        match action {
            Action::Return => Self::new("return", [verdict(libc::NFT_RETURN, None)]),
            Action::Drop => Self::new("drop", [verdict(libc::NF_DROP, None)]),
            // Only a translation hides a connection from other tables. This one keeps a canary at its closed port.
            Action::Bypass => Self::new("redirect", [expression("redir", &[])]),
            Action::Redirect(port) => {
                let load = expression("immediate", &[number(1, REGISTER), value(2, &port.to_be_bytes())]);
                Self::new(format!("redirect to :{port}"), [load, expression("redir", &[number(1, REGISTER)])])
            }
            Action::Reset => {
                let reset = expression("reject", &[number(1, libc::NFT_REJECT_TCP_RST as u32)]);
                Self::new("reject with tcp reset", [reset])
            }
        }
    }
}

fn meta(key: i32) -> Vec<u8> {
    expression("meta", &[number(1, REGISTER), number(2, key as u32)])
}

fn ip_header(offset: u32, length: u32) -> Vec<u8> {
    payload(libc::NFT_PAYLOAD_NETWORK_HEADER, offset, length)
}

fn tcp_header(offset: u32, length: u32) -> Vec<u8> {
    payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, offset, length)
}

fn payload(base: i32, offset: u32, length: u32) -> Vec<u8> {
    expression("payload", &[number(1, REGISTER), number(2, base as u32), number(3, offset), number(4, length)])
}

/// Loads a field of the connection as it was before NAT.
fn original(key: i32) -> Vec<u8> {
    expression("ct", &[number(1, REGISTER), number(2, key as u32), attribute(3, &[0])])
}

fn mask(bits: &[u8]) -> Vec<u8> {
    let (length, xor) = (number(3, bits.len() as u32), value(5, &vec![0; bits.len()]));
    expression("bitwise", &[number(1, REGISTER), number(2, REGISTER), length, value(4, bits), xor])
}

fn equals(bytes: &[u8]) -> Vec<u8> {
    compare(libc::NFT_CMP_EQ, bytes)
}

fn differs(bytes: &[u8]) -> Vec<u8> {
    compare(libc::NFT_CMP_NEQ, bytes)
}

fn compare(operator: i32, bytes: &[u8]) -> Vec<u8> {
    expression("cmp", &[number(1, REGISTER), number(2, operator as u32), value(3, bytes)])
}

fn verdict(code: i32, chain: Option<&str>) -> Vec<u8> {
    let verdict = nested(2, &[number(1, code as u32), chain.map(|chain| text(2, chain)).unwrap_or_default()]);
    expression("immediate", &[number(1, libc::NFT_REG_VERDICT as u32), nested(2, &[verdict])])
}

fn value(kind: u16, bytes: &[u8]) -> Vec<u8> {
    nested(kind, &[attribute(1, bytes)])
}

fn expression(name: &str, attributes: &[Vec<u8>]) -> Vec<u8> {
    nested(1, &[text(1, name), nested(2, attributes)])
}
