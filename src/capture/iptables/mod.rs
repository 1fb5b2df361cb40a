//! The two iptables backends. IPv4 and IPv6 are changed together: if one fails, the other is rolled back.

mod programs;
mod ruleset;

pub use programs::Tables;
use ruleset::Ruleset;

use super::error::Error;
use super::rules::Chain;
use crate::config::InitSettings;
use crate::net::own_addresses;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Tables {
    /// Returns whether anything had to change.
    pub fn install(self, settings: &InitSettings) -> Result<bool, Error> {
        self.apply(|family, chain| Ruleset::wanted(settings, family, chain))
    }

    /// Returns whether anything had to change.
    pub fn remove(self) -> Result<bool, Error> {
        self.apply(|_, chain| Ruleset::absent(chain))
    }

    pub fn is_installed(self, settings: &InitSettings) -> Result<bool, Error> {
        Ok(self.changes(|family, chain| Ruleset::wanted(settings, family, chain))?.is_empty())
    }

    pub fn holds_own_rules(self) -> bool {
        self.save(Family::V4)
            .is_ok_and(|saved| Chain::ALL.iter().any(|chain| Ruleset::found_in(&saved, *chain).exists()))
    }

    pub fn holds_any_rule(self) -> bool {
        self.save(Family::V4).is_ok_and(|saved| saved.contains("\n-A "))
    }

    pub fn capture_port(self) -> Option<u16> {
        Ruleset::found_in(&self.save(Family::V4).ok()?, Chain::Redirect).capture_port()
    }

    fn apply(self, wanted: impl Fn(Family, Chain) -> Ruleset) -> Result<bool, Error> {
        let changes = self.changes(wanted)?;
        for (done, (family, current, wanted)) in changes.iter().enumerate() {
            let Err(cause) = self.restore(*family, &wanted.script_from(current)) else { continue };
            for (family, previous, applied) in changes[..done].iter().rev() {
                if let Err(rollback) = self.restore(*family, &previous.script_from(applied)) {
                    return Err(Error::RollbackFailed { cause: cause.into(), rollback: rollback.into() });
                }
            }
            return Err(cause);
        }
        Ok(!changes.is_empty())
    }

    /// Each chain that differs, as it is and as it should be.
    fn changes(self, wanted: impl Fn(Family, Chain) -> Ruleset) -> Result<Vec<(Family, Ruleset, Ruleset)>, Error> {
        let mut changes = Vec::new();
        for family in families()? {
            let saved = self.save(family)?;
            let pairs = Chain::ALL.map(|chain| (family, Ruleset::found_in(&saved, chain), wanted(family, chain)));
            changes.extend(pairs.into_iter().filter(|(_, current, wanted)| current != wanted));
        }
        Ok(changes)
    }
}

/// The input for `iptables-restore`.
pub fn script(settings: &InitSettings) -> Result<String, Error> {
    let mut text = String::new();
    for family in families()? {
        let program = if family == Family::V4 { "iptables" } else { "ip6tables" };
        text += &format!("# {program}-restore --noflush\n");
        for chain in Chain::ALL {
            let (absent, wanted) = (Ruleset::absent(chain), Ruleset::wanted(settings, family, chain));
            text += &if settings.remove { absent.script_from(&wanted) } else { wanted.script_from(&absent) };
        }
    }
    Ok(text.trim_end().to_owned())
}

/// IPv6 is skipped only where there is none: an unhandled family would be a plaintext path.
pub fn families() -> Result<Vec<Family>, Error> {
    let has_ipv6 = own_addresses().map_err(Error::Interfaces)?.iter().any(|ip| ip.is_ipv6());
    Ok([Family::V4].into_iter().chain(has_ipv6.then_some(Family::V6)).collect())
}
