//! Why settings are refused.

use super::cluster::MAX_EXTRA_IDENTITIES;
use super::run::MAX_BUCKETS;
use crate::net::{BadValue, HostPort};

/// Why a setting is refused.
#[derive(Debug, thiserror::Error)]
pub enum SettingError {
    #[error(transparent)]
    Value(#[from] BadValue),
    #[error(transparent)]
    Conflict(#[from] Conflict),
}

/// Flags that are valid alone, and contradict each other.
#[derive(Debug, thiserror::Error)]
pub enum Conflict {
    /// A fixed sentence that names the flags, where their values do not matter.
    #[error("{0}")]
    Flags(&'static str),
    #[error("--etcd-ports holds {port}, which --capture-port {capture_port} needs: choose another --capture-port")]
    CapturePort { port: u16, capture_port: u16 },
    #[error(
        "--http-proxy {0} uses a port of --etcd-ports or --capture-port, so its traffic cannot be told from etcd's"
    )]
    ProxyPort(HostPort),
    #[error(
        "--capture-uids holds {0}, the --proxy-uid, which is never captured: run the app and the sidecar as different users"
    )]
    ProxyUidCaptured(u32),
    #[error("--capture-uids and --exempt-uids both hold {0}: take it out of one")]
    UidCapturedAndExempt(u32),
    #[error(
        "--endpoints holds {0}, but --etcd-ports lacks {port}, so an app that dials it would send plaintext: \
         add that port to --etcd-ports for both init and run, or have the app dial a --listen address",
        port = .0.port
    )]
    EndpointNotCaptured(HostPort),
    #[error("--endpoints holds {0}, the sidecar's own --listen address: name etcd's members there")]
    EndpointIsListener(HostPort),
    #[error("--latency-buckets takes up to {MAX_BUCKETS} bounds, each above the one before")]
    Buckets,
    #[error("--extra-identities takes at most {MAX_EXTRA_IDENTITIES} folders")]
    TooManyIdentities,
}
