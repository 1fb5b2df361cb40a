//! What an app's ClientHello asks for.

use rustls::server::Acceptor;
use rustls::{CipherSuite, NamedGroup, SignatureScheme};

use super::odd_sni;
use crate::net::HostPort;

/// The limit on a hello, which is several times the size of one with a post-quantum key and a ticket.
const MAX_HELLO: usize = 16 * 1024;

#[derive(Debug, PartialEq, Eq)]
pub struct ClientHello {
    /// `None` if the app dialled an address.
    pub server_name: Option<String>,
    pub alpn: Vec<Vec<u8>>,
    pub(super) has_odd_name: bool,
    pub(super) key_kind: KeyKind,
}

/// The kind of key that the server's certificate must have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyKind {
    /// P-256, whose handshakes cost far less.
    Ecdsa,
    Rsa,
}

impl ClientHello {
    /// `None` until it is whole. It may come in any number of records.
    pub fn parse(bytes: &[u8]) -> Option<Result<Self, &'static str>> {
        let declared = bytes.get(6..9).filter(|_| bytes[3..5] >= [0, 4][..]);
        if bytes.len() > 2 * MAX_HELLO || declared.is_some_and(|length| length > &(MAX_HELLO as u32).to_be_bytes()[1..])
        {
            return Some(Err("it is larger than 16 KiB"));
        }
        let mut bytes = bytes.to_vec();
        let odd_name = odd_sni::hide(&mut bytes);
        let (mut acceptor, mut unread) = (Acceptor::default(), &bytes[..]);
        while !unread.is_empty() {
            let accepted = acceptor.read_tls(&mut unread).ok().and_then(|_| acceptor.accept().ok());
            let Some(accepted) = accepted else { return Some(Err("it is malformed, or older than TLS 1.2")) };
            if let Some(accepted) = accepted {
                let hello = accepted.client_hello();
                let alpn = hello.alpn().into_iter().flatten().map(Vec::from).collect();
                let endpoint = odd_name.as_ref().and_then(|name| HostPort::endpoint(name).ok());
                let server_name =
                    hello.server_name().or(endpoint.as_ref().and_then(HostPort::server_name)).map(str::to_owned);
                return Some(Ok(Self {
                    server_name,
                    alpn,
                    has_odd_name: odd_name.is_some(),
                    key_kind: KeyKind::for_hello(&hello),
                }));
            }
        }
        None
    }

    /// Turns the bytes that were parsed into those that the server is to be given.
    pub fn prepare(&self, bytes: &mut [u8]) {
        if self.has_odd_name {
            odd_sni::hide(bytes);
        }
    }
}

impl KeyKind {
    fn for_hello(hello: &rustls::server::ClientHello<'_>) -> Self {
        // In TLS 1.2 the groups also limit the curve of the certificate's key.
        let has_curve = hello.named_groups().is_none_or(|groups| groups.contains(&NamedGroup::secp256r1));
        let allows_ecdsa = |suite: &CipherSuite| match suite {
            CipherSuite::TLS13_AES_128_GCM_SHA256
            | CipherSuite::TLS13_AES_256_GCM_SHA384
            | CipherSuite::TLS13_CHACHA20_POLY1305_SHA256 => true,
            CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256
            | CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384
            | CipherSuite::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256 => has_curve,
            _ => false,
        };
        let takes_ecdsa = hello.signature_schemes().contains(&SignatureScheme::ECDSA_NISTP256_SHA256)
            && hello.cipher_suites().iter().any(allows_ecdsa);
        if takes_ecdsa { Self::Ecdsa } else { Self::Rsa }
    }
}

#[cfg(test)]
mod tests {
    use rustls::{ClientConfig, ClientConnection, RootCertStore};

    use super::*;

    fn hello() -> Vec<u8> {
        let builder = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let mut config = builder
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(RootCertStore::empty())
            .with_no_client_auth();
        config.alpn_protocols = vec![b"h2".into()];
        let mut bytes = Vec::new();
        ClientConnection::new(config.into(), "Etcd.lab".try_into().unwrap()).unwrap().write_tls(&mut bytes).unwrap();
        bytes
    }

    #[test]
    fn a_hello_is_read_once_it_is_whole_in_records_of_any_size() {
        for size in [1, 3, 100, 9999] {
            let record = |piece: &[u8]| [&[22, 3, 1], &(piece.len() as u16).to_be_bytes()[..], piece].concat();
            let bytes: Vec<u8> = hello()[5..].chunks(size).flat_map(record).collect();
            assert!((0..bytes.len()).step_by(7).all(|length| ClientHello::parse(&bytes[..length]).is_none()));
            let expected = ClientHello {
                server_name: Some("etcd.lab".into()),
                alpn: vec![b"h2".into()],
                has_odd_name: false,
                key_kind: KeyKind::Ecdsa,
            };
            assert_eq!(ClientHello::parse(&bytes), Some(Ok(expected)), "{size}");
        }
    }

    #[test]
    fn a_hello_that_declares_too_much_is_refused_before_it_comes() {
        assert_eq!(ClientHello::parse(&[22, 3, 1, 64, 0, 1, 0, 64, 1]), Some(Err("it is larger than 16 KiB")));
        assert_eq!(ClientHello::parse(&[22, 3, 1, 64, 0, 1, 0, 64, 0]), None);
    }
}
