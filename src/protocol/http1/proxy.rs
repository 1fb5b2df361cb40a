//! Requests that an app addressed to its HTTP proxy.

use super::head::{BAD_HEAD, MAX_HEADERS, head_length, is_header, lines, origin_form};
use crate::net::HostPort;
use crate::protocol::{MAX_HEAD, Malformed, Protocol};

/// The first request of some bytes that were sent to a proxy.
#[derive(Debug, PartialEq, Eq)]
pub struct ProxyRequest {
    /// `None` for a request in origin form, which is meant for the proxy's address itself.
    pub target: Option<HostPort>,
    pub connect: bool,
    pub head_length: usize,
}

impl ProxyRequest {
    /// Whether the bytes start with CONNECT or an absolute URI. `None` until there are enough to tell.
    pub fn starts(bytes: &[u8]) -> Option<bool> {
        const SCHEME: &[u8] = b"http:";
        if Protocol::sniff(bytes)? != Protocol::Http1 {
            return Some(false);
        }
        let (verb, target) = bytes.split_at(memchr::memchr(b' ', bytes)? + 1);
        let known = target.len().min(SCHEME.len());
        match target[..known].eq_ignore_ascii_case(&SCHEME[..known]) {
            _ if verb == b"CONNECT " => Some(true),
            true => (known == SCHEME.len()).then_some(true),
            false => Some(false),
        }
    }

    /// `None` until the head is complete.
    pub fn parse(bytes: &[u8]) -> Result<Option<Self>, Malformed> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        request.parse(bytes).map_err(|_| BAD_HEAD)?;
        match (head_length(&[], bytes), request.method, request.path) {
            (Some(head_length), Some(verb), Some(target)) => {
                Ok(Some(Self { target: target_of(verb, target)?, connect: verb == "CONNECT", head_length }))
            }
            (None, ..) if bytes.len() <= MAX_HEAD => Ok(None),
            _ => Err(BAD_HEAD),
        }
    }
}

/// A run of requests on a proxy connection that all go to the same upstream.
pub struct ProxyLeg {
    pub etcd_ports: Vec<u16>,
    /// Set if the target may be etcd: each such target gets a leg of its own.
    pub target: Option<HostPort>,
    /// Whether the upstream is a member, and not the proxy.
    pub direct: bool,
}

impl ProxyLeg {
    /// Loopback counts, because an alias or a listener may be there.
    pub fn may_be_etcd(target: &HostPort, etcd_ports: &[u16]) -> bool {
        etcd_ports.contains(&target.port) || target.is_local()
    }

    pub(super) fn carries(&self, verb: &str, target: &str) -> Result<bool, Malformed> {
        let target = target_of(verb, target)?.filter(|target| Self::may_be_etcd(target, &self.etcd_ports));
        Ok(target == self.target && !(self.direct && verb == "CONNECT"))
    }
}

/// The head as a member should see it: in origin form, and without what was meant for the proxy.
pub(super) fn for_member(head: &[u8], verb: &str, target: &str, minor_version: u8) -> Vec<u8> {
    let path = origin_form(target);
    let slash = if path.starts_with('/') { "" } else { "/" };
    let mut output = format!("{verb} {slash}{path} HTTP/1.{minor_version}\r\n").into_bytes();
    for line in lines(head.trim_ascii_start()).skip(1) {
        if !is_header(line, "proxy-authorization") && !is_header(line, "proxy-connection") {
            output.extend_from_slice(line);
        }
    }
    output
}

fn target_of(verb: &str, target: &str) -> Result<Option<HostPort>, Malformed> {
    let parsed = match target.split_once("://") {
        _ if verb == "CONNECT" => HostPort::from_authority(target, 443),
        _ if target.starts_with('/') || target == "*" => return Ok(None),
        Some((scheme, _)) if scheme.eq_ignore_ascii_case("ftp") => return Ok(None),
        _ => HostPort::from_url(target),
    };
    // A target that cannot be read might be etcd's, and must not leave in plaintext.
    parsed.map(Some).ok_or(Malformed("a request to an HTTP proxy has no readable target"))
}
