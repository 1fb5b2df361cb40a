//! Why the rules could not be installed or removed.

use crate::telemetry::Setting;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the kernel refused the nftables rules ({0}): they need Linux 5.2 or later, with nf_tables")]
    Nftables(std::io::Error),
    #[error("{nftables}; iptables failed too: {iptables}")]
    NoBackend { nftables: Box<Error>, iptables: Box<Error> },
    #[error("{0} is not installed: this backend needs the iptables package")]
    Missing(String),
    #[error("{program} was denied: init needs to run as root with {capabilities}")]
    Denied { program: String, capabilities: &'static str },
    #[error("{0} cannot open its lock file: make /run writable, or point XTABLES_LOCKFILE at a writable file")]
    Lock(String),
    #[error("the kernel lacks the module {module}: run `modprobe {module}` on the node ({program} said: {complaint})")]
    Module { module: &'static str, program: String, complaint: String },
    #[error("{program} failed: {complaint}")]
    Failed { program: String, complaint: String },
    #[error("{0}, so init cannot tell whether IPv6 needs rules: allow it AF_NETLINK sockets")]
    Interfaces(std::io::Error),
    #[error(
        "the rules lead to a running sidecar at {setting} {0}: give that port, or first stop it or run `init --remove`",
        setting = Setting::CapturePort
    )]
    LiveSidecar(u16),
    #[error("cannot look for a running sidecar: {0}")]
    Runtime(std::io::Error),
    #[error("{cause}; the rules that were already changed could not be put back: {rollback}")]
    RollbackFailed { cause: Box<Error>, rollback: Box<Error> },
}
