//! TLS handshakes, and records in user space and in the kernel.

mod app_server;
mod cipher_suites;
pub mod classify;
mod client_config;
mod client_hello;
mod fault;
mod handover;
pub mod handshake;
mod kernel_keys;
mod kernel_records;
mod key_usage;
mod odd_sni;
mod post_handshake;
mod self_signed;
mod session;
mod user_records;

pub use app_server::AppServer;
pub use client_config::{Rejection, client_config};
pub use client_hello::ClientHello;
pub use fault::Fault;
pub use handover::{BulkCosts, BulkMeter, Handover};
pub use kernel_keys::{
    NoKernelTls, attach as attach_kernel_tls, load_kernel_tls, probe_kernel_tls, probe_kernel_tls_for_auto,
};
pub use kernel_records::KernelTls;
pub use key_usage::KeyState;
pub use self_signed::SelfSigned;
pub use session::Session;
pub use user_records::UserTls;

/// A record's type, version and length.
const RECORD_HEADER: usize = 5;
