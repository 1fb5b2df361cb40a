//! The `cni-install` command: keeps the plugin and its entry on a node.

use std::error::Error;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;

use super::conflist::{self, Edit};
use super::{InstallError, NAME, api, node_label, repair};
use crate::config::LogFormat;
use crate::net::StopSignals;
use crate::state;
use crate::telemetry::Log;

/// A pod that starts between the primary CNI's rewrite and the next look gets no rules.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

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

    /// The same records; an uninstall leaves the plugin in place if they show a pod that relies on it
    #[arg(long, value_name = "DIR")]
    keep_for_pods_in: Option<PathBuf>,

    /// This node, which has the label etcd-sidecar/cni=true while the plugin is in place
    #[arg(long, value_name = "NAME")]
    label_node: Option<String>,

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
        let _log = Log::start(self.log_format);
        if let Some(folder) = self.repair_from.clone() {
            std::thread::Builder::new().name("repair".into()).spawn(move || repair::keep_repairing(&folder))?;
        }
        let has_plugin = watch::Sender::new(false);
        let labelling = async {
            match &self.label_node {
                Some(node) => node_label::keep_current(node, has_plugin.subscribe()).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            error = self.keep_in_place(&has_plugin) => return Err(error.into()),
            () = labelling => {}
            () = stop_signals.next() => {}
        }
        let Some(name) = &self.daemon_set else { return Ok(()) };
        match api::is_daemon_set_deleted(name).await {
            Ok(true) => self.leave_node().await?,
            Ok(false) => tracing::info!("leaving the plugin in place for the next installer"),
            Err(error) => {
                tracing::warn!(%error, fix = "if it is unwanted, run `cni-install --remove`", "leaving the plugin in place, since the API server did not say whether it is wanted")
            }
        }
        Ok(())
    }

    /// Returns only if the binary cannot be copied at all.
    async fn keep_in_place(&self, has_plugin: &watch::Sender<bool>) -> InstallError {
        let mut last = None;
        let mut has_copied = false;
        loop {
            let state = match self.put_in_place(&mut has_copied) {
                // An earlier release's binary would pass for this one's.
                Err(error @ InstallError::BinDir(..)) if !has_copied => return error,
                repaired => repaired.map_err(|error| error.to_string()),
            };
            if last.as_ref() != Some(&state) {
                match &state {
                    Ok(()) => tracing::info!("the plugin is in effect"),
                    Err(problem) => tracing::warn!(problem, "the plugin is not in effect"),
                }
                // After an upgrade to a wrong --bin-dir, the runtime still runs the last installer's plugin.
                has_plugin.send_replace(state.is_ok() || self.is_listed());
            }
            last = Some(state);
            sleep(POLL_INTERVAL).await;
        }
    }

    /// A pod gets its rules anew whenever its sandbox restarts, so the plugin stays if any pod relies on it.
    async fn leave_node(&self) -> Result<(), InstallError> {
        let pods = self.keep_for_pods_in.as_deref().map(repair::dependent_pods).unwrap_or_default();
        if !pods.is_empty() {
            let fix = "once they are gone, run `cni-install --remove`";
            tracing::warn!(?pods, fix, "leaving the plugin in place, since pods rely on it");
            return Ok(());
        }
        if let Some(node) = &self.label_node
            && let Err(error) = api::label_node(node, false).await
        {
            tracing::warn!(%error, "the node keeps its label");
        }
        self.uninstall()
    }

    /// Whether the configuration that the runtime uses has the plugin.
    fn is_listed(&self) -> bool {
        let all = conflist::all(&self.conf_dir).unwrap_or_default();
        all.first().is_some_and(|first| matches!(Edit::plan(first, true), Ok(None)))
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
