//! The workloads that press on the gateway's memory, and on its turns.

use std::io::{Read, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::dial::Dialer;
use super::grpc::{Call, Channel};
use super::{App, LARGE, SMALL, complete};
use crate::lab::ETCD;
use crate::process::PATIENCE;
use crate::results::{Metric, Sample};
use crate::workload::Wire;

const STALLED_EVENTS: (usize, usize) = (60, 33_000);
const BURST_EVENTS: (usize, usize) = (150, 900);
const PING_INTERVAL: Duration = Duration::from_millis(5);
/// Each line of a watch ends with this, and so does a chunked reply.
const END_OF_EVENTS: &[u8] = b"}]}}\n\r\n";
const END_OF_REPLY: &[u8] = b"}\r\n0\r\n\r\n";

impl App<'_> {
    /// Each connection asks for `mib` at once, and starts to read after `delay`.
    pub fn measure_large_reads(&self, connections: u64, mib: usize, delay: Duration) -> Result<Sample> {
        complete(delay + 6 * PATIENCE, async {
            let (mut writer, _) = self.writer().await?;
            for number in 0..mib {
                writer.call(&Call::put(&Dialer::mtls(Wire::Grpc)?, &format!("read/{number}"), LARGE)).await?;
            }
            let range = json!({"key": BASE64_STANDARD.encode("read/"), "range_end": BASE64_STANDARD.encode("read0")});
            for_each(connections, || {
                let range = range.clone();
                async move {
                    let mut socket = post("kv/range", &range).await?;
                    sleep(delay).await;
                    let size = read_until(&mut socket, END_OF_REPLY, 0).await?;
                    ensure!(size > mib * LARGE / 3 * 4, "a reply has only {size} B");
                    Ok(())
                }
            })
            .await
        })?;
        self.peak(connections)
    }

    pub fn measure_stalled_watchers(&self, connections: u64, rest: Duration) -> Result<Sample> {
        complete(rest + 6 * PATIENCE, async {
            let mut watchers = self.watchers(connections).await?;
            self.put_events(STALLED_EVENTS).await?;
            sleep(rest).await;
            // A proxy that had dropped them would look frugal.
            read_until(&mut watchers[0], END_OF_EVENTS, STALLED_EVENTS.0 * STALLED_EVENTS.1 / 3 * 4).await
        })?;
        self.peak(connections)
    }

    pub fn measure_idle_watchers(&self, connections: u64, rest: Duration) -> Result<Sample> {
        let proxy = self.proxy.context("there is no proxy to measure")?;
        complete(rest + 3 * PATIENCE, async {
            let (before, watchers) = (proxy.rss_kib()?, self.watchers(connections).await?);
            sleep(rest).await;
            let each = (proxy.rss_kib()? - before) / connections as f64;
            self.put_events((1, SMALL)).await?;
            for mut watcher in watchers {
                read_until(&mut watcher, END_OF_EVENTS, SMALL).await?;
            }
            Ok(Sample::from([(Metric::Connections, connections as f64), (Metric::KibPerConnection, each)]))
        })
    }

    pub fn measure_beside_connects(&self, connections: u64) -> Result<Sample> {
        let call = || async {
            let dialer = Dialer::plaintext();
            let mut channel = Channel::open(&dialer).await?;
            channel.call(&Call::range(&dialer, "small", SMALL)).await.map(|()| channel)
        };
        worst_wait(connections, |_| complete(3 * PATIENCE, for_each(connections, call)).map(drop))
    }

    pub fn measure_beside_watchers(&self, connections: u64) -> Result<Sample> {
        worst_wait(connections, |is_timed| {
            is_timed.store(false, Relaxed);
            complete(6 * PATIENCE, async {
                let mut readers = JoinSet::new();
                for mut watcher in self.watchers(connections).await? {
                    let all = BURST_EVENTS.0 * BURST_EVENTS.1 / 3 * 4;
                    readers.spawn(async move { read_until(&mut watcher, END_OF_EVENTS, all).await });
                }
                is_timed.store(true, Relaxed);
                self.put_events(BURST_EVENTS).await?;
                readers.join_all().await.into_iter().try_for_each(|read| read.map(drop))
            })
        })
    }

    /// Opens them one by one, and returns once etcd has confirmed all.
    async fn watchers(&self, count: u64) -> Result<Vec<TcpStream>> {
        let (create, mut watchers) =
            (json!({"create_request": {"key": BASE64_STANDARD.encode(&self.watched)}}), Vec::new());
        for _ in 0..count {
            let mut watcher = post("watch", &create).await?;
            read_until(&mut watcher, b"true}}\n\r\n", 0).await?;
            watchers.push(watcher);
        }
        Ok(watchers)
    }

    async fn put_events(&self, (count, size): (usize, usize)) -> Result<()> {
        let (mut writer, put) = (self.writer().await?.0, Call::put(&Dialer::mtls(Wire::Grpc)?, &self.watched, size));
        for _ in 0..count {
            writer.call(&put).await?;
        }
        Ok(())
    }

    fn peak(&self, connections: u64) -> Result<Sample> {
        let peak = self.proxy.context("there is no proxy to measure")?.peak_rss_kib()? / 1024.0;
        Ok(Sample::from([(Metric::Connections, connections as f64), (Metric::PeakRssMib, peak)]))
    }
}

/// Times an open connection beside `work`. The gateway itself answers its calls, so etcd's own load is left out.
fn worst_wait(connections: u64, work: impl FnOnce(&AtomicBool) -> Result<()>) -> Result<Sample> {
    let (mut socket, is_timed, is_done) =
        (std::net::TcpStream::connect(ETCD)?, AtomicBool::new(true), AtomicBool::new(false));
    socket.set_read_timeout(Some(PATIENCE))?;
    let mut ping = move || {
        let (start, mut reply) = (Instant::now(), [0; 1024]);
        socket.write_all(request("kv/range", "malformed").as_bytes())?;
        ensure!(socket.read(&mut reply)? > 0 && reply.starts_with(b"HTTP/1.1 400"), "the open connection failed");
        Ok(start.elapsed())
    };
    ping()?;
    let worst = std::thread::scope(|scope| {
        let pinging = scope.spawn(|| {
            let mut worst = Duration::ZERO;
            while !is_done.load(Relaxed) {
                worst = if is_timed.load(Relaxed) { worst.max(ping()?) } else { Duration::ZERO };
                std::thread::sleep(PING_INTERVAL);
            }
            anyhow::Ok(worst)
        });
        let worked = work(&is_timed);
        is_done.store(true, Relaxed);
        worked.and(pinging.join().expect("it does not panic"))
    })?;
    Ok(Sample::from([(Metric::Connections, connections as f64), (Metric::WorstWaitMs, worst.as_secs_f64() * 1e3)]))
}

/// Runs that many at once.
async fn for_each<T: Send + 'static, F>(count: u64, work: impl Fn() -> F) -> Result<Vec<T>>
where
    F: Future<Output = Result<T>> + Send + 'static,
{
    (0..count).map(|_| work()).collect::<JoinSet<_>>().join_all().await.into_iter().collect()
}

fn request(path: &str, body: &str) -> String {
    format!("POST /v3/{path} HTTP/1.1\r\nHost: {ETCD}\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

async fn post(path: &str, body: &Value) -> Result<TcpStream> {
    let mut socket = super::dial::connect().await?;
    socket.write_all(request(path, &body.to_string()).as_bytes()).await?;
    Ok(socket)
}

/// Reads at least `least` bytes, and on until they end with `end`. Returns their number.
async fn read_until(socket: &mut TcpStream, end: &[u8], least: usize) -> Result<usize> {
    let (mut count, mut last) = (0, Vec::new());
    while count < least || !last.ends_with(end) {
        last.drain(..last.len().saturating_sub(end.len()));
        last.reserve(64 * 1024);
        let read = socket.read_buf(&mut last).await?;
        ensure!(read > 0, "the connection ended after {count} B");
        count += read;
    }
    Ok(count)
}
