//! What a connection's first bytes decide.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::http1::MAX_HEADERS;
use super::http2::frame::frames;
use super::{MAX_HEAD, PREFACE};
use crate::net::HostPort;

/// Longer than any registered HTTP method.
const MAX_METHOD: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Http2,
    Http1,
    Tls,
    Other,
}

/// A digest of an HTTP/2 client's first frame. Its SETTINGS tell one gRPC library from another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Greeting(u64);

impl Greeting {
    /// `None` until the frame is whole.
    pub fn of(bytes: &[u8]) -> Option<Self> {
        let (_, settings) = frames(bytes.get(PREFACE.len()..)?).next()?;
        Some(Self(BuildHasherDefault::<DefaultHasher>::default().hash_one(settings?)))
    }
}

impl Protocol {
    /// `None` until there are enough bytes to tell.
    pub fn sniff(bytes: &[u8]) -> Option<Self> {
        if bytes.starts_with(PREFACE) {
            return Some(Self::Http2);
        }
        if PREFACE.starts_with(bytes) {
            return None;
        }
        // What passes for TLS leaves the pod as it is, so the whole start of a ClientHello must fit.
        match bytes {
            [0x16, 3, 0..=4, 0..=0x40, _, 1, ..] => return Some(Self::Tls),
            [0x16] | [0x16, 3] | [0x16, 3, 0..=4] | [0x16, 3, 0..=4, 0..=0x40] | [0x16, 3, 0..=4, 0..=0x40, _] => {
                return None;
            }
            _ => {}
        }
        let method = bytes.iter().take(MAX_METHOD).take_while(|byte| byte.is_ascii_uppercase()).count();
        match bytes.get(method) {
            Some(b' ') if method > 0 => Some(Self::Http1),
            Some(_) => Some(Self::Other),
            None => None,
        }
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Http2 => "http2",
            Self::Http1 => "http1",
            Self::Tls => "tls",
            Self::Other => "other",
        }
    }

    /// What a TLS connection carries, by the ALPN protocol that was agreed.
    pub fn negotiated(alpn: Option<&[u8]>) -> Self {
        if alpn == Some(b"h2") { Self::Http2 } else { Self::Http1 }
    }

    /// etcd mishandles a client that offers both, so exactly one is offered.
    pub fn alpn(self) -> Vec<Vec<u8>> {
        match self {
            Self::Http2 => vec![b"h2".to_vec()],
            Self::Http1 => vec![b"http/1.1".to_vec()],
            Self::Tls | Self::Other => Vec::new(),
        }
    }
}

/// The random of the ClientHello that `bytes` start with, if they reach that far.
pub fn hello_random(bytes: &[u8]) -> Option<[u8; 32]> {
    // It follows the record's header, the message's header and a version.
    bytes.get(5 + 4 + 2..)?.first_chunk().copied()
}

/// The `Host` of the HTTP/1 request that `bytes` start with. `None` until there are enough bytes to tell.
pub fn request_host(bytes: &[u8]) -> Option<Option<HostPort>> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let is_partial = httparse::Request::new(&mut headers).parse(bytes).is_ok_and(|status| status.is_partial());
    match headers.iter().find(|header| header.name.eq_ignore_ascii_case("host")) {
        Some(host) => Some(str::from_utf8(host.value).ok().and_then(|host| HostPort::from_authority(host, 80))),
        None => (!is_partial || bytes.len() > MAX_HEAD).then_some(None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_read_once_its_line_is_whole() {
        let host = |head: &str| request_host(head.as_bytes()).map(|host| host.map(|host| host.host));
        assert_eq!(host("GET / HTTP/1.1\r\nA: b\r\nHOST: Etcd.lab:2379\r\nMore"), Some(Some("etcd.lab".into())));
        assert_eq!(host("GET / HTTP/1.1\r\nHost: etcd"), None);
        assert_eq!([host("GET / HTTP/1.0\r\n\r\n"), host("GET \0")], [Some(None), Some(None)]);
    }

    #[test]
    fn no_prefix_gives_another_answer_than_the_whole() {
        for (bytes, expected) in [
            (PREFACE, Protocol::Http2),
            (b"PUT /v2/keys/a HTTP/1.1\r\n", Protocol::Http1),
            (b"\x16\x03\x01\x02\x00\x01\x00", Protocol::Tls),
            (b"\x16\x03\x01\x02\x00plain", Protocol::Other),
            (b"\x16plain", Protocol::Other),
            (b"hello", Protocol::Other),
            (&[b'A'; 40], Protocol::Other),
        ] {
            assert_eq!(Protocol::sniff(bytes), Some(expected));
            for length in 0..bytes.len() {
                assert!(Protocol::sniff(&bytes[..length]).is_none_or(|seen| seen == expected));
            }
        }
    }
}
