//! The `doctor` command: what is checked, by whom, and in which order.

use std::error::Error;
use std::net::SocketAddr;
use std::process::ExitCode;

use tokio::runtime::Handle;

use super::address::Vantage;
use super::members::{Evidence, Examination};
use super::pod::{Capture, Pod};
use super::settings::DoctorSettings;
use super::sidecar::Sidecar;
use super::{counters, identity, proxy_variables};
use crate::admin;
use crate::config::{ClusterSettings, SharedSettings};
use crate::telemetry::{Diagnosis, Problem, Refusal};
use crate::tools::report::{Check, Report, Topic};

pub fn run(settings: DoctorSettings) -> Result<ExitCode, Box<dyn Error>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let checks = runtime.block_on(diagnose(&settings));
    // Does not wait for a look-up that hangs.
    runtime.shutdown_background();
    Ok(Report::new(checks).print(settings.output)?)
}

/// Serves `/checkup`: doctor's checks of the identity and the members, run inside the sidecar.
///
/// Call it on one of the runtime's blocking threads. Its handshakes then do not delay the apps' connections.
pub fn checkup(settings: &ClusterSettings, status: &dyn Fn() -> admin::Status) -> String {
    let before = status();
    let examination = match Handle::current().block_on(Evidence::gather(settings, Some(&before))) {
        Ok(evidence) => {
            // If the sidecar's own connections are captured, they show up as refused loops.
            let mut new_problems = status().counted_since(&before);
            new_problems.retain(|new| new.problem == Problem::Refused(Refusal::Loop));
            evidence.judge(&Vantage { captured: evidence.addresses(), new_problems, ..Vantage::default() })
        }
        Err(examination) => examination,
    };
    serde_json::to_string_pretty(&examination).unwrap_or_default()
}

/// Takes 9.5 s at most: 1.5 s to find the sidecar, 7.5 s for the members, 0.5 s to ask it again.
async fn diagnose(settings: &DoctorSettings) -> Vec<Check> {
    let found = Sidecar::find(settings).await.map(|sidecar| (settings.filled_from(&sidecar.status.settings), sidecar));
    let (shared, sidecar) = match &found {
        Ok((shared, sidecar)) => (shared, Ok(sidecar)),
        Err(absence) => (&settings.shared, Err(absence)),
    };
    let pod = Pod::observe(&shared.capture, settings.no_capture, sidecar);
    let (pod, examination) = match stand_in(shared, sidecar.ok()).await {
        _ if sidecar.is_ok_and(|sidecar| sidecar.status.is_captured) => {
            let check =
                Check::new(Topic::Members, "", "the sidecar cannot reach them while it is captured").not_checked();
            (pod.await, Examination { checks: vec![check], ..Examination::default() })
        }
        Some(sidecar) => tokio::join!(pod, ask(sidecar)),
        None => {
            let evidence = Evidence::gather(&shared.cluster, sidecar.ok().map(|sidecar| &sidecar.status));
            let (pod, evidence) = tokio::join!(pod, evidence);
            let examination = match evidence {
                Ok(evidence) => evidence.judge(&vantage(&pod, &evidence.addresses()).await),
                Err(examination) => examination,
            };
            (pod, examination)
        }
    };

    let mut checks = pod.checks(&examination.addresses);
    checks.extend(proxy_variables::checks(&examination.hosts, &pod));
    checks.extend(examination.checks);
    checks.extend(counters::checks(sidecar.ok().map(|sidecar| &sidecar.status.counted[..])));
    checks
}

/// Under another uid than the sidecar's, doctor's connections are captured and counted as the app's
/// own TLS, and in another container the files may be missing. So the sidecar stands in, if it can.
async fn stand_in<'a>(shared: &SharedSettings, sidecar: Option<&'a Sidecar>) -> Option<&'a Sidecar> {
    let sidecar = sidecar.filter(|sidecar| sidecar.status.settings.uses(&shared.cluster))?;
    (!sidecar.has_own_uid() || identity::load(&shared.cluster).await.is_err()).then_some(sidecar)
}

async fn ask(sidecar: &Sidecar) -> Examination {
    sidecar.checkup().await.unwrap_or_else(|problem| {
        let check = Check::new(Topic::Members, "", format!("the sidecar was asked to check them: {problem}"));
        Examination { checks: vec![check.failing(Diagnosis::AdminUnreachable.cause())], ..Examination::default() }
    })
}

/// What the rules did to doctor's own connections.
async fn vantage(pod: &Pod<'_>, addresses: &[SocketAddr]) -> Vantage {
    let captured = addresses.iter().copied().filter(|address| pod.captures(*address)).collect();
    match (&pod.capture, pod.sidecar) {
        (Capture::LeadsNowhere, _) => Vantage { captured, sidecar_is_down: true, ..Vantage::default() },
        (Capture::InEffect(_), Ok(sidecar)) => Vantage {
            captured,
            new_problems: sidecar.counted_since().await,
            under_other_uid: !sidecar.has_own_uid(),
            sidecar_ends_tls: sidecar.status.settings.app_ca_file.is_some(),
            sidecar_is_down: false,
        },
        _ => Vantage::default(),
    }
}
