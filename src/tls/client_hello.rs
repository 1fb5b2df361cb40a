//! What an app's ClientHello asks for.

use rustls::server::Acceptor;

/// The limit on a hello, which is several times the size of one with a post-quantum key and a ticket.
const MAX_HELLO: usize = 16 * 1024;

#[derive(Debug, PartialEq, Eq)]
pub struct ClientHello {
    /// `None` if the app dialled an address.
    pub server_name: Option<String>,
    pub alpn: Vec<Vec<u8>>,
}

impl ClientHello {
    /// `None` until it is whole. It may come in any number of records.
    pub fn parse(bytes: &[u8]) -> Option<Result<Self, &'static str>> {
        let declared = bytes.get(6..9).filter(|_| bytes[3..5] >= [0, 4][..]);
        if bytes.len() > 2 * MAX_HELLO || declared.is_some_and(|length| length > &(MAX_HELLO as u32).to_be_bytes()[1..])
        {
            return Some(Err("it is larger than 16 KiB"));
        }
        let (mut acceptor, mut unread) = (Acceptor::default(), bytes);
        while !unread.is_empty() {
            let accepted = acceptor.read_tls(&mut unread).ok().and_then(|_| acceptor.accept().ok());
            let Some(accepted) = accepted else { return Some(Err("it is malformed, or older than TLS 1.2")) };
            if let Some(accepted) = accepted {
                let hello = accepted.client_hello();
                let alpn = hello.alpn().into_iter().flatten().map(Vec::from).collect();
                return Some(Ok(Self { server_name: hello.server_name().map(str::to_owned), alpn }));
            }
        }
        None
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
            let expected = ClientHello { server_name: Some("etcd.lab".into()), alpn: vec![b"h2".into()] };
            assert_eq!(ClientHello::parse(&bytes), Some(Ok(expected)), "{size}");
        }
    }

    #[test]
    fn a_hello_that_declares_too_much_is_refused_before_it_comes() {
        assert_eq!(ClientHello::parse(&[22, 3, 1, 64, 0, 1, 0, 64, 1]), Some(Err("it is larger than 16 KiB")));
        assert_eq!(ClientHello::parse(&[22, 3, 1, 64, 0, 1, 0, 64, 0]), None);
    }
}
