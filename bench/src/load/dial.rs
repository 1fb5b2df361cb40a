//! The app's connections. They always dial etcd's own address, and the pod's rules do the rest.

use std::io::ErrorKind;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, bail};
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{default_provider, kx_group};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::net::{TcpSocket, TcpStream};
use tokio_rustls::TlsConnector;

use crate::lab::{DIR, ETCD};
use crate::workload::Wire;

/// A read that is larger than the buffer goes past it.
const UNBUFFERED: usize = 1;
/// Below the range that the proxies dial from. A connection from a port that a proxy has just used would inherit that
/// connection's exemption from capture, and be refused by the guard chain.
const SOURCE_PORTS: Range<u16> = 1024..15_000;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

#[derive(Clone)]
pub struct Dialer {
    tls: Option<TlsConnector>,
    read_buffer: usize,
}

impl Dialer {
    pub fn plaintext() -> Self {
        Self { tls: None, read_buffer: UNBUFFERED }
    }

    pub fn mtls(wire: Wire) -> Result<Self> {
        Self::tls(wire, true)
    }

    /// With no client certificate. It also trusts the CA of the sidecars.
    pub fn https() -> Result<Self> {
        Self::tls(Wire::Https, false)
    }

    fn tls(wire: Wire, has_identity: bool) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(format!("{DIR}/ca.crt"))?)?;
        roots.add_parsable_certificates(CertificateDer::from_pem_file(format!("{DIR}/scratch/app-ca.crt")));
        let provider = CryptoProvider { kx_groups: vec![kx_group::X25519], ..default_provider() };
        let builder = ClientConfig::builder_with_provider(Arc::new(provider));
        let builder = builder.with_safe_default_protocol_versions()?.with_root_certificates(roots);
        let mut config = match has_identity {
            true => builder.with_client_auth_cert(
                vec![CertificateDer::from_pem_file(format!("{DIR}/app.crt"))?],
                PrivateKeyDer::from_pem_file(format!("{DIR}/app.key"))?,
            )?,
            false => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![wire.alpn().into()];
        Ok(Self { tls: Some(Arc::new(config).into()), read_buffer: UNBUFFERED })
    }

    /// For large replies, which h2 and rustls would read a few KiB at a time.
    pub fn with_large_reads(&self) -> Self {
        Self { read_buffer: 256 * 1024, ..self.clone() }
    }

    pub fn scheme(&self) -> &'static str {
        if self.tls.is_some() { "https" } else { "http" }
    }

    pub async fn dial(&self) -> Result<Box<dyn Stream>> {
        let socket = connect().await?;
        socket.set_nodelay(true)?;
        let socket = BufReader::with_capacity(self.read_buffer, socket);
        Ok(match &self.tls {
            Some(tls) => Box::new(tls.connect(ServerName::from(*ETCD.ip()), socket).await?),
            None => Box::new(socket),
        })
    }
}

pub async fn connect() -> Result<TcpStream> {
    static TURN: AtomicUsize = AtomicUsize::new(0);
    for _ in SOURCE_PORTS {
        let port = SOURCE_PORTS.start + (TURN.fetch_add(1, Ordering::Relaxed) % SOURCE_PORTS.len()) as u16;
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind((Ipv4Addr::UNSPECIFIED, port).into())?;
        match socket.connect(ETCD.into()).await {
            Err(error) if error.kind() == ErrorKind::AddrNotAvailable => {}
            connected => return Ok(connected?),
        }
    }
    bail!("the app has no free source port")
}
