//! YAML as Kubernetes reads it: version 1.1, with the habits of go-yaml v2. Serde's YAML crates
//! follow 1.2, in which `0644` and `yes` mean something else, so only libyaml's grammar is borrowed.

mod document;
mod read;
mod scalar;
#[cfg(test)]
mod tests;
mod write;

pub use document::split;
pub use read::Reader;
pub use write::write;
