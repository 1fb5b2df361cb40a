//! Runs `bench/steady.go`, and counts its calls.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};

use crate::lab::{DIR, ETCD};
use crate::peer::Peer;
use crate::process::Process;
use crate::programs::Programs;

/// One second's calls.
const ENOUGH_IN_A_ROW: usize = 50;

pub struct SteadyApp(Process);

struct Call {
    due: SystemTime,
    is_lost: bool,
}

impl SteadyApp {
    /// In the current pod.
    pub fn start(programs: &Programs, peer: &Peer, endpoints: &[Ipv4Addr]) -> Result<Self> {
        let scheme = if peer.kind.has_no_cipher() { "https" } else { "http" };
        let urls: Vec<_> = endpoints.iter().map(|ip| format!("{scheme}://{ip}:{}", ETCD.port())).collect();
        let mut command = programs.steady.as_ref().context("the Go app was not built")?.command(&urls.join(" "));
        Ok(Self(Process::spawn(&mut command, format!("{DIR}/steady-{}.log", peer.name.replace('/', "")))?))
    }

    /// Returns once its latest calls have all been answered.
    pub fn wait_until_served(&mut self) -> Result<()> {
        self.0.wait_for_log(|log| {
            let answered = settled_calls(log).iter().rev().take_while(|call| !call.is_lost).count();
            ensure!(answered >= ENOUGH_IN_A_ROW, "only its last {answered} calls were answered");
            Ok(())
        })
    }

    /// Of the calls that were due in this time. Waits for them all to end.
    pub fn lost_during(&mut self, time: &Range<SystemTime>) -> Result<usize> {
        self.0.wait_for_log(|log| {
            let calls = settled_calls(log);
            ensure!(calls.last().is_some_and(|last| last.due >= time.end), "some calls have not ended");
            Ok(calls.iter().filter(|call| call.is_lost && time.contains(&call.due)).count())
        })
    }
}

/// The calls in order, up to the first that has not ended. The client's own log lines are skipped.
fn settled_calls(log: &str) -> Vec<Call> {
    let mut ended: BTreeMap<_, _> = log.lines().filter_map(parse).collect();
    (0..).map_while(|number| ended.remove(&number)).collect()
}

fn parse(line: &str) -> Option<(u64, Call)> {
    let mut words = line.split(' ');
    let number = words.next()?.parse().ok()?;
    let due = UNIX_EPOCH + Duration::from_millis(words.next()?.parse().ok()?);
    let is_lost = match words.next()? {
        "ok" => false,
        "lost" => true,
        _ => return None,
    };
    Some((number, Call { due, is_lost }))
}
