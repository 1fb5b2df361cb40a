//! The order of a run: in every round, each workload goes through all the peers in turn.

use std::time::{Instant, SystemTime};

use anyhow::{Result, ensure};

use crate::host::Host;
use crate::lab::{Lab, Network};
use crate::load::App;
use crate::options::Options;
use crate::peer::{Class, Kind, Peer};
use crate::process::Process;
use crate::proxy::{self, Setup};
use crate::results::{Cell, Metric, Outcome, Results, Sample};
use crate::workload::{Wire, Workload};

/// Enough to show that idle connections work.
const CHECK_CONNECTIONS: u64 = 200;
/// Room in a proxy's connection limit for the timed workloads, and for connections that are closing.
const SPARE_CONNECTIONS: u64 = 128;

pub fn run(options: &Options) -> Result<Results> {
    let (host, lab, peers) = (Host::prepare()?, Lab::new(options)?, chosen_peers(options)?);
    let versions = lab.programs.versions()?;
    eprintln!("{}", versions.join(", "));
    let pods = peers.iter().enumerate().map(|(number, peer)| lab.add_pod(number, peer.kind != Kind::Direct));
    let bench = Bench { options, host: &host, lab: &lab, pods: pods.collect::<Result<_>>()?, started: Instant::now() };

    // After `init`, which has the kernel load its module.
    let ktls = proxy::kernel_has_ktls(&lab.programs)?;
    let cell = |workload, peer: &Peer| {
        let outcome = match obstacle(peer.kind, workload, ktls, lab.programs.envoy.is_some()) {
            Some(why) => Outcome::NotMeasured(why.to_owned()),
            None => Outcome::Measured(Default::default()),
        };
        Cell { workload, peer: peer.clone(), outcome }
    };
    let row = |workload| peers.iter().map(|peer| cell(workload, peer)).collect();
    let mut rows: Vec<Vec<Cell>> = options.workloads().into_iter().map(row).collect();

    let is_core = |row: &Vec<Cell>| Workload::CORE.contains(&row[0].workload);
    for round in 0..options.rounds() {
        for stage in rows.chunk_by_mut(|one, next| is_core(one) && is_core(next)) {
            if round < stage[0][0].workload.max_rounds() {
                bench.run_stage(round, stage)?;
            }
        }
    }
    eprintln!("Done in {} s.", bench.started.elapsed().as_secs());
    Ok(Results {
        date: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
        host,
        versions,
        rounds: options.rounds(),
        seconds_per_measurement: options.time().as_secs_f64(),
        cells: rows.into_iter().flatten().collect(),
    })
}

struct Bench<'a> {
    options: &'a Options,
    host: &'a Host,
    lab: &'a Lab,
    /// One for each peer, in the order of a row's cells.
    pods: Vec<Network>,
    started: Instant,
}

impl Bench<'_> {
    /// Takes some workloads, a row of cells each, through a new etcd and new proxies.
    fn run_stage(&self, round: u32, rows: &mut [Vec<Cell>]) -> Result<()> {
        let _etcd = self.lab.start_etcd()?;
        let mut proxies = Vec::new();
        for (number, pod) in self.pods.iter().enumerate() {
            let first = &rows[0][number];
            let started = if first.is_running() { self.start_proxy(pod, first) } else { Ok(None) };
            proxies.push(started.unwrap_or_else(|error| {
                rows.iter_mut().for_each(|row| row[number].outcome = Outcome::Failed(format!("at start: {error:#}")));
                None
            }));
        }
        for row in rows {
            let (elapsed, rounds) = (self.started.elapsed().as_secs(), self.options.rounds());
            eprint!("{}:{:02} round {}/{rounds} {} ", elapsed / 60, elapsed % 60, round + 1, row[0].workload);
            let mut order: Vec<_> = (0..row.len()).filter(|number| row[*number].is_running()).collect();
            // No peer is always the first to meet the new etcd.
            let shift = round as usize * order.len().div_ceil(rounds as usize) % order.len().max(1);
            order.rotate_left(shift);
            for number in order {
                let (cell, proxy) = (&mut row[number], &mut proxies[number]);
                let sample = self.measure(&self.pods[number], proxy.as_mut(), cell);
                eprint!("{}", if sample.is_ok() { '.' } else { '!' });
                cell.record(sample.map_err(|error| match &proxy {
                    Some(proxy) => anyhow::anyhow!("{error:#}; its log ends: {}", proxy.last_words()),
                    None => error,
                }));
                // Closing thousands of connections must not overlap with the next peer's turn.
                proxy.take_if(|_| cell.workload.idle_connections().is_some());
            }
            eprintln!();
        }
        Ok(())
    }

    fn start_proxy(&self, pod: &Network, cell: &Cell) -> Result<Option<Process>> {
        let wire = cell.workload.wire();
        let setup = Setup {
            programs: &self.lab.programs,
            templates: &self.options.repository.join("bench/peers"),
            wire,
            connections: self.idle_connections(cell.workload).unwrap_or(0) + SPARE_CONNECTIONS,
        };
        pod.enter()?;
        let proxy = setup.start(&cell.peer)?;
        App::new(pod, &self.lab.outside, proxy.as_ref(), wire)?.call_once()?;
        Ok(proxy)
    }

    fn measure(&self, pod: &Network, proxy: Option<&mut Process>, cell: &Cell) -> Result<Sample> {
        let (workload, time) = (cell.workload, cell.workload.share_of(self.options.time()));
        let app = App::new(pod, &self.lab.outside, proxy.as_deref(), workload.wire())?;
        if let Some(connections) = self.idle_connections(workload) {
            return app.measure_idle(connections, time);
        }
        // The sidecar gets no credit for calls that it did not time.
        let observed = cell.peer.kind.is_l7_sidecar() && workload != Workload::Watch && workload.wire() != Wire::OwnTls;
        let timed_calls = || proxy::sidecar_metric("request_duration_seconds_count");
        let timed_before = observed.then(timed_calls).transpose()?;

        let mut sample = app.measure_calls(workload, time)?;

        let Some(proxy) = proxy else { return Ok(sample) };
        if let Some(before) = timed_before {
            let made = sample[&Metric::Calls] as u64;
            proxy.wait_until(|| {
                let timed = timed_calls()?.saturating_sub(before);
                ensure!(timed >= made, "the sidecar timed {timed} of {made} calls");
                Ok(())
            })?;
        }
        sample.insert(Metric::PeakRssMib, proxy.peak_rss_kib()? / 1024.0);
        Ok(sample)
    }

    fn idle_connections(&self, workload: Workload) -> Option<u64> {
        let wanted = workload.idle_connections()?.min(self.host.max_connections());
        Some(if self.options.check { wanted.min(CHECK_CONNECTIONS) } else { wanted })
    }
}

/// Each kind of sidecar appears once for every build.
fn chosen_peers(options: &Options) -> Result<Vec<Peer>> {
    let mut peers = Vec::<Peer>::new();
    for kind in options.peers() {
        let builds = if kind.class() == Class::Sidecar { options.sidecars.len() } else { 1 };
        for build in 0..builds {
            let name = match builds {
                1 => kind.label().to_owned(),
                _ => {
                    let suffix = options.sidecars[build].name.clone().unwrap_or((build + 1).to_string());
                    format!("{} ({suffix})", kind.label())
                }
            };
            ensure!(peers.iter().all(|peer| peer.name != name), "two peers are named {name}");
            peers.push(Peer { name, kind, build });
        }
    }
    Ok(peers)
}

fn obstacle(kind: Kind, workload: Workload, ktls: bool, envoy: bool) -> Option<&'static str> {
    match kind {
        _ if kind.needs_ktls() && !ktls => Some("this kernel has no kTLS"),
        Kind::EnvoyTcp | Kind::EnvoyH2 if !envoy => Some("Envoy was not found"),
        Kind::Direct if workload.idle_connections().is_some() => Some("has no proxy"),
        _ => kind.obstacle(workload.wire()),
    }
}
