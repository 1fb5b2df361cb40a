//! The JSON form of etcd's messages, as its gateway reads and writes it.

mod objects;
mod reply;
mod request;
mod schema;

pub use objects::{MAX_REQUEST, Objects};
pub use reply::ReplyWriter;
pub use request::BadRequest;
pub use schema::Signature;

/// etcd takes 128 transactions inside each other by default, and each is three levels.
const MAX_DEPTH: usize = 400;
