//! The `doctor` command: what is checked, by whom, and in which order.

use std::error::Error;
use std::net::SocketAddr;
use std::process::ExitCode;

use tokio::runtime::Handle;

use super::address::CaptureEffects;
use super::members::{Checkup, ProbeResults};
use super::pod::{Capture, Pod};
use super::settings::DoctorSettings;
use super::sidecar::Sidecar;
use super::{counters, identity, proxy_variables};
use crate::admin;
use crate::config::{ClusterSettings, SharedSettings};
use crate::telemetry::{Diagnosis, Place, Problem, Refusal};
use crate::tools::report::{Check, Form, Report, Status, Topic};

pub fn run(settings: DoctorSettings) -> Result<ExitCode, Box<dyn Error>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let checks = runtime.block_on(diagnose(&settings));
    // Does not wait for a look-up that hangs.
    runtime.shutdown_background();
    let form = if settings.verbose { Form::EveryCheck } else { Form::Problems };
    Ok(Report::new(checks).print(settings.output, form)?)
}

/// Serves `/checkup`: doctor's checks of the identity and the members, run inside the sidecar.
///
/// Call it on one of the runtime's blocking threads. Its handshakes then do not delay the apps' connections.
pub fn checkup(settings: &ClusterSettings, status: &dyn Fn() -> admin::Status) -> String {
    let before = status();
    let checkup = match Handle::current().block_on(ProbeResults::gather(settings, Some(&before))) {
        Ok(results) => {
            // If the sidecar's own connections are captured, they show up as refused loops.
            let mut new_problems = status().counted_since(&before);
            new_problems.retain(|new| new.problem == Problem::Refused(Refusal::Loop));
            results.judge(&CaptureEffects { captured: results.addresses(), new_problems, ..CaptureEffects::default() })
        }
        Err(checkup) => checkup,
    };
    serde_json::to_string_pretty(&checkup).unwrap_or_default()
}

/// Takes 9.5 s at most: 1.5 s to find the sidecar, 7.5 s for the members, 0.5 s to ask it again.
async fn diagnose(settings: &DoctorSettings) -> Vec<Check> {
    let found = Sidecar::find(settings).await.map(|sidecar| (settings.filled_from(&sidecar.status.settings), sidecar));
    let (shared, sidecar) = match &found {
        Ok((shared, sidecar)) => (shared, Ok(sidecar)),
        Err(error) => (&settings.shared, Err(error)),
    };
    let pod = Pod::observe(&shared.capture, settings.no_capture, sidecar);
    let (pod, checkup) = match delegate_to(shared, sidecar.ok()).await {
        _ if sidecar.is_ok_and(|sidecar| sidecar.status.is_captured) => {
            let check =
                Check::new(Topic::Members, "", "the sidecar cannot reach them while it is captured").not_checked();
            (pod.await, Checkup { checks: vec![check], ..Checkup::default() })
        }
        Some(sidecar) => tokio::join!(pod, ask(sidecar)),
        None => {
            let results = ProbeResults::gather(&shared.cluster, sidecar.ok().map(|sidecar| &sidecar.status));
            let (pod, results) = tokio::join!(pod, results);
            let checkup = match results {
                Ok(results) => results.judge(&capture_effects(&pod, &results.addresses()).await),
                Err(checkup) => checkup,
            };
            (pod, checkup)
        }
    };

    let mut checks = pod.checks(&checkup.addresses);
    checks.extend(proxy_variables::checks(&checkup.hosts, &pod));
    checks.extend(checkup.checks);
    let status = sidecar.ok().map(|sidecar| &sidecar.status);
    if let Some(policy) = status.and_then(|status| status.policy.as_ref()) {
        checks.push(Check::new(Topic::Policy, "", policy));
    }
    let counted = status.map(|status| &status.counted[..]);
    // That a member is gone says all that its own checks would.
    for gone in counters::gone_members(counted.unwrap_or_default()) {
        checks.retain(|check| check.subject != gone || check.status != Status::Warn);
    }
    checks.extend(counters::checks(counted));
    checks.extend(status.map(super::connections::checks).unwrap_or_default());
    let is_unseen = status.map_or(settings.require_calls, |status| !status.has_served);
    if is_unseen && checks.iter().all(|check| check.status != Status::Fail) {
        checks.push(Check::nothing_seen(Topic::Sidecar, "", settings.require_calls, Place::here()));
    }
    checks
}

/// The sidecar, if it should check the members in doctor's place. That is when doctor has another uid, so that its
/// connections would be captured, or cannot read the identity's files. Both must have the same cluster settings.
async fn delegate_to<'a>(shared: &SharedSettings, sidecar: Option<&'a Sidecar>) -> Option<&'a Sidecar> {
    let sidecar = sidecar.filter(|sidecar| sidecar.status.settings.uses(&shared.cluster))?;
    (!sidecar.has_own_uid() || identity::load(&shared.cluster).await.is_err()).then_some(sidecar)
}

async fn ask(sidecar: &Sidecar) -> Checkup {
    sidecar.checkup().await.unwrap_or_else(|problem| {
        let check = Check::new(Topic::Members, "", format!("the sidecar was asked to check them: {problem}"));
        Checkup { checks: vec![check.failing(Diagnosis::AdminUnreachable.cause())], ..Checkup::default() }
    })
}

/// What the rules did to doctor's own connections.
async fn capture_effects(pod: &Pod<'_>, addresses: &[SocketAddr]) -> CaptureEffects {
    let captured = addresses.iter().copied().filter(|address| pod.captures(*address)).collect();
    match (&pod.capture, pod.sidecar) {
        (Capture::LeadsNowhere, _) => CaptureEffects { captured, sidecar_is_down: true, ..CaptureEffects::default() },
        (Capture::InEffect(_), Ok(sidecar)) => CaptureEffects {
            captured,
            new_problems: sidecar.counted_since().await,
            under_other_uid: !sidecar.has_own_uid(),
            sidecar_ends_tls: sidecar.status.settings.app_ca_file.is_some(),
            sidecar_is_down: false,
        },
        _ => CaptureEffects::default(),
    }
}
