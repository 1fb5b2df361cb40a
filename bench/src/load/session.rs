//! One peer's measurement of one timed workload, taken in short turns on the same connections.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::resource::{UsageWho, getrusage};
use nix::time::ClockId;
use tokio::runtime::Runtime;

use super::callers::Caller;
use super::{App, runtime, within};
use crate::process::{PATIENCE, Process};
use crate::results::{Metric, Sample};
use crate::system_calls::Counter;
use crate::workload::Workload;

const WARM_UP: Duration = Duration::from_millis(60);
/// etcd keeps every put three times in memory: in its log, its WAL and its database.
const MAX_PUTS_PER_STREAM_AND_TURN: usize = 8;

pub struct Session<'a> {
    app: App<'a>,
    callers: Vec<Caller>,
    runtime: Runtime,
    max_calls: usize,
    latencies: Vec<Duration>,
    elapsed: Duration,
    app_cpu: Duration,
    app_wakeups: i64,
    proxy_cpu: Duration,
    /// With its count at the start.
    system_calls: Option<(Counter, u64)>,
}

impl<'a> Session<'a> {
    /// Connects and warms up.
    pub fn open(app: App<'a>, workload: Workload, counts_system_calls: bool) -> Result<Self> {
        let max_calls = if workload == Workload::Put { MAX_PUTS_PER_STREAM_AND_TURN } else { usize::MAX };
        let runtime = runtime()?;
        let callers = runtime.block_on(within(PATIENCE, async {
            let mut callers = Caller::all_for(workload, &app).await?;
            Caller::run_all(&mut callers, WARM_UP, max_calls).await.context("warming up")?;
            Ok(callers)
        }))?;
        let [elapsed, app_cpu, proxy_cpu] = [Duration::ZERO; 3];
        let counter = app.proxy.filter(|_| counts_system_calls).map(Counter::attach).transpose()?;
        let system_calls = counter.map(|counter| counter.read().map(|count| (counter, count))).transpose()?;
        let latencies = Vec::new();
        Ok(Self {
            app,
            callers,
            runtime,
            max_calls,
            latencies,
            elapsed,
            app_cpu,
            app_wakeups: 0,
            proxy_cpu,
            system_calls,
        })
    }

    pub fn take_turn(&mut self, time: Duration) -> Result<()> {
        let proxy_cpu = || self.app.proxy.map_or(Ok(Duration::ZERO), Process::cpu_time);
        let app_cpu = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from);
        let app_wakeups = || getrusage(UsageWho::RUSAGE_THREAD).map(|usage| usage.voluntary_context_switches());
        self.app.pod.enter()?;
        self.app_wakeups -= app_wakeups()?;
        let (proxy_before, app_before, start) = (proxy_cpu()?, app_cpu()?, Instant::now());
        let calls = Caller::run_all(&mut self.callers, time, self.max_calls);
        let latencies = self.runtime.block_on(within(time + PATIENCE, calls))?;
        self.elapsed += start.elapsed();
        self.app_cpu += app_cpu()? - app_before;
        self.proxy_cpu += proxy_cpu()? - proxy_before;
        self.app_wakeups += app_wakeups()?;
        self.latencies.extend(latencies);
        Ok(())
    }

    /// After at least one turn.
    pub fn finish(mut self) -> Result<Sample> {
        self.latencies.sort_unstable();
        let calls = self.latencies.len();
        let micros = |time: Duration| time.as_secs_f64() * 1e6;
        let percentile = |percent: usize| micros(self.latencies[(calls * percent).div_ceil(100) - 1]);
        let mut sample = Sample::from([
            (Metric::Calls, calls as f64),
            (Metric::CallsPerSecond, calls as f64 / self.elapsed.as_secs_f64()),
            (Metric::P50Us, percentile(50)),
            (Metric::P99Us, percentile(99)),
            (Metric::AppCpuUs, micros(self.app_cpu) / calls as f64),
            (Metric::AppWakeups, self.app_wakeups as f64 / calls as f64),
        ]);
        if let Some((counter, before)) = &self.system_calls {
            sample.insert(Metric::SystemCalls, (counter.read()? - before) as f64 / calls as f64);
        }
        sample.extend(self.app.proxy.map(|_| (Metric::ProxyCpuUs, micros(self.proxy_cpu) / calls as f64)));
        Ok(sample)
    }
}
