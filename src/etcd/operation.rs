//! Names a request from a closed list, so that labels stay bounded whatever an app sends.

use super::{ListFormat, Method};

const OTHER: &str = "other";
const VERBS: &[&str] = &["GET", "PUT", "POST", "DELETE", "HEAD", "OPTIONS", "PATCH"];
const PATHS: &[&str] = &["/health", "/version", "/metrics", "/livez", "/readyz", "/debug/vars"];

/// What a request asks for. `None` is a method that the sidecar does not know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Grpc(Option<Method>),
    /// The stream of gRPC's health service.
    HealthWatch,
    Json(Option<Method>),
    V2 {
        verb: &'static str,
        waits: bool,
        list: Option<ListFormat>,
    },
    Http {
        path: &'static str,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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

impl Operation {
    /// `target` is in origin form; `grpc` says that the content type is gRPC's.
    pub fn of(verb: &[u8], target: &[u8], grpc: bool) -> Self {
        let (path, query) = split_query(target);
        if grpc {
            return match Method::at_grpc_path(path) {
                None if path == b"/grpc.health.v1.Health/Watch" => Self::HealthWatch,
                method => Self::Grpc(method),
            };
        }
        let gateway = ["/v3/", "/v3beta/", "/v3alpha/"];
        if let Some(rest) = gateway.iter().find_map(|prefix| path.strip_prefix(prefix.as_bytes())) {
            return Self::Json(Method::at_gateway_path(rest));
        }
        let Some(rest) = path.strip_prefix(b"/v2/") else { return Self::Http { path: one_of(PATHS, path) } };
        let list = match (verb, rest.strip_suffix(b"/").unwrap_or(rest)) {
            (b"GET" | b"POST", b"members" | b"members/leader") => Some(ListFormat::Json),
            (b"GET", b"machines") => Some(ListFormat::Text),
            _ => None,
        };
        let waits = |pair: &[u8]| {
            pair.strip_prefix(b"wait=")
                .is_some_and(|value| matches!(value, b"true" | b"True" | b"TRUE" | b"t" | b"T" | b"1"))
        };
        Self::V2 { verb: one_of(VERBS, verb), waits: query.split(|byte| *byte == b'&').any(waits), list }
    }

    pub fn api(self) -> Api {
        match self {
            Self::Grpc(_) | Self::HealthWatch => Api::Grpc,
            Self::Json(_) => Api::Json,
            Self::V2 { .. } => Api::V2,
            Self::Http { .. } => Api::Http,
        }
    }

    pub fn method(self) -> Option<Method> {
        match self {
            Self::Grpc(method) | Self::Json(method) => method,
            _ => None,
        }
    }

    /// The `method` label.
    pub fn label(self) -> &'static str {
        match self {
            Self::Grpc(method) | Self::Json(method) => method.map_or(OTHER, Method::name),
            Self::HealthWatch => "HealthWatch",
            Self::V2 { verb: label, .. } | Self::Http { path: label } => label,
        }
    }

    /// See [`Method::is_long_lived`].
    pub fn is_long_lived(self) -> bool {
        match self {
            Self::Grpc(method) | Self::Json(method) => method.is_some_and(Method::is_long_lived),
            Self::HealthWatch => true,
            Self::V2 { waits, .. } => waits,
            Self::Http { .. } => false,
        }
    }

    /// Whether its replies come when something happens in etcd, and not one for each request.
    pub fn waits_for_events(self) -> bool {
        self.is_long_lived() && self.method() != Some(Method::LeaseKeepAlive)
    }

    /// Whether it is a stream that an app opens again where it left off.
    pub fn is_resumable(self) -> bool {
        self.is_long_lived() && !matches!(self.method(), Some(Method::Snapshot | Method::Lock | Method::Campaign))
    }

    /// Whether any member could answer it, and a healthy one does so at once. `defrag`, for one, is neither.
    pub fn is_prompt(self) -> bool {
        use Method::*;
        match self {
            Self::V2 { waits, .. } => !waits,
            _ => matches!(
                self.method(),
                Some(Range | Txn | Put | DeleteRange | LeaseGrant | LeaseRevoke | LeaseTimeToLive | Authenticate)
            ),
        }
    }

    /// The format of the member list in its reply, if that has one.
    pub fn list_format(self) -> Option<ListFormat> {
        match self {
            Self::Grpc(Some(method)) if method.lists_members() => Some(ListFormat::Grpc),
            Self::Json(Some(method)) if method.lists_members() => Some(ListFormat::Json),
            Self::V2 { list, .. } => list,
            _ => None,
        }
    }

    /// A gRPC call that is known to have one reply, which holds no member list.
    pub fn is_plain_unary(self) -> bool {
        matches!(self, Self::Grpc(Some(method)) if !method.is_long_lived() && !method.lists_members() && method != Method::RangeStream)
    }
}

/// The key that a v2 request's target names, still percent-encoded.
pub fn v2_key(target: &[u8]) -> Option<&[u8]> {
    split_query(target).0.strip_prefix(b"/v2/keys")
}

fn split_query(target: &[u8]) -> (&[u8], &[u8]) {
    match memchr::memchr(b'?', target) {
        Some(at) => (&target[..at], &target[at + 1..]),
        None => (target, &[]),
    }
}

fn one_of(known: &[&'static str], text: &[u8]) -> &'static str {
    known.iter().find(|known| known.as_bytes() == text).unwrap_or(&OTHER)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_are_named_from_the_closed_list() {
        for (verb, target, grpc, expected) in [
            ("POST", "/etcdserverpb.KV/DeleteRange", true, ("grpc", "DeleteRange", false)),
            ("POST", "/v3lockpb.Lock/Lock", true, ("grpc", "Lock", true)),
            ("POST", "/grpc.health.v1.Health/Watch", true, ("grpc", "HealthWatch", true)),
            ("POST", "/etcdserverpb.KV/RangeStream", true, ("grpc", "RangeStream", false)),
            ("POST", "/evil.KV/Range", true, ("grpc", "other", false)),
            ("POST", "/v3beta/kv/lease/revoke", false, ("json", "LeaseRevoke", false)),
            ("GET", "/v2/keys/a?recursive=true&wait=true", false, ("v2", "GET", true)),
            ("GET", "/v2/keys/wait=true?wait=false", false, ("v2", "GET", false)),
            ("BREW", "/v2/keys/a", false, ("v2", "other", false)),
            ("GET", "/health?serializable=true", false, ("http", "/health", false)),
            ("GET", "/secret", false, ("http", "other", false)),
        ] {
            let operation = Operation::of(verb.as_bytes(), target.as_bytes(), grpc);
            assert_eq!((operation.api().label(), operation.label(), operation.is_long_lived()), expected, "{target}");
        }
    }
}
