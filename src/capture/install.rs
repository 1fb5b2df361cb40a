//! Chooses the backend, and installs or removes the rules.

use std::net::Ipv4Addr;

use super::error::Error;
use super::iptables::{self, Family, Tables};
use super::{canary, nftables, routes};
use crate::config::{Backend, InitSettings};

/// A backend that has been decided on.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Firewall {
    Nftables,
    Iptables(Tables),
}

const NFT: Firewall = Firewall::Iptables(Tables::Nft);
const LEGACY: Firewall = Firewall::Iptables(Tables::Legacy);
const ALL: [Firewall; 3] = [Firewall::Nftables, NFT, LEGACY];

/// Returns a line that says what was done.
pub fn install(settings: &InitSettings) -> Result<String, Error> {
    let in_use: Vec<_> = ALL.into_iter().filter(|firewall| firewall.holds_own_rules()).collect();
    refuse_if_sidecar_runs(&in_use, settings.capture.capture_port)?;
    let (firewall, changed) = match chosen(settings.backend).or(in_use.first().copied()) {
        Some(firewall) => firewall.install(settings)?,
        None => install_anywhere(settings)?,
    };
    routes::add();
    // Rules left in another backend would go on capturing with their old settings. They go last, so there is no gap.
    for other in in_use.into_iter().filter(|other| *other != firewall) {
        other.remove()?;
    }
    let (name, has_ipv6) = match firewall {
        Firewall::Nftables => ("nftables", true),
        Firewall::Iptables(tables) => (tables.name(), iptables::families()?.contains(&Family::V6)),
    };
    let families = if has_ipv6 { "IPv4 and IPv6" } else { "IPv4; there is no IPv6 here" };
    let state = if changed { "installed" } else { "already in place" };
    Ok(format!("rules {state} ({name} backend, {families})"))
}

/// Whether `install` would change nothing.
pub fn is_installed(settings: &InitSettings) -> Result<bool, Error> {
    match chosen(settings.backend).or_else(|| ALL.into_iter().find(|firewall| firewall.holds_own_rules())) {
        Some(Firewall::Nftables) => nftables::is_installed(settings),
        Some(Firewall::Iptables(tables)) => tables.is_installed(settings),
        None => Ok(false),
    }
}

pub fn remove(backend: Backend) -> Result<String, Error> {
    let changed = match chosen(backend) {
        Some(firewall) => firewall.remove()?,
        None => {
            let mut changed = match nftables::remove() {
                Err(Error::Nftables(_)) if !Firewall::Nftables.holds_own_rules() => false,
                removed => removed?,
            };
            for firewall in [NFT, LEGACY].into_iter().filter(|firewall| firewall.holds_own_rules()) {
                changed |= firewall.remove()?;
            }
            changed
        }
    };
    routes::remove();
    Ok(if changed { "rules removed" } else { "there are no rules to remove" }.to_owned())
}

/// The input for `nft -f` or `iptables-restore`, which needs no privilege to print.
pub fn dry_run(settings: &InitSettings) -> Result<String, Error> {
    match settings.backend {
        Backend::Auto | Backend::Nftables => Ok(nftables::script(settings)),
        Backend::Nft | Backend::Legacy => iptables::script(settings),
    }
}

fn chosen(backend: Backend) -> Option<Firewall> {
    match backend {
        Backend::Auto => None,
        Backend::Nftables => Some(Firewall::Nftables),
        Backend::Nft => Some(NFT),
        Backend::Legacy => Some(LEGACY),
    }
}

fn install_anywhere(settings: &InitSettings) -> Result<(Firewall, bool), Error> {
    let nftables = match Firewall::Nftables.install(settings) {
        Err(refusal @ Error::Nftables(_)) => refusal,
        installed => return installed,
    };
    let installed = match if Tables::Legacy.holds_any_rule() { LEGACY } else { NFT }.install(settings) {
        Err(first @ (Error::Missing(_) | Error::Module { .. } | Error::Failed { .. })) => {
            LEGACY.install(settings).map_err(|_| first)
        }
        installed => installed,
    };
    installed.map_err(|iptables| Error::NoBackend { nftables: nftables.into(), iptables: iptables.into() })
}

/// Refuses to replace rules that lead to a running sidecar on another port. Its apps would be cut off, or served with
/// another sidecar's identity.
fn refuse_if_sidecar_runs(in_use: &[Firewall], wanted_port: u16) -> Result<(), Error> {
    for port in in_use.iter().filter_map(|firewall| firewall.capture_port()).filter(|port| *port != wanted_port) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::Runtime)?;
        if runtime.block_on(canary::probe(Ipv4Addr::LOCALHOST, port.saturating_sub(1))) == Ok(true) {
            return Err(Error::LiveSidecar(port));
        }
    }
    Ok(())
}

impl Firewall {
    /// Returns itself, and whether anything had to change.
    fn install(self, settings: &InitSettings) -> Result<(Self, bool), Error> {
        let changed = match self {
            Self::Nftables => nftables::install(settings)?,
            Self::Iptables(tables) => tables.install(settings)?,
        };
        Ok((self, changed))
    }

    fn remove(self) -> Result<bool, Error> {
        match self {
            Self::Nftables => nftables::remove(),
            Self::Iptables(tables) => tables.remove(),
        }
    }

    fn holds_own_rules(self) -> bool {
        match self {
            Self::Nftables => nftables::capture_port().is_some(),
            Self::Iptables(tables) => tables.holds_own_rules(),
        }
    }

    fn capture_port(self) -> Option<u16> {
        match self {
            Self::Nftables => nftables::capture_port(),
            Self::Iptables(tables) => tables.capture_port(),
        }
    }
}
