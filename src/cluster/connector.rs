//! Dial, handshake, verify. The names that a server may prove come in as data.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustls::client::UnbufferedClientConnection;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, CommonState, ProtocolVersion};
use tokio::sync::watch;
use tokio::time;

use crate::config::ClusterSettings;
use crate::net::http::{Reply, fetch};
use crate::net::{DialError, Dialer, Dialled, Dns, LoopMark, Signature};
use crate::protocol::{Protocol, hello_random};
use crate::relay::{Link, LinkStream, probe_when_silent};
use crate::telemetry::{ConnectReason, Failure, TlsReason};
use crate::tls::{
    Certificate, Claim, Fault, Identity, NameCheck, Session, attach_kernel_tls, classify, handshake, trust,
};

/// A resumed session shows the certificate that it began with, so sessions must not go on for ever.
const SESSIONS_TTL: Duration = Duration::from_secs(300);
/// A version or an error is all that a member is asked for over HTTP/1.
const MAX_HTTP_REPLY: usize = 64 * 1024;

pub struct Connector {
    pub dns: Dns,
    pub dialer: Dialer,
    pub settings: ClusterSettings,
    /// For each of TCP, TLS and a call.
    pub timeout: Duration,
    tls: Mutex<Tls>,
    ktls: bool,
}

/// An address, the name to ask it for, and the names that its server may prove.
#[derive(Clone)]
pub struct Target {
    pub address: SocketAddr,
    pub server_name: Option<String>,
    pub claims: Vec<Claim>,
}

/// A link that is ready for requests.
pub struct Connected {
    pub link: Link,
    pub address: SocketAddr,
    pub mark: LoopMark,
}

/// What a server has proved.
#[derive(Clone)]
pub struct Verified {
    pub certificate: Certificate,
    pub is_tls13: bool,
    pub alpn: Option<Vec<u8>>,
    pub handshake_duration: Duration,
}

/// The identity, and the configuration that was last made from it, and when.
struct Tls {
    identity: watch::Receiver<Arc<Identity>>,
    config: Option<(Arc<ClientConfig>, Instant)>,
}

impl Connector {
    pub fn new(
        settings: ClusterSettings,
        identity: watch::Receiver<Arc<Identity>>,
        timeout: Duration,
        ktls: bool,
    ) -> Arc<Self> {
        let tls = Mutex::new(Tls { identity, config: None });
        Arc::new(Self { dns: Dns::default(), dialer: Dialer::default(), settings, timeout, tls, ktls })
    }

    pub async fn dial(&self, address: SocketAddr) -> Result<Dialled, Failure> {
        let dialled = self.dialer.dial(address, self.timeout).await.map_err(|error| match error {
            DialError::Io(error) => connect_failure(&error),
            DialError::Timeout => Failure::connect(ConnectReason::Timeout, format!("no answer in {:?}", self.timeout)),
            DialError::Loop => own_uid_is_captured(),
        })?;
        probe_when_silent(&dialled.socket).map_err(|error| connect_failure(&error))?;
        Ok(dialled)
    }

    /// The link exists only once the server's chain and name hold.
    pub async fn handshake(
        &self,
        Dialled { mut socket, address, mark }: Dialled,
        target: &Target,
        alpn: Vec<Vec<u8>>,
    ) -> Result<(Connected, Verified), Failure> {
        let in_kernel = self.ktls && attach_kernel_tls(&socket).is_ok();
        let started = Instant::now();
        let mut connection = UnbufferedClientConnection::new_with_alpn(self.config(), self.sni(target), alpn)
            .map_err(|error| Failure::tls(TlsReason::ProtocolError, error))?;
        let mut hello_mark = None;
        let mark_hello = |flight: &[u8]| {
            if let (None, Some(random)) = (&hello_mark, hello_random(flight)) {
                hello_mark = Some(self.dialer.loops.mark(Signature::OwnHello(random)));
            }
        };
        if let Err(fault) =
            self.in_time(handshake::complete(&mut socket, &mut connection, Vec::new(), mark_hello)).await
        {
            return Err(if mark.has_returned() {
                own_uid_is_captured()
            } else if hello_mark.is_some_and(|mark| mark.has_returned()) {
                Failure::connect(ConnectReason::Loop, "another proxy in the pod took it, and was captured in turn")
            } else {
                classify::in_handshake(&fault, connection.protocol_version().is_some(), &self.identity().pair.leaf)
            });
        }
        let handshake_duration = started.elapsed();
        // Every session is forgotten after a failure, so that the next handshake sees a fixed certificate.
        let certificate =
            self.verify(&connection, address, &target.claims).await.inspect_err(|_| self.tls.lock().config = None)?;
        let is_tls13 = connection.protocol_version() == Some(ProtocolVersion::TLSv1_3);
        let alpn = connection.alpn_protocol().map(Vec::from);
        let mut link = Link::plain(socket);
        link.encrypt(Session::Client(connection), in_kernel)
            .map_err(|fault| Failure::tls(TlsReason::ProtocolError, fault))?;
        Ok((Connected { link, address, mark }, Verified { certificate, is_tls13, alpn, handshake_duration }))
    }

    pub async fn connect(&self, target: &Target, protocol: Protocol) -> Result<(Connected, Verified), Failure> {
        self.handshake(self.dial(target.address).await?, target, protocol.alpn()).await
    }

    /// Makes one HTTP/1 request on a connection of its own: a POST if there is a body, else a GET.
    pub async fn request(&self, target: &Target, path: &str, body: &str) -> Result<Reply, String> {
        let (connected, _) = self.connect(target, Protocol::Http1).await.map_err(|failure| failure.to_string())?;
        let fetching = fetch(LinkStream::new(connected.link).0, target.address, path, body, MAX_HTTP_REPLY);
        time::timeout(self.timeout, fetching).await.unwrap_or_else(|_| Err(format!("no reply in {:?}", self.timeout)))
    }

    /// The TLS failure behind a fault that came after the handshake, if there is one.
    pub fn explain(&self, fault: &Fault) -> Option<Failure> {
        classify::after_handshake(fault, &self.identity().pair.leaf)
    }

    pub fn identity(&self) -> Arc<Identity> {
        self.tls.lock().identity.borrow().clone()
    }

    fn config(&self) -> Arc<ClientConfig> {
        let Tls { identity, config } = &mut *self.tls.lock();
        let identity = identity.borrow_and_update();
        config.take_if(|(_, made)| identity.has_changed() || made.elapsed() > SESSIONS_TTL);
        config.get_or_insert_with(|| (trust::client_config(identity.clone(), self.ktls), Instant::now())).0.clone()
    }

    /// An IP address sends no SNI, and keeps each member's sessions apart.
    fn sni(&self, target: &Target) -> ServerName<'static> {
        let known = || ServerName::try_from(target.server_name.clone()?).ok();
        self.settings.server_name.first().cloned().or_else(known).unwrap_or_else(|| target.address.ip().into())
    }

    async fn in_time<T>(&self, handshake: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
        time::timeout(self.timeout, handshake).await.unwrap_or_else(|_| {
            Err(io::Error::new(io::ErrorKind::TimedOut, format!("not finished in {:?}", self.timeout)).into())
        })
    }

    /// Dates and name, on every connection: a resumed session has shown neither.
    async fn verify(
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

impl Connected {
    /// With no TLS of the sidecar's.
    pub fn plain(Dialled { socket, address, mark }: Dialled) -> Self {
        Self { link: Link::plain(socket), address, mark }
    }
}

fn own_uid_is_captured() -> Failure {
    Failure::connect(ConnectReason::Loop, format!("the sidecar runs as uid {}", nix::unistd::geteuid()))
}

fn connect_failure(error: &io::Error) -> Failure {
    let reason = match error.raw_os_error() {
        Some(libc::ECONNREFUSED | libc::ECONNRESET | libc::EPIPE) => ConnectReason::Refused,
        Some(libc::ETIMEDOUT) => ConnectReason::Timeout,
        Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM | libc::EADDRNOTAVAIL) => ConnectReason::Local,
        _ => ConnectReason::Unreachable,
    };
    Failure::connect(reason, error)
}
