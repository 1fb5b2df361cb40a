//! Both ends of a TLS connection from the sidecar to itself, with a key that is made for the purpose.

use std::error::Error;
use std::sync::Arc;

use rustls::client::UnbufferedClientConnection;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::server::UnbufferedServerConnection;
use rustls::{CipherSuite, ClientConfig, RootCertStore, ServerConfig};
use tokio::net::TcpStream;

use super::cipher_suites::CIPHER_SUITES;
use super::{Session, handshake};

const NAME: &str = "localhost";
/// What etcd picks on a processor with AES instructions.
const SUITE: CipherSuite = CipherSuite::TLS13_AES_128_GCM_SHA256;

pub struct SelfSigned {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

impl SelfSigned {
    pub fn new() -> Result<Self, Box<dyn Error>> {
        let made = rcgen::generate_simple_self_signed([NAME.to_owned()])?;
        let cipher_suites = CIPHER_SUITES.iter().copied().filter(|suite| suite.suite() == SUITE).collect();
        let provider = Arc::new(CryptoProvider { cipher_suites, ..aws_lc_rs::default_provider() });
        let mut roots = RootCertStore::empty();
        roots.add(made.cert.der().clone())?;
        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        client.enable_secret_extraction = true;
        let server = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![made.cert.der().clone()], made.signing_key.into())?;
        Ok(Self { client: client.into(), server: server.into() })
    }

    pub async fn connect(&self, socket: &mut TcpStream) -> Result<Session, Box<dyn Error>> {
        let mut connection = UnbufferedClientConnection::new(self.client.clone(), NAME.try_into()?)?;
        handshake::complete(socket, &mut connection, Vec::new(), |_| {}).await?;
        // The last flight waits for a first request, which comes only once the server has finished too.
        socket.set_nodelay(true)?;
        Ok(Session::Client(connection))
    }

    pub async fn accept(&self, socket: &mut TcpStream) -> Result<Session, Box<dyn Error>> {
        let mut connection = UnbufferedServerConnection::new(self.server.clone())?;
        handshake::complete(socket, &mut connection, Vec::new(), |_| {}).await?;
        Ok(Session::Server(connection))
    }
}
