//! Names a request from a closed list, so that labels stay bounded whatever an app sends.

use super::lists::Format;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Grpc,
    Json,
    V2,
    Http,
}

impl Api {
    pub fn label(self) -> &'static str {
        match self {
            Self::Grpc => "grpc",
            Self::Json => "json",
            Self::V2 => "v2",
            Self::Http => "http",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub api: Api,
    pub method: &'static str,
    /// A stream, or a call that blocks by design: its duration says nothing about the member.
    pub long_lived: bool,
    pub(super) list: Option<Format>,
}

impl Route {
    /// `target` is in origin form; `grpc` says that the content type is gRPC's.
    pub(super) fn of(verb: &[u8], target: &[u8], grpc: bool) -> Self {
        let (path, query) = split_query(target);
        if grpc {
            let known = RPCS
                .iter()
                .find(|(service, method, _)| path.strip_suffix(method.as_bytes()) == Some(service.as_bytes()));
            return Self::rpc(Api::Grpc, known.map_or(OTHER, |rpc| rpc.1), Format::Grpc);
        }
        let gateway = ["/v3/", "/v3beta/", "/v3alpha/"];
        if let Some(rest) = gateway.iter().find_map(|prefix| path.strip_prefix(prefix.as_bytes())) {
            let known = RPCS.iter().find(|rpc| rpc.2.as_bytes() == rest);
            return Self::rpc(Api::Json, known.map_or(OTHER, |rpc| rpc.1), Format::Json);
        }
        if let Some(rest) = path.strip_prefix(b"/v2/") {
            let list = match (verb, rest.strip_suffix(b"/").unwrap_or(rest)) {
                (b"GET" | b"POST", b"members" | b"members/leader") => Some(Format::Json),
                (b"GET", b"machines") => Some(Format::Text),
                _ => None,
            };
            let waits = |pair: &[u8]| {
                pair.strip_prefix(b"wait=")
                    .is_some_and(|value| matches!(value, b"true" | b"True" | b"TRUE" | b"t" | b"T" | b"1"))
            };
            let long_lived = query.split(|byte| *byte == b'&').any(waits);
            return Self { api: Api::V2, method: one_of(VERBS, verb), long_lived, list };
        }
        Self { api: Api::Http, method: one_of(PATHS, path), long_lived: false, list: None }
    }

    /// A gRPC call that is known to have one reply, which is not rewritten.
    pub(super) fn is_plain_unary(self) -> bool {
        self.api == Api::Grpc && !self.long_lived && self.list.is_none() && self.method != OTHER
    }

    fn rpc(api: Api, method: &'static str, format: Format) -> Self {
        let long_lived =
            matches!(method, "Watch" | "LeaseKeepAlive" | "Snapshot" | "RangeStream" | "Observe" | "Lock" | "Campaign");
        Self { api, method, long_lived, list: method.starts_with("Member").then_some(format) }
    }
}

pub(super) fn split_query(target: &[u8]) -> (&[u8], &[u8]) {
    match memchr::memchr(b'?', target) {
        Some(at) => (&target[..at], &target[at + 1..]),
        None => (target, &[]),
    }
}

/// The path and query of a request target, which may be an absolute URI.
pub(super) fn origin_form(target: &str) -> &str {
    match target.split_once("://") {
        Some((_, rest)) if !target.starts_with('/') => rest.find(['/', '?']).map_or("", |at| &rest[at..]),
        _ => target,
    }
}

fn one_of(known: &[&'static str], text: &[u8]) -> &'static str {
    known.iter().find(|known| known.as_bytes() == text).unwrap_or(&OTHER)
}

const OTHER: &str = "other";
const VERBS: &[&str] = &["GET", "PUT", "POST", "DELETE", "HEAD", "OPTIONS", "PATCH"];
const PATHS: &[&str] = &["/health", "/version", "/metrics", "/livez", "/readyz", "/debug/vars"];

const KV: &str = "/etcdserverpb.KV/";
const LEASE: &str = "/etcdserverpb.Lease/";
const CLUSTER: &str = "/etcdserverpb.Cluster/";
const MAINTENANCE: &str = "/etcdserverpb.Maintenance/";
const AUTH: &str = "/etcdserverpb.Auth/";
const LOCK: &str = "/v3lockpb.Lock/";
const ELECTION: &str = "/v3electionpb.Election/";

/// Service, method and JSON gateway path. The busiest come first.
const RPCS: &[(&str, &str, &str)] = &[
    (KV, "Range", "kv/range"),
    (KV, "Txn", "kv/txn"),
    (KV, "Put", "kv/put"),
    (KV, "DeleteRange", "kv/deleterange"),
    (KV, "Compact", "kv/compaction"),
    (KV, "RangeStream", "kv/rangestream"),
    ("/etcdserverpb.Watch/", "Watch", "watch"),
    (LEASE, "LeaseGrant", "lease/grant"),
    (LEASE, "LeaseKeepAlive", "lease/keepalive"),
    (LEASE, "LeaseRevoke", "lease/revoke"),
    (LEASE, "LeaseRevoke", "kv/lease/revoke"),
    (LEASE, "LeaseTimeToLive", "lease/timetolive"),
    (LEASE, "LeaseTimeToLive", "kv/lease/timetolive"),
    (LEASE, "LeaseLeases", "lease/leases"),
    (LEASE, "LeaseLeases", "kv/lease/leases"),
    (CLUSTER, "MemberList", "cluster/member/list"),
    (CLUSTER, "MemberAdd", "cluster/member/add"),
    (CLUSTER, "MemberRemove", "cluster/member/remove"),
    (CLUSTER, "MemberUpdate", "cluster/member/update"),
    (CLUSTER, "MemberPromote", "cluster/member/promote"),
    (MAINTENANCE, "Status", "maintenance/status"),
    (MAINTENANCE, "Alarm", "maintenance/alarm"),
    (MAINTENANCE, "Defragment", "maintenance/defragment"),
    (MAINTENANCE, "Hash", "maintenance/hash"),
    (MAINTENANCE, "HashKV", "maintenance/hashkv"),
    (MAINTENANCE, "Snapshot", "maintenance/snapshot"),
    (MAINTENANCE, "MoveLeader", "maintenance/transfer-leadership"),
    (MAINTENANCE, "Downgrade", "maintenance/downgrade"),
    (LOCK, "Lock", "lock/lock"),
    (LOCK, "Unlock", "lock/unlock"),
    (ELECTION, "Campaign", "election/campaign"),
    (ELECTION, "Proclaim", "election/proclaim"),
    (ELECTION, "Leader", "election/leader"),
    (ELECTION, "Observe", "election/observe"),
    (ELECTION, "Resign", "election/resign"),
    (AUTH, "Authenticate", "auth/authenticate"),
    (AUTH, "AuthEnable", "auth/enable"),
    (AUTH, "AuthDisable", "auth/disable"),
    (AUTH, "AuthStatus", "auth/status"),
    (AUTH, "UserAdd", "auth/user/add"),
    (AUTH, "UserGet", "auth/user/get"),
    (AUTH, "UserList", "auth/user/list"),
    (AUTH, "UserDelete", "auth/user/delete"),
    (AUTH, "UserChangePassword", "auth/user/changepw"),
    (AUTH, "UserGrantRole", "auth/user/grant"),
    (AUTH, "UserRevokeRole", "auth/user/revoke"),
    (AUTH, "RoleAdd", "auth/role/add"),
    (AUTH, "RoleGet", "auth/role/get"),
    (AUTH, "RoleList", "auth/role/list"),
    (AUTH, "RoleDelete", "auth/role/delete"),
    (AUTH, "RoleGrantPermission", "auth/role/grant"),
    (AUTH, "RoleRevokePermission", "auth/role/revoke"),
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_are_named_from_the_closed_list() {
        for (verb, target, grpc, expected) in [
            ("POST", "/etcdserverpb.KV/DeleteRange", true, ("grpc", "DeleteRange", false)),
            ("POST", "/v3lockpb.Lock/Lock", true, ("grpc", "Lock", true)),
            ("POST", "/evil.KV/Range", true, ("grpc", "other", false)),
            ("POST", "/v3beta/kv/lease/revoke", false, ("json", "LeaseRevoke", false)),
            ("GET", "/v2/keys/a?recursive=true&wait=true", false, ("v2", "GET", true)),
            ("GET", "/v2/keys/wait=true?wait=false", false, ("v2", "GET", false)),
            ("BREW", "/v2/keys/a", false, ("v2", "other", false)),
            ("GET", "/health?serializable=true", false, ("http", "/health", false)),
            ("GET", "/secret", false, ("http", "other", false)),
        ] {
            let route = Route::of(verb.as_bytes(), target.as_bytes(), grpc);
            assert_eq!((route.api.label(), route.method, route.long_lived), expected, "{target}");
        }
    }
}
