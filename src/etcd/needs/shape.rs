//! The fields of each message in `api.proto`, as a table that `build.rs` generates.

pub use generated::{Shape, field, of_request};

#[derive(Clone, Copy)]
pub struct Field {
    pub kind: Kind,
    pub count: Count,
}

#[derive(Clone, Copy)]
pub enum Kind {
    Number,
    Bytes,
    Message(Shape),
}

#[derive(Clone, Copy)]
pub enum Count {
    One,
    /// It excludes the other fields of its `oneof`. No message of etcd's has more than one of those.
    OneOf,
    Many,
}

#[allow(dead_code, reason = "generated code")]
mod generated {
    use super::{Count, Field, Kind};
    use crate::etcd::Method;

    include!(concat!(env!("OUT_DIR"), "/shapes.rs"));
}
