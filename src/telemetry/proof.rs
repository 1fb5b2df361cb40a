//! Which success shows that a problem has ended.

use super::{Diagnosis, Finding, Problem, Refusal};
use crate::etcd::errors::EtcdError;
use crate::etcd::{Api, Method};

/// The texts are `method` labels.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Proof {
    /// On any member, since the app may have moved.
    Call(&'static str),
    AnyCall,
    CallIn(Api),
    /// The policy has let a call through, if only in an audit.
    NotDenied(&'static str),
    Allowed(&'static str),
    /// A new connection has been answered by the same member, or at the same address.
    Connection,
    AnyConnection,
    PolicyLoaded,
    IdentityLoaded(String),
    MemberFound,
    /// The problem is counted once, and holds for as long as the sidecar runs.
    Restart,
    /// Only time tells.
    None,
}

impl Proof {
    /// `method` is that of the call which has met the problem.
    pub fn of(problem: Problem, method: Option<&'static str>) -> Self {
        use {EtcdError::*, Finding::*};
        let by_method = |proof: fn(&'static str) -> Self| method.map_or(Self::None, proof);
        match problem {
            Problem::Tls(_) | Problem::Connect(_) | Problem::Lost(_) => Self::Connection,
            Problem::Refused(Refusal::MaxConnections | Refusal::FileDescriptors) => Self::AnyConnection,
            Problem::Etcd(LeaderChanged | Stopped) | Problem::Seen(Diagnosis::CallsFailed) => Self::AnyCall,
            Problem::Etcd(_) => by_method(Self::Call),
            Problem::Finding(PolicyDenied) => by_method(Self::NotDenied),
            Problem::Finding(PolicyWouldDeny) => by_method(Self::Allowed),
            Problem::Finding(PolicyNotReloaded) => Self::PolicyLoaded,
            Problem::Finding(V2Disabled) => Self::CallIn(Api::V2),
            Problem::Finding(GatewayCommonName | GatewayDisabled | GatewayBroken) => Self::CallIn(Api::Json),
            Problem::Finding(SubpathMount | EtcdctlWouldRefuse | UnresolvableMember) => Self::Restart,
            Problem::Seen(Diagnosis::MemberGone) => Self::MemberFound,
            Problem::Refused(_) | Problem::Finding(_) | Problem::Seen(_) => Self::None,
        }
    }

    pub fn method(&self) -> Option<&'static str> {
        match self {
            Self::Call(method) | Self::NotDenied(method) | Self::Allowed(method) => Some(method),
            _ => None,
        }
    }

    pub fn is_a_call(&self) -> bool {
        matches!(self, Self::Call(_) | Self::AnyCall | Self::CallIn(_) | Self::NotDenied(_) | Self::Allowed(_))
    }

    /// Whether the problem holds until this proof comes, however long that takes.
    pub fn is_for_a_state(&self) -> bool {
        matches!(self, Self::PolicyLoaded | Self::IdentityLoaded(_) | Self::MemberFound | Self::Restart)
    }

    /// Whether one success is enough, even if the problem has come back after one before. etcd creates a watch in the
    /// same reply in which it refuses it, so there each failure follows a success.
    pub fn is_conclusive(&self) -> bool {
        self.is_for_a_state() || *self == Self::Call(Method::Watch.name())
    }
}
