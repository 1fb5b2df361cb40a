//! The JSON front end: the paths under `/v3/` that etcd's own gateway serves.

mod metadata;
mod replies;
mod requests;
mod route;
mod status;

pub use route::Route;
