//! The one decision: may this server have the connection of an app that meant that? Captured connections,
//! proxy requests, listeners and aliases all come here, before any request is sent.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::history::{History, Visit};
use super::proof::proves;
use super::{Expected, Intent};
use crate::client::{CallError, Claim, Connected, Target, Verified};
use crate::etcd::Member;
use crate::membership::{ANSWER_TTL, MemberKey, Membership, Unconfirmed};
use crate::net::{Age, Dialled, HostPort, NamedAddress};
use crate::pki::Certificate;
use crate::telemetry::{Failure, TlsReason};

/// Every call with a made-up name waits this long while DNS hangs.
const PLACEHOLDER_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Router {
    pub(super) membership: Arc<Membership>,
    pub(super) history: Mutex<History>,
}

/// A server whose chain is trusted, and which has any `--server-name`.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub target: &'a Target,
    pub server: &'a Verified,
}

/// What a server was accepted as.
pub(super) enum Accepted {
    /// The name that the app gave.
    Name(String),
    /// The dialled address, by this name in its certificate.
    Address(String),
    /// Something that is not remembered, since it is fixed: `--server-name`, or a listener's cluster.
    Configured,
}

impl Router {
    pub fn new(membership: Arc<Membership>) -> Arc<Self> {
        Arc::new(Self { membership, history: Mutex::default() })
    }

    /// Makes the handshake for an app's connection, and decides. `intent` is `None` if the app has yet to give its name.
    pub async fn secure(
        &self,
        mut dialled: Dialled,
        intent: Option<&Intent>,
        target: &Target,
        alpn: &[Vec<u8>],
    ) -> Result<(Connected, Verified), Failure> {
        let (connector, mut is_first) = (&self.membership.connector, true);
        loop {
            let (connected, server) = connector.handshake_for_app(dialled, target, alpn.to_vec()).await?;
            let candidate = Candidate { target, server: &server };
            let verdict = match intent {
                Some(intent) => self.admit(intent, candidate).await,
                None => self.admit_for_now(candidate),
            };
            match verdict {
                Ok(()) => return Ok((connected, server)),
                // The server may have a better certificate by now, which only a full handshake shows.
                Err(_) if server.is_resumed && is_first => connector.forget_sessions(target.at.address, &server),
                Err(failure) => return Err(failure),
            }
            (dialled, is_first) = (connector.dial(target.at.address).await?, false);
        }
    }

    /// Decides, and remembers where the name and the address have led.
    pub(super) async fn admit(&self, intent: &Intent, candidate: Candidate<'_>) -> Result<(), Failure> {
        let verdict = self.decide(intent, candidate).await.map(|accepted| self.remember(accepted, candidate));
        // A resumed session would go on showing this certificate after the server has got a better one.
        verdict
            .inspect_err(|_| self.membership.connector.forget_sessions(candidate.target.at.address, candidate.server))
    }

    pub(super) async fn decide(&self, intent: &Intent, candidate: Candidate<'_>) -> Result<Accepted, Failure> {
        let settings = &self.membership.connector.settings;
        let accepted = match intent {
            Intent::Listener(expected) if *expected != Expected::ANY => self.by_ids(*expected, candidate).await,
            _ if !settings.server_name.is_empty() => Ok(Accepted::Configured),
            Intent::Listener(_) => {
                let endpoint = Intent::of_host(candidate.server.sni.as_deref());
                Box::pin(self.decide(&endpoint, candidate)).await
            }
            Intent::Address => self.by_address(candidate).await,
            Intent::Name(_) | Intent::Authority(_) => self.by_name(intent, candidate).await,
        }?;
        match &accepted {
            Accepted::Name(name) => self.check_same_identity(candidate.on_its_port(name), candidate),
            Accepted::Address(_) => self.check_same_identity(candidate.target.at.address.into(), candidate),
            Accepted::Configured => Ok(()),
        }
        .map(|()| accepted)
    }

    pub(super) fn remember(&self, accepted: Accepted, candidate: Candidate<'_>) {
        let (at, mut history) = (&candidate.target.at, self.history.lock());
        let visit = |accepted_as| Visit { at: at.clone(), server: candidate.server.trusted.clone(), accepted_as };
        match accepted {
            Accepted::Name(name) => {
                // A call by name does not change what an app that dials the address itself expects there.
                if history.visit(&at.address.into()).is_none() {
                    history.add_visit(at.address.into(), visit(name.clone()));
                }
                history.add_visit(candidate.on_its_port(&name), visit(name));
            }
            Accepted::Address(name) => history.add_visit(at.address.into(), visit(name)),
            Accepted::Configured => {}
        }
    }

    async fn by_ids(&self, expected: Expected, candidate: Candidate<'_>) -> Result<Accepted, Failure> {
        let Candidate { target, server } = candidate;
        self.membership.connector.check_address(target, server).await?;
        let detail = match self.membership.confirm(target, server, |member| expected.is(member)).await {
            Ok(()) => return Ok(Accepted::Configured),
            Err(Unconfirmed::Other(found)) => expected.complaint(target.at.address, found),
            Err(problem) => format!("{}: {problem}", target.at.address),
        };
        Err(Failure::tls(TlsReason::OtherCluster, detail))
    }

    async fn by_address(&self, candidate: Candidate<'_>) -> Result<Accepted, Failure> {
        let address = candidate.target.at.address;
        let mut claims = if candidate.proves_address() { Vec::new() } else { self.verified_claims(address) };
        // An app that dials `localhost` counts as giving only an address, and its own TLS would accept that name.
        if address.ip().is_loopback() {
            claims.push(Claim::own("localhost"));
        }
        let name = self.membership.connector.prove_address(address, candidate.server, &claims).await?;
        if !candidate.proves_address() {
            self.check_same_cluster(address.into(), candidate).await?;
        }
        Ok(Accepted::Address(name))
    }

    /// What verified member lists say. The sidecar may have read a stranger's list too, so a list counts only if an app
    /// has been let through to one of its members, or `--endpoints` name one.
    fn verified_claims(&self, address: SocketAddr) -> Vec<Claim> {
        let endpoints = &self.membership.connector.settings.endpoints;
        let history = self.history.lock();
        let is_wanted = |certificate: &Certificate| {
            history.has_accepted_one_like(certificate)
                || endpoints.iter().any(|endpoint| proves(certificate, &endpoint.host))
        };
        self.membership.claims_at(address, |cluster| cluster.certificates().any(|(shown, _)| is_wanted(shown)))
    }

    async fn by_name(&self, intent: &Intent, candidate: Candidate<'_>) -> Result<Accepted, Failure> {
        let names = intent.names();
        if let Some(name) = self.first_proved(names, candidate.certificate()).await {
            return Ok(Accepted::Name(name.clone()));
        }
        if let [name] = names
            && self.is_placeholder(candidate.on_its_port(name)).await
        {
            return self.by_address(candidate).await;
        }
        // This alone is not enough: it also holds for a stranger that has inherited the address.
        self.membership.connector.check_address(candidate.target, candidate.server).await?;
        let Some(name) = self.first_tied(intent, candidate).await else {
            let detail =
                format!("it asked for {}; the member has {}", names.join(", "), candidate.certificate().names());
            return Err(Failure::tls(TlsReason::AppNameMismatch, detail));
        };
        self.check_same_cluster(candidate.on_its_port(name), candidate).await?;
        Ok(Accepted::Name(name.clone()))
    }

    /// By the certificate alone. A short name counts as the full one that the pod's search domains make of it.
    async fn first_proved<'n>(&self, names: &'n [String], certificate: &Certificate) -> Option<&'n String> {
        let connector = &self.membership.connector;
        let exact = names.iter().find(|name| certificate.is_valid_for(name));
        if exact.is_some() || connector.settings.no_dns_names {
            return exact;
        }
        if let Some(name) = names.iter().find(|name| proves(certificate, name)) {
            return Some(name);
        }
        let by_full_name = async |name: &'n String| {
            let longer = format!("{}.", name.split_once('.').map_or(&**name, |(_, parent)| parent));
            // Most certificates that fail here could prove no longer form either, and then DNS need not be asked.
            certificate.hosts().find(|own| own.contains(&longer) || own.starts_with("*."))?;
            let full = timeout(connector.timeout, connector.dns.full_name(name)).await.ok()??;
            proves(certificate, &full).then_some(name)
        };
        join_all(names.iter().map(by_full_name).collect::<Vec<_>>()).await.into_iter().flatten().next()
    }

    /// Some clients dial addresses and send a fixed word, such as `etcd`, where the name belongs.
    async fn is_placeholder(&self, dialled: HostPort) -> bool {
        if dialled.host.contains('.') || self.history.lock().visit(&dialled).is_some() {
            return false;
        }
        let resolving = self.membership.connector.dns.addresses(&dialled, Age::Recent);
        timeout(PLACEHOLDER_TIMEOUT, resolving).await.unwrap_or_default().is_empty()
    }

    /// A name that the certificate does not prove, and that `--endpoints` or the server's cluster ties to it.
    async fn first_tied<'n>(&self, intent: &'n Intent, candidate: Candidate<'_>) -> Option<&'n String> {
        let is_exact = matches!(intent, Intent::Name(_));
        for name in intent.names() {
            // A gRPC client may send the name of another endpoint than the one that it dialled.
            let elsewhere = if is_exact { None } else { self.unless_it_leads_here(name, candidate).await };
            if self.is_tied_by_endpoints(name, elsewhere.is_some(), is_exact, candidate) {
                return Some(name);
            }
            let is_tied = |member| self.is_tied_by_cluster(name, is_exact, member, candidate.certificate());
            let confirm = || self.membership.confirm(candidate.target, candidate.server, is_tied);
            let is_tied = match (confirm().await, elsewhere) {
                (Ok(()), _) => true,
                (Err(Unconfirmed::Other(Some(member))), Some(elsewhere)) if self.has_list(member) => {
                    join_all(elsewhere.into_iter().map(|at| self.membership.probe(&at, ANSWER_TTL))).await;
                    is_tied(member)
                }
                // With no member list to go by, nothing can tell whose name that is.
                (Err(Unconfirmed::Other(_)), Some(_)) => true,
                (Err(_), _) => false,
            };
            if is_tied {
                return Some(name);
            }
        }
        None
    }

    /// The name's addresses, if the candidate's is not among them.
    pub(super) async fn unless_it_leads_here(&self, name: &str, candidate: Candidate<'_>) -> Option<Vec<NamedAddress>> {
        let (connector, endpoint) = (&self.membership.connector, candidate.on_its_port(name));
        let addresses = timeout(connector.timeout, connector.dns.addresses(&endpoint, Age::Recent)).await.ok()?;
        let named = |address| NamedAddress { address, name: Some(name.to_owned()) };
        (!addresses.contains(&candidate.target.at.address)).then(|| addresses.into_iter().map(named).collect())
    }

    /// The operator has named it, and the server proves the endpoint that it was dialled as, or that one's address.
    fn is_tied_by_endpoints(
        &self,
        name: &str,
        leads_elsewhere: bool,
        is_exact: bool,
        candidate: Candidate<'_>,
    ) -> bool {
        let endpoints = &self.membership.connector.settings.endpoints;
        let is_endpoint = |name: &str| endpoints.iter().any(|endpoint| endpoint.host.trim_end_matches('.') == name);
        let dialled = candidate.server.sni.as_deref().filter(|sni| leads_elsewhere || *sni == name);
        let dialled = if is_exact { Some(name) } else { dialled };
        is_endpoint(name)
            && dialled.is_some_and(|dialled| {
                is_endpoint(dialled) && (candidate.proves_address() || proves(candidate.certificate(), dialled))
            })
    }

    /// The member advertises the name. Where the name only tells the cluster, any member may advertise or prove it.
    fn is_tied_by_cluster(&self, name: &str, is_exact: bool, key: MemberKey, certificate: &Certificate) -> bool {
        let snapshot = self.membership.snapshot();
        let Some(cluster) = snapshot.get(key.cluster) else { return false };
        let has_name = |endpoints: Vec<HostPort>| endpoints.iter().any(|endpoint| endpoint.host == name);
        let own = cluster.member(key.member);
        if is_exact {
            return own.is_some_and(|own| has_name(own.client_endpoints()));
        }
        // Twins have the same peer URLs, so those count only where certificates are made for them.
        let proves_peer_host = own.is_some_and(|own| {
            own.peer_urls
                .iter()
                .filter_map(|url| HostPort::from_url(url))
                .any(|peer| certificate.is_valid_for(&peer.host))
        });
        cluster
            .members()
            .iter()
            .map(if proves_peer_host { Member::endpoints } else { Member::client_endpoints })
            .any(has_name)
            || cluster.certificates().any(|(shown, _)| proves(shown, name))
    }

    fn has_list(&self, member: MemberKey) -> bool {
        !self.membership.snapshot().members(member.cluster).is_empty()
    }

    /// An app's own TLS trusts one CA for a cluster, so another identity's CA cannot prove that cluster's names.
    fn check_same_identity(&self, dialled: HostPort, candidate: Candidate<'_>) -> Result<(), Failure> {
        let identity = &candidate.server.trusted.identity;
        match self.history.lock().visit(&dialled).map(|last| &last.server.identity) {
            Some(earlier) if earlier.name != identity.name => {
                let detail = format!("{dialled} has led to a server of {earlier}, and now leads to one of {identity}");
                Err(Failure::tls(TlsReason::OtherCluster, detail).with_fix(
                    "correct DNS or the app's endpoints; if the other cluster is the right one, restart the sidecar",
                ))
            }
            _ => Ok(()),
        }
    }

    /// A name or address that has led to one cluster leads to another only if the certificate proves it, which this
    /// one does not. A cluster that was rebuilt with the same certificates counts as the same.
    async fn check_same_cluster(&self, dialled: HostPort, candidate: Candidate<'_>) -> Result<(), Failure> {
        let Some(last) = self.history.lock().visit(&dialled).cloned() else { return Ok(()) };
        let (earlier, certificate) = (last.server.chain.leaf(), candidate.certificate());
        if earlier.is_like(certificate) || certificate.is_valid_for(&last.accepted_as) {
            return Ok(());
        }
        let is_same = |member: MemberKey| {
            self.membership.snapshot().get(member.cluster).is_some_and(|cluster| {
                let mut urls = cluster.members().iter().flat_map(Member::client_endpoints);
                cluster.certificates().any(|(shown, _)| shown.is_like(earlier))
                    || urls.any(|url| !url.is_local() && earlier.is_valid_for(&url.host))
            })
        };
        match self.membership.confirm(candidate.target, candidate.server, is_same).await {
            // Servers with no ids, or no gRPC, have no cluster to compare.
            Ok(()) | Err(Unconfirmed::Other(None) | Unconfirmed::Failed(CallError::Unreadable(_))) => return Ok(()),
            Err(Unconfirmed::Other(Some(member))) => {
                // The earlier server may not have been asked who it is yet.
                _ = self.membership.probe(&last.at, ANSWER_TTL).await;
                if is_same(member) {
                    return Ok(());
                }
            }
            Err(_) => {}
        }
        let (earlier, now) = (earlier.names(), certificate.names());
        Err(Failure::tls(TlsReason::OtherCluster, format!("{dialled} has led to {earlier}, and now leads to {now}")))
    }
}

impl<'a> Candidate<'a> {
    fn certificate(self) -> &'a Certificate {
        self.server.certificate()
    }

    fn proves_address(self) -> bool {
        self.certificate().is_valid_for(&self.target.at.address.ip().to_string())
    }

    pub(super) fn on_its_port(self, name: &str) -> HostPort {
        HostPort { host: name.to_owned(), port: self.target.at.address.port() }
    }
}
