//! Which policy a sidecar has loaded.

use std::fmt;

use aws_lc_rs::digest::{SHA256, digest};

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct PolicyInfo {
    pub mode: String,
    pub digest: String,
}

impl fmt::Display for PolicyInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "mode {}, digest {}", self.mode, self.digest)?;
        if self.mode == "audit" {
            write!(f, ": it denies nothing")?;
        }
        Ok(())
    }
}

/// The start of what `sha256sum` prints, so that anyone can tell which file a sidecar has loaded.
pub fn policy_digest(file: &[u8]) -> String {
    digest(&SHA256, file).as_ref().iter().take(8).map(|byte| format!("{byte:02x}")).collect()
}
