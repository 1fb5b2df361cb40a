//! Why a connection is not served. Each step returns its setback, and it is counted here.

use std::net::SocketAddr;

use super::Proxy;
use crate::protocol::Malformed;
use crate::telemetry::{Cause, Failure, Finding, MemberLabel, Reason, Refusal, TlsReason};

pub enum Setback {
    /// The app closed its connection before it had said enough.
    AppClosed,
    /// Nobody can act on it, so it is not counted.
    Harmless,
    /// With a detail for the log.
    Refused(Refusal, Option<String>),
    Unparsed(Malformed),
    /// The member at this address cannot be used.
    Failed(SocketAddr, Box<Failure>),
    /// The same for a server that is known by this label, and by this address or name.
    FailedAs(MemberLabel, String, Box<Failure>),
    /// Every address has failed. Each was counted before the next was tried.
    NoServer(Obstacle),
}

/// How the first address has failed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Obstacle {
    Unreachable,
    /// As a router does that is given no SNI, or the wrong one.
    MayNeedName,
    Other,
}

impl Setback {
    pub fn refused(refusal: Refusal, detail: impl ToString) -> Self {
        Self::Refused(refusal, Some(detail.to_string()))
    }

    pub fn failed(address: SocketAddr, failure: Failure) -> Self {
        Self::Failed(address, failure.into())
    }

    /// For a GOAWAY.
    pub fn cause(&self) -> Cause {
        match self {
            Self::Refused(refusal, _) => refusal.cause(),
            Self::Failed(_, failure) | Self::FailedAs(_, _, failure) => failure.cause(),
            Self::Unparsed(_) => Finding::UnparsedTraffic.cause(),
            Self::AppClosed | Self::Harmless | Self::NoServer(_) => Refusal::MemberDown.cause(),
        }
    }
}

impl Proxy {
    pub(super) fn count(&self, setback: &Setback) {
        match setback {
            Setback::AppClosed | Setback::Harmless | Setback::NoServer(_) => {}
            Setback::Refused(refusal, detail) => self.telemetry.refused(*refusal, detail.as_deref()),
            Setback::Unparsed(problem) => self.telemetry.finding(Finding::UnparsedTraffic, problem.0),
            Setback::FailedAs(label, place, failure) => self.telemetry.failure(label, place, failure),
            Setback::Failed(address, failure) => {
                self.telemetry.failure(&self.membership.snapshot().label_at(*address), &address.to_string(), failure);
                if failure.reason == Reason::Tls(TlsReason::OtherCluster) {
                    self.telemetry.finding(Finding::ClusterMismatch, &failure.detail);
                }
            }
        }
    }
}
