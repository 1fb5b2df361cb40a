//! What can be told of the identity from its files.

use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::UnixTime;
use rustls::server::WebPkiClientVerifier;
use rustls::{CertificateError, Error};
use tokio::time;

use super::report::{Check, Problem, Status, Topic};
use crate::config::IdentityFiles;
use crate::telemetry::{Diagnosis, TlsReason};
use crate::tls::{Certificate, Identity, IdentityError, format_time};

const READ_TIMEOUT: Duration = Duration::from_secs(2);
const DAY: i64 = 86_400;

/// What the members made of the client certificate.
#[derive(Clone, Copy)]
pub enum Verdict {
    Accepted,
    Refused,
    Unknown,
}

pub async fn load(files: &IdentityFiles) -> Result<Identity, Box<Check>> {
    let (files, unusable) = (files.clone(), Diagnosis::IdentityUnusable.cause());
    let loading = tokio::task::spawn_blocking(move || Identity::parse(&Identity::read(&files)?));
    let check = |detail| Check::new(Topic::Identity, "files", detail).failing(unusable);
    Err(Box::new(match time::timeout(READ_TIMEOUT, loading).await {
        Ok(Ok(Ok(identity))) => return Ok(identity),
        Ok(Ok(Err(IdentityError { flag, path, cause, fix }))) => {
            let check = check(format!("{flag} {path:?}: {cause}"));
            Check { problem: Some(Problem { reason: unusable.label.into(), cause, fix: fix.into() }), ..check }
        }
        _ => check(format!("--cacert, --cert and --key could not be read in {READ_TIMEOUT:?}")),
    }))
}

pub fn checks(identity: &Identity, files: &IdentityFiles, verdict: Verdict) -> Vec<Check> {
    let leaf = &identity.pair.leaf;
    let usage = match leaf.client_auth {
        true => Check::new(Topic::Identity, "key usage", "allows clientAuth"),
        false => Check::new(Topic::Identity, "key usage", "no clientAuth").failing(Diagnosis::ClientCertUsage.cause()),
    };
    let user = match &leaf.common_name {
        Some(name) => format!("the CN makes the etcd user {name:?}"),
        None => "there is no CN, so no etcd user: with auth on, apps must send a token".to_owned(),
    };
    vec![
        Check::new(Topic::Identity, "files", format!("the key matches {}", files.cert.display())),
        chain(identity, verdict),
        dates(identity),
        usage,
        Check::new(Topic::Identity, "user", user),
        authority(identity),
    ]
}

/// Warns if the certificate should have been renewed by now. Short-lived ones are always near their end.
pub fn with_expiry(mut check: Check, certificate: &Certificate) -> Check {
    let left = certificate.not_after.saturating_sub(UnixTime::now().as_secs() as i64);
    check.detail += &format!("valid until {}", format_time(certificate.not_after));
    let life = certificate.not_after.saturating_sub(certificate.not_before);
    if left < (life / 10).min(14 * DAY) { check.warning(Diagnosis::ExpiresSoon.cause()) } else { check }
}

/// etcd may trust another CA for clients than the one that signs its members, so they have the last word.
fn chain(identity: &Identity, verdict: Verdict) -> Check {
    let issuer = &identity.pair.leaf.issuer;
    let check = |remark: &str| Check::new(Topic::Identity, "chain", format!("issued by {issuer:?}; {remark}"));
    match (verify_chain(identity), verdict) {
        (Ok(()), _) => check("it leads to --cacert"),
        (Err(_), Verdict::Accepted) => check("the members accept it"),
        (Err(Error::InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature)), _) => {
            match verdict {
                Verdict::Refused => check("it does not lead to --cacert, and the members refuse it")
                    .failing(TlsReason::ClientCertUntrusted.cause()),
                _ => check("it does not lead to --cacert, and no member has judged it").not_checked(),
            }
        }
        (Err(_), _) => check("only a chain of X.509 v3 with the right dates and usage can be followed").not_checked(),
    }
}

fn verify_chain(identity: &Identity) -> Result<(), Error> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let verifier = WebPkiClientVerifier::builder_with_provider(identity.roots.clone().into(), provider).build();
    let verifier = verifier.map_err(|error| Error::General(error.to_string()))?;
    let (leaf, intermediates) = identity.pair.certified.cert.split_first().ok_or(Error::NoCertificatesPresented)?;
    verifier.verify_client_cert(leaf, intermediates, UnixTime::now()).map(drop)
}

fn dates(identity: &Identity) -> Check {
    let check = |detail| Check::new(Topic::Identity, "dates", detail);
    let leaf = &identity.pair.leaf;
    if let Some(problem) = leaf.date_problem() {
        return check(format!("it {problem}")).failing(TlsReason::ClientCertExpired.cause());
    }
    // A verifier may have another path, so this alone is no failure.
    let mut intermediates = identity.pair.certified.cert.iter().skip(1).filter_map(|der| Certificate::parse(der));
    match intermediates.find_map(|link| Some((link.date_problem()?, link.subject))) {
        Some((problem, subject)) => check(format!("the intermediate {subject:?} {problem}"))
            .because(Status::Warn, TlsReason::ClientCertExpired.cause()),
        None => with_expiry(check(String::new()), leaf),
    }
}

/// The sidecar goes on trusting a CA that has expired, but etcd and Go clients do not.
fn authority(identity: &Identity) -> Check {
    let current = identity.bundle.iter().map(|(_, ca)| ca).filter(|ca| ca.date_problem().is_none());
    match current.max_by_key(|ca| ca.not_after) {
        Some(ca) => with_expiry(Check::new(Topic::Identity, "CA", format!("{:?}, ", ca.subject)), ca),
        None => {
            let problem = identity.bundle.iter().find_map(|(_, ca)| ca.date_problem()).unwrap_or_default();
            Check::new(Topic::Identity, "CA", format!("it {problem}")).warning(Diagnosis::CaExpired.cause())
        }
    }
}
