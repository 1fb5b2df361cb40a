//! What `check` reads, and in which order.

use std::collections::HashMap;
use std::error::Error;
use std::io::{IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use super::api::{Api, ApiError, text, title};
use super::installation::Installation;
use super::pods::{self, Fleet};
use super::policies::{self, SecretReaders};
use super::{plugin, refusals, scrape};
use crate::config::{Output, timeout};
use crate::kubernetes::inject::secret_name;
use crate::kubernetes::keys::INJECT_LABEL;
use crate::net::StopSignals;
use crate::telemetry::{FleetProblem, Place};
use crate::tools::kubectl::KubectlSettings;
use crate::tools::report::{Check, Form, Report, Status, Topic};

const CONCURRENT_PODS: usize = 16;
const POD_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, clap::Args)]
pub struct CheckSettings {
    #[command(flatten)]
    kubectl: KubectlSettings,

    /// Only this namespace's pods [default: all]
    #[arg(long, short, value_name = "NAME", value_parser = secret_name)]
    namespace: Option<String>,

    /// A table, or the same as JSON
    #[arg(long, value_enum, default_value_t = Output::Text)]
    output: Output,

    /// Fail unless an app's call has been answered through each sidecar
    #[arg(long)]
    require_calls: bool,

    /// Total time for querying pods
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = timeout)]
    timeout: Duration,
}

struct Examined {
    title: String,
    checks: Vec<Check>,
    has_served: bool,
}

pub fn run(settings: &CheckSettings) -> Result<ExitCode, Box<dyn Error>> {
    let checks = tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        // Catch signals, so that `kubectl proxy` is stopped with this command.
        let mut stop_signals = StopSignals::catch()?;
        let api = Api::start(&settings.kubectl)?;
        tokio::select! {
            checks = examine(&api, settings) => Ok::<_, Box<dyn Error>>(checks?),
            () = stop_signals.next() => Err("interrupted".into()),
        }
    })?;
    Ok(Report::new(checks).print(settings.output, Form::EveryCheck)?)
}

async fn examine(api: &Api, settings: &CheckSettings) -> Result<Vec<Check>, ApiError> {
    let scope = settings.namespace.as_ref().map(|name| format!("/namespaces/{name}")).unwrap_or_default();
    // Whoever has rights in one namespace may be able to read only that.
    let namespaces = match &settings.namespace {
        Some(_) => vec![api.object(http::Method::GET, &format!("/api/v1{scope}"), String::new()).await?],
        None => api.list("/api/v1/namespaces", "", |_| true).await?,
    };
    let label = |namespace: &Value| {
        let metadata = &namespace["metadata"];
        Some((text(&metadata["name"]).to_owned(), metadata["labels"][INJECT_LABEL].as_str()?.to_owned()))
    };
    let labels: HashMap<_, _> = namespaces.iter().filter_map(label).collect();
    let (mut installation, mut checks) =
        Installation::examine(api, settings.namespace.as_deref().unwrap_or("default")).await;
    let mut readers = SecretReaders::default();
    let is_wanted = |pod: &Value| {
        readers.note(pod);
        pods::is_of_interest(pod, &labels)
    };
    let pods = api.list(&format!("/api/v1{scope}/pods"), "", is_wanted).await?;
    let in_use = pods.iter().map(policies::namespace_of).chain(readers.namespaces());
    installation.try_namespaces(api, in_use.collect()).await;
    checks.extend(plugin::checks(api, installation.uses_cni, &pods).await);
    let events = api
        .list(&format!("/api/v1{scope}/events"), "fieldSelector=type%3DWarning&", |event| {
            event["reason"] == "FailedMount" || text(&event["message"]).contains("etcd-sidecar")
        })
        .await;
    checks.extend(
        events
            .as_ref()
            .err()
            .map(|problem| Check::new(Topic::Workload, "events", problem).failing(FleetProblem::NotVisible.cause())),
    );
    let events = events.unwrap_or_default();
    checks.extend(refusals::checks(api, &events).await);
    checks.extend(namespaces.iter().filter_map(pods::misspelt_namespace));
    checks.extend(namespaces.iter().filter_map(pods::annotated_namespace));
    checks.extend(policies::configmaps(api, &pods, &installation).await);
    checks.extend(policies::missing(&pods, &readers, &installation));

    let fleet = Fleet { namespace_labels: &labels, installation: &installation, events: &events };
    let (deadline, total) = (Instant::now() + settings.timeout, pods.len());
    let examine_pod = async |pod: &Value| {
        let mut checks = fleet.checks(pod);
        let mut has_served = false;
        if pods::runs_sidecar(pod) {
            let asked = timeout_at(deadline.min(Instant::now() + POD_TIMEOUT), scrape::examine(api, pod)).await;
            checks.extend(match asked {
                Ok(Ok(scraped)) => {
                    has_served = scraped.has_served;
                    scraped.checks
                }
                Ok(Err(problem)) => vec![scrape::unanswered(pod, &problem.to_string())],
                Err(_) => vec![scrape::unanswered(pod, "it did not answer in time")],
            });
        }
        if !has_served && checks.iter().all(|check| check.status != Status::Fail) {
            checks.push(Check::nothing_seen(Topic::Pod, &title(pod), settings.require_calls, Place::Pod));
        }
        Examined { title: title(pod), checks, has_served }
    };
    let mut examining = stream::iter(&pods).map(examine_pod).buffer_unordered(CONCURRENT_PODS);
    let mut results = Vec::new();
    while let Some(result) = examining.next().await {
        results.push(result);
        show_progress(results.len(), total);
    }
    results.sort_by(|one, other| one.title.cmp(&other.title));
    let is_healthy = |checks: &[Check]| checks.iter().all(|check| check.status == Status::Ok);
    let healthy = results.iter().filter(|pod| is_healthy(&pod.checks)).count();
    let has_any_served = results.iter().any(|pod| pod.has_served);
    checks.extend(results.into_iter().flat_map(|pod| pod.checks));
    if !has_any_served && checks.iter().all(|check| check.status != Status::Fail) {
        let check = Check::nothing_seen(Topic::Pod, "", settings.require_calls, Place::Pod);
        checks.push(Check { detail: "etcd has answered in no pod".to_owned(), ..check });
    }
    checks.push(Check::new(
        Topic::Pod,
        "",
        format!("{total} should have a sidecar, and {} of them have a problem", total - healthy),
    ));
    Ok(checks)
}

/// Updates one line on a terminal. Otherwise prints a line for about every tenth of the pods.
fn show_progress(done: usize, total: usize) {
    let mut stderr = std::io::stderr();
    _ = match stderr.is_terminal() {
        true if done == total => write!(stderr, "\r\x1b[K"),
        true => write!(stderr, "\rchecked {done} of {total} pods"),
        false if done == total || done.is_multiple_of((total / 10).max(50)) => {
            writeln!(stderr, "checked {done} of {total} pods")
        }
        false => Ok(()),
    };
}
