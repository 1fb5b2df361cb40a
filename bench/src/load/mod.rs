//! The load generator: it plays the app, on one thread, and takes the measurements.

mod callers;
mod dial;
mod grpc;
mod json;
mod messages;

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::time::ClockId;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use self::callers::Caller;
use self::dial::Dialer;
use self::grpc::{Call, Channel};
use self::json::JsonReader;
use crate::lab::Network;
use crate::process::{PATIENCE, Process};
use crate::results::{Metric, Sample};
use crate::workload::{Wire, Workload};

const SMALL: usize = 256;
const LARGE: usize = 1 << 20;
const WATCHED: &str = "watched";
/// etcd keeps every put three times in memory: in its log, its WAL and its database.
const MAX_PUTS_PER_STREAM: usize = 32;
/// How many idle connections are being opened at a time.
const OPENERS: u64 = 16;

/// Writes the keys that the workloads read. The caller is outside the pods.
pub fn seed() -> Result<()> {
    complete(PATIENCE, async {
        let dialer = Dialer::mtls(Wire::Grpc)?;
        let mut channel = Channel::open(&dialer).await?;
        channel.call(&Call::put(&dialer, "small", SMALL)).await?;
        channel.call(&Call::put(&dialer, "large", LARGE)).await?;
        // The gateway is ready a little later.
        JsonReader::open(&Dialer::mtls(Wire::Json)?, "small", SMALL).await?.read().await
    })
}

pub struct App<'a> {
    pod: &'a Network,
    outside: &'a Network,
    proxy: Option<&'a Process>,
    wire: Wire,
    dialer: Dialer,
}

impl<'a> App<'a> {
    /// Enters the pod.
    pub fn new(pod: &'a Network, outside: &'a Network, proxy: Option<&'a Process>, wire: Wire) -> Result<Self> {
        pod.enter()?;
        let dialer = if proxy.is_none() || wire == Wire::OwnTls { Dialer::mtls(wire)? } else { Dialer::plaintext() };
        Ok(Self { pod, outside, proxy, wire, dialer })
    }

    /// Shows that the proxy has finished starting.
    pub fn call_once(&self) -> Result<()> {
        complete(PATIENCE, async {
            match self.wire {
                Wire::Json => JsonReader::open(&self.dialer, "small", SMALL).await?.read().await,
                _ => Channel::open(&self.dialer).await?.call(&Call::range(&self.dialer, "small", SMALL)).await,
            }
        })
    }

    pub fn measure_calls(&self, workload: Workload, time: Duration) -> Result<Sample> {
        let max_calls = if workload == Workload::Put { MAX_PUTS_PER_STREAM } else { usize::MAX };
        let proxy_cpu = || self.proxy.map(Process::cpu_time).transpose();
        let app_cpu = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from);
        complete(2 * time + PATIENCE, async {
            let mut callers = Caller::all_for(workload, self).await?;
            Caller::run_all(&mut callers, time / 8, max_calls / 8).await.context("warming up")?;

            let (proxy_before, app_before, start) = (proxy_cpu()?, app_cpu()?, Instant::now());
            let mut latencies = Caller::run_all(&mut callers, time, max_calls).await?;
            let (elapsed, app_after, proxy_after) = (start.elapsed(), app_cpu()?, proxy_cpu()?);

            latencies.sort_unstable();
            let calls = latencies.len() as f64;
            let percentile = |percent: usize| micros(latencies[(latencies.len() * percent).div_ceil(100) - 1]);
            let mut sample = Sample::from([
                (Metric::Calls, calls),
                (Metric::CallsPerSecond, calls / elapsed.as_secs_f64()),
                (Metric::P50Us, percentile(50)),
                (Metric::P99Us, percentile(99)),
                (Metric::AppCpuUs, micros(app_after - app_before) / calls),
            ]);
            if let Some((before, after)) = proxy_before.zip(proxy_after) {
                sample.insert(Metric::ProxyCpuUs, micros(after - before) / calls);
            }
            Ok(sample)
        })
    }

    pub fn measure_idle(&self, connections: u64, rest: Duration) -> Result<Sample> {
        let proxy = self.proxy.context("there is no proxy to measure")?;
        complete(rest + 3 * PATIENCE, async {
            let (mut writer, put) = self.writer().await?;
            let (before, mut openers) = (proxy.rss_kib()?, JoinSet::new());
            for opener in 0..OPENERS {
                let dialer = self.dialer.clone();
                openers.spawn(async move {
                    let mut watches = Vec::new();
                    for _ in (opener..connections).step_by(OPENERS as usize) {
                        watches.push(Channel::open(&dialer).await?.watch(&dialer, WATCHED).await?);
                    }
                    anyhow::Ok(watches)
                });
            }
            let mut watches = Vec::new();
            while let Some(opened) = openers.join_next().await {
                watches.extend(opened??);
            }
            sleep(rest).await;
            let after = proxy.rss_kib()?;

            // A proxy that had dropped connections would look frugal.
            writer.call(&put).await?;
            for watch in &mut watches {
                watch.expect_event(SMALL).await?;
            }
            let held = watches.len() as f64;
            Ok(Sample::from([
                (Metric::Connections, held),
                (Metric::RssMib, after / 1024.0),
                (Metric::KibPerConnection, (after - before) / held),
            ]))
        })
    }

    /// A connection that passes no proxy, and the call that changes the watched key.
    async fn writer(&self) -> Result<(Channel, Call)> {
        let dialer = Dialer::mtls(Wire::Grpc)?;
        self.outside.enter()?;
        let channel = Channel::open(&dialer).await;
        self.pod.enter()?;
        Ok((channel?, Call::put(&dialer, WATCHED, SMALL)))
    }
}

/// Runs `work` on a runtime of its own, so that all its connections close when it is done.
fn complete<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async { timeout(limit, work).await.with_context(|| format!("no end after {limit:?}"))? })
}

fn micros(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}
