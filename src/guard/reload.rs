//! Reads the policy file, and reads it again when it changes.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::sync::watch;

use crate::config::FIRST_POLICY;
use crate::pki::on_change;
use crate::policy::{BadPolicy, MAX_FILE, Policy};
use crate::telemetry::{Finding, PolicyInfo, Telemetry, policy_digest};

/// `policy check` lists them all.
const MAX_WARNINGS: usize = 10;

pub struct PolicyFile {
    path: PathBuf,
    bytes: Vec<u8>,
    digest: String,
    pub policy: Policy,
}

#[derive(Debug, thiserror::Error)]
pub enum PolicyFileError {
    #[error("the policy {0:?} cannot be read: {1}")]
    Unreadable(PathBuf, io::ErrorKind),
    #[error("the policy {0:?} is not valid: {1}")]
    Invalid(PathBuf, BadPolicy),
}

impl PolicyFile {
    pub fn open(path: &Path) -> Result<Self, PolicyFileError> {
        let contents = read(path);
        let policy = parse(path, &contents)?;
        let bytes = contents.unwrap_or_default();
        Ok(Self { policy, path: path.to_owned(), digest: policy_digest(&bytes), bytes })
    }

    /// A copy of a pod lacks the annotation that fills the file, and then has the policy that the pod started with.
    pub fn open_for_run(path: &Path) -> Result<Self, PolicyFileError> {
        match (Self::open(path), std::env::var(FIRST_POLICY)) {
            (Err(PolicyFileError::Invalid(_, BadPolicy::Empty)), Ok(text)) => {
                let digest = policy_digest(text.as_bytes());
                let policy = parse(path, &Ok(text.into_bytes()))?;
                Ok(Self { policy, digest, path: path.to_owned(), bytes: read(path).unwrap_or_default() })
            }
            (opened, _) => opened,
        }
    }

    /// A change that cannot be used leaves the last good policy in force.
    pub(super) fn keep_loaded(self, telemetry: &Arc<Telemetry>) -> io::Result<watch::Receiver<Arc<Policy>>> {
        let Self { path, bytes, digest: first_digest, policy } = self;
        let health = &telemetry.health;
        let telemetry = telemetry.clone();
        announce(&policy, first_digest, &telemetry);
        telemetry.policy_reloaded(None);
        let (sender, current) = watch::channel(Arc::new(policy));
        let watched = path.clone();
        let reload = move |contents: &Result<Vec<u8>, io::ErrorKind>| match parse(&path, contents) {
            Ok(policy) => {
                let policy = Arc::new(policy);
                sender.send_replace(policy.clone());
                announce(&policy, policy_digest(contents.as_deref().unwrap_or_default()), &telemetry);
                telemetry.policy_reloaded(Some(true));
            }
            Err(error) => {
                telemetry.policy_reloaded(Some(false));
                telemetry.finding(Finding::PolicyNotReloaded, &error.to_string());
            }
        };
        on_change(health, Ok(bytes), move || read(&watched), reload).map(|()| current)
    }
}

/// Does not block, so that a named pipe with no writer cannot hang the sidecar.
fn read(path: &Path) -> Result<Vec<u8>, io::ErrorKind> {
    let (opened, mut bytes) = (File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path), Vec::new());
    opened.and_then(|file| file.take(MAX_FILE as u64 + 1).read_to_end(&mut bytes)).map_err(|error| error.kind())?;
    Ok(bytes)
}

fn parse(path: &Path, contents: &Result<Vec<u8>, io::ErrorKind>) -> Result<Policy, PolicyFileError> {
    let bytes = contents.as_ref().map_err(|kind| PolicyFileError::Unreadable(path.to_owned(), *kind))?;
    Policy::parse(bytes).map_err(|problem| PolicyFileError::Invalid(path.to_owned(), problem))
}

fn announce(policy: &Policy, digest: String, telemetry: &Telemetry) {
    tracing::info!(mode = policy.mode.label(), rules = policy.rule_count, digest, "policy loaded");
    for warning in policy.warnings.iter().take(MAX_WARNINGS) {
        tracing::warn!("the policy allows less than it seems to: {warning}");
    }
    telemetry.set_policy(PolicyInfo { mode: policy.mode.label().to_owned(), digest });
}
