//! Whether an app's connection would be served. etcd's health is no part of it: an outage there must
//! not make every pod unready.

use std::time::Duration;

use crate::capture::{Observed, app_path};
use crate::proxy::Proxy;
use crate::telemetry::{Cause, Diagnosis, Finding, Phrase};

const LOG_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
#[error("{cause}: {detail}; {fix}")]
pub struct NotReady {
    cause: Phrase,
    detail: String,
    fix: Phrase,
}

/// It tries twice, since on a busy node one canary may time out.
pub async fn check_at_start(proxy: &Proxy) -> Result<(), NotReady> {
    match check(proxy).await {
        Ok(()) => Ok(()),
        Err(_) => check(proxy).await,
    }
}

/// Checks only capture: the admin port is not served until the identity is loaded and the listeners are bound.
pub async fn check(proxy: &Proxy) -> Result<(), NotReady> {
    if proxy.settings.no_capture {
        return Ok(());
    }
    let (Cause { label, cause, fix }, detail) = match Observed::now(&proxy.settings.capture).await {
        Ok(rules) if rules.own_uid_is_captured => {
            (Diagnosis::SidecarCaptured.cause(), format!("it runs as uid {}", nix::unistd::geteuid()))
        }
        Ok(rules) if rules.flags_match => match app_path::check(&proxy.settings.capture).await {
            Ok(()) => return Ok(()),
            Err(blocked) => (Diagnosis::CaptureBlocked.cause(), blocked.to_string()),
        },
        Ok(_) => (Finding::CaptureFlagsDiffer.cause(), "some etcd traffic may leave in plaintext".to_owned()),
        Err(problem) => (Diagnosis::CaptureMissing.cause(), problem.to_string()),
    };
    if proxy.telemetry.may_log("not_ready", label, LOG_INTERVAL).is_some() {
        tracing::warn!(reason = label, detail, fix = fix.to_string(), "not ready: {cause}");
    }
    Err(NotReady { cause, detail, fix })
}
