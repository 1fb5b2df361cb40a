//! Moves a connection's calls to a new connection when the identity's etcd user changes. etcd knows a connection's user
//! only from its handshake.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::sleep;

use super::{Interruption, Supervisor, Traffic};
use crate::pki::{Identities, Identity};
use crate::protocol::Streams;
use crate::proxy::recorder::Recorder;
use crate::relay::DataPath;

/// Watches and lease streams outlive a GOAWAY. They get this long to end by themselves.
const GRACE: Duration = Duration::from_secs(30);
const REASON: &str = "etcd-sidecar: the identity's user has changed";

impl Supervisor<'_> {
    /// A renewal for the same user is no reason to disturb a connection.
    pub(super) fn watch_user(&self, own: Arc<Identity>) {
        let mut identities = self.proxy.membership.connector.identities();
        let waiting = async move {
            let has_changed = |all: &Identities| all.iter().any(|now| now.name == own.name && now.user() != own.user());
            identities.wait_for(has_changed).await.ok().map(|_| Interruption::UserChanged)
        };
        self.interruptions.push(waiting.boxed());
    }

    pub(super) fn on_user_changed(&mut self, path: &mut impl DataPath<Sink = Recorder>) {
        self.old_identity = Some(self.proxy.telemetry.hold_old_identity());
        // Where calls cannot be seen, there is no safe moment to end the connection.
        if !matches!(self.traffic, Traffic::Uncounted) && !self.app_insists_on_user {
            path.retire(REASON);
            self.interruptions.push(sleep(GRACE).map(|()| Some(Interruption::GraceOver)).boxed());
        }
    }

    pub(super) fn on_grace_over(&mut self, path: &mut impl DataPath<Sink = Recorder>) {
        path.end_streams(Streams::Resumable, REASON);
        path.close_between_calls();
    }
}
