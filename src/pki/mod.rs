//! Identity files, the local CA, and the verdict on a chain. No sockets.

mod algorithms;
mod app_bundle;
mod aws_lc;
mod certificate;
mod chain;
mod file;
mod identity;
mod local_ca;
mod mounts;
mod pem;
mod reload;
mod trust;

pub use app_bundle::AppBundle;
pub use certificate::{Certificate, format_time, unix_now};
pub use chain::{Chain, FlawKind, Purpose};
pub use file::{IdentityError, IdentityFile};
pub use identity::{Contents, Identities, Identity, KeyPair};
pub use local_ca::LocalCa;
pub use reload::{keep_loaded, on_change};
pub use trust::{Trust, Trusted};
