//! Reads member lists, and writes them again with other client URLs and nothing else changed.

mod editor;
mod format;
mod grpc;
mod json;
mod text;

pub use format::{ClientUrls, ListFormat, MemberList};
