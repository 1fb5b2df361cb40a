//! The `cni-install` command: keeps the plugin and its entry on a node.

use std::error::Error;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

use tokio::time::{sleep, timeout};

use super::conflist::{self, Edit};
use super::{InstallError, NAME, daemon_set};
use crate::config::LogFormat;
use crate::net::StopSignals;
use crate::state;
use crate::telemetry::Log;

/// A pod that starts between the primary CNI's rewrite and the next look gets no rules.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
const API_TIMEOUT: Duration = Duration::from_secs(5);
/// How long the binary outlives its entry, so that the runtime can reload its configuration and running calls can
/// finish.
const REMOVAL_DELAY: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, clap::Args)]
pub struct InstallSettings {
    /// The node's folder of CNI plugins
    #[arg(long, value_name = "DIR", default_value = "/opt/cni/bin")]
    bin_dir: PathBuf,

    /// The node's folder of network configurations
    #[arg(long, value_name = "DIR", default_value = "/etc/cni/net.d")]
    conf_dir: PathBuf,

    /// The DaemonSet that runs this command; once that is deleted, the plugin is taken out at SIGTERM
    #[arg(long, value_name = "NAME")]
    daemon_set: Option<String>,

    /// Only say whether the plugin is in place
    #[arg(long, conflicts_with = "remove")]
    check: bool,

    /// Take the plugin out
    #[arg(long)]
    remove: bool,

    /// Format of the log on standard error
    #[arg(long, value_enum, default_value_t = LogFormat::Text)]
    log_format: LogFormat,
}

pub fn install(settings: &InstallSettings) -> Result<(), Box<dyn Error>> {
    if settings.check {
        let is_in_place = settings.plugin().is_file() && settings.needed_edit()?.is_none();
        return if is_in_place { Ok(()) } else { Err(InstallError::NotInstalled.into()) };
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime
        .block_on(async { if settings.remove { settings.uninstall().await } else { settings.keep_installed().await } })
}

impl InstallSettings {
    async fn keep_installed(&self) -> Result<(), Box<dyn Error>> {
        let mut stop_signals = StopSignals::catch()?;
        self.copy_plugin()?;
        let (_log, mut last) = (Log::start(self.log_format), None);
        loop {
            let state = Some(self.repair().map_err(|error| error.to_string()));
            match &state {
                _ if state == last => {}
                Some(Err(problem)) => tracing::warn!(problem, "the plugin is not in effect"),
                _ => tracing::info!("the plugin is in effect"),
            }
            last = state;
            if timeout(POLL_INTERVAL, stop_signals.next()).await.is_ok() {
                break;
            }
        }
        let Some(name) = &self.daemon_set else { return Ok(()) };
        match timeout(API_TIMEOUT, daemon_set::is_deleted(name)).await.unwrap_or_else(|late| Err(late.into())) {
            Ok(true) => return self.uninstall().await,
            Ok(false) => tracing::info!("leaving the plugin in place for the next installer"),
            Err(error) => {
                tracing::warn!(%error, fix = "if it is unwanted, run `cni-install --remove`", "leaving the plugin in place, since the API server did not answer")
            }
        }
        Ok(())
    }

    /// The binary first, since an entry without it would stop every pod.
    fn repair(&self) -> Result<(), InstallError> {
        if !self.plugin().is_file() {
            self.copy_plugin()?;
        }
        self.needed_edit()?.map_or(Ok(()), Edit::apply)
    }

    async fn uninstall(&self) -> Result<(), Box<dyn Error>> {
        // A configuration that used to be first may still have the entry.
        for path in conflist::naming_plugin(&self.conf_dir)? {
            Edit::plan(&path, false)?.map_or(Ok(()), Edit::apply)?;
        }
        sleep(REMOVAL_DELAY).await;
        if let Some(path) = conflist::naming_plugin(&self.conf_dir)?.first() {
            return Err(InstallError::Reappeared(path.clone()).into());
        }
        match fs::remove_file(self.plugin()) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(InstallError::File(self.plugin(), error).into())
            }
            _ => Ok(()),
        }
    }

    fn needed_edit(&self) -> Result<Option<Edit>, InstallError> {
        let first = conflist::all(&self.conf_dir)?.into_iter().next();
        Edit::plan(&first.ok_or_else(|| InstallError::NoConfig(self.conf_dir.clone()))?, true)
    }

    /// Replaces the binary atomically, so that a pod that starts meanwhile runs either the old one or the new one.
    fn copy_plugin(&self) -> Result<(), InstallError> {
        let copied = fs::read("/proc/self/exe").and_then(|binary| state::replace(&self.plugin(), &binary, 0o755));
        copied.map_err(|error| InstallError::BinDir(self.bin_dir.clone(), error))
    }

    fn plugin(&self) -> PathBuf {
        self.bin_dir.join(NAME)
    }
}
