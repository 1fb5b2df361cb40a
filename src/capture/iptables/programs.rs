//! Runs the iptables programs, and turns their error messages into typed errors.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use super::Family;
use crate::capture::error::Error;

/// Seconds to wait for another program to release the legacy backend's lock.
const LOCK_WAIT: &str = "30";

/// Where the kernel keeps the rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tables {
    Nft,
    Legacy,
}

impl Tables {
    pub fn name(self) -> &'static str {
        match self {
            Self::Nft => "nft",
            Self::Legacy => "legacy",
        }
    }

    /// All tables: asking for one by name would make the legacy backend create it.
    pub fn save(self, family: Family) -> Result<String, Error> {
        self.run(family, "save", &[], "")
    }

    pub fn restore(self, family: Family, script: &str) -> Result<(), Error> {
        self.run(family, "restore", &["--noflush", "--wait", LOCK_WAIT], script).map(drop)
    }

    fn run(self, family: Family, action: &str, arguments: &[&str], input: &str) -> Result<String, Error> {
        let prefix = if family == Family::V4 { "iptables" } else { "ip6tables" };
        let program = format!("{prefix}-{}-{action}", self.name());
        // Some distributions ship one backend alone, under the plain names.
        let plain = || find(&format!("{prefix}-{action}")).filter(|path| self.provides(path));
        let Some(path) = find(&program).or_else(plain) else { return Err(Error::Missing(program)) };
        let output = Command::new(path)
            .args(arguments)
            .env("LC_ALL", "C")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .and_then(|mut child| {
                // If the program has quit already, its own complaint says more than the broken pipe.
                _ = child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
                child.wait_with_output()
            });
        let complaint = match output {
            Ok(output) if output.status.success() => return Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
            Ok(output) => String::from_utf8_lossy(&output.stderr).split_whitespace().collect::<Vec<_>>().join(" "),
            Err(error) => error.to_string(),
        };
        let (capabilities, needed) = match self {
            Self::Nft => ("CAP_NET_ADMIN", NET_ADMIN),
            Self::Legacy => ("CAP_NET_ADMIN and CAP_NET_RAW", NET_ADMIN | NET_RAW),
        };
        Err(
            if effective_capabilities().is_some_and(|held| held & needed != needed)
                || complaint.contains("you must be root")
            {
                Error::Denied { program, capabilities }
            } else if complaint.contains("lock file") {
                Error::Lock(program)
            } else if let Some(module) = missing_module(&complaint, family) {
                Error::Module { module, program, complaint }
            } else {
                Error::Failed { program, complaint }
            },
        )
    }

    fn provides(self, path: &PathBuf) -> bool {
        let version = Command::new(path).arg("--version").stdin(Stdio::null()).output();
        version
            .is_ok_and(|version| String::from_utf8_lossy(&version.stdout).contains("nf_tables") == (self == Self::Nft))
    }
}

/// iptables names the extension or the table, in words that differ between its backends and releases.
fn missing_module(complaint: &str, family: Family) -> Option<&'static str> {
    let names = |name: &str| {
        [format!("Extension {name} "), format!("`{name}'"), format!("table '{name}'")]
            .iter()
            .any(|words| complaint.contains(words))
    };
    let modules = [
        ("REDIRECT", ["xt_REDIRECT"; 2]),
        ("owner", ["xt_owner"; 2]),
        ("mark", ["xt_mark"; 2]),
        ("addrtype", ["xt_addrtype"; 2]),
        ("conntrack", ["xt_conntrack"; 2]),
        ("tcp", ["xt_tcpudp"; 2]),
        ("REJECT", ["ipt_REJECT", "ip6t_REJECT"]),
        ("nat", ["iptable_nat", "ip6table_nat"]),
        ("filter", ["iptable_filter", "ip6table_filter"]),
    ];
    let module = modules
        .into_iter()
        .find(|(name, _)| names(name))
        .map(|(_, modules)| modules[usize::from(family == Family::V6)]);
    module.or_else(|| complaint.contains("Failed to initialize nft").then_some("nf_tables"))
}

const NET_ADMIN: u64 = 1 << 12;
const NET_RAW: u64 = 1 << 13;

/// The legacy programs do not say that a capability is missing, only that the table is.
fn effective_capabilities() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    u64::from_str_radix(status.lines().find_map(|line| line.strip_prefix("CapEff:"))?.trim(), 16).ok()
}

/// Looks in `sbin` too, which is often missing from PATH.
fn find(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let directories = std::env::split_paths(&path).chain(["/usr/sbin", "/sbin"].map(PathBuf::from));
    which::which_in_global(program, std::env::join_paths(directories).ok()).ok()?.next()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_module_is_named_from_either_backends_words() {
        for (complaint, family, module) in [
            (
                "Warning: Extension REDIRECT revision 0 not supported, missing kernel module?",
                Family::V4,
                Some("xt_REDIRECT"),
            ),
            ("Couldn't load match `owner':No such file or directory", Family::V4, Some("xt_owner")),
            ("ip6tables-restore: unable to initialize table 'nat'", Family::V6, Some("ip6table_nat")),
            ("line 4 failed", Family::V4, None),
        ] {
            assert_eq!(missing_module(complaint, family), module);
        }
    }
}
