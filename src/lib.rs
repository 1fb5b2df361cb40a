//! A per-pod sidecar that captures etcd traffic, originates mTLS and times every call per member.
//!
//! The product is the `etcd-sidecar` command; this library has no other interface. `stand_in` is the benchmark's.

// Each module imports only from those below it.
mod cli;

mod tools;

mod kubernetes;

mod admin;

mod proxy;

mod gateway;

mod guard;

mod policy;

mod routing;

mod membership;

mod client;

mod relay;

mod tls;

mod pki;

mod capture;

mod telemetry;

mod protocol;

mod etcd;

mod config;
mod state;
mod yaml;

mod net;

pub use cli::main;
#[doc(hidden)]
pub use relay::stand_in;
