//! v2's replies and errors, with the headers that its clients read.

use http::{HeaderValue, StatusCode};
use serde_json::json;

use super::index::Index;
use crate::client::CallError;
use crate::etcd::ClusterId;
use crate::etcd::errors::EtcdError;
use crate::etcd::messages::ResponseHeader;
use crate::gateway::reply::{self, Reply};
use crate::protocol::Code;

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
                let error = json!({"errorCode": code as u16, "message": message, "cause": cause, "index": Index::end_of(header.revision)});
                Ok(with_headers(reply::json(status, error.to_string() + "\n"), header))
            }
            Self::Call(error @ (CallError::Unreachable(_) | CallError::Broken(_))) => Err(error),
            Self::Call(CallError::Status { code: Code::PERMISSION_DENIED, message })
                if EtcdError::of(&message).is_none() =>
            {
                let error =
                    json!({"errorCode": ErrorCode::Unauthorized as u16, "message": message, "cause": "", "index": 0});
                Ok(reply::json(StatusCode::FORBIDDEN, error.to_string() + "\n"))
            }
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

pub fn with_headers(reply: Reply, header: ResponseHeader) -> Reply {
    with_index(reply, header, Index::end_of(header.revision))
}

/// What is not known is left out, and not sent as 0: clients compare the id with the last, and wait from the index.
pub fn with_index(mut reply: Reply, header: ResponseHeader, Index(index): Index) -> Reply {
    let headers = reply.headers_mut();
    let cluster = HeaderValue::try_from(ClusterId(header.cluster_id).to_string());
    if let Some(cluster) = cluster.ok().filter(|_| header.cluster_id != 0) {
        headers.insert("x-etcd-cluster-id", cluster);
    }
    if header.revision != 0 {
        headers.insert("x-etcd-index", index.into());
        headers.insert("x-raft-index", index.into());
        headers.insert("x-raft-term", header.raft_term.into());
    }
    reply
}
