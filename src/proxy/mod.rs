//! The listeners, and each connection's life.

mod alias_access;
mod app_tls;
mod call_recorder;
mod capacity;
mod connection;
mod context;
mod destination;
mod exchange;
mod first_bytes;
mod first_call;
mod http_proxy;
mod listeners;
mod memory;
mod naming;
mod recorder;
mod translation;
mod v2_check;

pub use context::Proxy;
pub use listeners::Listeners;
