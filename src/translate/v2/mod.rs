//! A read-only v2 view of the v3 store.

mod answer;
mod members;
mod node;
mod query;
mod read;
mod route;
mod wait;

pub use route::Route;
pub use wait::Waiter;
