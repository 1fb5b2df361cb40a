//! A read-only v2 view of the v3 store.

mod answer;
mod login;
mod members;
mod node;
mod query;
mod read;
mod route;
mod wait;

pub use route::{Route, Session};
