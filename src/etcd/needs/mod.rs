//! Everything that a request can touch or reveal.

#[cfg(any(test, feature = "oracle"))]
pub mod oracle;
mod reader;
mod shape;
#[cfg(test)]
mod tests;

pub use reader::NeedsReader;

use super::access::{Need, Right};
use super::{Method, Operation};

const HEALTH_CHECK: &[u8] = b"/grpc.health.v1.Health/Check";

/// A request that has been read to its end.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Request {
    /// Sorted, and each once.
    pub needs: Vec<Need>,
    /// The watch that it cancels.
    pub cancels: Option<i64>,
    /// The lease that it revokes. That deletes the lease's keys, which only etcd knows.
    pub revokes: Option<i64>,
}

/// Why it is not known what a request would do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Unreadable(pub &'static str);

/// For a message that is at hand whole.
pub fn read(method: Method, message: &[u8]) -> Result<Request, Unreadable> {
    let mut reader = NeedsReader::new(method);
    reader.feed(message);
    reader.finish()
}

/// What a call with no keys needs. `None` for those that clients cannot do without, and that change nothing.
pub fn keyless(method: Method) -> Option<Need> {
    match method {
        Method::MemberList | Method::Status | Method::Authenticate => None,
        _ if method.service() == "Lease" => Some(Need::keyless(Right::Lease)),
        _ => Some(Need::keyless(Right::Call(method))),
    }
}

/// What a request needs whose body is not read. Few of those can be told to be harmless.
pub fn of_path(operation: Operation, verb: &[u8], target: &[u8]) -> Vec<Need> {
    let only_reads = matches!(verb, b"GET" | b"HEAD");
    let right = match operation {
        Operation::Http { .. } if only_reads && is_one_health_check(target) => None,
        Operation::Http { path: "/health" | "/livez" | "/readyz" | "/version" } if only_reads => None,
        Operation::Http { path: "/metrics" } if only_reads => Some(Right::Metrics),
        Operation::V2 { list: Some(_), .. } if only_reads => None,
        Operation::HealthWatch => None,
        Operation::Grpc(None) if target == HEALTH_CHECK => None,
        _ => Some(Right::Unknown),
    };
    right.map(Need::keyless).into_iter().collect()
}

/// Whether this is the read that `etcdctl endpoint health` makes. It wants an answer from etcd, and not the value.
pub fn is_health_probe(method: Option<Method>, needs: &[Need]) -> bool {
    let [need] = needs else { return false };
    method == Some(Method::Range) && need.key.0 == b"health" && need.range_end.0.is_empty()
}

/// What stands for the needs of a request that cannot be read. No rule allows it.
pub fn unknown() -> Vec<Need> {
    vec![Need::keyless(Right::Unknown)]
}

/// As in `/readyz/linearizable_read`.
fn is_one_health_check(target: &[u8]) -> bool {
    let path = target.split(|byte| *byte == b'?').next().unwrap_or_default();
    let Some(name) = path.strip_prefix(b"/livez/").or(path.strip_prefix(b"/readyz/")) else { return false };
    name.iter().all(|byte| byte.is_ascii_lowercase() || *byte == b'_')
}
