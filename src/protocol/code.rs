//! How a call ended: a gRPC code or an HTTP status.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    Grpc(u8),
    Http(u16),
}

impl Code {
    pub const OK: Self = Self::Grpc(0);
    pub const CANCELED: Self = Self::Grpc(1);
    pub const UNKNOWN: Self = Self::Grpc(2);
    pub const INVALID_ARGUMENT: Self = Self::Grpc(3);
    pub const DEADLINE_EXCEEDED: Self = Self::Grpc(4);
    pub const PERMISSION_DENIED: Self = Self::Grpc(7);
    pub const RESOURCE_EXHAUSTED: Self = Self::Grpc(8);
    pub const UNIMPLEMENTED: Self = Self::Grpc(12);
    pub const INTERNAL: Self = Self::Grpc(13);
    pub const UNAVAILABLE: Self = Self::Grpc(14);

    /// Whether etcd or the network is at fault. These are the codes in etcd's own alert rule, and their HTTP statuses.
    pub fn is_server_failure(self) -> bool {
        matches!(self, Self::Grpc(2 | 4 | 8 | 13..=15) | Self::Http(429 | 500..))
    }

    pub fn is_success(self) -> bool {
        matches!(self, Self::Grpc(0) | Self::Http(200..300))
    }

    pub fn is_error(self) -> bool {
        matches!(self, Self::Grpc(2..) | Self::Http(400..))
    }

    pub fn number(self) -> u16 {
        match self {
            Self::Grpc(code) => code.into(),
            Self::Http(status) => status,
        }
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const NAMES: [&str; 17] = [
            "OK",
            "Canceled",
            "Unknown",
            "InvalidArgument",
            "DeadlineExceeded",
            "NotFound",
            "AlreadyExists",
            "PermissionDenied",
            "ResourceExhausted",
            "FailedPrecondition",
            "Aborted",
            "OutOfRange",
            "Unimplemented",
            "Internal",
            "Unavailable",
            "DataLoss",
            "Unauthenticated",
        ];
        match *self {
            Self::Grpc(code) => f.write_str(NAMES.get(usize::from(code)).unwrap_or(&"Unknown")),
            Self::Http(status @ 100..600) => write!(f, "{status}"),
            Self::Http(_) => f.write_str("other"),
        }
    }
}
