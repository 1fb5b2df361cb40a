//! Builds a certificate's chains, to find when they expire and what Go's verifier would reject in them. It never
//! decides that a chain is trusted: `trust.rs` does.

use std::cmp::Reverse;

use super::{Certificate, aws_lc};
use crate::telemetry::{Expiry, printable};

/// Longer than any chain that webpki or AWS-LC accepts.
const MAX_LINKS: usize = 10;
/// A server may send any number of certificates.
const MAX_SIGNATURE_CHECKS: usize = 32;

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
    /// The best of [`Self::all`].
    pub fn assemble(leaf: Certificate, intermediates: &[Certificate], bundle: &[Certificate]) -> Self {
        Self::all(leaf, intermediates, bundle).swap_remove(0)
    }

    /// Every path from the leaf towards a root; there is always at least one. Paths that reach the bundle come first,
    /// then those that expire last.
    pub fn all(leaf: Certificate, intermediates: &[Certificate], bundle: &[Certificate]) -> Vec<Self> {
        let is_in = |list: &[Certificate], link: &Certificate| list.iter().any(|other| other.der == link.der);
        let (mut growing, mut chains, mut checks) = (vec![vec![leaf]], Vec::new(), 0..MAX_SIGNATURE_CHECKS);
        while let Some(links) = growing.pop() {
            let (top, before) = (&links[links.len() - 1], growing.len());
            let is_anchored = is_in(bundle, top);
            let may_follow = |link: &&Certificate| {
                !is_anchored && links.len() < MAX_LINKS && link.subject == top.issuer && !is_in(&links, link)
            };
            for issuer in
                bundle.iter().chain(intermediates.iter().filter(|link| !is_in(bundle, link))).filter(may_follow)
            {
                if checks.next().is_some() && aws_lc::is_signed_by(top, issuer) {
                    growing.push([&links[..], std::slice::from_ref(issuer)].concat());
                }
            }
            if growing.len() == before {
                chains.push(Self { links, is_anchored });
            }
        }
        let is_current = |chain: &Self| chain.links.iter().all(|link| link.date_problem().is_none());
        chains.sort_by_key(|chain| Reverse((chain.is_anchored, is_current(chain), chain.expiry().not_after)));
        chains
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

    /// The position of the certificate that expires first.
    pub fn first_to_expire(&self) -> usize {
        (0..self.links.len()).min_by_key(|position| self.links[*position].not_after).unwrap_or(0)
    }

    pub fn expiry(&self) -> Expiry {
        let position = self.first_to_expire();
        let Certificate { not_after, subject, .. } = &self.links[position];
        Expiry { not_after: *not_after, link: self.role(position), subject: printable(subject) }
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
                (link.is_distrusted && purpose == Purpose::Server)
                    .then(|| "is marked in its file as not trusted for serverAuth".to_owned()),
                link.unknown_critical_extension.as_ref().map(|oid| format!("has the unknown critical extension {oid}")),
                link.unsupported_signature.filter(|_| !is_root).map(|algorithm| format!("is signed with {algorithm}")),
                link.unsupported_key.as_ref().filter(|_| purpose == Purpose::Server).map(|key| format!("has {key}")),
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
