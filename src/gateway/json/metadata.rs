//! What a JSON request's headers mean for its gRPC call.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, header};

use crate::etcd::json::BadRequest;
use crate::protocol::grpc;

const TIMEOUT: &str = "grpc-timeout";
/// These belong to HTTP/2 or to gRPC, so the app cannot set them as metadata.
const RESERVED: &[&str] = &[
    "connection",
    "content-length",
    "content-type",
    "host",
    "keep-alive",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
    "user-agent",
];

/// `has_user` says whether the sidecar's certificate has a CN.
pub fn metadata(headers: &HeaderMap, timeout: Option<Duration>, has_user: bool) -> HeaderMap {
    let name_in_grpc = |name: &HeaderName| match name.as_str().strip_prefix("grpc-metadata-") {
        Some(own) if own.starts_with("grpc-") || RESERVED.contains(&own) => None,
        Some(own) => HeaderName::try_from(own).ok(),
        None => (name == header::AUTHORIZATION).then(|| name.clone()),
    };
    let mut metadata: HeaderMap =
        headers.iter().filter_map(|(name, value)| Some((name_in_grpc(name)?, value.clone()))).collect();
    if let Some(value) = timeout.and_then(|timeout| grpc::timeout_value(timeout).try_into().ok()) {
        metadata.insert(TIMEOUT, value);
    }
    // With this, etcd answers a call that has no token with "user name is empty". Clients take that as the sign to log in.
    if !has_user {
        metadata.insert("grpcgateway-accept", HeaderValue::from_static("*/*"));
    }
    metadata
}

pub fn timeout(headers: &HeaderMap) -> Result<Option<Duration>, BadRequest> {
    let Some(value) = headers.get(TIMEOUT) else { return Ok(None) };
    let problem = "header Grpc-Timeout: expected digits and a unit, such as 5S";
    grpc::timeout(value.as_bytes()).map(Some).ok_or_else(|| BadRequest::Malformed(problem.to_owned()))
}
