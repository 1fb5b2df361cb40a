//! A per-pod sidecar that captures etcd traffic, originates mTLS and times every call per member.
//!
//! The product is the `etcd-sidecar` command; this library has no other interface.

#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

// Each module imports only from those below it.
mod cli;

mod admin;
mod doctor;
mod inject;

mod proxy;

mod members;

mod upstream;

mod relay;

mod identity;

mod capture;

mod telemetry;

mod protocol;

mod config;
mod listener;
mod memo;
mod signals;
mod timer;

pub use cli::main;
