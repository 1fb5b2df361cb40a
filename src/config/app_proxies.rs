//! The app's proxies that injection could not read, and passed on as variables for the kubelet to fill in.

use std::path::PathBuf;
use std::{env, fs, io};

use super::{CaptureSettings, SettingError};
use crate::net::ProxyAddress;

/// Followed by a number and the name of the app's variable, as in `ETCD_SIDECAR_APP_PROXY_0_HTTP_PROXY`.
pub const APP_PROXY_PREFIX: &str = "ETCD_SIDECAR_APP_PROXY_";
/// Names the file in which `init` lists the proxies that its rules capture.
pub const APP_PROXIES_FILE: &str = "ETCD_SIDECAR_APP_PROXIES_FILE";

/// Never holds the variable's value, which may have a password.
#[derive(Debug, thiserror::Error)]
pub enum UncapturedProxy {
    #[error(
        "the proxy in the app's {variable} is not captured ({problem}), so etcd requests sent to it are not \
         encrypted: add etcd's hosts to NO_PROXY and no_proxy"
    )]
    Unusable { variable: String, problem: SettingError },
    #[error(
        "the app's {variable} has changed to {} since the rules were made: recreate the pod to capture that proxy",
        proxy.0
    )]
    Changed { variable: String, proxy: ProxyAddress },
}

#[derive(Debug, thiserror::Error)]
#[error("{APP_PROXIES_FILE} {path:?} cannot be written: {source}")]
pub struct RecordError {
    path: PathBuf,
    source: io::Error,
}

impl CaptureSettings {
    /// Adds the proxies in the variables to `--http-proxy`, and returns those that it had to leave out.
    pub fn add_app_proxies(&mut self) -> Vec<UncapturedProxy> {
        let added = variables().into_iter().map(|(variable, url)| (variable, self.add_proxy(&url)));
        added
            .filter_map(|(variable, added)| Some(UncapturedProxy::Unusable { variable, problem: added.err()? }))
            .collect()
    }

    /// Like [`Self::add_app_proxies`], but prefers the list that `init` recorded. A sidecar that restarts after a
    /// ConfigMap has changed gets new values, while the rules and the running app still use the old ones.
    pub fn add_recorded_app_proxies(&mut self) -> Vec<UncapturedProxy> {
        let Some(recorded) = record_path().and_then(|path| fs::read_to_string(path).ok()) else {
            return self.add_app_proxies();
        };
        recorded.lines().for_each(|url| _ = self.add_proxy(url));
        let uncaptured = |(variable, url): (String, String)| match self.clone().add_proxy(&url) {
            Ok(proxy) if self.http_proxy.contains(&proxy) => None,
            Ok(proxy) => Some(UncapturedProxy::Changed { variable, proxy }),
            Err(problem) => Some(UncapturedProxy::Unusable { variable, problem }),
        };
        variables().into_iter().filter_map(uncaptured).collect()
    }

    /// Records the captured proxies for `run`, if `ETCD_SIDECAR_APP_PROXIES_FILE` is set.
    pub fn record_proxies(&self) -> Result<(), RecordError> {
        let Some(path) = record_path() else { return Ok(()) };
        let urls: String = self.http_proxy.iter().map(|ProxyAddress(proxy)| format!("http://{proxy}\n")).collect();
        crate::state::replace(&path, urls.as_bytes(), 0o644).map_err(|source| RecordError { path, source })
    }

    fn add_proxy(&mut self, url: &str) -> Result<ProxyAddress, SettingError> {
        let proxy = ProxyAddress::parse(url)?;
        if !self.http_proxy.contains(&proxy) {
            self.http_proxy.push(proxy.clone());
            self.check().inspect_err(|_| _ = self.http_proxy.pop())?;
        }
        Ok(proxy)
    }
}

/// The app's name for each variable that has a value, and that value.
fn variables() -> Vec<(String, String)> {
    let mut variables: Vec<_> = env::vars_os()
        .filter_map(|(name, url)| {
            let (number, variable) = name.to_str()?.strip_prefix(APP_PROXY_PREFIX)?.split_once('_')?;
            Some((number.parse::<u32>().ok()?, variable.to_owned(), url.to_string_lossy().into_owned()))
        })
        .collect();
    variables.sort();
    // The kubelet leaves `$(NAME)` as it is if the optional key behind it does not exist.
    let is_set = |url: &str| !url.trim().is_empty() && !url.rsplit('@').next().unwrap_or(url).contains("$(");
    variables.into_iter().filter(|(_, _, url)| is_set(url)).map(|(_, variable, url)| (variable, url)).collect()
}

fn record_path() -> Option<PathBuf> {
    env::var_os(APP_PROXIES_FILE).filter(|path| !path.is_empty()).map(PathBuf::from)
}
