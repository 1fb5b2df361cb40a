//! The name checks of docs/certificates.md: may this server have the connection of an app that meant that?
//!
//! They do no I/O and read no clock. Where they need DNS or a probe they return the question, and the caller runs
//! them again with its answer among the facts. A certificate that has the name or the address needs no question.

use std::net::SocketAddr;

use super::facts::{Facts, OpenQuestion};
use super::history::History;
use super::proof::proves;
use super::wanted::Wanted;
use super::{Expected, Intent};
use crate::client::{CallError, Claim};
use crate::config::ClusterSettings;
use crate::membership::{Cluster, Snapshot, Unconfirmed};
use crate::net::{HostPort, NamedAddress};
use crate::pki::{Certificate, Trusted};
use crate::telemetry::{Failure, TlsReason};

/// A server whose chain is trusted and which has any `--server-name`, and all that is known besides.
pub struct Case<'a> {
    pub address: SocketAddr,
    pub server: &'a Trusted,
    /// The name that the server was asked for.
    pub sni: Option<&'a str>,
    pub settings: &'a ClusterSettings,
    pub history: &'a History,
    pub snapshot: &'a Snapshot,
    pub facts: &'a Facts,
}

/// What a server was accepted as.
#[derive(Debug)]
pub enum AcceptedAs {
    /// The name that the app gave.
    Name(String),
    /// The dialled address, by this name in its certificate.
    Address(String),
    /// Something that is not remembered, since it is fixed: `--server-name`, or a listener's cluster.
    Configured,
}

pub enum NotAccepted {
    Refused(Failure),
    /// There is no verdict until this has been answered.
    Needs(OpenQuestion),
}

type Ruling<T> = Result<T, NotAccepted>;

impl Case<'_> {
    pub fn decide(&self, intent: &Intent) -> Ruling<AcceptedAs> {
        let accepted = match intent {
            Intent::Listener(expected) if *expected != Expected::ANY => self.by_ids(*expected)?,
            _ if !self.settings.server_name.is_empty() => AcceptedAs::Configured,
            Intent::Listener(_) => return self.decide(&Intent::of_host(self.sni)),
            Intent::Address => self.by_address()?,
            Intent::Name(_) | Intent::Authority(_) => self.by_name(intent)?,
        };
        match &accepted {
            AcceptedAs::Name(name) => self.check_same_identity(&self.on_its_port(name))?,
            AcceptedAs::Address(_) => self.check_same_identity(&self.address.into())?,
            AcceptedAs::Configured => {}
        }
        Ok(accepted)
    }

    fn by_ids(&self, expected: Expected) -> Ruling<AcceptedAs> {
        self.check_address()?;
        let detail = match self.confirmation(&Wanted::Ids(expected))? {
            Ok(()) => return Ok(AcceptedAs::Configured),
            Err(Unconfirmed::Other(found)) => expected.complaint(self.address, *found),
            Err(problem) => format!("{}: {problem}", self.address),
        };
        Err(NotAccepted::Refused(Failure::tls(TlsReason::OtherCluster, detail)))
    }

    fn by_address(&self) -> Ruling<AcceptedAs> {
        if self.has_address() {
            return Ok(AcceptedAs::Address(self.address.ip().to_string()));
        }
        let name = match &self.facts.address_proof {
            Some(Ok(name)) => name,
            Some(Err(failure)) => return Err(NotAccepted::Refused(failure.clone())),
            None => return Err(NotAccepted::Needs(OpenQuestion::AddressProof(self.claims()))),
        };
        self.check_same_cluster(&self.address.into())?;
        Ok(AcceptedAs::Address(name.clone()))
    }

    /// The names that may stand for the address, besides those in `--endpoints`.
    fn claims(&self) -> Vec<Claim> {
        let mut claims = self.snapshot.claims_at(self.address, |cluster| self.is_verified(cluster));
        // An app that dials `localhost` counts as giving only an address, and its own TLS would accept that name.
        if self.address.ip().is_loopback() {
            claims.push(Claim::own("localhost"));
        }
        claims
    }

    /// A list counts only if `--endpoints` name one of its members. That some app has reached its cluster by name is
    /// not enough: that cluster may have inherited the address from the one that this app means.
    fn is_verified(&self, cluster: &Cluster) -> bool {
        let is_named = |shown| self.settings.endpoints.iter().any(|endpoint| proves(shown, &endpoint.host));
        cluster.certificates().any(|(shown, _)| is_named(shown))
    }

    fn by_name(&self, intent: &Intent) -> Ruling<AcceptedAs> {
        let names = intent.names();
        if let Some(name) = self.first_proved(names)? {
            return Ok(AcceptedAs::Name(name.clone()));
        }
        if let [name] = names
            && self.is_placeholder(name)?
        {
            return self.by_address();
        }
        // OpenSSL's clients accept a CN, and Go's do not. It is the weaker proof, so it needs the address as well.
        if self.has_address()
            && let Some(name) = names.iter().find(|name| self.certificate().common_name_stands_for(name))
        {
            return Ok(AcceptedAs::Name(name.clone()));
        }
        // This alone is not enough: it also holds for a stranger that has inherited the address.
        self.check_address()?;
        for name in names {
            let is_tied = match intent {
                Intent::Authority(_) => self.is_tied_to_cluster(name)?,
                _ => self.is_tied_to_member(name)?,
            };
            if is_tied {
                self.check_same_cluster(&self.on_its_port(name))?;
                return Ok(AcceptedAs::Name(name.clone()));
            }
        }
        let detail = format!("it asked for {}; the member has {}", names.join(", "), self.certificate().names());
        Err(NotAccepted::Refused(Failure::tls(TlsReason::AppNameMismatch, detail)))
    }

    /// By the certificate alone. A short name counts as the full one that the pod's search domains make of it.
    fn first_proved<'n>(&self, names: &'n [String]) -> Ruling<Option<&'n String>> {
        let certificate = self.certificate();
        if let Some(name) = names.iter().find(|name| certificate.is_valid_for(name)) {
            return Ok(Some(name));
        }
        if self.settings.no_dns_names {
            return Ok(None);
        }
        if let Some(name) = names.iter().find(|name| proves(certificate, name)) {
            return Ok(Some(name));
        }
        // Most certificates that fail here could prove no longer form either, and then DNS need not be asked.
        let short: Vec<_> = names.iter().filter(|name| self.may_prove_longer_form(name)).collect();
        if short.is_empty() {
            return Ok(None);
        }
        let Some(full_names) = &self.facts.full_names else {
            return Err(NotAccepted::Needs(OpenQuestion::FullNames(short.into_iter().cloned().collect())));
        };
        Ok(short.into_iter().find(|name| full_names.get(*name).is_some_and(|full| proves(certificate, full))))
    }

    fn may_prove_longer_form(&self, name: &str) -> bool {
        let parent = name.split_once('.').map_or(name, |(_, parent)| parent);
        let longer = format!("{parent}.");
        self.certificate().hosts().any(|own| own.contains(&longer) || own.starts_with("*."))
    }

    /// Some clients dial addresses and send a fixed word, such as `etcd`, where the name belongs.
    fn is_placeholder(&self, name: &str) -> Ruling<bool> {
        if name.contains('.') || self.history.visit(&self.on_its_port(name)).is_some() {
            return Ok(false);
        }
        match self.facts.word_resolves {
            Some(resolves) => Ok(!resolves),
            None => Err(NotAccepted::Needs(OpenQuestion::WordResolves(name.to_owned()))),
        }
    }

    /// For a name that the certificate does not prove: `--endpoints` or the member's own URLs tie it to this server.
    fn is_tied_to_member(&self, name: &str) -> Ruling<bool> {
        if self.proves_endpoint(name) {
            return Ok(true);
        }
        Ok(self.confirmation(&Wanted::Advertising(name.to_owned()))?.is_ok())
    }

    /// The same for gRPC, whose client may send the name of another endpoint than the one that it dialled.
    fn is_tied_to_cluster(&self, name: &str) -> Ruling<bool> {
        let elsewhere = self.unless_it_leads_here(name)?;
        if let Some(dialled) = self.sni
            && (dialled == name || elsewhere.is_some())
            && self.is_endpoint(name)
            && self.proves_endpoint(dialled)
        {
            return Ok(true);
        }
        let wanted = Wanted::InClusterNamed(name.to_owned());
        let found = match self.confirmation(&wanted)? {
            Ok(()) => return Ok(true),
            Err(Unconfirmed::Other(found)) => *found,
            Err(_) => return Ok(false),
        };
        let Some(elsewhere) = elsewhere else { return Ok(false) };
        // With no member list to go by, nothing can tell whose name that is.
        let Some(member) = found else { return Ok(true) };
        // But if the list has gone since the probes, it is because they found another cluster in its place.
        if self.snapshot.members(member.cluster).is_empty() && !self.facts.probed.contains(&elsewhere) {
            return Ok(true);
        }
        self.require_probes(elsewhere)?;
        Ok(wanted.includes(member, self.certificate(), self.snapshot))
    }

    /// The name's addresses, if DNS has answered and the server's is not among them.
    fn unless_it_leads_here(&self, name: &str) -> Ruling<Option<Vec<NamedAddress>>> {
        match self.facts.addresses.get(name) {
            None => Err(NotAccepted::Needs(OpenQuestion::Addresses(name.to_owned()))),
            Some(Some(addresses)) if !addresses.contains(&self.address) => {
                let named = |address: &SocketAddr| NamedAddress { address: *address, name: Some(name.to_owned()) };
                Ok(Some(addresses.iter().map(named).collect()))
            }
            Some(_) => Ok(None),
        }
    }

    /// The operator has named it, and the server proves that name or its own address.
    fn proves_endpoint(&self, name: &str) -> bool {
        self.is_endpoint(name) && (self.has_address() || proves(self.certificate(), name))
    }

    fn is_endpoint(&self, name: &str) -> bool {
        self.settings.endpoints.iter().any(|endpoint| endpoint.host.trim_end_matches('.') == name)
    }

    /// An app's own TLS trusts one CA for a cluster, so another identity's CA cannot prove that cluster's names.
    fn check_same_identity(&self, dialled: &HostPort) -> Ruling<()> {
        let Some(last) = self.history.visit(dialled) else { return Ok(()) };
        let earlier = &last.server.identity;
        let identity = &self.server.identity;
        if earlier.name == identity.name {
            return Ok(());
        }
        let detail = format!("{dialled} has led to a server of {earlier}, and now leads to one of {identity}");
        let fix = "correct DNS or the app's endpoints; if the other cluster is the right one, restart the sidecar";
        Err(NotAccepted::Refused(Failure::tls(TlsReason::OtherCluster, detail).with_fix(fix)))
    }

    /// A name or address that has led to one cluster leads to another only if the certificate proves it, which this
    /// one does not. A cluster that was rebuilt with the same certificates counts as the same.
    fn check_same_cluster(&self, dialled: &HostPort) -> Ruling<()> {
        let Some(last) = self.history.visit(dialled) else { return Ok(()) };
        let earlier = last.server.chain.leaf();
        let certificate = self.certificate();
        if earlier.is_like(certificate) || certificate.is_valid_for(&last.accepted_as) {
            return Ok(());
        }
        let wanted = Wanted::InClusterOf(last.server.clone());
        let is_same = match self.confirmation(&wanted)? {
            Ok(()) => true,
            // Servers with no ids, or no gRPC, have no cluster to compare.
            Err(Unconfirmed::Other(None) | Unconfirmed::Failed(CallError::Unreadable(_))) => true,
            Err(Unconfirmed::Other(Some(member))) => {
                // The earlier server may not have been asked who it is yet.
                self.require_probes(vec![last.at.clone()])?;
                wanted.includes(*member, certificate, self.snapshot)
            }
            Err(_) => false,
        };
        if is_same {
            return Ok(());
        }
        let detail = format!("{dialled} has led to {}, and now leads to {}", earlier.names(), certificate.names());
        Err(NotAccepted::Refused(Failure::tls(TlsReason::OtherCluster, detail)))
    }

    fn check_address(&self) -> Ruling<()> {
        match &self.facts.address_check {
            Some(Ok(())) => Ok(()),
            Some(Err(failure)) => Err(NotAccepted::Refused(failure.clone())),
            None => Err(NotAccepted::Needs(OpenQuestion::AddressCheck)),
        }
    }

    fn confirmation(&self, wanted: &Wanted) -> Ruling<&Result<(), Unconfirmed>> {
        match self.facts.confirmations.iter().find(|(asked, _)| asked == wanted) {
            Some((_, answer)) => Ok(answer),
            None => Err(NotAccepted::Needs(OpenQuestion::Confirmation(wanted.clone()))),
        }
    }

    fn require_probes(&self, addresses: Vec<NamedAddress>) -> Ruling<()> {
        if self.facts.probed.contains(&addresses) {
            return Ok(());
        }
        Err(NotAccepted::Needs(OpenQuestion::Probed(addresses)))
    }

    fn certificate(&self) -> &Certificate {
        self.server.chain.leaf()
    }

    fn has_address(&self) -> bool {
        self.certificate().has_address(self.address.ip())
    }

    fn on_its_port(&self, name: &str) -> HostPort {
        HostPort { host: name.to_owned(), port: self.address.port() }
    }
}
