//! Follows the identity's files by comparing their contents. File watchers miss the second of a
//! Secret volume's symlink swaps.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::{Identity, IdentityFile, format_time};
use crate::config::IdentityFiles;
use crate::telemetry::{Health, Telemetry};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Keeps the last good identity in the channel, which starts with the one parsed from `contents`.
pub fn keep_loaded(
    sender: watch::Sender<Arc<Identity>>,
    contents: [IdentityFile; 3],
    files: IdentityFiles,
    telemetry: Arc<Telemetry>,
) -> io::Result<()> {
    announce(&sender.borrow(), &telemetry);
    on_change(
        &telemetry.health.clone(),
        Ok(contents),
        move || Identity::read(&files),
        move |contents| {
            let loaded = contents.clone().and_then(|contents| Identity::parse(&contents));
            let ok = loaded.is_ok();
            match loaded {
                Ok(identity) => {
                    announce(&identity, &telemetry);
                    sender.send_replace(Arc::new(identity));
                }
                Err(error) => tracing::error!(
                    error = error.to_string(),
                    "the changed identity cannot be used; keeping the last good one"
                ),
            }
            telemetry.identity_reloaded(ok);
        },
    )
}

/// Calls `changed` for each new result of `read`, once it has been the same twice: a file that is
/// being written can look whole, and a certificate can land a moment before its key.
pub fn on_change<T: Clone + PartialEq + Send + 'static>(
    health: &Health,
    mut current: T,
    read: impl Fn() -> T + Send + 'static,
    mut changed: impl FnMut(&T) + Send + 'static,
) -> io::Result<()> {
    // A thread of its own, so that a hung volume stalls nothing else.
    health.spawn_thread("reload", move || {
        let mut candidate = None;
        loop {
            std::thread::sleep(if candidate.is_some() { POLL_INTERVAL / 2 } else { POLL_INTERVAL });
            let seen = read();
            if candidate.take().as_ref() == Some(&seen) {
                changed(&seen);
                current = seen;
            } else if seen != current {
                candidate = Some(seen);
            }
        }
    })
}

fn announce(identity: &Identity, telemetry: &Telemetry) {
    let leaf = &identity.pair.leaf;
    telemetry.set_identity_expiry(leaf.not_after, identity.ca_expiry());
    tracing::info!(
        etcd_user = leaf.common_name,
        subject = leaf.subject,
        issuer = leaf.issuer,
        expires = format_time(leaf.not_after),
        "identity loaded"
    );
    for (warning, fix) in identity.warnings() {
        tracing::warn!(fix, "{warning}");
    }
}
