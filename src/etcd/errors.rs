//! etcd's errors. They are recognised by their text, since their codes differ between releases.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum EtcdError {
    NoLeader,
    LeaderChanged,
    Timeout,
    NoSpace,
    Corrupt,
    TooManyRequests,
    TooLarge,
    /// A learner serves only `Status` and serializable reads.
    Learner,
    Stopped,
    /// Auth is on, and the call had neither a token nor a certificate that counts as a user.
    NoUser,
    InvalidAuthToken,
    AuthFailed,
    PermissionDenied,
    Compacted,
    FutureRevision,
    LeaseNotFound,
    /// Any other of etcd's own.
    Other,
}

impl EtcdError {
    /// `None` for a message that is not etcd's own, such as its gateway's or most of gRPC's.
    pub fn of(message: &str) -> Option<Self> {
        if message.starts_with("grpc: received message larger than max") {
            return Some(Self::TooLarge);
        }
        Some(match message.strip_prefix("etcdserver: ").or(message.strip_prefix("auth: "))? {
            "no leader" => Self::NoLeader,
            "leader changed" => Self::LeaderChanged,
            text if text.starts_with("request timed out") => Self::Timeout,
            "mvcc: database space exceeded" | "no space" => Self::NoSpace,
            "corrupt cluster" => Self::Corrupt,
            "too many requests" => Self::TooManyRequests,
            "request is too large" | "too many operations in txn request" => Self::TooLarge,
            "rpc not supported for learner" => Self::Learner,
            "server stopped" => Self::Stopped,
            "user name is empty" => Self::NoUser,
            "invalid auth token" | "revision of auth store is old" => Self::InvalidAuthToken,
            text if text.starts_with("authentication failed") => Self::AuthFailed,
            "permission denied" => Self::PermissionDenied,
            "mvcc: required revision has been compacted" => Self::Compacted,
            "mvcc: required revision is a future revision" => Self::FutureRevision,
            "requested lease not found" => Self::LeaseNotFound,
            _ => Self::Other,
        })
    }

    /// The reason for a cancelled watch may be a whole status, as Go prints it.
    pub fn of_watch(reason: &str) -> Option<Self> {
        Self::of(reason.split_once(" desc = ").map_or(reason, |(_, message)| message))
    }
}

/// Errors that have no gRPC status. They are recognised by the start of the HTTP body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HttpError {
    /// With auth on, the gateway refuses a certificate that has a CN.
    GatewayCommonName,
    /// The member does not serve this path.
    NotServed,
    V2KeyNotFound,
    /// Any other of the v2 store's.
    V2Other,
}

impl HttpError {
    pub fn of(body: &[u8]) -> Option<Self> {
        let starts = [
            ("CommonName of client sending a request against gateway", Self::GatewayCommonName),
            ("404 page not found", Self::NotServed),
            ("{\"errorCode\":100,", Self::V2KeyNotFound),
            ("{\"errorCode\":", Self::V2Other),
        ];
        starts.into_iter().find_map(|(start, error)| body.starts_with(start.as_bytes()).then_some(error))
    }
}
