//! The `cni-install` command: keeps the plugin and its entry on a node.

use std::error::Error;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use tokio::time::timeout;

use super::conflist::{self, Edit};
use super::{InstallError, NAME, daemon_set, repair};
use crate::config::LogFormat;
use crate::net::StopSignals;
use crate::state;
use crate::telemetry::Log;

/// A pod that starts between the primary CNI's rewrite and the next look gets no rules.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
const API_TIMEOUT: Duration = Duration::from_secs(5);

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

    /// The runtime's records of pod networks, such as /var/lib/cni/results; pods that started without the plugin then get their rules
    #[arg(long, value_name = "DIR")]
    repair_from: Option<PathBuf>,

    /// Only say whether the plugin is in place
    #[arg(long, conflicts_with = "remove")]
    check: bool,

    /// Take the plugin out of the node's configuration; its binary stays
    #[arg(long)]
    remove: bool,

    /// Format of the log on standard error
    #[arg(long, value_enum, default_value_t = LogFormat::Text)]
    log_format: LogFormat,
}

pub fn install(settings: &InstallSettings) -> Result<(), Box<dyn Error>> {
    if settings.check {
        let is_in_place = settings.needed_edit()?.is_none() && settings.plugin().is_file();
        return if is_in_place { Ok(()) } else { Err(InstallError::NotInstalled.into()) };
    }
    if settings.remove {
        return Ok(settings.uninstall()?);
    }
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(settings.keep_installed())
}

impl InstallSettings {
    async fn keep_installed(&self) -> Result<(), Box<dyn Error>> {
        let mut stop_signals = StopSignals::catch()?;
        let (_log, mut last, mut has_copied) = (Log::start(self.log_format), None, false);
        if let Some(folder) = self.repair_from.clone() {
            std::thread::Builder::new().name("repair".into()).spawn(move || repair::keep_repairing(&folder))?;
        }
        loop {
            let state = match self.put_in_place(&mut has_copied) {
                // An earlier release's binary would pass for this one's.
                Err(error @ InstallError::BinDir(..)) if !has_copied => return Err(error.into()),
                repaired => Some(repaired.map_err(|error| error.to_string())),
            };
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
            Ok(true) => self.uninstall()?,
            Ok(false) => tracing::info!("leaving the plugin in place for the next installer"),
            Err(error) => {
                tracing::warn!(%error, fix = "if it is unwanted, run `cni-install --remove`", "leaving the plugin in place, since the API server did not say whether it is wanted")
            }
        }
        Ok(())
    }

    /// Changes nothing unless the configuration can be joined. The binary goes first, since an entry without it would
    /// stop every pod.
    fn put_in_place(&self, has_copied: &mut bool) -> Result<(), InstallError> {
        let edit = self.needed_edit()?;
        if !*has_copied || !self.plugin().is_file() {
            self.copy_plugin()?;
            *has_copied = true;
        }
        edit.map_or(Ok(()), Edit::apply)
    }

    /// The binary stays. A runtime tears each pod down with the plugins that set it up, and if one is missing, the pod
    /// stays Terminating.
    fn uninstall(&self) -> Result<(), InstallError> {
        // A configuration that used to be first may still have the entry.
        for path in conflist::naming_plugin(&self.conf_dir)? {
            Edit::plan(&path, false)?.map_or(Ok(()), Edit::apply)?;
        }
        Ok(())
    }

    fn needed_edit(&self) -> Result<Option<Edit>, InstallError> {
        let first = conflist::all(&self.conf_dir)?.into_iter().next();
        let first = first.ok_or_else(|| InstallError::NoConfig(self.conf_dir.clone()))?;
        conflist::check_joinable(&first, &self.bin_dir)?;
        Edit::plan(&first, true)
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
