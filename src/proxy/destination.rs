//! Dials the app's destination, fails over to other addresses, and returns a link with a member.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::time::sleep;

use super::Proxy;
use super::first_call::Unjudged;
use crate::client::{Connected, Target, Verified};
use crate::config::Translate;
use crate::etcd::Member;
use crate::gateway::Dialer;
use crate::membership::ClusterKey;
use crate::net::{Dialled, LoopMark, NamedAddress, Signature};
use crate::pki::Trusted;
use crate::protocol::Protocol;
use crate::routing::{DefaultCluster, Expected, Intent, STAGGER};
use crate::telemetry::{Failure, MemberLabel, Refusal};

pub enum Destination {
    Address(SocketAddr),
    /// A host that a proxy request named, with its addresses.
    Host(String, Vec<SocketAddr>),
    /// `--listen` or an alias.
    Listener(SocketAddr),
    HttpProxy(SocketAddr),
}

/// The server that a connection has reached, and what is known about it.
pub struct Upstream {
    pub connected: Connected,
    pub protocol: Protocol,
    /// The name that was asked for, if the address alone would not have led to it.
    pub name: Option<String>,
    /// Set if the app gave only an address, and the sidecar chose the SNI.
    pub is_nameless: bool,
    /// With the time that the handshake took.
    pub trusted: Option<(Arc<Trusted>, Duration)>,
    pub is_http_proxy: bool,
    /// Set if the gateway may serve the connection.
    pub gateway_route: Option<Box<GatewayRoute>>,
    /// Set if the app says whom it meant only with its first call.
    pub unjudged: Option<Box<Unjudged>>,
    /// The listener that the app dialled, and whom that stands for.
    pub listener: Option<(SocketAddr, Expected)>,
    pub _hello_mark: Option<Box<LoopMark>>,
}

pub struct GatewayRoute {
    pub dialer: Dialer,
    pub server: Verified,
    /// Set if the gateway serves this HTTP/1 app whatever it asks for. The member then speaks HTTP/2.
    pub is_chosen: bool,
}

/// Tries a destination's addresses in turn. None of the app's bytes has been sent yet, so no request is repeated.
pub struct Route<'a> {
    proxy: &'a Proxy,
    destination: Destination,
    /// Set if the destination is a listener.
    cluster: Option<ClusterKey>,
    /// Set if the destination is an alias.
    member: Option<Box<Member>>,
    /// The server name that the app gave.
    name: Option<String>,
    /// The addresses that were dialled so far. `dialled` is connected to the last.
    tried: Vec<NamedAddress>,
    dialled: Option<Box<Dialled>>,
    /// Set for captured plaintext HTTP/2, whose name comes with its first call.
    awaits_name: bool,
}

impl<'a> Route<'a> {
    pub fn new(proxy: &'a Proxy, destination: Destination) -> Self {
        Self {
            proxy,
            destination,
            cluster: None,
            member: None,
            name: None,
            tried: Vec::new(),
            dialled: None,
            awaits_name: false,
        }
    }

    /// Opens a TCP connection for the next step to use. `None` if every address failed.
    pub async fn dial(&mut self) -> Option<()> {
        let connector = &self.proxy.membership.connector;
        let (mut racing, mut unanswered, mut has_more) = (FuturesUnordered::new(), Vec::new(), true);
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
                    let (at, dialled): (NamedAddress, Result<Dialled, Failure>) = (at, dialled);
                    self.dialled = dialled.inspect_err(|failure| self.failed(at.address, failure)).ok().map(Box::new);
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
                else => return None,
            }
        }
        Some(())
    }

    /// After [`Self::dial`]: resolves once the server has sent something, or closed.
    pub async fn server_speaks(&self) {
        if let Some(dialled) = &self.dialled {
            _ = dialled.socket.peek(&mut [0]).await;
        }
    }

    /// Over mTLS, unless this is an HTTP proxy. `None` if every address failed; each failure has been counted.
    pub async fn connect(mut self, protocol: Protocol, name: Option<&str>) -> Option<Upstream> {
        if matches!(self.destination, Destination::HttpProxy(_)) {
            self.dial().await?;
            return self.dialled.take().map(|dialled| self.arrive(Connected::plain(*dialled), protocol));
        }
        self.awaits_name = protocol == Protocol::Http2 && matches!(self.destination, Destination::Address(_));
        self.secure(name, &protocol.alpn(), protocol == Protocol::Http1)
            .await
            .map(|(upstream, _)| Upstream { protocol, ..upstream })
    }

    /// Makes the handshake for an app that has said which name it dialled. The upstream's protocol is the one that the
    /// app gets.
    pub async fn secure(
        mut self,
        name: Option<&str>,
        alpn: &[Vec<u8>],
        takes_http1: bool,
    ) -> Option<(Upstream, Verified)> {
        self.name = name.map(str::to_owned);
        let Proxy { membership, router, settings, json_check, .. } = self.proxy;
        loop {
            self.dial().await?;
            let dialled = *self.dialled.take()?;
            let (intent, target) = (self.intent(), self.target()?);
            let translates = takes_http1 && (settings.has_gateway() || json_check.was_refused(&target));
            let alpn = if translates { &Protocol::Http2.alpn() } else { alpn };
            let securing = router.secure(dialled, (!self.awaits_name).then_some(&intent), &target, alpn);
            let (connected, server) = match securing.await {
                Ok(secured) => secured,
                Err(failure) => {
                    self.failed(target.at.address, &failure);
                    continue;
                }
            };
            let trusted = Some((server.trusted.clone(), server.handshake_duration));
            let is_nameless = target.at.name.is_none() && matches!(self.destination, Destination::Address(_));
            let is_default = |name: &String| membership.names_at(target.at.address).first() == Some(name);
            let name = target.at.name.clone().filter(|name| !is_default(name));
            let protocol = if translates { Protocol::Http1 } else { Protocol::negotiated(server.alpn.as_deref()) };
            let unjudged = match self.destination {
                Destination::Address(dialled) if self.awaits_name => {
                    Some(Box::new(Unjudged { dialled, target: target.clone(), server: server.clone() }))
                }
                _ => None,
            };
            let gateway_route = (settings.has_gateway() || settings.translates(Translate::Auto)).then(|| {
                let dialer = Dialer { connector: membership.connector.clone(), router: router.clone(), intent, target };
                Box::new(GatewayRoute { dialer, server: server.clone(), is_chosen: translates })
            });
            return Some((
                Upstream { name, is_nameless, trusted, gateway_route, unjudged, ..self.arrive(connected, protocol) },
                server,
            ));
        }
    }

    /// Refuses a ClientHello that the sidecar itself has sent. Another proxy in the pod has looped it back.
    pub fn refuse_loop(&self, random: Option<[u8; 32]>) -> Option<()> {
        let (Some(random), Destination::Address(address)) = (random, &self.destination) else { return Some(()) };
        let signatures = [Signature::OwnHello(random), Signature::AppHello(random, *address)];
        let loops = &self.proxy.membership.connector.dialer.loops;
        if signatures.into_iter().any(|signature| loops.is_loop(signature, || true)) {
            self.proxy.telemetry.refused(Refusal::Loop, None);
            return None;
        }
        Some(())
    }

    /// Connects with no TLS of the sidecar's, for an app that brings its own. `name` and `random` are from its
    /// ClientHello.
    pub async fn pass_through(mut self, name: Option<String>, random: Option<[u8; 32]>) -> Option<Upstream> {
        self.refuse_loop(random)?;
        self.name = name;
        let loops = &self.proxy.membership.connector.dialer.loops;
        self.dial().await?;
        let dialled = *self.dialled.take()?;
        let mark = random.map(|random| loops.mark(Signature::AppHello(random, dialled.address)).into());
        Some(Upstream { _hello_mark: mark, ..self.arrive(Connected::plain(dialled), Protocol::Tls) })
    }

    async fn next_address(&mut self, unanswered: &[NamedAddress]) -> Option<NamedAddress> {
        let (proxy, used) = (self.proxy, [&self.tried, unanswered].concat());
        let first_unused =
            |addresses: &[SocketAddr]| addresses.iter().map(|at| (*at).into()).find(|at| !used.contains(at));
        match self.destination {
            Destination::Address(address) | Destination::HttpProxy(address) => match first_unused(&[address]) {
                None => first_unused(&proxy.router.addresses_beside(address, &self.names_of(address)).await),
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

    /// The names that the app may have resolved to get this address.
    fn names_of(&self, dialled: SocketAddr) -> Vec<String> {
        match self.destination {
            Destination::HttpProxy(_) => {
                self.proxy.settings.capture.http_proxy.iter().map(|proxy| proxy.0.host.clone()).collect()
            }
            _ if self.awaits_name => self.proxy.router.likely_names(dialled),
            _ => self.intent().names().to_vec(),
        }
    }

    fn intent(&self) -> Intent {
        let name = self.name.as_deref();
        match (&self.destination, self.listener()) {
            // The name is the listener's, not a member's.
            (_, Some((_, expected))) => Intent::Listener(expected),
            (Destination::Host(host, _), _) => Intent::of_host(name.or(Some(host))),
            _ => Intent::of_host(name),
        }
    }

    /// For the address that was dialled last.
    fn target(&self) -> Option<Target> {
        let (mut at, membership) = (self.tried.last()?.clone(), &self.proxy.membership);
        let guess = || self.proxy.router.name_to_try(at.address).filter(|_| self.awaits_name);
        at.name = at.name.clone().or(self.intent().names().first().cloned()).or_else(guess);
        Some(match (self.cluster, &self.member) {
            (None, None) => membership.target(at),
            (cluster, member) => membership.target_in(cluster, at, member.as_deref()),
        })
    }

    fn listener(&self) -> Option<(SocketAddr, Expected)> {
        let Destination::Listener(address) = self.destination else { return None };
        Some((address, Expected { cluster: self.cluster, member: self.member.as_ref().map(|member| member.id) }))
    }

    fn arrive(&self, connected: Connected, protocol: Protocol) -> Upstream {
        let is_http_proxy = matches!(self.destination, Destination::HttpProxy(_));
        Upstream {
            connected,
            protocol,
            name: None,
            is_nameless: false,
            trusted: None,
            is_http_proxy,
            gateway_route: None,
            unjudged: None,
            listener: self.listener(),
            _hello_mark: None,
        }
    }

    fn failed(&self, address: SocketAddr, failure: &Failure) {
        match self.destination {
            Destination::HttpProxy(_) => {
                self.proxy.telemetry.failure(&MemberLabel::HttpProxy, &address.to_string(), failure)
            }
            _ => self.proxy.count_failure(address, failure),
        }
    }
}
