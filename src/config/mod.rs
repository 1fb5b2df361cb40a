//! Settings, as types that cannot be wrong.

mod capture;
mod cluster;
mod run;
mod shared;

pub use capture::{Backend, CaptureSettings, DEFAULT_PROXY_UID, InitSettings};
pub use cluster::{ClusterSettings, IdentityFiles, server_name};
pub use run::{Ktls, LogFormat, Mode, RunSettings};
pub use shared::{Published, SharedSettings};
