//! A read-only v2 view of the v3 store.

mod answer;
mod index;
mod keys;
mod login;
mod members;
mod query;
mod read;
mod route;
mod tree;
mod wait;
mod watch;

pub use route::{Route, Session};
