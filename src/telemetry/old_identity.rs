//! Counts the connections that still have the user of an identity which has been replaced.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Telemetry;

/// The connection is counted for as long as this is held.
pub struct OldIdentity(Arc<Telemetry>);

impl Telemetry {
    pub fn hold_old_identity(self: &Arc<Self>) -> OldIdentity {
        self.old_identities.fetch_add(1, Ordering::Relaxed);
        self.families.connections_old_identity.inc();
        OldIdentity(self.clone())
    }

    pub fn old_identity_connections(&self) -> usize {
        self.old_identities.load(Ordering::Relaxed)
    }
}

impl Drop for OldIdentity {
    fn drop(&mut self) {
        self.0.families.connections_old_identity.dec();
        self.0.old_identities.fetch_sub(1, Ordering::Relaxed);
    }
}
