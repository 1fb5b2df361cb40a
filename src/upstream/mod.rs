//! Dial, handshake, verify. The names that a server may prove come in as data.

mod dial;
pub mod http;
pub mod rpc;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustls::client::UnbufferedClientConnection;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, CommonState};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::config::ClusterSettings;
pub use crate::net::{Age, Dns};
use crate::protocol::Protocol;
use crate::relay::Link;
use crate::telemetry::{Failure, Handshake, TlsReason};
pub use crate::tls::Claim;
use crate::tls::{Certificate, Identity};
use crate::tls::{Fault, NameCheck, attach_kernel_tls, classify, handshake, trust};
pub use classify::dismissed;
use dial::Dialer;
pub use dial::{Dialled, OwnConnection};

/// A resumed session shows the certificate that it began with, so sessions must not go on for ever.
const SESSIONS_LIFETIME: Duration = Duration::from_secs(300);

pub struct Upstream {
    pub dns: Dns,
    pub settings: ClusterSettings,
    dialer: Dialer,
    tls: Mutex<Tls>,
    timeout: Duration,
    ktls: bool,
}

/// A connection whose server has proved its chain and its name.
pub struct Verified {
    pub stream: TlsStream<TcpStream>,
    pub certificate: Certificate,
    mark: OwnConnection,
}

/// The identity, and the configuration that was last made from it, and when.
struct Tls {
    identity: watch::Receiver<Arc<Identity>>,
    config: Option<(Arc<ClientConfig>, Instant)>,
}

impl Upstream {
    pub fn new(
        settings: ClusterSettings,
        identity: watch::Receiver<Arc<Identity>>,
        timeout: Duration,
        ktls: bool,
    ) -> Self {
        Self {
            dns: Dns::default(),
            settings,
            dialer: Dialer::default(),
            tls: Mutex::new(Tls { identity, config: None }),
            timeout,
            ktls,
        }
    }

    pub async fn dial(&self, address: SocketAddr) -> Result<Dialled, Failure> {
        self.dialer.dial(address, self.timeout).await
    }

    /// Whether an accepted connection is one of the sidecar's own.
    pub fn came_back(&self, accepted: &TcpStream, source: SocketAddr, destination: SocketAddr) -> bool {
        self.dialer.came_back(accepted, source, destination)
    }

    /// mTLS for the data path. The link exists only once the server's chain and name hold.
    pub async fn secure(
        &self,
        mut socket: TcpStream,
        address: SocketAddr,
        claims: &[Claim],
        protocol: Protocol,
    ) -> Result<(Link, Handshake), Failure> {
        let in_kernel = self.ktls && attach_kernel_tls(&socket).is_ok();
        let started = Instant::now();
        let mut connection =
            UnbufferedClientConnection::new_with_alpn(self.config(), self.sni(address), protocol.alpn())
                .map_err(|error| Failure::tls(TlsReason::ProtocolError, error))?;
        if let Err(fault) = self.in_time(handshake::complete(&mut socket, &mut connection)).await {
            return Err(classify::in_handshake(
                &fault,
                connection.protocol_version().is_some(),
                &self.identity().pair.leaf,
            ));
        }
        let duration = started.elapsed();
        let server_expiry = self.verify(&connection, address, claims).await?.not_after;
        let link = match in_kernel {
            true => {
                Link::kernel_tls(socket, connection).map_err(|fault| Failure::tls(TlsReason::ProtocolError, fault))?
            }
            false => Link::user_tls(socket, connection),
        };
        Ok((link, Handshake { duration, server_expiry }))
    }

    /// mTLS for the sidecar's own requests, verified in the same way.
    pub async fn open_stream(
        &self,
        address: SocketAddr,
        claims: &[Claim],
        protocol: Protocol,
    ) -> Result<(TlsStream<TcpStream>, OwnConnection), Failure> {
        let Verified { stream, mark, .. } = self.shake_hands(self.dial(address).await?, claims, protocol).await?;
        Ok((stream, mark))
    }

    /// The second half of [`Self::open_stream`], for a caller that tells the steps apart.
    pub async fn shake_hands(
        &self,
        dialled: Dialled,
        claims: &[Claim],
        protocol: Protocol,
    ) -> Result<Verified, Failure> {
        let Dialled { socket, address, mark } = dialled;
        let connector = TlsConnector::from(self.config());
        let connect = connector.with_alpn(protocol.alpn()).connect(self.sni(address), socket);
        let stream = self.in_time(async { connect.await.map_err(classify::unwrap_io) }).await;
        let stream =
            stream.map_err(|fault| mark.explain(classify::in_handshake(&fault, false, &self.identity().pair.leaf)))?;
        let certificate = self.verify(stream.get_ref().1, address, claims).await?;
        Ok(Verified { stream, certificate, mark })
    }

    /// The TLS failure behind a fault that came after the handshake, if there is one.
    pub fn explain(&self, fault: &Fault) -> Option<Failure> {
        classify::after_handshake(fault, &self.identity().pair.leaf)
    }

    fn identity(&self) -> Arc<Identity> {
        self.tls.lock().identity.borrow().clone()
    }

    fn config(&self) -> Arc<ClientConfig> {
        let Tls { identity, config } = &mut *self.tls.lock();
        let identity = identity.borrow_and_update();
        config.take_if(|(_, made)| identity.has_changed() || made.elapsed() > SESSIONS_LIFETIME);
        config.get_or_insert_with(|| (trust::client_config(identity.clone(), self.ktls), Instant::now())).0.clone()
    }

    /// An IP address sends no SNI, and keeps each member's sessions apart.
    fn sni(&self, address: SocketAddr) -> ServerName<'static> {
        self.settings.server_name.first().cloned().unwrap_or_else(|| address.ip().into())
    }

    async fn in_time<T>(&self, handshake: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
        time::timeout(self.timeout, handshake).await.unwrap_or_else(|_| {
            Err(std::io::Error::new(std::io::ErrorKind::TimedOut, format!("not finished in {:?}", self.timeout)).into())
        })
    }

    /// After a failure every session is forgotten, so that the next handshake sees a mended certificate.
    async fn verify(
        &self,
        connection: &CommonState,
        address: SocketAddr,
        claims: &[Claim],
    ) -> Result<Certificate, Failure> {
        self.check_dates_and_name(connection, address, claims).await.inspect_err(|_| self.tls.lock().config = None)
    }

    /// On every connection: a resumed session has shown neither.
    async fn check_dates_and_name(
        &self,
        connection: &CommonState,
        address: SocketAddr,
        claims: &[Claim],
    ) -> Result<Certificate, Failure> {
        let der = connection.peer_certificates().and_then(|chain| chain.first());
        let Some((der, certificate)) = der.and_then(|der| Some((der, Certificate::parse(der)?))) else {
            return Err(Failure::tls(TlsReason::ServerCertInvalid, "it cannot be parsed"));
        };
        if let Some(problem) = certificate.date_problem() {
            return Err(Failure::tls(TlsReason::ServerExpired, format!("it {problem}")));
        }
        NameCheck { settings: &self.settings, dns: &self.dns, ip: address.ip(), der, certificate: &certificate }
            .run(claims, self.timeout)
            .await?;
        Ok(certificate)
    }
}
