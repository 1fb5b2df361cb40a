//! Identities, verification and handshakes; TLS records in user space and in the kernel.

mod certificate;
pub mod classify;
mod fault;
mod file;
pub mod handshake;
mod identity;
mod kernel_keys;
mod kernel_records;
mod names;
mod pem;
mod post_handshake;
mod reload;
pub mod trust;
mod user_records;

pub use certificate::{Certificate, format_time};
pub use fault::Fault;
pub use file::{IdentityError, IdentityFile};
pub use identity::{Identity, KeyPair};
pub use kernel_keys::{attach as attach_kernel_tls, load_kernel_tls, probe_kernel_tls};
pub use kernel_records::KernelTls;
pub use names::{Claim, NameCheck};
pub use reload::{keep_loaded, on_change};
pub use user_records::UserTls;
