//! A TLS server that a test scripts, for what etcd cannot be made to do on request.

use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{CipherSuite, RootCertStore, ServerConfig, ServerConnection, StreamOwned};

use super::{Lab, Leaf, SPARE_IP, path, patience};

pub const TLS12: CipherSuite = CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256;
pub const TLS13: CipherSuite = CipherSuite::TLS13_AES_128_GCM_SHA256;

pub type ServerStream = StreamOwned<ServerConnection, TcpStream>;

impl Lab {
    /// Serves mTLS with one cipher suite at port 2379 of a new host, and returns the address.
    /// `serve` gets each connection but HTTP/2 ones, which leaves out the sidecar's own calls.
    pub fn tls_server(&self, suite: CipherSuite, serve: impl Fn(&mut ServerStream) + Send + Sync + 'static) -> String {
        self.tls_server_with_h2(suite, move |stream| {
            if stream.conn.alpn_protocol() != Some(b"h2") {
                serve(stream);
            }
        })
    }

    pub fn tls_server_with_h2(
        &self,
        suite: CipherSuite,
        serve: impl Fn(&mut ServerStream) + Send + Sync + 'static,
    ) -> String {
        let listener = self.outside(|| (200..250).find_map(|host| listen(&format!("10.79.0.{host}"))).unwrap());
        let address = listener.local_addr().unwrap();
        self.ca.issue("scripted", Leaf::server(&[&address.ip().to_string(), "scripted.lab"]));
        let (config, serve) = (server_config(suite), Arc::new(serve));
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let (config, serve) = (config.clone(), serve.clone());
                std::thread::spawn(move || {
                    socket.set_read_timeout(Some(patience())).unwrap();
                    let mut stream = StreamOwned::new(ServerConnection::new(config).unwrap(), socket);
                    if stream.conn.complete_io(&mut stream.sock).is_ok() {
                        serve(&mut stream);
                    }
                    // Closing with unread bytes would send a reset, which can overtake an alert.
                    _ = stream.sock.shutdown(std::net::Shutdown::Write);
                    _ = std::io::copy(&mut stream.sock, &mut std::io::sink());
                });
            }
        });
        address.to_string()
    }

    /// A plain listener at the spare host.
    pub fn listen(&self, port: u16) -> TcpListener {
        self.outside(|| TcpListener::bind((SPARE_IP, port)).unwrap())
    }
}

fn listen(ip: &str) -> Option<TcpListener> {
    super::sh(&format!("ip address replace {ip}/16 dev hosts")).ok();
    TcpListener::bind((ip, 2379)).ok()
}

fn server_config(suite: CipherSuite) -> Arc<ServerConfig> {
    let mut provider = rustls::crypto::aws_lc_rs::default_provider();
    provider.cipher_suites.retain(|offered| offered.suite() == suite);
    let version = provider.cipher_suites[0].version();
    let certificate = |name| CertificateDer::from_pem_file(path(name)).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(certificate("ca.crt")).unwrap();
    let provider = Arc::new(provider);
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build().unwrap();
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[version])
        .unwrap()
        .with_client_cert_verifier(verifier)
        .with_single_cert(
            vec![certificate("scripted.crt")],
            PrivateKeyDer::from_pem_file(path("scripted.key")).unwrap(),
        )
        .unwrap();
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    config.into()
}
