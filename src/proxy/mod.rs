//! The listeners, and each connection's life.

mod alias_access;
mod app_tls;
mod call_recorder;
mod capacity;
mod connection;
mod context;
mod destination;
mod first_bytes;
mod http2;
mod http_proxy;
mod listeners;
mod memory;
mod naming;
mod plan;
mod planning;
mod recorder;
mod setback;
mod steering;
mod supervisor;
mod translated;
mod upstream;
mod v2_check;

pub use context::Proxy;
pub use listeners::Listeners;
