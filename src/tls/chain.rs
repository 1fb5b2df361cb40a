//! A certificate with its issuers, to tell when it ends and what Go would hold against it.
//! It never decides that one is trusted.

use super::Certificate;
use crate::telemetry::Expiry;

/// More than either verifier follows.
const MAX_LINKS: usize = 10;
/// Each costs a signature check, and a server may send any number.
const MAX_CANDIDATES: usize = 8;

#[derive(Clone, Debug)]
pub struct Chain {
    /// From the leaf up.
    links: Vec<Certificate>,
    /// Whether the last link is in the CA bundle.
    pub is_anchored: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Server,
    Client,
}

#[derive(Clone, Debug)]
pub struct Flaw {
    pub kind: FlawKind,
    pub is_leafs: bool,
    /// A sentence that names the link.
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlawKind {
    Dates,
    Purpose,
    Other,
}

impl Chain {
    /// Of several possible issuers, it takes one that is current, then one from the bundle, then the last to expire.
    pub fn assemble(leaf: Certificate, intermediates: &[Certificate], bundle: &[Certificate]) -> Self {
        let is_in = |list: &[Certificate], link: &Certificate| list.iter().any(|other| other.der == link.der);
        let mut links = vec![leaf];
        while let Some(top) = links.last().filter(|top| !is_in(bundle, top) && links.len() < MAX_LINKS) {
            let named =
                bundle.iter().chain(intermediates).filter(|link| link.subject == top.issuer && !is_in(&links, link));
            let issuers = named.take(MAX_CANDIDATES).filter(|issuer| top.seems_signed_by(issuer));
            let best = issuers.max_by_key(|link| (link.date_problem().is_none(), is_in(bundle, link), link.not_after));
            let Some(issuer) = best else { break };
            links.push(issuer.clone());
        }
        Self { is_anchored: links.last().is_some_and(|top| is_in(bundle, top)), links }
    }

    pub fn links(&self) -> &[Certificate] {
        &self.links
    }

    pub fn leaf(&self) -> &Certificate {
        &self.links[0]
    }

    pub fn top(&self) -> &Certificate {
        &self.links[self.links.len() - 1]
    }

    /// The position of the link that ends first.
    pub fn first_to_expire(&self) -> usize {
        (0..self.links.len()).min_by_key(|position| self.links[*position].not_after).unwrap_or(0)
    }

    pub fn expiry(&self) -> Expiry {
        let position = self.first_to_expire();
        let Certificate { not_after, subject, .. } = &self.links[position];
        Expiry { not_after: *not_after, link: self.role(position), subject: subject.clone() }
    }

    /// As in `the intermediate "CN=a"`.
    pub fn name(&self, position: usize) -> String {
        let role = if position == 0 { "certificate" } else { self.role(position) };
        format!("the {role} {:?}", self.links[position].subject)
    }

    /// From the leaf up.
    pub fn flaws(&self, purpose: Purpose) -> impl Iterator<Item = Flaw> {
        self.links.iter().enumerate().flat_map(move |(position, link)| {
            let (is_issuer, is_root) = (position > 0, self.is_anchored && position + 1 == self.links.len());
            let (allowed, usage) = match purpose {
                Purpose::Server => (link.server_auth, "serverAuth"),
                Purpose::Client => (link.client_auth, "clientAuth"),
            };
            let others = [
                (is_issuer && !(link.is_ca || is_root && link.is_v1)).then(|| "is no CA: it lacks CA:TRUE".to_owned()),
                (is_issuer && !link.key_cert_sign).then(|| "lacks the keyCertSign key usage".to_owned()),
                link.max_path_length
                    .filter(|limit| is_issuer && position - 1 > *limit as usize)
                    .map(|limit| format!("has pathlen:{limit}, and more CAs than that are beneath it")),
                link.unknown_critical_extension.as_ref().map(|oid| format!("has the unknown critical extension {oid}")),
                link.weak_hash.filter(|_| !is_root).map(|hash| format!("is signed with {hash}")),
                link.weak_rsa_bits
                    .filter(|_| purpose == Purpose::Server)
                    .map(|bits| format!("has an RSA-{bits} key, which is too weak")),
            ];
            let flaws = [
                (FlawKind::Dates, link.date_problem()),
                (FlawKind::Purpose, (!allowed).then(|| format!("lacks the {usage} key usage"))),
            ];
            flaws.into_iter().chain(others.map(|text| (FlawKind::Other, text))).filter_map(move |(kind, text)| {
                Some(Flaw {
                    kind,
                    is_leafs: !is_issuer,
                    text: text.map(|text| format!("{} {text}", self.name(position)))?,
                })
            })
        })
    }

    fn role(&self, position: usize) -> &'static str {
        match position {
            0 => "leaf",
            _ if self.is_anchored && position + 1 == self.links.len() => "root",
            _ => "intermediate",
        }
    }
}
