//! Checks each identity's files.

use std::sync::Arc;
use std::time::Duration;

use tokio::time;

use crate::config::ClusterSettings;
use crate::pki::{
    Certificate, Chain, Contents, FlawKind, Identities, Identity, IdentityError, Purpose, format_time, unix_now,
};
use crate::telemetry::{Diagnosis, Setting, TlsReason};
use crate::tools::report::{Check, Problem, Status, Topic};

const READ_TIMEOUT: Duration = Duration::from_secs(2);
const DAY: i64 = 86_400;

/// Whether the members accepted a client certificate.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Accepted,
    Refused,
    Unknown,
}

pub async fn load(settings: &ClusterSettings) -> Result<Identities, Box<Check>> {
    let (sources, unusable) = (settings.identities(), Diagnosis::IdentityUnusable.cause());
    let loading = tokio::task::spawn_blocking(move || {
        sources.iter().map(|source| Contents::read(source)?.parse().map(Arc::new)).collect()
    });
    let check = |detail| Check::new(Topic::Identity, "files", detail).failing(unusable);
    Err(Box::new(match time::timeout(READ_TIMEOUT, loading).await {
        Ok(Ok(Ok(identities))) => return Ok(identities),
        Ok(Ok(Err(IdentityError { flag, path, cause, fix }))) => {
            let check = check(format!("{flag} {path:?}: {cause}"));
            Check { problem: Some(Problem { reason: unusable.label.into(), cause, fix: fix.to_string() }), ..check }
        }
        _ => check(format!("the identity's files could not be read in {READ_TIMEOUT:?}")),
    }))
}

/// An extra identity's subjects start with its name.
pub fn checks(identity: &Identity, verdict: Verdict) -> Vec<Check> {
    let mut checks = match &identity.pair {
        Some(pair) => vec![
            Check::new(Topic::Identity, "files", format!("the key matches {}", pair.chain.name(0))),
            issuer(&pair.chain, &identity.file(Setting::Cacert.name(), "ca.crt"), verdict),
            dates(&pair.chain, verdict),
            usage(&pair.chain, verdict),
            user(pair.chain.leaf()),
        ],
        None => {
            vec![Check::new(Topic::Identity, "user", "there is no client certificate: with auth on, apps must log in")]
        }
    };
    checks.push(authority(identity));
    if verdict == Verdict::Unknown && !identity.name.is_empty() {
        checks.push(Check::new(Topic::Identity, "members", "none that is known has been shown it").not_checked());
    }
    let findings = identity.findings.iter();
    checks.extend(
        findings.map(|(finding, detail)| Check::new(Topic::Identity, "files", detail).warning(finding.cause())),
    );
    let named = |check: Check| Check {
        subject: format!("{} {}", identity.name, check.subject).trim_start().to_owned(),
        ..check
    };
    checks.into_iter().map(named).collect()
}

/// Appends the chain's first expiry to the check, and warns if any of its certificates is overdue for renewal.
pub fn with_expiry(mut check: Check, chain: &Chain) -> Check {
    let overdue = chain.links().iter().enumerate().filter(|(_, link)| is_overdue(link));
    let overdue = overdue.min_by_key(|(_, link)| link.not_after).map(|(position, _)| position);
    let until = |position: usize| {
        format!("{} is valid until {}", chain.name(position), format_time(chain.links()[position].not_after))
    };
    let first = chain.first_to_expire();
    check.detail += &until(first);
    if let Some(other) = overdue.filter(|overdue| *overdue != first) {
        check.detail += &format!("; {}", until(other));
    }
    if overdue.is_some() { check.warning(Diagnosis::ExpiresSoon.cause()) } else { check }
}

/// Less than a tenth of its lifetime, and less than 14 days, is left. A fixed threshold would always flag short-lived
/// certificates.
fn is_overdue(certificate: &Certificate) -> bool {
    let life = certificate.not_after.saturating_sub(certificate.not_before);
    certificate.not_after.saturating_sub(unix_now()) < (life / 10).min(14 * DAY)
}

/// etcd may trust a different CA for clients than the one that signs its members, so the members' answer decides.
fn issuer(chain: &Chain, bundle: &str, verdict: Verdict) -> Check {
    let check =
        |remark: &str| Check::new(Topic::Identity, "chain", format!("issued by {:?}; {remark}", chain.leaf().issuer));
    match verdict {
        _ if chain.is_anchored => check(&format!("it leads to {bundle}")),
        Verdict::Accepted => check("the members accept it"),
        Verdict::Refused => check(&format!("it does not lead to {bundle}, and the members refuse it"))
            .failing(TlsReason::ClientCertUntrusted.cause()),
        Verdict::Unknown => check(&format!("it does not lead to {bundle}, and no member has judged it")).not_checked(),
    }
}

fn dates(chain: &Chain, verdict: Verdict) -> Check {
    let check = |detail| Check::new(Topic::Identity, "dates", detail);
    match chain.flaws(Purpose::Client).find(|flaw| flaw.kind == FlawKind::Dates) {
        Some(flaw) => check(flaw.text).because(severity(flaw.is_leafs, verdict), TlsReason::ClientCertExpired.cause()),
        None => with_expiry(check(String::new()), chain),
    }
}

fn usage(chain: &Chain, verdict: Verdict) -> Check {
    let check = |detail: &str| Check::new(Topic::Identity, "key usage", detail);
    let Some(flaw) = chain.flaws(Purpose::Client).find(|flaw| flaw.kind != FlawKind::Dates) else {
        return check("every link allows clientAuth");
    };
    let cause = if flaw.kind == FlawKind::Purpose { Diagnosis::ClientCertUsage } else { Diagnosis::ClientCertInvalid };
    check(&flaw.text).because(severity(flaw.is_leafs, verdict), cause.cause())
}

/// A member may have another path for the issuers, or ask for no certificate at all.
fn severity(is_leafs: bool, verdict: Verdict) -> Status {
    match verdict {
        Verdict::Refused => Status::Fail,
        Verdict::Unknown if is_leafs => Status::Fail,
        _ => Status::Warn,
    }
}

fn user(leaf: &Certificate) -> Check {
    let user = match &leaf.common_name {
        Some(name) => format!("the CN makes the etcd user {name:?}"),
        None => "there is no CN, so no etcd user: with auth on, apps must send a token".to_owned(),
    };
    Check::new(Topic::Identity, "user", user)
}

/// The sidecar goes on trusting a CA that has expired, but etcd and Go clients do not.
fn authority(identity: &Identity) -> Check {
    let check = |detail| Check::new(Topic::Identity, "CA", detail);
    match identity.bundle.iter().filter(|ca| ca.date_problem().is_none()).max_by_key(|ca| ca.not_after) {
        Some(ca) => {
            let check = check(format!("{:?}, valid until {}", ca.subject, format_time(ca.not_after)));
            if is_overdue(ca) { check.warning(Diagnosis::ExpiresSoon.cause()) } else { check }
        }
        None => {
            let problem =
                identity.bundle.iter().find_map(|ca| Some(format!("{:?} {}", ca.subject, ca.date_problem()?)));
            check(problem.unwrap_or_default()).warning(Diagnosis::CaExpired.cause())
        }
    }
}
