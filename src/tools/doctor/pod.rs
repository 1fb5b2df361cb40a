//! Where doctor runs: whether there is a sidecar, capture and kernel TLS.

use std::net::SocketAddr;

use super::sidecar::{AdminError, Sidecar};
use crate::capture::app_path::{self, Blocked};
use crate::capture::{NotInEffect, Observed, Policy, Verdict, canary};
use crate::config::CaptureSettings;
use crate::telemetry::{Diagnosis, Finding, Setting};
use crate::tls::NoKernelTls;
use crate::tools::report::{Check, Status, Topic};

pub struct Pod<'a> {
    pub settings: &'a CaptureSettings,
    pub sidecar: Result<&'a Sidecar, &'a AdminError>,
    pub capture: Capture,
    pub policy: Policy,
    app_path: Result<(), Blocked>,
    in_kubernetes: bool,
    kernel_tls: Result<(), NoKernelTls>,
}

pub enum Capture {
    InEffect(Observed),
    /// Turned off with `--no-capture`.
    Off,
    /// The rules are there and the sidecar is not.
    LeadsNowhere,
    Missing(NotInEffect),
}

impl<'a> Pod<'a> {
    pub async fn observe(
        settings: &'a CaptureSettings,
        no_capture: bool,
        sidecar: Result<&'a Sidecar, &'a AdminError>,
    ) -> Self {
        let capture = match no_capture || sidecar.is_ok_and(|sidecar| sidecar.status.settings.no_capture) {
            true => Capture::Off,
            false => match Observed::now(settings).await {
                Ok(rules) => Capture::InEffect(rules),
                Err(_) if canary::leads_nowhere(settings.canary_port()).await => Capture::LeadsNowhere,
                Err(problem) => Capture::Missing(problem),
            },
        };
        let app_path = match &capture {
            Capture::InEffect(rules) if rules.flags_match => app_path::check(settings).await,
            // This would be why no sidecar has started.
            Capture::LeadsNowhere => app_path::check_syn_cookies(),
            _ => Ok(()),
        };
        let probed = tokio::task::spawn_blocking(crate::tls::probe_kernel_tls_for_auto).await;
        let kernel_tls = probed.unwrap_or_else(|error| Err(NoKernelTls::Unfit(error.into())));
        let in_kubernetes = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
        Self { settings, sidecar, capture, policy: Policy::new(settings), app_path, in_kubernetes, kernel_tls }
    }

    /// Whether an app here can be expected to rely on a sidecar.
    pub fn is_pod(&self) -> bool {
        self.in_kubernetes
            || self.sidecar.is_ok()
            || matches!(self.capture, Capture::InEffect(_) | Capture::LeadsNowhere)
    }

    /// Whether the rules, if there are any, cover an address.
    pub fn captures(&self, address: SocketAddr) -> bool {
        match &self.capture {
            Capture::InEffect(rules) => rules.verdict(address) == Verdict::Etcd,
            _ => self.policy.verdict(address, &[]) == Verdict::Etcd,
        }
    }

    /// `members` are the addresses at which etcd was looked for.
    pub fn checks(&self, members: &[SocketAddr]) -> Vec<Check> {
        let mut checks = vec![self.sidecar_check(), self.capture_check()];
        if let Capture::InEffect(rules) = &self.capture
            && rules.flags_match
        {
            checks.extend(self.gaps_in_capture(rules, members));
        }
        if let Some(file) = self.sidecar.ok().and_then(|sidecar| sidecar.status.settings.app_ca_file.as_ref()) {
            checks.push(Check::new(Topic::AppTls, "", format!("is ended here; apps must trust {}", file.display())));
        }
        checks.push(self.kernel_tls_check());
        checks
    }

    fn sidecar_check(&self) -> Check {
        let error = match self.sidecar {
            Ok(Sidecar { admin, status }) => {
                let (version, uid) = (&status.settings.version, status.settings.uid);
                return Check::new(Topic::Sidecar, "", format!("version {version}, uid {uid}, admin port {admin}"));
            }
            Err(error) => error,
        };
        let check = Check::new(Topic::Sidecar, "", error);
        match (&self.capture, error) {
            (Capture::InEffect(_), _) => check.warning(Diagnosis::AdminUnreachable.cause()),
            (Capture::LeadsNowhere, _) => check.failing(Diagnosis::SidecarDown.cause()),
            // The sidecar may be running, but hung.
            (_, AdminError::Unusable(..)) => check.failing(Diagnosis::AdminUnreachable.cause()),
            (Capture::Missing(_), _) if self.in_kubernetes => check.failing(Diagnosis::SidecarDown.cause()),
            _ => Check::new(Topic::Sidecar, "", format!("none runs here: {error}")).not_checked(),
        }
    }

    fn capture_check(&self) -> Check {
        let check = |detail: &str| Check::new(Topic::Capture, "", detail);
        let is_captured = self.sidecar.is_ok_and(|sidecar| sidecar.status.is_captured);
        if let Err(blocked) = &self.app_path
            && !is_captured
        {
            return check(&blocked.to_string()).failing(Diagnosis::CaptureBlocked.cause());
        }
        match &self.capture {
            Capture::InEffect(_) if is_captured => {
                check("the sidecar's own connections are captured").failing(Diagnosis::SidecarCaptured.cause())
            }
            Capture::InEffect(rules) if !rules.flags_match => {
                check("the canary reaches the sidecar, but what is captured is unknown")
                    .failing(Finding::CaptureFlagsDiffer.cause())
            }
            Capture::InEffect(_) => {
                let ports: Vec<_> = self.settings.etcd_ports.iter().map(u16::to_string).collect();
                check(&format!("the canary reaches the sidecar; etcd's ports: {}", ports.join(", ")))
            }
            Capture::Off => check(&format!("off, by {}", Setting::NoCapture)),
            Capture::LeadsNowhere => check("the rules are in place, so the app's etcd connections are refused")
                .failing(Diagnosis::SidecarDown.cause()),
            Capture::Missing(problem) if self.is_pod() => {
                check(&problem.to_string()).failing(Diagnosis::CaptureMissing.cause())
            }
            Capture::Missing(problem) if matches!(self.sidecar, Err(AdminError::Unusable(..))) => {
                check(&problem.to_string()).not_checked()
            }
            Capture::Missing(_) => check("no rules here, which is no fault outside a pod").not_checked(),
        }
    }

    fn gaps_in_capture(&self, rules: &Observed, members: &[SocketAddr]) -> Vec<Check> {
        let gap = |address: &SocketAddr| match rules.verdict(*address) {
            Verdict::Exempt(why) => Some((*address, why)),
            Verdict::Etcd | Verdict::HttpProxy => None,
        };
        let gaps: Vec<_> = members.iter().filter_map(gap).collect();
        let listens = self.sidecar.is_ok_and(|sidecar| !sidecar.status.settings.listen.is_empty());
        // If the app can reach one member, it is given aliases for the others, so this only warns.
        let status = if gaps.len() == members.len() && !listens { Status::Fail } else { Status::Warn };
        let check = |(address, why): (SocketAddr, _)| Check::new(Topic::Capture, &address.to_string(), why);
        gaps.into_iter().map(|gap| check(gap).because(status, Diagnosis::NotCaptured.cause())).collect()
    }

    /// Never fails: without kernel TLS the sidecar is only slower.
    fn kernel_tls_check(&self) -> Check {
        let in_use = self.sidecar.ok().map(|sidecar| sidecar.status.ktls_enabled);
        let detail = match (in_use, &self.kernel_tls) {
            (Some(true), _) => match self.sidecar.ok().and_then(|sidecar| sidecar.status.splice_trial.as_ref()) {
                Some(Ok(costs)) => format!("available, and {costs}"),
                Some(Err(problem)) => format!("available, and not in use, since it could not be timed: {problem}"),
                None => "available and enabled".to_owned(),
            },
            (Some(false), Ok(())) => {
                format!("available, but not in use: {}, or loaded after the sidecar started", Setting::KtlsOff)
            }
            (None, Ok(())) => "available".to_owned(),
            (_, Err(problem)) => format!("not available, so TLS runs in user space: {problem}"),
        };
        Check::new(Topic::Ktls, "", detail)
    }
}
