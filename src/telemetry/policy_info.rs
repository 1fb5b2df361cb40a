//! Which policy a sidecar has loaded.

use std::fmt;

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
