//! Dials the app's destination, fails over to other addresses, and returns a link with a member.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::time::{sleep, timeout};

use super::Proxy;
use super::setback::{Obstacle, Setback};
use super::steering::{Detour, MAX_DIALS, SUSPICIOUS_WAIT};
use super::upstream::{Peer, ReachedMember, Upstream};
use crate::client::{Connected, Target, may_need_sni};
use crate::config::Steer;
use crate::etcd::Member;
use crate::gateway::Dialer;
use crate::membership::ClusterKey;
use crate::net::{Dialled, NamedAddress, Signature};
use crate::protocol::Protocol;
use crate::routing::{DefaultCluster, Expected, Guess, Intent, STAGGER, UnnamedClient};
use crate::telemetry::{Failure, MemberLabel, Reason, Refusal};

const VERDICT_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub enum Destination {
    Address(SocketAddr),
    /// A host that a proxy request named, with its addresses.
    Host(String, Vec<SocketAddr>),
    /// `--listen` or an alias.
    Listener(SocketAddr),
    HttpProxy(SocketAddr),
}

/// Tries a destination's addresses in turn. None of the app's bytes has been sent yet, so no request is repeated.
pub struct Route<'a> {
    proxy: &'a Proxy,
    destination: Destination,
    /// Set if the destination is a listener.
    cluster: Option<ClusterKey>,
    /// Set if the destination is an alias.
    member: Option<Box<Member>>,
    /// What the app has said of whom it means.
    name: Name,
    /// The addresses that were dialled so far. `dialled` is connected to the last.
    tried: Vec<NamedAddress>,
    dialled: Option<Box<Dialled>>,
    first_obstacle: Option<Obstacle>,
    may_steer: bool,
    /// Set if the addresses of avoided members are tried last.
    is_detour: bool,
}

#[derive(Clone)]
enum Name {
    /// From the app's SNI or `Host` header, if it gave one.
    Early(Option<String>),
    Awaited(Guess),
    Late(Intent),
}

impl<'a> Route<'a> {
    pub fn new(proxy: &'a Proxy, destination: Destination) -> Self {
        Self {
            proxy,
            destination,
            cluster: None,
            member: None,
            name: Name::Early(None),
            tried: Vec::new(),
            dialled: None,
            first_obstacle: None,
            may_steer: proxy.settings.steer == Steer::On,
            is_detour: false,
        }
    }

    pub fn destination(&self) -> &Destination {
        &self.destination
    }

    /// The address that the app dialled, if the rules brought its connection here.
    pub fn captured_address(&self) -> Option<SocketAddr> {
        match self.destination {
            Destination::Address(address) => Some(address),
            _ => None,
        }
    }

    /// The address that the app dialled, or that its HTTP proxy would have tried first.
    pub fn first_address(&self) -> SocketAddr {
        match &self.destination {
            Destination::Address(address) | Destination::Listener(address) | Destination::HttpProxy(address) => {
                *address
            }
            Destination::Host(_, addresses) => addresses.first().copied().unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into()),
        }
    }

    /// Leaves out an address that is known to be dead.
    pub fn skip(&mut self, address: SocketAddr) {
        self.tried.push(address.into());
    }

    /// Goes where the app's own dialler would, even if that member is avoided.
    pub fn forgo_steering(&mut self) {
        self.may_steer = false;
    }

    /// Opens a TCP connection for the next step to use.
    pub async fn dial(&mut self) -> Result<(), Setback> {
        let connector = &self.proxy.membership.connector;
        let mut racing = FuturesUnordered::new();
        let mut unanswered = Vec::new();
        let mut has_more = true;
        while self.dialled.is_none() {
            let next = async {
                if !unanswered.is_empty() {
                    sleep(STAGGER).await;
                }
                self.next_address(&unanswered).await
            };
            tokio::select! {
                biased;
                Some((at, dialled)) = racing.next() => {
                    let at: NamedAddress = at;
                    match dialled {
                        Ok(dialled) => self.dialled = Some(Box::new(dialled)),
                        Err(failure) => self.count(at.address, failure),
                    }
                    unanswered.retain(|other| *other != at);
                    self.tried.push(at);
                }
                next = next, if has_more => match next {
                    Some(at) => {
                        unanswered.push(at.clone());
                        racing.push(connector.dial(at.address).map(|dialled| (at, dialled)));
                    }
                    None => has_more = false,
                },
                else => return Err(self.no_server()),
            }
        }
        Ok(())
    }

    /// After [`Self::dial`]: resolves once the server has sent something, or closed.
    pub async fn server_speaks(&self) {
        if let Some(dialled) = &self.dialled {
            _ = dialled.socket.peek(&mut [0]).await;
        }
    }

    /// For an app that speaks plaintext. The member gets mTLS, unless it is an HTTP proxy.
    pub async fn connect(mut self, protocol: Protocol, name: Option<&str>) -> Result<Upstream, Setback> {
        self.name = match self.destination {
            Destination::HttpProxy(_) => {
                let connected = Connected::plain(self.take_dialled().await?);
                return Ok(Upstream { connected, protocol, listener: None, peer: Peer::HttpProxy });
            }
            _ => Name::Early(name.map(str::to_owned)),
        };
        let upstream = self.secure(&protocol.alpn(), protocol == Protocol::Http1).await?;
        Ok(Upstream { protocol, ..upstream })
    }

    /// For a captured HTTP/2 app, which gives its name only with its first call.
    pub async fn connect_on_guess(mut self, client: UnnamedClient) -> Result<Upstream, Setback> {
        self.name = Name::Awaited(self.proxy.router.begin_guess(client));
        let upstream = self.secure(&Protocol::Http2.alpn(), false).await?;
        Ok(Upstream { protocol: Protocol::Http2, ..upstream })
    }

    /// For a gRPC app whose first call has said whom it means.
    pub async fn connect_for_call(mut self, intent: Intent) -> Result<Upstream, Setback> {
        self.name = Name::Late(intent);
        let upstream = self.secure(&Protocol::Http2.alpn(), false).await?;
        Ok(Upstream { protocol: Protocol::Http2, ..upstream })
    }

    /// For an app whose TLS is ended here. The upstream's protocol is the one that the app is to get.
    pub async fn connect_for_tls(
        mut self,
        name: Option<&str>,
        alpn: &[Vec<u8>],
        takes_http1: bool,
    ) -> Result<Upstream, Setback> {
        self.name = Name::Early(name.map(str::to_owned));
        self.secure(alpn, takes_http1).await
    }

    /// Refuses a ClientHello that the sidecar itself has sent. Another proxy in the pod has looped it back.
    pub fn refuse_loop(&self, random: Option<[u8; 32]>) -> Result<(), Setback> {
        let (Some(random), Some(address)) = (random, self.captured_address()) else { return Ok(()) };
        for signature in [Signature::OwnHello(random), Signature::AppHello(random, address)] {
            if self.proxy.membership.connector.dialer.loops.is_loop(signature, || true) {
                return Err(Setback::Refused(Refusal::Loop, None));
            }
        }
        Ok(())
    }

    /// Connects with no TLS of the sidecar's, for an app that brings its own. `name` and `random` are from its
    /// ClientHello.
    pub async fn pass_through(mut self, name: Option<String>, random: Option<[u8; 32]>) -> Result<Upstream, Setback> {
        self.refuse_loop(random)?;
        self.name = Name::Early(name);
        let dialled = self.take_dialled().await?;
        let loops = &self.proxy.membership.connector.dialer.loops;
        let mark = random.map(|random| loops.mark(Signature::AppHello(random, dialled.address)).into());
        let connected = Connected::plain(dialled);
        Ok(Upstream { connected, protocol: Protocol::Tls, listener: self.listener(), peer: Peer::PassedThrough(mark) })
    }

    async fn take_dialled(&mut self) -> Result<Dialled, Setback> {
        self.dial().await?;
        self.dialled.take().map(|dialled| *dialled).ok_or(self.no_server())
    }

    /// Makes the handshake with a member that is not avoided, if the app's address may lead to one.
    async fn secure(&mut self, alpn: &[Vec<u8>], takes_http1: bool) -> Result<Upstream, Setback> {
        let proxy = self.proxy;
        let at = NamedAddress::from(self.first_address());
        if self.may_steer && self.listener().is_none() {
            if proxy.health.avoided_at(at.address).is_none() {
                let known_dead = self.tried.len() - usize::from(self.dialled.is_some());
                let name = self.name.clone();
                tokio::select! {
                    biased;
                    secured = self.secure_in_turn(alpn, takes_http1) => return secured,
                    () = until_detour(proxy, &at, &name) => {}
                }
                self.tried.truncate(known_dead);
            }
            if let Some(secured) = Box::pin(self.take_detour(&at, alpn, takes_http1)).await {
                return secured;
            }
        }
        self.secure_in_turn(alpn, takes_http1).await
    }

    /// `None` if the handshake is still to be made.
    async fn take_detour(
        &mut self,
        at: &NamedAddress,
        alpn: &[Vec<u8>],
        takes_http1: bool,
    ) -> Option<Result<Upstream, Setback>> {
        let proxy = self.proxy;
        let detour = proxy.steering.detour(at, &self.names()).await?;
        // A connection that was dialled early may lead to the avoided member.
        if self.dialled.take().is_some() {
            self.tried.pop();
        }
        let (tries, patience) = match (detour, &self.name) {
            (Detour::SameAddress(patience), _) => (MAX_DIALS, patience),
            // The names are only a guess. If the member can greet the app, the first call tells whether it may move.
            (Detour::OtherAddress, Name::Awaited(_)) => (1, STAGGER),
            (Detour::OtherAddress, Name::Early(_) | Name::Late(_)) => (0, STAGGER),
        };
        let known_dead = self.tried.len();
        for _ in 0..tries {
            if let Ok(secured) = timeout(patience, self.secure_in_turn(alpn, takes_http1)).await {
                let member = secured.as_ref().ok().and_then(|upstream| upstream.peer.member());
                let avoided =
                    member.and_then(|member| proxy.health.avoided_with(member.server.certificate().fingerprint));
                if avoided.is_none() || detour == Detour::OtherAddress {
                    return Some(secured);
                }
            }
            self.tried.truncate(known_dead);
        }
        self.is_detour = detour == Detour::OtherAddress;
        None
    }

    /// Makes the handshake at one address after another, until a server is accepted.
    async fn secure_in_turn(&mut self, alpn: &[Vec<u8>], takes_http1: bool) -> Result<Upstream, Setback> {
        let Proxy { membership, router, .. } = self.proxy;
        let awaits_name = match self.name {
            Name::Awaited(guess) => Some(guess.client),
            Name::Early(_) | Name::Late(_) => None,
        };
        loop {
            let dialled = self.take_dialled().await?;
            let intent = self.intent();
            let target = self.target().ok_or(self.no_server())?;
            let is_for_gateway = takes_http1 && self.proxy.foresees_gateway(&target);
            let alpn = if is_for_gateway { &Protocol::Http2.alpn() } else { alpn };
            let known_intent = awaits_name.is_none().then_some(&intent);
            let (connected, server) = match router.secure(dialled, known_intent, &target, alpn).await {
                Ok(secured) => secured,
                Err(failure) => {
                    self.count(target.at.address, failure);
                    continue;
                }
            };
            let protocol = if is_for_gateway { Protocol::Http1 } else { Protocol::negotiated(server.alpn.as_deref()) };
            let is_default = |name: &String| membership.names_at(target.at.address).first() == Some(name);
            let member = ReachedMember {
                server,
                name: target.at.name.clone().filter(|name| !is_default(name)),
                is_nameless: intent == Intent::Address && self.captured_address().is_some(),
                speaks_http2_for_gateway: is_for_gateway,
                app_insists_on_user: false,
                awaits_name,
                dialer: Dialer { connector: membership.connector.clone(), router: router.clone(), intent, target },
            };
            return Ok(Upstream { connected, protocol, listener: self.listener(), peer: Peer::Member(member.into()) });
        }
    }

    async fn next_address(&mut self, unanswered: &[NamedAddress]) -> Option<NamedAddress> {
        let proxy = self.proxy;
        let used = [&self.tried, unanswered].concat();
        let first_unused =
            |addresses: &[SocketAddr]| addresses.iter().map(|at| (*at).into()).find(|at| !used.contains(at));
        if self.is_detour {
            let dialled = self.first_address();
            let mut addresses = proxy.router.addresses_beside(dialled, &self.names()).await;
            addresses.push(dialled);
            addresses.sort_by_key(|address| proxy.health.avoids_address(*address));
            return first_unused(&addresses);
        }
        match self.destination {
            Destination::Address(address) | Destination::HttpProxy(address) => match first_unused(&[address]) {
                None => first_unused(&proxy.router.addresses_beside(address, &self.names()).await),
                dialled => dialled,
            },
            Destination::Host(_, ref addresses) => first_unused(addresses),
            Destination::Listener(address) if proxy.settings.listen.contains(&address) => {
                let cluster = proxy.balancer.default_cluster().await;
                self.cluster = cluster.and_then(DefaultCluster::key);
                proxy.balancer.pick(cluster, &used).await
            }
            Destination::Listener(alias) if used.is_empty() => {
                // If --endpoints have moved on to another cluster, this withdraws the alias.
                let is_default = |key| proxy.aliases.default_cluster() == Some(DefaultCluster::WithIds(key));
                if !proxy.settings.listen.is_empty() && proxy.aliases.at(alias)?.0.is_some_and(is_default) {
                    proxy.balancer.default_cluster().await;
                }
                let (cluster, member) = proxy.aliases.at(alias)?;
                let address = proxy.locator.locate(alias, cluster, &member).await;
                // Looking for it may have shown which cluster it is in.
                self.cluster = cluster.or_else(|| proxy.aliases.at(alias)?.0);
                self.member = Some(member.into());
                address
            }
            Destination::Listener(_) => None,
        }
    }

    /// The names that the app may have resolved to get the address that it dialled.
    fn names(&self) -> Vec<String> {
        match (&self.destination, &self.name) {
            (Destination::HttpProxy(_), _) => {
                self.proxy.settings.capture.http_proxy.iter().map(|proxy| proxy.0.host.clone()).collect()
            }
            (_, Name::Awaited(guess)) => self.proxy.router.likely_names(*guess),
            _ => self.intent().names().to_vec(),
        }
    }

    fn intent(&self) -> Intent {
        let name = match &self.name {
            Name::Early(name) => name.as_deref(),
            Name::Awaited(_) => None,
            Name::Late(intent) => return intent.clone(),
        };
        match (&self.destination, self.listener()) {
            // The name is the listener's, not a member's.
            (_, Some((_, expected))) => Intent::Listener(expected),
            (Destination::Host(host, _), _) => Intent::of_host(name.or(Some(host))),
            _ => Intent::of_host(name),
        }
    }

    /// For the address that was dialled last.
    fn target(&self) -> Option<Target> {
        let membership = &self.proxy.membership;
        let mut at = self.tried.last()?.clone();
        if at.name.is_none() {
            at.name = match self.name {
                Name::Awaited(_) => self.proxy.router.name_to_try(at.address),
                Name::Early(_) | Name::Late(_) => self.intent().names().first().cloned(),
            };
        }
        Some(match (self.cluster, &self.member) {
            (None, None) => membership.target(at),
            (cluster, member) => membership.target_in(cluster, at, member.as_deref()),
        })
    }

    fn listener(&self) -> Option<(SocketAddr, Expected)> {
        let Destination::Listener(address) = self.destination else { return None };
        Some((address, Expected { cluster: self.cluster, member: self.member.as_ref().map(|member| member.id) }))
    }

    /// An address has failed, and the next will be tried.
    fn count(&mut self, address: SocketAddr, failure: Failure) {
        self.first_obstacle.get_or_insert(match failure.reason {
            Reason::Connect(_) => Obstacle::Unreachable,
            Reason::Tls(_) if may_need_sni(&failure) => Obstacle::MayNeedName,
            Reason::Tls(_) => Obstacle::Other,
        });
        self.proxy.count(&match self.destination {
            Destination::HttpProxy(_) => Setback::FailedAs(MemberLabel::HttpProxy, address.to_string(), failure.into()),
            _ => Setback::failed(address, failure),
        });
    }

    fn no_server(&self) -> Setback {
        Setback::NoServer(self.first_obstacle.unwrap_or(Obstacle::Other))
    }
}

/// Runs beside a handshake, which may hang at a member that has only just fallen sick. Ends once there is a way round it.
async fn until_detour(proxy: &Proxy, at: &NamedAddress, name: &Name) {
    sleep(SUSPICIOUS_WAIT).await;
    let names = match name {
        Name::Early(name) => Intent::of_host(name.as_deref()).names().to_vec(),
        Name::Awaited(guess) => proxy.router.likely_names(*guess),
        Name::Late(intent) => intent.names().to_vec(),
    };
    loop {
        proxy.health.suspect_at(at);
        if Box::pin(proxy.steering.detour(at, &names)).await.is_some() {
            return;
        }
        sleep(VERDICT_INTERVAL).await;
    }
}
