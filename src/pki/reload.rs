//! Reloads the identity by polling its files' contents. A file watcher would miss the second symlink swap of a Secret
//! volume.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::{Contents, Identities, Identity, format_time};
use crate::config::IdentitySource;
use crate::telemetry::{Health, Telemetry};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Publishes each identity to `sender` whenever its files change and still parse. `sources` has the contents that the
/// channel's current identities were parsed from.
pub fn keep_loaded(
    sender: watch::Sender<Identities>,
    sources: impl Iterator<Item = (IdentitySource, Contents)>,
    telemetry: &Arc<Telemetry>,
) -> io::Result<()> {
    sources.enumerate().try_for_each(|(position, (source, contents))| {
        let (health, sender, telemetry) = (&telemetry.health, sender.clone(), telemetry.clone());
        let name = source.name.clone();
        announce(&sender.borrow()[position], &telemetry);
        let reload = move |contents: &Result<Contents, _>| {
            let loaded = contents.clone().and_then(|contents| contents.parse());
            let ok = loaded.is_ok();
            match loaded {
                Ok(identity) => {
                    announce(&identity, &telemetry);
                    sender.send_modify(|identities| identities[position] = identity.into());
                }
                Err(error) => tracing::error!(
                    error = error.to_string(),
                    "the changed identity cannot be used; keeping the last good one"
                ),
            }
            telemetry.identity_reloaded(&name, ok);
        };
        on_change(health, Ok(contents), move || Contents::read(&source), reload)
    })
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
    let (leaf, expiry) = (identity.leaf(), identity.pair.as_ref().map(|pair| pair.chain.expiry()));
    telemetry.identity_loaded(&identity.name, expiry.as_ref(), identity.ca_expiry().as_ref());
    tracing::info!(
        identity = Some(&*identity.name).filter(|name| !name.is_empty()),
        etcd_user = leaf.and_then(|leaf| leaf.common_name.as_ref()),
        subject = leaf.map(|leaf| &leaf.subject),
        issuer = leaf.map(|leaf| &leaf.issuer),
        expires = expiry.map(|expiry| format_time(expiry.not_after)),
        "identity loaded"
    );
    for (warning, fix) in identity.warnings() {
        tracing::warn!(fix, "{warning}");
    }
    identity.findings.iter().for_each(|(finding, detail)| telemetry.finding(*finding, detail));
}
