//! A failed JSON call, in the shapes that etcd 3.5's gateway gives it.

use http::StatusCode;
use serde_json::json;

use crate::client::CallError;
use crate::etcd::json::BadRequest;
use crate::gateway::body::Abort;
use crate::gateway::reply::{self, Reply};
use crate::protocol::Code;

pub enum Error {
    /// The member's, or the sidecar's complaint about a request.
    Status(Status),
    /// The member is gone. The app gets a reset, never a made-up reply.
    Lost(Abort),
}

pub struct Status {
    http: StatusCode,
    grpc: u16,
    message: String,
}

impl Status {
    pub fn new(code: Code, message: String) -> Self {
        let grpc = code.number();
        let http = match grpc {
            1 => StatusCode::REQUEST_TIMEOUT,
            3 | 9 | 11 => StatusCode::BAD_REQUEST,
            4 => StatusCode::GATEWAY_TIMEOUT,
            5 => StatusCode::NOT_FOUND,
            6 | 10 => StatusCode::CONFLICT,
            7 => StatusCode::FORBIDDEN,
            8 => StatusCode::TOO_MANY_REQUESTS,
            12 => StatusCode::NOT_IMPLEMENTED,
            14 => StatusCode::SERVICE_UNAVAILABLE,
            16 => StatusCode::UNAUTHORIZED,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self { http, grpc, message }
    }

    /// As a unary call's whole reply.
    pub fn reply(&self) -> Reply {
        reply::json(self.http, json!({"error": self.message, "code": self.grpc, "message": self.message}).to_string())
    }

    /// As a stream's whole reply.
    pub fn stream_reply(&self) -> Reply {
        reply::json(self.http, self.line())
    }

    /// As a stream's last line.
    pub fn line(&self) -> String {
        let (http_code, http_status) = (self.http.as_u16(), self.http.canonical_reason());
        let error = json!({"grpc_code": self.grpc, "http_code": http_code, "message": self.message, "http_status": http_status});
        json!({"error": error}).to_string() + "\n"
    }
}

impl Error {
    /// For an error that comes after a part of the reply has been sent.
    pub fn into_abort(self) -> Abort {
        match self {
            Self::Status(status) => CallError::Unreadable(status.message).into(),
            Self::Lost(abort) => abort,
        }
    }
}

impl From<CallError> for Error {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Status { code, message } => Self::Status(Status::new(code, message)),
            CallError::Unreadable(problem) => Self::Status(Status {
                http: StatusCode::BAD_GATEWAY,
                ..Status::new(Code::INTERNAL, format!("etcd-sidecar: {problem}"))
            }),
            CallError::Unreachable(_) | CallError::Broken(_) => Self::Lost(error.into()),
        }
    }
}

impl From<Abort> for Error {
    fn from(abort: Abort) -> Self {
        match abort {
            Abort::BadRequest(problem) => problem.into(),
            Abort::Member(error) => error.into(),
            Abort::Reset(_) => Self::Lost(abort),
        }
    }
}

impl From<BadRequest> for Error {
    fn from(problem: BadRequest) -> Self {
        let status = Status::new(Code::INVALID_ARGUMENT, format!("etcd-sidecar: {problem}"));
        Self::Status(match problem {
            BadRequest::Malformed(_) => status,
            BadRequest::TooLarge(_) => Status { http: StatusCode::PAYLOAD_TOO_LARGE, ..status },
        })
    }
}
