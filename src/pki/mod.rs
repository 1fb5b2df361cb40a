//! Identity files, the local CA, the CA bundles that apps read, and the verdict on a chain. No sockets.

mod algorithms;
mod app_bundle;
mod aws_lc;
mod certificate;
mod chain;
mod container_bundles;
mod file;
mod first_load;
mod identity;
mod leaf;
mod local_ca;
mod mounts;
mod overlay;
mod pem;
mod reload;
mod trust;

pub use app_bundle::AppBundle;
pub use certificate::{Certificate, format_time, unix_now};
pub use chain::{Chain, FlawKind, Purpose};
pub use container_bundles::{COPIER_BINARY, bundle_path, copy_ca, keep_container_bundles};
pub use file::{IdentityError, IdentityFile};
pub use first_load::wait_for_identities;
pub use identity::{Contents, Identities, Identity, KeyPair};
pub use leaf::{LeafKey, LeafNames};
pub use local_ca::LocalCa;
pub use overlay::mirror_name;
pub use reload::{keep_loaded, on_change};
pub use trust::{Trust, Trusted};
