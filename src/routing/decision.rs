//! The one decision: may this server have the connection of an app that meant that? Captured connections,
//! proxy requests, listeners and aliases all come here, before any request is sent.
//!
//! `rules.rs` decides. This file answers its questions, and remembers what was accepted.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::Intent;
use super::facts::{Facts, OpenQuestion};
use super::history::{History, Visit};
use super::rules::{AcceptedAs, Case, NotAccepted};
use crate::client::{Connected, Target, Verified};
use crate::membership::{ANSWER_TTL, Membership};
use crate::net::{Age, Dialled, HostPort};
use crate::telemetry::Failure;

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
        let connector = &self.membership.connector;
        let mut is_first = true;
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
            dialled = connector.dial(target.at.address).await?;
            is_first = false;
        }
    }

    /// Decides, and remembers where the name and the address have led.
    pub(super) async fn admit(&self, intent: &Intent, candidate: Candidate<'_>) -> Result<(), Failure> {
        match self.decide(intent, candidate).await {
            Ok(accepted) => {
                self.remember(accepted, candidate);
                Ok(())
            }
            Err(failure) => {
                // A resumed session would go on showing this certificate after the server has got a better one.
                self.membership.connector.forget_sessions(candidate.target.at.address, candidate.server);
                Err(failure)
            }
        }
    }

    pub(super) async fn decide(&self, intent: &Intent, candidate: Candidate<'_>) -> Result<AcceptedAs, Failure> {
        let mut facts = Facts::default();
        loop {
            match self.apply_rules(intent, candidate, &facts) {
                Ok(accepted) => return Ok(accepted),
                Err(NotAccepted::Refused(failure)) => return Err(failure),
                // Boxed, since most connections ask nothing and need no room for it.
                Err(NotAccepted::Needs(question)) => Box::pin(self.find_out(question, candidate, &mut facts)).await,
            }
        }
    }

    pub(super) fn remember(&self, accepted: AcceptedAs, candidate: Candidate<'_>) {
        let at = &candidate.target.at;
        let visit = |accepted_as| Visit { at: at.clone(), server: candidate.server.trusted.clone(), accepted_as };
        let mut history = self.history.lock();
        match accepted {
            AcceptedAs::Name(name) => {
                // A call by name does not change what an app that dials the address itself expects there.
                if history.visit(&at.address.into()).is_none() {
                    history.add_visit(at.address.into(), visit(name.clone()));
                }
                history.add_visit(candidate.on_its_port(&name), visit(name));
            }
            AcceptedAs::Address(name) => history.add_visit(at.address.into(), visit(name)),
            AcceptedAs::Configured => {}
        }
    }

    fn apply_rules(&self, intent: &Intent, candidate: Candidate<'_>, facts: &Facts) -> Result<AcceptedAs, NotAccepted> {
        let snapshot = self.membership.snapshot();
        let history = self.history.lock();
        let case = Case {
            address: candidate.target.at.address,
            server: &candidate.server.trusted,
            sni: candidate.server.sni.as_deref(),
            settings: &self.membership.connector.settings,
            history: &history,
            snapshot: &snapshot,
            facts,
        };
        case.decide(intent)
    }

    async fn find_out(&self, question: OpenQuestion, candidate: Candidate<'_>, facts: &mut Facts) {
        let Candidate { target, server } = candidate;
        let membership = &self.membership;
        let connector = &membership.connector;
        match question {
            OpenQuestion::FullNames(names) => facts.full_names = Some(self.full_names(names).await),
            OpenQuestion::WordResolves(word) => {
                let addresses = self.resolve(&candidate.on_its_port(&word), PLACEHOLDER_TIMEOUT).await;
                facts.word_resolves = Some(addresses.is_some_and(|addresses| !addresses.is_empty()));
            }
            OpenQuestion::Addresses(name) => {
                let addresses = self.resolve(&candidate.on_its_port(&name), connector.timeout).await;
                facts.addresses.insert(name, addresses);
            }
            OpenQuestion::AddressProof(claims) => {
                facts.address_proof = Some(connector.prove_address(target.at.address, server, &claims).await);
            }
            OpenQuestion::AddressCheck => {
                facts.address_check = Some(connector.check_address(target, server).await.map(|_name| ()));
            }
            OpenQuestion::Confirmation(wanted) => {
                let is_wanted = |member| wanted.includes(member, server.certificate(), &membership.snapshot());
                let answer = membership.confirm(target, server, is_wanted).await;
                facts.confirmations.push((wanted, answer));
            }
            OpenQuestion::Probed(addresses) => {
                let probes: Vec<_> = addresses.iter().map(|at| membership.probe(at, ANSWER_TTL)).collect();
                join_all(probes).await;
                facts.probed.push(addresses);
            }
        }
    }

    async fn full_names(&self, names: Vec<String>) -> BTreeMap<String, String> {
        let connector = &self.membership.connector;
        let mut lookups = Vec::new();
        for name in &names {
            lookups.push(timeout(connector.timeout, connector.dns.full_name(name)));
        }
        let answers = join_all(lookups).await;
        let mut full_names = BTreeMap::new();
        for (name, answer) in names.into_iter().zip(answers) {
            if let Ok(Some(full)) = answer {
                full_names.insert(name, full);
            }
        }
        full_names
    }

    /// `None` if DNS does not answer in time.
    async fn resolve(&self, endpoint: &HostPort, limit: Duration) -> Option<Vec<SocketAddr>> {
        timeout(limit, self.membership.connector.dns.addresses(endpoint, Age::Recent)).await.ok()
    }
}

impl Candidate<'_> {
    fn on_its_port(self, name: &str) -> HostPort {
        HostPort { host: name.to_owned(), port: self.target.at.address.port() }
    }
}
