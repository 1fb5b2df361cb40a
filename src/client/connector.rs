//! Dials a server, makes the TLS handshake and verifies it. The caller says which names the server may prove.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use rustls::client::UnbufferedClientConnection;
use rustls::pki_types::ServerName;
use rustls::{HandshakeKind, ProtocolVersion};
use tokio::sync::watch;
use tokio::time;

use super::sessions::{Sessions, Setup};
use super::{CallError, Claim, NameCheck};
use crate::config::{ClusterSettings, RequiredName};
use crate::net::http::{Reply, fetch};
use crate::net::{Age, DialError, Dialer, Dialled, Dns, HostPort, LoopMark, NamedAddress, Signature};
use crate::pki::{Certificate, Identities, Trust, Trusted};
use crate::protocol::{Protocol, hello_random};
use crate::relay::{Link, LinkStream};
use crate::telemetry::{ConnectReason, Failure, Reason, TlsReason};
use crate::tls::classify::{self, Attempt};
use crate::tls::{Fault, Handover, Rejection, Session, handshake};

/// How long a handshake that failed with no SNI waits to learn a name from `--endpoints`.
const NAME_TIMEOUT: Duration = Duration::from_secs(1);
/// A server may be dialled again to see whether it has died, to find its SNI, and to find its identity.
const MAX_REDIALS: usize = 4;
/// Long enough for a process that is being killed to have closed its listener too.
const DYING_TIME: Duration = Duration::from_millis(50);

pub struct Connector {
    pub dns: Dns,
    pub dialer: Dialer,
    pub settings: ClusterSettings,
    /// The timeout for each of these steps: the TCP connect, the TLS handshake and a call.
    pub timeout: Duration,
    pub handover: Handover,
    sessions: Mutex<Sessions>,
}

/// An address, the name to ask it for, and the names that its server may prove.
#[derive(Clone)]
pub struct Target {
    pub at: NamedAddress,
    /// The SNI, unless `at` has a name.
    pub default_name: Option<String>,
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
    pub trusted: Arc<Trusted>,
    /// The name that it was asked for.
    pub sni: Option<String>,
    pub is_tls13: bool,
    /// If so, the certificate is the one that the server had when the session began.
    pub is_resumed: bool,
    pub alpn: Option<Vec<u8>>,
    pub handshake_duration: Duration,
}

/// Why one handshake did not give a link.
enum Miss {
    Failed(Failure),
    /// The server belongs to another identity, which the next handshake will present.
    OtherIdentity,
    /// It closed the connection at the ClientHello, as a plaintext etcd does, but also a member that dies.
    Closed(Failure),
}

impl Connector {
    pub fn new(
        settings: ClusterSettings,
        identities: watch::Receiver<Identities>,
        timeout: Duration,
        handover: Handover,
    ) -> Arc<Self> {
        let sessions = Mutex::new(Sessions::new(identities, handover.is_possible()));
        Arc::new(Self { dns: Dns::default(), dialer: Dialer::default(), settings, timeout, sessions, handover })
    }

    pub async fn dial(&self, address: SocketAddr) -> Result<Dialled, Failure> {
        self.dialer.dial(address, self.timeout).await.map_err(|error| match error {
            DialError::Io(error) => connect_failure(&error),
            DialError::Timeout => Failure::connect(ConnectReason::Timeout, format!("no answer in {:?}", self.timeout)),
            DialError::Loop => own_uid_is_captured(),
        })
    }

    /// Connects for the sidecar's own calls. The server's chain must be trusted, and one of its names must belong to
    /// its address.
    pub async fn handshake(
        &self,
        dialled: Dialled,
        target: &Target,
        alpn: Vec<Vec<u8>>,
    ) -> Result<(Connected, Verified), Failure> {
        self.secure(dialled, target, alpn, true).await
    }

    /// For an app, whose names `routing` must check before any request is sent. This checks the chain, and `--server-name`.
    pub async fn handshake_for_app(
        &self,
        dialled: Dialled,
        target: &Target,
        alpn: Vec<Vec<u8>>,
    ) -> Result<(Connected, Verified), Failure> {
        self.secure(dialled, target, alpn, !self.settings.server_name.is_empty()).await
    }

    /// Returns a name in the server's certificate that belongs to its address. It is enough for the sidecar's own
    /// calls, which only read.
    pub async fn check_address(&self, target: &Target, server: &Verified) -> Result<String, Failure> {
        let check = self.name_check(target.at.address, server, !self.settings.no_dns_names);
        check.run(&target.claims, self.timeout).await
    }

    /// The same for an app that gave only the address: the certificate has it, or a name that `--endpoints` or one of
    /// the `claims` gives for it.
    pub async fn prove_address(
        &self,
        address: SocketAddr,
        server: &Verified,
        claims: &[Claim],
    ) -> Result<String, Failure> {
        self.name_check(address, server, false).run(claims, self.timeout).await
    }

    fn name_check<'a>(&'a self, address: SocketAddr, server: &'a Verified, asks_dns: bool) -> NameCheck<'a> {
        NameCheck {
            settings: &self.settings,
            dns: &self.dns,
            ip: address.ip(),
            identity: &server.trusted.identity.name,
            certificate: server.certificate(),
            asks_dns,
        }
    }

    /// Has the next handshake with a server show its current certificate.
    pub fn forget_sessions(&self, address: SocketAddr, server: &Verified) {
        self.sessions.lock().start_over(&NamedAddress { address, name: server.sni.clone() }, &server.trusted.identity);
    }

    /// It dials again if the first try has shown which name or identity to use.
    async fn secure(
        &self,
        mut dialled: Dialled,
        target: &Target,
        alpn: Vec<Vec<u8>>,
        checks_address: bool,
    ) -> Result<(Connected, Verified), Failure> {
        let mut server = NamedAddress { address: dialled.address, name: self.sni(target) };
        let mut has_closed = false;
        for _ in 0..=MAX_REDIALS {
            let mut attempt = self.attempt(dialled, &server, alpn.clone()).await;
            if checks_address
                && let Ok((_, verified)) = &attempt
                && let Err(failure) = self.check_address(target, verified).await
            {
                self.forget_sessions(server.address, verified);
                attempt = Err(Miss::Failed(failure));
            }
            match attempt {
                Ok(secured) => return Ok(secured),
                Err(Miss::OtherIdentity) => {}
                Err(Miss::Closed(_)) if !has_closed => {
                    has_closed = true;
                    time::sleep(DYING_TIME).await;
                }
                Err(Miss::Failed(failure) | Miss::Closed(failure))
                    if server.name.is_none() && may_need_sni(&failure) =>
                {
                    server.name = Some(self.endpoint_at(server.address).await.ok_or(failure)?)
                }
                Err(Miss::Failed(failure) | Miss::Closed(failure)) => return Err(failure),
            }
            dialled = self.dial(server.address).await?;
        }
        Err(Failure::tls(TlsReason::ServerUntrusted, "servers of several identities take turns at this address")
            .with_fix("give each cluster addresses of its own"))
    }

    pub async fn connect(&self, target: &Target, protocol: Protocol) -> Result<(Connected, Verified), Failure> {
        let dialled = self.dial(target.at.address).await?;
        let (mut connected, server) = self.handshake(dialled, target, protocol.alpn()).await?;
        connected.link.be_impatient();
        Ok((connected, server))
    }

    /// Makes one HTTP/1 request on a connection of its own: a POST if there is a body, else a GET.
    pub async fn request(&self, target: &Target, path: &str, body: &str, limit: usize) -> Result<Reply, CallError> {
        let (connected, _) = self.connect(target, Protocol::Http1).await?;
        let fetching = fetch(LinkStream::new(connected.link).0, target.at.address, path, body, limit);
        let fetched = time::timeout(self.timeout, fetching).await.map_err(|_| CallError::timeout(self.timeout))?;
        fetched.map_err(CallError::broken)
    }

    /// The current trust store. It is built anew after every change to an identity.
    pub fn identities(&self) -> watch::Receiver<Identities> {
        self.sessions.lock().identities()
    }

    pub fn trust(&self) -> Arc<Trust> {
        self.sessions.lock().trust()
    }

    async fn attempt(
        &self,
        Dialled { mut socket, address, mark }: Dialled,
        server: &NamedAddress,
        alpn: Vec<Vec<u8>>,
    ) -> Result<(Connected, Verified), Miss> {
        let started = Instant::now();
        let Setup { trust, identity, config } = self.sessions.lock().setup(server);
        // An IP address sends no SNI.
        let name = server.name.clone().and_then(|name| ServerName::try_from(name).ok()).unwrap_or(address.ip().into());
        let broke = |fault: Fault| Miss::Failed(Failure::tls(TlsReason::ProtocolError, fault));
        let mut connection =
            UnbufferedClientConnection::new_with_alpn(config, name, alpn).map_err(|error| broke(Fault::Tls(error)))?;
        let mut hello_mark = None;
        let mark_hello = |flight: &[u8]| {
            if hello_mark.is_none()
                && let Some(random) = hello_random(flight)
            {
                hello_mark = Some(self.dialer.loops.mark(Signature::OwnHello(random)));
            }
        };
        if let Err(fault) =
            self.in_time(handshake::complete(&mut socket, &mut connection, Vec::new(), mark_hello)).await
        {
            if let Some(Rejection::OtherIdentity(other)) = Rejection::behind(&fault) {
                self.sessions.lock().start_over(server, other);
                return Err(Miss::OtherIdentity);
            }
            let attempt = Attempt {
                identity: &identity,
                sni: server.name.as_deref(),
                spoke_tls: connection.protocol_version().is_some(),
            };
            let failure = if mark.has_returned() {
                own_uid_is_captured()
            } else if hello_mark.is_some_and(|mark| mark.has_returned()) {
                Failure::connect(ConnectReason::Loop, "another proxy in the pod took it, and was captured in turn")
            } else {
                classify::in_handshake(&fault, attempt)
            };
            let has_closed = matches!(fault, Fault::Io(_)) && failure.reason == Reason::Tls(TlsReason::ServerNotTls);
            return Err(if has_closed { Miss::Closed(failure) } else { Miss::Failed(failure) });
        }
        let handshake_duration = started.elapsed();
        // On every connection, since a resumed session has shown no dates. The sessions are forgotten after a
        // failure, so that the next handshake sees a renewed certificate.
        let trusted = match trust.check(connection.peer_certificates().unwrap_or_default()) {
            Ok(trusted) => trusted,
            Err(failure) => {
                self.sessions.lock().start_over(server, &identity);
                return Err(Miss::Failed(failure));
            }
        };
        let is_tls13 = connection.protocol_version() == Some(ProtocolVersion::TLSv1_3);
        let is_resumed = connection.handshake_kind() == Some(HandshakeKind::Resumed);
        let alpn = connection.alpn_protocol().map(Vec::from);
        let mut link = Link::plain(socket);
        link.encrypt(Session::Client(connection), self.handover).map_err(broke)?;
        Ok((
            Connected { link, address, mark },
            Verified { trusted, sni: server.name.clone(), is_tls13, is_resumed, alpn, handshake_duration },
        ))
    }

    /// The SNI to send. With `--server-name`, that is the target's own name if it is listed there, or else the first
    /// one listed.
    pub fn sni(&self, target: &Target) -> Option<String> {
        let known = target.at.name.as_ref().or(target.default_name.as_ref());
        let mut required = self.settings.server_name.iter().filter_map(RequiredName::host);
        let is_allowed = |known: &&String| required.clone().any(|name| name.eq_ignore_ascii_case(known));
        known.filter(is_allowed).cloned().or_else(|| required.next().map(Into::into)).or(known.cloned())
    }

    /// The first of `--endpoints` that turns out to lead here.
    async fn endpoint_at(&self, address: SocketAddr) -> Option<String> {
        let leads_here = async |endpoint: &HostPort| {
            let name = endpoint.server_name()?;
            self.dns.addresses(endpoint, Age::Fresh).await.contains(&address).then(|| name.to_owned())
        };
        let mut lookups = FuturesUnordered::new();
        for endpoint in &self.settings.endpoints {
            lookups.push(leads_here(endpoint));
        }
        let deadline = time::Instant::now() + NAME_TIMEOUT;
        loop {
            if let Some(name) = time::timeout_at(deadline, lookups.next()).await.ok()?? {
                return Some(name);
            }
        }
    }

    async fn in_time<T>(&self, handshake: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
        time::timeout(self.timeout, handshake).await.unwrap_or_else(|_| {
            Err(io::Error::new(io::ErrorKind::TimedOut, format!("not finished in {:?}", self.timeout)).into())
        })
    }
}

impl Verified {
    pub fn certificate(&self) -> &Certificate {
        self.trusted.chain.leaf()
    }
}

impl Connected {
    /// A link on which the sidecar adds no TLS.
    pub fn plain(Dialled { socket, address, mark }: Dialled) -> Self {
        Self { link: Link::plain(socket), address, mark }
    }
}

/// Whether a TLS router may have caused this failure. With no SNI, a router closes, sends an alert, or shows its own
/// certificate.
pub fn may_need_sni(failure: &Failure) -> bool {
    use TlsReason::{ServerNameMismatch, ServerNotTls, ServerUntrusted, UnknownServerName};
    matches!(failure.reason, Reason::Tls(ServerNotTls | UnknownServerName | ServerUntrusted | ServerNameMismatch))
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
