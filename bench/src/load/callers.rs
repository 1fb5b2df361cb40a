//! The closed loops that make up each timed workload.

use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::task::JoinSet;

use super::dial::Dialer;
use super::grpc::{Call, Channel, Watch};
use super::json::JsonReader;
use super::{App, LARGE, SMALL};
use crate::workload::Workload;

/// Makes one call after another.
pub enum Caller {
    Stream(Channel, Call),
    Reconnecting(Dialer, Call),
    Json(JsonReader),
    /// Puts a key from outside the pod, and waits until every watch has the event.
    Watchers(Channel, Call, Vec<Watch>),
}

impl Caller {
    pub async fn all_for(workload: Workload, app: &App<'_>) -> Result<Vec<Self>> {
        let dialer = &app.dialer;
        let (small, large) = (Call::range(dialer, "small", SMALL), Call::range(dialer, "large", LARGE));
        match workload {
            Workload::Serial | Workload::HttpsSerial => Self::streams(dialer, 1, 1, small).await,
            Workload::Busy | Workload::HttpsBusy => Self::streams(dialer, 4, 16, small).await,
            Workload::Bulk | Workload::OwnTls | Workload::StandIn | Workload::Queued => {
                Self::streams(&dialer.with_large_reads(), 1, 2, large).await
            }
            Workload::Put => Self::streams(dialer, 1, 2, Call::put(dialer, "written", LARGE)).await,
            Workload::Json | Workload::Translated => {
                Ok(vec![Self::Json(JsonReader::open(dialer, "small", SMALL).await?)])
            }
            Workload::Connect => Ok(vec![Self::Reconnecting(dialer.clone(), small)]),
            Workload::Watch => {
                let ((writer, put), mut watches) = (app.writer().await?, Vec::new());
                for _ in 0..4 {
                    let mut channel = Channel::open(dialer).await?;
                    for _ in 0..4 {
                        watches.push(channel.watch(dialer, &app.watched).await?);
                    }
                }
                Ok(vec![Self::Watchers(writer, put, watches)])
            }
            _ => unreachable!("{workload} is not taken in turns"),
        }
    }

    /// Runs them side by side for `time`, or until each has made `max_calls`, and returns every call's latency.
    pub async fn run_all(callers: &mut Vec<Self>, time: Duration, max_calls: usize) -> Result<Vec<Duration>> {
        let (deadline, mut tasks) = (Instant::now() + time, JoinSet::new());
        for mut caller in callers.drain(..) {
            tasks.spawn(async move {
                let mut latencies = Vec::new();
                loop {
                    caller.call(&mut latencies).await?;
                    if Instant::now() >= deadline || latencies.len() >= max_calls {
                        return anyhow::Ok((caller, latencies));
                    }
                }
            });
        }
        let mut all = Vec::new();
        while let Some(finished) = tasks.join_next().await {
            let (caller, latencies) = finished??;
            callers.push(caller);
            all.extend(latencies);
        }
        Ok(all)
    }

    pub async fn streams(dialer: &Dialer, connections: usize, streams: usize, call: Call) -> Result<Vec<Self>> {
        let mut callers = Vec::new();
        for _ in 0..connections {
            let channel = Channel::open(dialer).await?;
            callers.extend((0..streams).map(|_| Self::Stream(channel.clone(), call.clone())));
        }
        Ok(callers)
    }

    async fn call(&mut self, latencies: &mut Vec<Duration>) -> Result<()> {
        let start = Instant::now();
        match self {
            Self::Stream(channel, call) => channel.call(call).await?,
            Self::Reconnecting(dialer, call) => Channel::open(dialer).await?.call(call).await?,
            Self::Json(reader) => reader.read().await?,
            Self::Watchers(writer, put, watches) => {
                let mut arrivals = JoinSet::new();
                for mut watch in watches.drain(..) {
                    arrivals.spawn(async move { watch.expect_event(SMALL).await.map(|()| (watch, start.elapsed())) });
                }
                writer.call(put).await?;
                while let Some(arrival) = arrivals.join_next().await {
                    let (watch, latency) = arrival??;
                    watches.push(watch);
                    latencies.push(latency);
                }
                return Ok(());
            }
        }
        latencies.push(start.elapsed());
        Ok(())
    }
}
