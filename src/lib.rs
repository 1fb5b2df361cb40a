//! A per-pod sidecar that captures etcd traffic, originates mTLS and times every call per member.
//!
//! The product is the `etcd-sidecar` command; this library has no other interface.

// Each module imports only from those below it.
mod cli;

mod doctor;
mod kubernetes;
mod tap;

mod admin;
mod report;

mod proxy;

mod translate;

mod cluster;

mod relay;

mod tls;

mod capture;

mod telemetry;

mod protocol;

mod etcd;

mod config;
mod state;

mod net;

pub use cli::main;
