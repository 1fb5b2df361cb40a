//! From where an app wants to go to a verified link with a member.

use std::net::SocketAddr;

use super::Proxy;
use crate::protocol::{Member, Protocol};
use crate::relay::Link;
use crate::telemetry::{Failure, Handshake};
use crate::upstream::{Claim, Dialled, OwnConnection};

pub enum Destination {
    Address(SocketAddr),
    /// A host that a proxy request named, with its addresses.
    Host(String, Vec<SocketAddr>),
    /// An alias.
    Member(u64),
    /// `--listen`.
    AnyMember,
    HttpProxy(SocketAddr),
}

/// A link that is ready for the app's bytes.
pub struct Connected {
    pub link: Link,
    pub address: SocketAddr,
    pub handshake: Option<Handshake>,
    _mark: OwnConnection,
}

/// Works through a destination's addresses. No app byte has been sent, so trying another is no retry.
pub struct Route<'a> {
    proxy: &'a Proxy,
    destination: Destination,
    /// The member behind an alias.
    member: Option<Member>,
    tried: Vec<SocketAddr>,
    dialled: Option<Dialled>,
}

impl<'a> Route<'a> {
    pub fn new(proxy: &'a Proxy, destination: Destination) -> Self {
        let member = match destination {
            Destination::Member(id) => proxy.directory.aliases.member(id),
            _ => None,
        };
        Self { proxy, destination, member, tried: Vec::new(), dialled: None }
    }

    /// Opens a TCP connection for [`Self::connect`] to use. `None` if every address failed.
    pub async fn dial(&mut self) -> Option<()> {
        while self.dialled.is_none() {
            let address = self.next_address().await?;
            self.tried.push(address);
            match self.proxy.upstream.dial(address).await {
                Ok(dialled) => self.dialled = Some(dialled),
                Err(failure) => self.failed(address, &failure),
            }
        }
        Some(())
    }

    /// `None` if every address failed; each failure has been counted.
    pub async fn connect(mut self, protocol: Protocol) -> Option<Connected> {
        loop {
            self.dial().await?;
            let Dialled { socket, address, mark } = self.dialled.take()?;
            if protocol == Protocol::Tls || matches!(self.destination, Destination::HttpProxy(_)) {
                return Some(Connected { link: Link::plain(socket), address, handshake: None, _mark: mark });
            }
            let mut claims = self.proxy.directory.claims(address, self.member.as_ref());
            if let (Destination::Host(host, _), false) = (&self.destination, self.proxy.settings.cluster.no_dns_names) {
                claims.push(Claim::own(host));
            }
            match self.proxy.upstream.secure(socket, address, &claims, protocol).await {
                Ok((link, handshake)) => {
                    return Some(Connected { link, address, handshake: Some(handshake), _mark: mark });
                }
                Err(failure) => self.failed(address, &mark.explain(failure)),
            }
        }
    }

    async fn next_address(&self) -> Option<SocketAddr> {
        let first_try = self.tried.is_empty();
        match &self.destination {
            Destination::Address(address) | Destination::HttpProxy(address) => first_try.then_some(*address),
            Destination::Host(_, addresses) => addresses.get(self.tried.len()).copied(),
            Destination::Member(_) => self.proxy.directory.locate(self.member.as_ref().filter(|_| first_try)?).await,
            Destination::AnyMember => self.proxy.directory.pick(&self.tried).await,
        }
    }

    fn failed(&self, address: SocketAddr, failure: &Failure) {
        let member = match self.destination {
            Destination::HttpProxy(_) => crate::telemetry::MemberLabel::HttpProxy,
            _ => self.proxy.directory.label_at(address),
        };
        self.proxy.telemetry.failure(&member, &address.to_string(), failure);
    }
}
