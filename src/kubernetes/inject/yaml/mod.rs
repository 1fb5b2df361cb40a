//! YAML as Kubernetes reads it: version 1.1, with the habits of go-yaml v2.
//!
//! The values are built here because the Serde crates read some differently, with no error. To serde_norway and
//! serde_yaml_ng, `0644` and `yes` are text. serde-saphyr has those right, but not `089`, the key `on`, or a `<<` that
//! follows a key.
//!
//! The grammar is libyaml-safer's because go-yaml is a port of libyaml too. It panics on a few tags, but granit-parser,
//! saphyr-parser and yaml-rust2 refuse what kubectl takes: `[cat, -]`, `"a"# comment`, and tabs that indent inside `{}`.

mod document;
mod read;
mod scalar;
#[cfg(test)]
mod tests;
mod write;

pub use document::{Document, split};
pub use read::Reader;
pub use write::write;
