//! The ways to get from the app to etcd that are compared.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::workload::{Wire, Workload};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Sidecar,
    SidecarL4,
    SidecarAutoKtls,
    SidecarKtls,
    SidecarL4Ktls,
    SidecarPolicy,
    SidecarLargePolicy,
    SidecarAccessLog,
    LastRelease,
    StandInSplice,
    StandInCopy,
    Floor,
    HaproxyTcp,
    EnvoyTcp,
    HaproxyH2,
    Nginx,
    EnvoyH2,
    GrpcProxy,
    Direct,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    Sidecar,
    LastRelease,
    StandIn,
    Floor,
    Tunnel,
    Http2Proxy,
    NoProxy,
}

impl Kind {
    pub fn label(self) -> &'static str {
        match self {
            Self::Sidecar => "etcd-sidecar",
            Self::SidecarL4 => "etcd-sidecar l4",
            Self::SidecarAutoKtls => "etcd-sidecar auto",
            Self::SidecarKtls => "etcd-sidecar kTLS",
            Self::SidecarL4Ktls => "etcd-sidecar l4 kTLS",
            Self::SidecarPolicy => "100 rules",
            Self::SidecarLargePolicy => "10,000 rules",
            Self::SidecarAccessLog => "100 rules and a log",
            Self::LastRelease => "the last release",
            Self::StandInSplice => "stand-in, splice",
            Self::StandInCopy => "stand-in, copy",
            Self::Floor => "the floor",
            Self::HaproxyTcp => "HAProxy TCP",
            Self::EnvoyTcp => "Envoy TCP",
            Self::HaproxyH2 => "HAProxy HTTP/2",
            Self::Nginx => "nginx",
            Self::EnvoyH2 => "Envoy HTTP/2",
            Self::GrpcProxy => "etcd grpc-proxy",
            Self::Direct => "app's own mTLS",
        }
    }

    pub fn class(self) -> Class {
        match self {
            Self::Sidecar | Self::SidecarL4 => Class::Sidecar,
            Self::SidecarAutoKtls | Self::SidecarKtls | Self::SidecarL4Ktls => Class::Sidecar,
            Self::SidecarPolicy | Self::SidecarLargePolicy | Self::SidecarAccessLog => Class::Sidecar,
            Self::LastRelease => Class::LastRelease,
            Self::StandInSplice | Self::StandInCopy => Class::StandIn,
            Self::Floor => Class::Floor,
            Self::HaproxyTcp | Self::EnvoyTcp => Class::Tunnel,
            Self::HaproxyH2 | Self::Nginx | Self::EnvoyH2 | Self::GrpcProxy => Class::Http2Proxy,
            Self::Direct => Class::NoProxy,
        }
    }

    pub fn is_l7_sidecar(self) -> bool {
        matches!(self, Self::Sidecar | Self::SidecarKtls)
    }

    /// The size of its policy, if it has one.
    pub fn rules(self) -> Option<usize> {
        match self {
            Self::SidecarPolicy | Self::SidecarAccessLog => Some(100),
            Self::SidecarLargePolicy => Some(10_000),
            _ => None,
        }
    }

    pub fn needs_ktls(self) -> bool {
        matches!(self, Self::SidecarAutoKtls | Self::SidecarKtls | Self::SidecarL4Ktls)
    }

    /// Whether the two make sense together.
    pub fn takes_part_in(self, workload: Workload) -> bool {
        match (workload, self.class()) {
            (Workload::WatchStreams, _) => matches!(self, Self::Sidecar | Self::SidecarAccessLog),
            (Workload::SickMember, _) => {
                matches!(self, Self::Sidecar | Self::HaproxyH2 | Self::EnvoyH2 | Self::GrpcProxy | Self::Direct)
            }
            _ if self.rules().is_some() => Workload::CORE.contains(&workload) || workload == Workload::Put,
            (_, Class::LastRelease) => Workload::OF_CALLS.contains(&workload),
            (Workload::StandIn, class) => class == Class::StandIn,
            (_, Class::StandIn) => false,
            _ if workload.presses_gateway() => self.is_l7_sidecar(),
            (Workload::BesideBulk | Workload::SlowReaders, _) => self.is_l7_sidecar() || self == Self::HaproxyTcp,
            (Workload::Idle1k | Workload::Idle10k, class) => !matches!(class, Class::Floor | Class::NoProxy),
            (Workload::Translated, _) => self.is_l7_sidecar() || self == Self::Direct,
            (Workload::Json, _) => self != Self::GrpcProxy,
            (_, Class::Http2Proxy) => workload.wire() == Wire::Grpc,
            (_, Class::Floor) => workload.wire() != Wire::Https,
            _ => true,
        }
    }

    /// Whether mTLS is left to the app.
    pub fn has_no_cipher(self) -> bool {
        matches!(self, Self::Floor | Self::Direct)
    }
}

/// One row of the results.
#[derive(Clone, Serialize, Deserialize)]
pub struct Peer {
    pub name: String,
    pub kind: Kind,
    /// Which of the sidecar binaries, for those kinds.
    #[serde(skip)]
    pub build: usize,
}
