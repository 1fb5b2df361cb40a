//! v2's replies and errors, with the headers that its clients read.

use http::{HeaderValue, StatusCode};
use serde::Serialize;
use serde_json::json;

use super::node::Node;
use crate::client::CallError;
use crate::etcd::ClusterId;
use crate::etcd::messages::ResponseHeader;
use crate::gateway::reply::{self, Reply};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Event {
    pub action: &'static str,
    pub node: Node,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prev_node: Option<Node>,
}

pub enum Error {
    V2 { code: ErrorCode, cause: String, header: ResponseHeader },
    Call(CallError),
}

#[derive(Clone, Copy)]
pub enum ErrorCode {
    KeyNotFound = 100,
    ReadOnly = 107,
    Unauthorized = 110,
    IndexNotANumber = 203,
    InvalidField = 209,
    Internal = 300,
    IndexCleared = 401,
}

impl Event {
    pub fn reply(&self, header: ResponseHeader) -> Reply {
        let json = serde_json::to_string(self).expect("a node is only text and numbers") + "\n";
        with_headers(reply::json(StatusCode::OK, json), header)
    }
}

impl ErrorCode {
    /// An error that is found before the member is asked.
    pub fn because(self, cause: impl ToString) -> Error {
        self.at(ResponseHeader::default(), cause)
    }

    pub fn at(self, header: ResponseHeader, cause: impl ToString) -> Error {
        Error::V2 { code: self, cause: cause.to_string(), header }
    }

    fn status_and_message(self) -> (StatusCode, &'static str) {
        match self {
            Self::KeyNotFound => (StatusCode::NOT_FOUND, "Key not found"),
            Self::ReadOnly => (StatusCode::FORBIDDEN, "etcd-sidecar's v2 view is read-only: write with a v3 client"),
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "The request requires user authentication"),
            Self::IndexNotANumber => (StatusCode::BAD_REQUEST, "The given index in POST form is not a number"),
            Self::InvalidField => (StatusCode::BAD_REQUEST, "Invalid field"),
            Self::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "Raft Internal Error"),
            Self::IndexCleared => (StatusCode::BAD_REQUEST, "The event in requested index is outdated and cleared"),
        }
    }
}

impl Error {
    /// The reply for this error. Fails if the member is gone, since the app must then get a reset.
    pub fn reply(self) -> Result<Reply, CallError> {
        match self {
            Self::V2 { code, cause, header } => {
                let (status, message) = code.status_and_message();
                let error =
                    json!({"errorCode": code as u16, "message": message, "cause": cause, "index": header.revision});
                Ok(with_headers(reply::json(status, error.to_string() + "\n"), header))
            }
            Self::Call(error @ (CallError::Unreachable(_) | CallError::Broken(_))) => Err(error),
            Self::Call(error) if error.is_about_user() => ErrorCode::Unauthorized.because(error).reply(),
            Self::Call(error) => ErrorCode::Internal.because(error).reply(),
        }
    }
}

impl From<CallError> for Error {
    fn from(error: CallError) -> Self {
        Self::Call(error)
    }
}

pub fn with_headers(mut reply: Reply, header: ResponseHeader) -> Reply {
    let headers = reply.headers_mut();
    let cluster = HeaderValue::try_from(ClusterId(header.cluster_id).to_string());
    // Clients compare the id with the previous one, so an unknown id is left out and not sent as 0.
    if let Some(cluster) = cluster.ok().filter(|_| header.cluster_id != 0) {
        headers.insert("x-etcd-cluster-id", cluster);
    }
    headers.insert("x-etcd-index", header.revision.into());
    headers.insert("x-raft-index", header.revision.into());
    headers.insert("x-raft-term", header.raft_term.into());
    reply
}
