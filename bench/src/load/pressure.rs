//! The workloads in which the proxy is short of CPU, or its app of time to read.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use tokio::io::{AsyncReadExt, duplex, join};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::callers::Caller;
use super::grpc::{Call, Channel};
use super::{App, LARGE, SMALL, complete};
use crate::process::{PATIENCE, Process};
use crate::results::{Metric, Sample};

/// As under a CPU limit of 50m.
const QUOTA: Duration = Duration::from_millis(5);
const PERIOD: Duration = Duration::from_millis(100);
const BULK_STREAMS: usize = 16;
const REPLIES_PER_READER: usize = 5;
/// Every [`PERIOD`].
const SLOW_READ: usize = 4096;

impl App<'_> {
    pub fn measure_beside_bulk(&self, time: Duration) -> Result<Sample> {
        let (proxy, is_done) = (self.proxy.context("there is no proxy to limit")?, AtomicBool::new(false));
        let calls = async {
            let (dialer, large_reads) = (&self.dialer, self.dialer.with_large_reads());
            let mut small = Caller::streams(dialer, 1, 1, Call::range(dialer, "small", SMALL)).await?;
            let mut bulk = Caller::streams(&large_reads, 1, BULK_STREAMS, Call::range(dialer, "large", LARGE)).await?;
            Caller::run_all(&mut small, Duration::ZERO, 1).await?;
            tokio::try_join!(
                Caller::run_all(&mut small, time, usize::MAX),
                Caller::run_all(&mut bulk, time, usize::MAX)
            )
        };
        let start = Instant::now();
        let (small, bulk) = std::thread::scope(|scope| {
            let limiter = scope.spawn(|| limit_cpu(proxy, &is_done));
            let latencies = complete(time + PATIENCE, calls);
            is_done.store(true, Relaxed);
            limiter.join().expect("it does not panic").and(latencies)
        })?;
        let worst = small.iter().max().context("no small call was made")?;
        Ok(Sample::from([
            (Metric::Calls, small.len() as f64),
            (Metric::WorstWaitMs, worst.as_secs_f64() * 1e3),
            (Metric::BulkMibPerSecond, bulk.len() as f64 / start.elapsed().as_secs_f64()),
        ]))
    }

    /// They read for `time`, and memory is read again when they have been gone as long.
    pub fn measure_slow_readers(&self, connections: u64, time: Duration) -> Result<Sample> {
        let proxy = self.proxy.context("there is no proxy to measure")?;
        let mut sample = complete(time + 3 * PATIENCE, async {
            let mut readers = JoinSet::new();
            for _ in 0..connections {
                readers.spawn(read_slowly(Call::range(&self.dialer, "large", LARGE), time));
            }
            let _still_open = readers.join_all().await.into_iter().collect::<Result<Vec<_>>>()?;
            Ok(Sample::from([
                (Metric::Connections, connections as f64),
                (Metric::PeakRssMib, proxy.peak_rss_kib()? / 1024.0),
                (Metric::SocketMib, proxy.socket_kib()? / 1024.0),
            ]))
        })?;
        std::thread::sleep(time);
        sample.insert(Metric::RssMib, proxy.rss_kib()? / 1024.0);
        Ok(sample)
    }
}

/// Stops the process once it has had its quota of each period. An overdraft is carried over, as the kernel does.
fn limit_cpu(proxy: &Process, is_done: &AtomicBool) -> Result<()> {
    let (mut period_end, mut allowed) = (Instant::now(), proxy.cpu_time()?);
    while !is_done.load(Relaxed) {
        period_end += PERIOD;
        allowed = allowed.min(proxy.cpu_time()?) + QUOTA;
        if proxy.cpu_time()? < allowed {
            kill(proxy.pid(), Signal::SIGCONT)?;
        }
        while proxy.cpu_time()? < allowed && Instant::now() < period_end {
            std::thread::sleep(QUOTA / 10);
        }
        kill(proxy.pid(), Signal::SIGSTOP)?;
        std::thread::sleep(period_end.saturating_duration_since(Instant::now()));
    }
    Ok(kill(proxy.pid(), Signal::SIGCONT)?)
}

/// Returns what keeps the connection open. h2 would read all that it can, so it only gets to write.
async fn read_slowly(call: Call, time: Duration) -> Result<impl Send> {
    let ((mut replies, requests), (silence, unused)) = (super::dial::connect().await?.into_split(), duplex(1));
    let (mut channel, mut streams) = (Channel::over(join(silence, requests)).await?, Vec::new());
    for _ in 0..REPLIES_PER_READER {
        streams.push(channel.send(&call).await?);
    }
    for _ in 0..time.div_duration_f64(PERIOD).ceil() as u32 {
        let read = replies.read_exact(&mut [0; SLOW_READ]).await;
        ensure!(read.is_ok(), "a slow reader lost its connection: {read:?}");
        sleep(PERIOD).await;
    }
    Ok((replies, unused, channel, streams))
}
