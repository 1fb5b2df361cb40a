//! The load generator: it plays the app, on one thread, and takes the measurements.

mod callers;
mod dial;
mod gateway;
mod grpc;
mod json;
mod messages;
mod pressure;
mod session;

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use self::dial::Dialer;
use self::grpc::{Call, Channel};
use self::json::JsonReader;
pub use self::session::Session;
use crate::lab::Network;
use crate::process::{PATIENCE, Process};
use crate::results::{Cell, Metric, Sample};
use crate::workload::Wire;

const SMALL: usize = 256;
const LARGE: usize = 1 << 20;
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
    /// A key of its own, so that other pods' watches stay quiet.
    watched: String,
}

impl<'a> App<'a> {
    /// Enters the pod.
    pub fn new(pod: &'a Network, outside: &'a Network, proxy: Option<&'a Process>, cell: &Cell) -> Result<Self> {
        static APPS: AtomicU32 = AtomicU32::new(0);
        let watched = format!("watched-{:04}", APPS.fetch_add(1, Ordering::Relaxed));
        pod.enter()?;
        let wire = cell.workload.wire();
        let dialer = match (cell.peer.kind.has_no_cipher(), wire) {
            (true, _) | (_, Wire::OwnTls) => Dialer::mtls(wire)?,
            (_, Wire::Https) => Dialer::https()?,
            _ => Dialer::plaintext(),
        };
        Ok(Self { pod, outside, proxy, wire, dialer, watched })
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

    pub fn measure_idle(&self, connections: u64, rest: Duration) -> Result<Sample> {
        let proxy = self.proxy.context("there is no proxy to measure")?;
        complete(rest + 3 * PATIENCE, async {
            let (mut writer, put) = self.writer().await?;
            let (before, mut openers) = (proxy.rss_kib()?, JoinSet::new());
            for opener in 0..OPENERS {
                let (dialer, key) = (self.dialer.clone(), self.watched.clone());
                openers.spawn(async move {
                    let mut watches = Vec::new();
                    for _ in (opener..connections).step_by(OPENERS as usize) {
                        watches.push(Channel::open(&dialer).await?.watch(&dialer, &key).await?);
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

    pub fn measure_watch_streams(&self, streams: u64, rest: Duration) -> Result<Sample> {
        let proxy = self.proxy.context("there is no proxy to measure")?;
        complete(rest + 3 * PATIENCE, async {
            let (mut writer, put) = self.writer().await?;
            let before = proxy.rss_kib()?;
            let mut channel = Channel::open(&self.dialer).await?;
            let mut watches = Vec::new();
            for _ in 0..streams {
                watches.push(channel.watch(&self.dialer, &self.watched).await?);
            }
            sleep(rest).await;
            let after = proxy.rss_kib()?;

            // A proxy that had dropped streams would look frugal.
            writer.call(&put).await?;
            for watch in &mut watches {
                watch.expect_event(SMALL).await?;
            }
            Ok(Sample::from([
                (Metric::RssMib, after / 1024.0),
                (Metric::KibPerConnection, (after - before) / streams as f64),
            ]))
        })
    }

    /// A connection that passes no proxy, and the call that changes the watched key.
    async fn writer(&self) -> Result<(Channel, Call)> {
        let dialer = Dialer::mtls(Wire::Grpc)?;
        self.outside.enter()?;
        let channel = Channel::open(&dialer).await;
        self.pod.enter()?;
        Ok((channel?, Call::put(&dialer, &self.watched, SMALL)))
    }
}

/// Runs `work` on a runtime of its own, so that all its connections close when it is done.
fn complete<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    runtime()?.block_on(within(limit, work))
}

fn runtime() -> Result<Runtime> {
    Ok(Builder::new_current_thread().enable_all().build()?)
}

async fn within<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(limit, work).await.with_context(|| format!("no end after {limit:?}"))?
}
