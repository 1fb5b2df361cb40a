//! YAML as Kubernetes reads it: version 1.1, with the habits of go-yaml v2.
//!
//! The values are built here because the Serde crates read some differently, with no error. To serde_norway and
//! serde_yaml_ng, `0644` and `yes` are text. serde-saphyr has those right, but not `089`, the key `on`, or a `<<` that
//! follows a key.
//!
//! The grammar is libyaml-safer's because go-yaml is a port of libyaml too. It panics on a few tags, but granit-parser,
//! saphyr-parser and yaml-rust2 refuse what kubectl takes: `[cat, -]`, `"a"# comment`, and tabs that indent inside `{}`.

pub mod blanks;
mod document;
pub mod located;
mod read;
mod scalar;
#[cfg(test)]
mod tests;
mod write;

pub use document::{Document, split};
pub use read::Reader;
pub use write::write;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("line {line}: {problem}")]
    Read { line: usize, problem: Problem },
    #[error("cannot write YAML: {0}")]
    Write(String),
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Problem {
    /// In the parser's words.
    #[error("not valid YAML or JSON: {0}")]
    Syntax(String),
    /// A fixed sentence, where the line number is all the evidence.
    #[error("{0}")]
    Rule(&'static str),
    #[error("{0}")]
    Blank(blanks::Blank),
    #[error("no anchor {0:?} ends before its alias")]
    UnknownAnchor(String),
    #[error("the value is not a !!{0} that JSON can hold")]
    WrongTag(String),
    #[error("Kubernetes cannot hold {0}: put it in quotes")]
    NotFinite(String),
    #[error("values are nested more than {0} deep")]
    TooDeep(usize),
}
