//! Says what is wrong and how to mend it, with the sidecar's own code and words. It only reads.

mod apis;
mod cluster;
mod counters;
mod exposition;
mod identity;
mod pod;
mod proxy_variables;
mod report;
mod search;
mod settings;
mod sidecar;
mod visit;

use std::error::Error;
use std::io::Write;
use std::process::ExitCode;

use crate::config::SharedSettings;
use crate::telemetry::{ConnectReason, Diagnosis, TlsReason};
use cluster::Examination;
pub use cluster::examine;
use pod::{Capture, Pod};
use report::{Check, Report, Status};
pub use settings::DoctorSettings;
use settings::Output;
use sidecar::Sidecar;
pub use sidecar::Snapshot;

pub fn run(settings: DoctorSettings) -> Result<ExitCode, Box<dyn Error>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let report = Report::new(runtime.block_on(diagnose(&settings)));
    // Does not wait for a look-up that hangs.
    runtime.shutdown_background();
    let text = match settings.output {
        Output::Text => report.to_string(),
        Output::Json => serde_json::to_string_pretty(&report)?,
    };
    // The exit status holds, whether or not anyone reads this.
    _ = writeln!(std::io::stdout(), "{text}");
    Ok(if report.ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Takes 9.5 s at most: 1.5 s to find the sidecar, 7.5 s for the members, 0.5 s to ask it again.
async fn diagnose(settings: &DoctorSettings) -> Vec<Check> {
    let found = Sidecar::find(settings).await.and_then(|sidecar| Ok((settings.filled_from(&sidecar)?, sidecar)));
    let (shared, sidecar) = match &found {
        Ok((shared, sidecar)) => (shared, Ok(sidecar)),
        Err(absence) => (&settings.shared, Err(absence)),
    };
    let (pod, mut examination) = tokio::join!(
        Pod::survey(&shared.capture, settings.no_capture, sidecar),
        examine_from_here(shared, sidecar.ok())
    );
    see_through_capture(&mut examination.checks, shared, &pod).await;

    let mut checks = pod.checks(&examination.addresses);
    checks.extend(proxy_variables::checks(&examination.hosts, &pod));
    checks.extend(examination.checks);
    checks.extend(counters::checks(sidecar.ok().map(|sidecar| &sidecar.snapshot.counters)));
    checks
}

/// Under another uid than the sidecar's, doctor's connections are captured and counted as the app's
/// own TLS, and in another container the files may be missing. So the sidecar stands in, if it can.
async fn examine_from_here(shared: &SharedSettings, sidecar: Option<&Sidecar>) -> Examination {
    let examine_here = || examine(&shared.cluster, sidecar.map(|sidecar| &sidecar.snapshot));
    let Some(stand_in) = sidecar.filter(|sidecar| sidecar.snapshot.settings.uses(&shared.cluster)) else {
        return examine_here().await;
    };
    if stand_in.has_own_uid() && identity::load(&shared.cluster.files).await.is_ok() {
        return examine_here().await;
    }
    stand_in.checkup().await.unwrap_or_else(|problem| {
        let check = Check::new("members", "", format!("the sidecar was asked to check them: {problem}"));
        Examination { checks: vec![check.failing(Diagnosis::AdminUnreachable.cause())], ..Examination::default() }
    })
}

/// A captured connection reaches the sidecar and not the member, so what it seems to show may be false.
async fn see_through_capture(checks: &mut Vec<Check>, shared: &SharedSettings, pod: &Pod<'_>) {
    let captured = |check: &Check| {
        check.address.is_some_and(|address| crate::capture::why_not_captured(&shared.capture, address).is_none())
    };
    if matches!(pod.capture, Capture::LeadsNowhere) {
        for check in checks.iter_mut().filter(|check| captured(check) && check.is(ConnectReason::Refused.cause())) {
            *check = Check::new("tcp", &check.subject, "the rules refuse it while no sidecar runs").not_checked();
        }
    }
    let (Ok(sidecar), Capture::InEffect) = (pod.sidecar, &pod.capture) else { return };
    let was_reset = |check: &Check| captured(check) && check.is(TlsReason::ServerNotTls.cause());
    let now = if checks.iter().any(was_reset) { sidecar.counters().await.ok() } else { None };
    let own_uid_is_captured = !sidecar.has_own_uid() && !sidecar.snapshot.settings.uses(&shared.cluster);
    if own_uid_is_captured && checks.iter().any(captured) {
        let detail =
            "with settings of its own under this uid, doctor's connections are captured and count as app_uses_own_tls";
        checks.push(Check::new("capture", "doctor", detail).not_checked());
    }
    let mut unproved = Vec::new();
    for check in checks.iter_mut() {
        let counted = now.as_ref().zip(check.address).filter(|_| was_reset(check));
        if let Some(cause) =
            counted.and_then(|(now, address)| now.new_connect_error(&sidecar.snapshot.counters, address))
        {
            let detail = "doctor's connection was captured, and the sidecar could not pass it on";
            *check = Check { check: "tcp".into(), detail: detail.into(), ..check.clone() }.because(check.status, cause);
            unproved.push(check.address);
        } else if own_uid_is_captured && captured(check) && check.is(TlsReason::HandshakeTimeout.cause()) {
            check.detail += "; doctor's connection was captured, so the address may not answer at all";
            unproved.push(check.address);
        }
    }
    checks.retain(|check| !(check.check == "tcp" && check.status == Status::Ok && unproved.contains(&check.address)));
}
