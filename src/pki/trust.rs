//! Verifies a server's chain, and picks the identity whose CA signed it. Host names are checked afterwards, by the
//! client.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use rustls::RootCertStore;
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::ParsedCertificate;

use super::certificate::unix_now;
use super::chain::{Chain, FlawKind, Purpose};
use super::{Certificate, Identities, Identity, aws_lc};
use crate::telemetry::{Expiry, Failure, Reason, Setting, TlsReason, phrase};

const MAX_CACHED: usize = 32;

#[derive(Debug)]
pub struct Trust {
    pub identities: Identities,
    /// A cache of verified chains: every connection is verified, and members present the same few.
    cache: Mutex<VecDeque<CachedChain>>,
}

/// A server's chain that has been verified.
#[derive(Debug)]
pub struct Trusted {
    pub chain: Chain,
    pub expiry: Arc<Expiry>,
    /// The first identity that trusts it. If others do too, they all have the same etcd user.
    pub identity: Arc<Identity>,
}

#[derive(Debug)]
struct CachedChain {
    presented: Vec<CertificateDer<'static>>,
    trusted: Arc<Trusted>,
    /// When the next of its certificates expires.
    until: i64,
}

impl Trust {
    pub fn new(identities: Identities) -> Arc<Self> {
        Arc::new(Self { identities, cache: Mutex::default() })
    }

    /// `presented` starts with the leaf.
    pub fn check(&self, presented: &[CertificateDer<'_>]) -> Result<Arc<Trusted>, Failure> {
        let now = unix_now();
        if let Some(known) = self.cache.lock().iter().find(|known| now <= known.until && known.presented == presented) {
            return Ok(known.trusted.clone());
        }
        let leaf = presented.first().and_then(|der| Certificate::parse(der));
        let leaf = leaf.ok_or_else(|| Failure::tls(TlsReason::ServerCertInvalid, "it cannot be read as X.509"))?;
        let intermediates: Vec<_> = presented[1..].iter().filter_map(|der| Certificate::parse(der)).collect();
        let trusted = Arc::new(self.choose(&leaf, &intermediates)?);

        let ends = trusted.chain.links().iter().chain(&intermediates).map(|link| link.not_after);
        let until = ends.filter(|end| *end >= now).min().unwrap_or(now);
        let presented = presented.iter().map(|der| der.clone().into_owned()).collect();
        let mut cache = self.cache.lock();
        cache.truncate(MAX_CACHED - 1);
        cache.push_front(CachedChain { presented, trusted: trusted.clone(), until });
        Ok(trusted)
    }

    fn choose(&self, leaf: &Certificate, intermediates: &[Certificate]) -> Result<Trusted, Failure> {
        let (mut accepted, mut nearest) = (Vec::new(), None);
        for identity in self.identities.iter() {
            match verify(Chain::all(leaf.clone(), intermediates, &identity.bundle), intermediates, identity) {
                Ok(chain) => accepted.push((chain, identity.clone())),
                Err(failure) if failure.reason != Reason::Tls(TlsReason::ServerUntrusted) => nearest = Some(failure),
                Err(failure) => _ = nearest.get_or_insert(failure),
            }
        }
        let mut accepted = accepted.into_iter();
        let Some((chain, identity)) = accepted.next() else {
            let failure = nearest.unwrap_or_else(|| Failure::tls(TlsReason::ServerUntrusted, "there is no identity"));
            let is_unknown = failure.reason == Reason::Tls(TlsReason::ServerUntrusted) && self.identities.len() > 1;
            if !is_unknown {
                return Err(failure);
            }
            let detail = format!("{}; none of {} trusts it either", failure.detail, Setting::ExtraIdentities);
            return Err(Failure { detail, ..failure });
        };
        if let Some((_, other)) = accepted.find(|(_, other)| other.user() != identity.user()) {
            let detail = format!("{} is trusted by {identity} and by {other}", leaf.title());
            return Err(Failure::tls(TlsReason::IdentityShadowed, detail));
        }
        Ok(Trusted { expiry: chain.expiry().into(), chain, identity })
    }
}

/// The first chain that verifies, or else the failure of the one that came closest.
fn verify(mut chains: Vec<Chain>, intermediates: &[Certificate], identity: &Identity) -> Result<Chain, Failure> {
    chains.sort_by_key(|chain| (!chain.is_anchored, chain.flaws(Purpose::Server).next().is_some()));
    let best = &chains[0];
    let look = |chain: &Chain| verify_one(chain, intermediates, identity).map(|()| chain.clone());
    chains[1..].iter().fold(look(best), |verdict, chain| verdict.or_else(|failure| look(chain).or(Err(failure))))
}

/// Every link must pass Go's rules, the root too. Then either webpki or AWS-LC must accept the chain.
fn verify_one(chain: &Chain, intermediates: &[Certificate], identity: &Identity) -> Result<(), Failure> {
    let leaf = chain.leaf();
    let whose = |text: String| format!("{text}; the member is {}, with {}", leaf.title(), leaf.names());
    if !chain.is_anchored {
        return Err(untrusted(chain, intermediates, identity));
    }
    if let Some(flaw) = chain.flaws(Purpose::Server).next() {
        let top = chain.top();
        let reason = match flaw.kind {
            _ if chain.links().len() > 1 && !(top.is_ca || top.is_v1) => TlsReason::ServerUntrusted,
            FlawKind::Dates => TlsReason::ServerExpired,
            _ => TlsReason::ServerCertInvalid,
        };
        let failure = Failure::tls(reason, whose(flaw.text));
        return Err(match flaw.is_leafs {
            true => failure,
            false => failure.with_fix("issue the named CA certificate again without that fault, and check both clocks"),
        });
    }
    // As in Go, a certificate that is itself in the bundle needs no chain.
    if chain.links().len() == 1 || webpki_accepts(chain) {
        return Ok(());
    }
    aws_lc::verify(chain.links()).map_err(|refusal| {
        Failure::tls(
            TlsReason::ServerCertInvalid,
            whose(format!("{} {}", chain.name(refusal.position), refusal.problem)),
        )
        .with_fix("issue the named certificate again, within what its issuers allow")
    })
}

/// webpki is given only this chain, so that it cannot build another path to a root that was not checked.
fn webpki_accepts(chain: &Chain) -> bool {
    let [leaf, intermediates @ .., root] = chain.links() else { return false };
    let intermediates: Vec<_> = intermediates.iter().map(|link| link.der.clone()).collect();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates([root.der.clone()]);
    let algorithms = aws_lc_rs::default_provider().signature_verification_algorithms.all;
    ParsedCertificate::try_from(&leaf.der).is_ok_and(|leaf| {
        verify_server_cert_signed_by_trust_anchor(&leaf, &roots, &intermediates, UnixTime::now(), algorithms).is_ok()
    })
}

fn untrusted(chain: &Chain, intermediates: &[Certificate], identity: &Identity) -> Failure {
    let (top, name) = (chain.top(), chain.name(chain.links().len() - 1));
    let failure = |problem: String| {
        Failure::tls(TlsReason::ServerUntrusted, format!("{name} {problem}; the member has {}", chain.leaf().names()))
    };
    let is_issuer = |link: &Certificate| link.subject == top.issuer && link.der != top.der;
    let is_known = identity.bundle.iter().chain(intermediates).any(is_issuer);
    if let Some(algorithm) = top.unsupported_signature.filter(|_| is_known) {
        Failure::tls(TlsReason::ServerCertInvalid, format!("{name} is signed with {algorithm}"))
    } else if intermediates.iter().any(is_issuer) {
        failure(format!("is issued by {:?}, and the one of that name that was sent has another key", top.issuer))
            .with_fix("append the right intermediate to the member's --cert-file")
    } else if is_known {
        failure(format!(
            "is issued by {:?}, and the CA of that name in {} has another key",
            top.issuer,
            Setting::Cacert
        ))
    } else if top.subject == top.issuer {
        failure(format!("is self-signed, and is not in {}", Setting::Cacert))
    } else {
        failure(format!("is issued by {:?}, which is not in {} and was not sent", top.issuer, Setting::Cacert))
            .with_fix(phrase!([
                "put that issuer in ",
                Cacert,
                ", or if it is an intermediate, append it to the member's --cert-file"
            ]))
    }
}
