//! Identities, verification and handshakes; TLS records in user space and in the kernel.

mod app_bundle;
mod app_server;
mod certificate;
pub mod classify;
mod client_hello;
mod fault;
mod file;
pub mod handshake;
mod identity;
mod kernel_keys;
mod kernel_records;
mod local_ca;
mod names;
mod pem;
mod post_handshake;
mod reload;
mod session;
pub mod trust;
mod user_records;

pub use app_bundle::AppBundle;
pub use app_server::AppServer;
pub use certificate::{Certificate, format_time};
pub use client_hello::ClientHello;
pub use fault::Fault;
pub use file::{IdentityError, IdentityFile};
pub use identity::{Identity, KeyPair};
pub use kernel_keys::{attach as attach_kernel_tls, load_kernel_tls, probe_kernel_tls};
pub use kernel_records::KernelTls;
pub use local_ca::LocalCa;
pub use names::{Claim, NameCheck, is_valid_for};
pub use reload::{keep_loaded, on_change};
pub use session::Session;
pub use user_records::UserTls;
