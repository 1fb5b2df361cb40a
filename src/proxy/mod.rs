//! The listeners, and each connection's life.

mod capacity;
mod connection;
mod context;
mod destination;
mod exchange;
mod http_proxy;
mod listeners;
mod naming;
mod recorder;
mod v2_check;

pub use context::Proxy;
pub use listeners::Listeners;
