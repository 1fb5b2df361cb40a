//! `--identity-from`: waits for another container to write the identity.

use std::time::Duration;

use super::Contents;
use crate::config::IdentitySource;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Returns once every identity can be loaded. A changed reason is logged, so that a wrong file name or mode shows.
pub async fn wait_for_identities(sources: &[IdentitySource], writer: &str) {
    let mut logged = None;
    while let Some(error) = sources.iter().find_map(|source| Contents::read(source).and_then(|read| read.parse()).err())
    {
        let problem = format!("{:?}: {}", error.path, error.cause);
        if logged.as_ref() != Some(&problem) {
            tracing::info!(writer, problem, "waiting for the identity");
            logged = Some(problem);
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
