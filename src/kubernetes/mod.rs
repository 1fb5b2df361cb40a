//! The three programs that run for Kubernetes, and what they share.

pub mod cni;
pub mod inject;
pub mod webhook;

mod flags;
pub mod json;
pub mod keys;
