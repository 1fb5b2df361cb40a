//! Names one version of a policy's file.

use aws_lc_rs::digest::SHA256;

/// The start of what `sha256sum` prints, so that anyone can tell which file a sidecar has loaded.
pub fn digest(file: &[u8]) -> String {
    aws_lc_rs::digest::digest(&SHA256, file).as_ref().iter().take(8).map(|byte| format!("{byte:02x}")).collect()
}
