//! The ways to get from the app to etcd that are compared.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::workload::Wire;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Sidecar,
    SidecarL4,
    SidecarKtls,
    SidecarL4Ktls,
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
    Tunnel,
    Http2Proxy,
    NoProxy,
}

impl Kind {
    pub fn label(self) -> &'static str {
        match self {
            Self::Sidecar => "etcd-sidecar",
            Self::SidecarL4 => "etcd-sidecar l4",
            Self::SidecarKtls => "etcd-sidecar kTLS",
            Self::SidecarL4Ktls => "etcd-sidecar l4 kTLS",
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
            Self::Sidecar | Self::SidecarL4 | Self::SidecarKtls | Self::SidecarL4Ktls => Class::Sidecar,
            Self::HaproxyTcp | Self::EnvoyTcp => Class::Tunnel,
            Self::HaproxyH2 | Self::Nginx | Self::EnvoyH2 | Self::GrpcProxy => Class::Http2Proxy,
            Self::Direct => Class::NoProxy,
        }
    }

    pub fn is_l7_sidecar(self) -> bool {
        matches!(self, Self::Sidecar | Self::SidecarKtls)
    }

    pub fn needs_ktls(self) -> bool {
        matches!(self, Self::SidecarKtls | Self::SidecarL4Ktls)
    }

    /// Why it cannot carry this traffic, if so.
    pub fn obstacle(self, wire: Wire) -> Option<&'static str> {
        match wire {
            Wire::OwnTls if self.class() == Class::Http2Proxy => Some("cannot pass TLS through"),
            Wire::Https if self.class() == Class::Http2Proxy => Some("only the tunnels are compared"),
            Wire::Json if self == Self::GrpcProxy => Some("has no JSON gateway"),
            _ => None,
        }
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
