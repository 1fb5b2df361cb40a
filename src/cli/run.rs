//! Wires the sidecar's parts together, and runs them until a signal.

use std::error::Error;
use std::process::ExitCode;
use std::sync::Arc;

use tokio::runtime::Builder;
use tokio::sync::watch;
use tokio::time;

use super::supervisor::{Role, supervise};
use crate::client::Connector;
use crate::config::{Ktls, RunSettings, UncapturedProxy};
use crate::guard::{Guard, PolicyFile};
use crate::membership::{Membership, export_member_info};
use crate::net::{Dns, Listener, StopSignals};
use crate::pki::{AppBundle, Contents, Identities, LocalCa};
use crate::proxy::{Listeners, Proxy};
use crate::relay::splice_trial;
use crate::routing::Aliases;
use crate::telemetry::{Finding, Health, Log, LogFile, Setting, Telemetry};
use crate::tls::{self, AppServer, Handover};
use crate::tools::doctor;
use crate::{admin, pki};

/// A hung resolver must leave threads for scrapes, probes and the state file.
const MAX_BLOCKING_THREADS: usize = Dns::MAX_THREADS + 32;
/// The main thread's, since deeply nested JSON may be converted on any.
const STACK_SIZE: usize = 8 * 1024 * 1024;

pub fn run(mut settings: RunSettings) -> Result<ExitCode, Box<dyn Error>> {
    let uncaptured = if settings.no_capture { Vec::new() } else { settings.capture.add_recorded_app_proxies() };
    let listeners = Listeners::bind(&settings)?;
    let crash = match settings.restart_on_crash.then(supervise).transpose()? {
        Some(Role::Parent(status)) => return Ok(status),
        Some(Role::Sidecar { crash }) => crash,
        None => None,
    };
    let mut builder = match settings.threads {
        1 => Builder::new_current_thread(),
        _ => Builder::new_multi_thread(),
    };
    builder.worker_threads(settings.threads.into()).max_blocking_threads(MAX_BLOCKING_THREADS);
    let runtime = builder.thread_stack_size(STACK_SIZE).enable_all().build()?;
    let served = runtime.block_on(serve(Arc::new(settings), listeners, &uncaptured, crash));
    // Does not wait for a look-up that hangs.
    runtime.shutdown_background();
    served.map(|()| ExitCode::SUCCESS)
}

async fn serve(
    settings: Arc<RunSettings>,
    listeners: Listeners,
    uncaptured: &[UncapturedProxy],
    crash: Option<String>,
) -> Result<(), Box<dyn Error>> {
    let mut stop_signals = StopSignals::catch()?;

    let (sources, mut log) = (settings.cluster.identities(), None);
    if let Some(writer) = &settings.identity_from {
        log = Some(Log::start(settings.log_format));
        tokio::select! {
            () = pki::wait_for_identities(&sources, writer) => {}
            () = stop_signals.next() => return Ok(()),
        }
    }

    // All that can fail comes before the first log line, so that a failure is the only line.
    let contents = sources.iter().map(Contents::read).collect::<Result<Vec<_>, _>>()?;
    let identity = contents.iter().map(|contents| contents.parse().map(Arc::new)).collect::<Result<Identities, _>>()?;
    let without_ktls = match settings.ktls {
        Ktls::Off => Some("--ktls off".to_owned()),
        Ktls::Auto => tls::probe_kernel_tls_for_auto().err().map(|problem| problem.to_string()),
        Ktls::On => tls::probe_kernel_tls().err().map(|problem| problem.to_string()),
    };
    if let (Ktls::On, Some(problem)) = (settings.ktls, &without_ktls) {
        return Err(format!(
            "{}, but {problem}: run `modprobe tls` on the node (Linux 5.16 or later), or use {}",
            Setting::KtlsOn,
            Setting::KtlsAuto
        )
        .into());
    }
    let policy = settings.policy.as_deref().map(PolicyFile::open_for_run).transpose()?;
    let access_log = settings.access_log.as_deref().map(LogFile::open).transpose()?;
    let admin_listener = Listener::bind(settings.admin, Setting::Admin.name())?;
    let _log = log.unwrap_or_else(|| Log::start(settings.log_format));

    let ktls = without_ktls.is_none();
    let handover = match settings.ktls {
        Ktls::On => Handover::AtOnce,
        Ktls::Auto if ktls => Handover::AfterBulk,
        Ktls::Auto | Ktls::Off => Handover::Never,
    };
    let telemetry = Telemetry::new(ktls, &settings.latency_buckets);
    if handover == Handover::AfterBulk {
        telemetry.health.spawn("splice trial", report_splice_trial(telemetry.clone()));
    }
    let (identities, identity) = watch::channel(identity);
    let app_ca = open_app_ca(&settings, &identity, &telemetry.health)?;
    let connector = Connector::new(settings.cluster.clone(), identity, settings.connect_timeout, handover);
    let (membership, driver) = Membership::new(connector, settings.listen.clone());
    telemetry.health.spawn("membership", driver);
    telemetry.health.spawn("member_info", export_member_info(membership.clone(), telemetry.clone()));
    let (aliases, alias_listeners) = Aliases::restore(membership.clone(), settings.state_dir.as_deref()).await?;
    telemetry.health.spawn("state file", aliases.clone().keep_current());
    telemetry.health.spawn("alias search", aliases.clone().find_clusters());
    pki::keep_loaded(identities, sources.into_iter().zip(contents), &telemetry)?;
    access_log.map(|file| telemetry.start_access_log(file)).transpose()?;
    let guard = settings.judges_calls().then(|| Guard::start(policy, &telemetry)).transpose()?;
    let app_server = app_ca.map(|ca| AppServer::new(ca, ktls));
    let proxy = Proxy::new(settings.clone(), telemetry, membership, aliases, app_server, guard);
    listeners.start(&proxy, alias_listeners)?;
    // After a crash the app is running, and needs whatever still works.
    if settings.exit_unless_ready && crash.is_none() {
        admin::check_at_start(&proxy).await?;
    }
    crash.iter().for_each(|crash| proxy.telemetry.finding(Finding::SidecarCrashed, crash));
    settings.state_dir.iter().for_each(|state_dir| admin::tap::start(state_dir, &proxy.telemetry));
    proxy.telemetry.health.spawn("admin", admin::serve(admin_listener, proxy.clone(), doctor::checkup));
    uncaptured.iter().for_each(|proxy| tracing::warn!("{proxy}"));
    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        uid = nix::unistd::geteuid().as_raw(),
        capture_port = (!settings.no_capture).then_some(settings.capture.capture_port),
        admin = %settings.admin,
        ktls,
        without_ktls,
        "listening"
    );

    stop_signals.next().await;
    // The listeners stay open: the app may need etcd while it shuts down.
    tracing::info!(connections = proxy.capacity.in_use(), "draining");
    tokio::select! {
        _ = time::timeout(settings.drain_timeout, proxy.capacity.idle()) => {}
        () = stop_signals.next() => {}
    }
    let connections = proxy.capacity.in_use();
    if settings.access_log.is_some() {
        proxy.stop().await;
        proxy.telemetry.flush_access_log();
    }
    tracing::info!(connections, "stopped");
    Ok(())
}

async fn report_splice_trial(telemetry: Arc<Telemetry>) {
    match splice_trial::run_when_wanted().await {
        Ok(costs) => {
            telemetry.bulk_path_timed("copy", costs.copy, !costs.chooses_splice);
            telemetry.bulk_path_timed("splice", costs.splice, costs.chooses_splice);
            tracing::info!("kernel TLS is {costs}");
        }
        Err(problem) => tracing::info!("kernel TLS is not in use, since it could not be timed: {problem}"),
    }
}

/// With `--app-tls terminate`. What apps must trust is in place before the sidecar is ready.
fn open_app_ca(
    settings: &RunSettings,
    identity: &watch::Receiver<Identities>,
    health: &Health,
) -> Result<Option<LocalCa>, Box<dyn Error>> {
    let (Some(path), Some(state_dir)) = (settings.app_ca_path(), &settings.state_dir) else { return Ok(None) };
    let ca = LocalCa::open(state_dir)?;
    AppBundle { path: path.clone(), original: None, mode: 0o644 }.keep(&ca.certificate_pem, identity, health)?;
    pki::keep_container_bundles(settings, &path, &ca.certificate_pem, identity, health)?;
    Ok(Some(ca))
}
