//! Installs and removes the rules, for IPv4 and IPv6 together: if one fails, the other is rolled back.

use std::net::Ipv4Addr;

use super::canary;
use super::iptables::{Error, Tables};
use super::rules::{Chain, Family, Ruleset};
use crate::config::{Backend, InitSettings};
use crate::net::own_addresses;

const CHAINS: [Chain; 3] = [Chain::Owner, Chain::Redirect, Chain::Guard];
const BOTH: [Tables; 2] = [Tables::Nft, Tables::Legacy];

/// Returns a line that says what was done.
pub fn install(settings: &InitSettings) -> Result<String, Error> {
    let has_ipv6 = families()?.contains(&Family::V6);
    refuse_if_sidecar_runs(settings.capture.capture_port)?;
    let wanted = |family, chain| Ruleset::wanted(settings, family, chain);
    let (mut tables, fallback) = choose(settings.backend);
    let changed = match (apply(tables, wanted), fallback) {
        (Err(first @ (Error::Missing(_) | Error::Module { .. } | Error::Failed { .. })), Some(other)) => {
            tables = other;
            apply(other, wanted).map_err(|_| first)?
        }
        (applied, _) => applied?,
    };
    // Rules left in the other backend would go on capturing with their old settings.
    for other in BOTH.into_iter().filter(|other| *other != tables && holds_own_rules(*other)) {
        apply(other, |_, chain| Ruleset::absent(chain))?;
    }
    let families = if has_ipv6 { "IPv4 and IPv6" } else { "IPv4; there is no IPv6 here" };
    let state = if changed { "installed" } else { "already in place" };
    Ok(format!("rules {state} ({} backend, {families})", tables.name()))
}

/// Whether `install` would change nothing.
pub fn is_installed(settings: &InitSettings) -> Result<bool, Error> {
    let tables = choose(settings.backend).0;
    families()?.into_iter().try_fold(true, |is_installed, family| {
        let saved = tables.save(family)?;
        Ok(is_installed
            && CHAINS
                .iter()
                .all(|chain| Ruleset::found_in(&saved, *chain) == Ruleset::wanted(settings, family, *chain)))
    })
}

pub fn remove(backend: Backend) -> Result<String, Error> {
    let candidates = match backend {
        Backend::Auto if BOTH.into_iter().any(holds_own_rules) => {
            BOTH.into_iter().filter(|tables| holds_own_rules(*tables)).collect()
        }
        // If no rules were found, still try one backend, so that a failure to read them is reported.
        _ => vec![choose(backend).0],
    };
    let mut changed = false;
    for tables in candidates {
        changed |= apply(tables, |_, chain| Ruleset::absent(chain))?;
    }
    Ok(if changed { "rules removed" } else { "there are no rules to remove" }.to_owned())
}

/// The input for `iptables-restore`, which needs no privilege to print.
pub fn dry_run(settings: &InitSettings) -> Result<String, Error> {
    let mut text = String::new();
    for family in families()? {
        let program = if family == Family::V4 { "iptables" } else { "ip6tables" };
        text += &format!("# {program}-restore --noflush\n");
        for chain in CHAINS {
            let (absent, wanted) = (Ruleset::absent(chain), Ruleset::wanted(settings, family, chain));
            text += &if settings.remove { absent.script_from(&wanted) } else { wanted.script_from(&absent) };
        }
    }
    Ok(text.trim_end().to_owned())
}

/// Refuses to replace rules that lead to a running sidecar on another port. Its apps would be cut off, or served with
/// another sidecar's identity.
fn refuse_if_sidecar_runs(wanted_port: u16) -> Result<(), Error> {
    let saved = BOTH.into_iter().filter_map(|tables| tables.save(Family::V4).ok());
    let ports = saved.filter_map(|saved| Ruleset::found_in(&saved, Chain::Redirect).capture_port());
    for port in ports.filter(|port| *port != wanted_port) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::Runtime)?;
        if runtime.block_on(canary::probe(Ipv4Addr::LOCALHOST, port.saturating_sub(1))) == Ok(true) {
            return Err(Error::LiveSidecar(port));
        }
    }
    Ok(())
}

/// The backend to use, and one to try if the kernel does not take that.
fn choose(backend: Backend) -> (Tables, Option<Tables>) {
    let legacy_in_use = || Tables::Legacy.save(Family::V4).is_ok_and(|saved| saved.contains("\n-A "));
    match backend {
        Backend::Nft => (Tables::Nft, None),
        Backend::Legacy => (Tables::Legacy, None),
        Backend::Auto if holds_own_rules(Tables::Nft) => (Tables::Nft, None),
        Backend::Auto if legacy_in_use() => (Tables::Legacy, None),
        Backend::Auto => (Tables::Nft, Some(Tables::Legacy)),
    }
}

fn holds_own_rules(tables: Tables) -> bool {
    tables.save(Family::V4).is_ok_and(|saved| CHAINS.iter().any(|chain| Ruleset::found_in(&saved, *chain).exists()))
}

/// IPv6 is skipped only where there is none: an unhandled family would be a plaintext path.
fn families() -> Result<Vec<Family>, Error> {
    let has_ipv6 = own_addresses().map_err(Error::Interfaces)?.iter().any(|ip| ip.is_ipv6());
    Ok([Family::V4].into_iter().chain(has_ipv6.then_some(Family::V6)).collect())
}

/// Returns whether anything had to change.
fn apply(tables: Tables, wanted: impl Fn(Family, Chain) -> Ruleset) -> Result<bool, Error> {
    let mut changes = Vec::new();
    for family in families()? {
        let saved = tables.save(family)?;
        let pairs = CHAINS.map(|chain| (family, Ruleset::found_in(&saved, chain), wanted(family, chain)));
        changes.extend(pairs.into_iter().filter(|(_, current, wanted)| current != wanted));
    }
    for (done, (family, current, wanted)) in changes.iter().enumerate() {
        let Err(cause) = tables.restore(*family, &wanted.script_from(current)) else { continue };
        for (family, previous, applied) in changes[..done].iter().rev() {
            if let Err(rollback) = tables.restore(*family, &previous.script_from(applied)) {
                return Err(Error::RollbackFailed { cause: cause.into(), rollback: rollback.into() });
            }
        }
        return Err(cause);
    }
    Ok(!changes.is_empty())
}
