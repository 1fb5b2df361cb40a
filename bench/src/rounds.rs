//! The order of a run: in every round, each workload goes through all the peers in turn.

use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};

use crate::host::Host;
use crate::lab::{Lab, Network};
use crate::load::{App, Session};
use crate::options::Options;
use crate::peer::{Class, Kind, Peer};
use crate::process::{Process, eventually, sh};
use crate::programs::Programs;
use crate::proxy::{self, Setup};
use crate::results::{Cell, Metric, Outcome, Results, Sample};
use crate::sick_member::SickMember;
use crate::workload::Workload;

/// Enough to show that many connections work.
const CHECK_CONNECTIONS: u64 = 50;
const WATCH_STREAMS: u64 = 5_000;
/// Room in a proxy's connection limit for the timed workloads, and for connections that are closing.
const SPARE_CONNECTIONS: u64 = 128;

pub fn run(options: &Options) -> Result<Results> {
    let (host, lab, peers) = (Host::prepare()?, Lab::new(options)?, chosen_peers(options)?);
    let versions = lab.programs.versions()?;
    eprintln!("{}", versions.join(", "));
    let pods = peers.iter().enumerate().map(|(number, peer)| lab.add_pod(number, peer.kind != Kind::Direct));
    let bench = Bench {
        options,
        host: &host,
        lab: &lab,
        pods: pods.collect::<Result<_>>()?,
        templates: options.repository.join("bench/peers"),
        started: Instant::now(),
    };

    // After `init`, which has the kernel load its module.
    let ktls = proxy::kernel_has_ktls(&lab.programs)?;
    let cell = |workload, peer: &Peer| {
        let outcome = match obstacle(peer.kind, workload, ktls, &lab.programs) {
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
            match stage[0][0].workload {
                workload if round >= workload.max_rounds(options.idle_rounds) => {}
                Workload::SickMember => bench.run_sick_member(round, &mut stage[0]),
                _ => bench.run_stage(round, stage)?,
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
        cells: rows.into_iter().flatten().filter(|cell| cell.peer.kind.takes_part_in(cell.workload)).collect(),
        emulated: None,
    })
}

struct Bench<'a> {
    options: &'a Options,
    host: &'a Host,
    lab: &'a Lab,
    /// One for each peer, in the order of a row's cells.
    pods: Vec<Network>,
    templates: PathBuf,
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
            self.announce(round, row[0].workload);
            let rounds = self.options.rounds();
            let mut order: Vec<_> = (0..row.len()).filter(|number| row[*number].is_running()).collect();
            // No peer is always the first to meet the new etcd.
            let shift = round as usize * order.len().div_ceil(rounds as usize) % order.len().max(1);
            order.rotate_left(shift);
            let brief = |time| if self.options.check { self.options.time() } else { time };
            let (workload, connections) = (row[0].workload, self.connections(row[0].workload));
            let mut alone = |measure: &dyn Fn(App<'_>) -> _| self.measure_alone(row, &order, &mut proxies, measure);
            match workload {
                Workload::BesideBulk => alone(&|app| app.measure_beside_bulk(brief(Duration::from_secs(3)))),
                Workload::SlowReaders => {
                    alone(&|app| app.measure_slow_readers(connections, brief(Duration::from_secs(5))))
                }
                Workload::Idle1k | Workload::Idle10k => {
                    alone(&|app| app.measure_idle(connections, self.options.time() / 2))
                }
                Workload::WatchStreams => {
                    let streams = if self.options.check { CHECK_CONNECTIONS } else { WATCH_STREAMS };
                    // By then every stream has its line in the access log.
                    alone(&|app| app.measure_watch_streams(streams, brief(Duration::from_secs(3))))
                }
                Workload::LargeReads | Workload::ManyLargeReads => {
                    let mib = if workload == Workload::LargeReads && !self.options.check { 15 } else { 4 };
                    alone(&|app| app.measure_large_reads(connections, mib, brief(Duration::from_secs(3))))
                }
                Workload::StalledWatchers | Workload::ManyStalledWatchers => {
                    alone(&|app| app.measure_stalled_watchers(connections, brief(Duration::from_secs(5))))
                }
                Workload::IdleJson => alone(&|app| app.measure_idle_watchers(connections, self.options.time() / 2)),
                Workload::BesideConnects => alone(&|app| app.measure_beside_connects(connections)),
                Workload::BesideWatchers => alone(&|app| app.measure_beside_watchers(connections)),
                _ => self.measure_calls(row, &order, &proxies),
            }
            eprintln!("{}", if order.iter().all(|number| row[*number].is_running()) { "" } else { " failed" });
        }
        Ok(())
    }

    /// All peers share each trial, so a failure spoils every cell.
    fn run_sick_member(&self, round: u32, row: &mut [Cell]) {
        let mut cells: Vec<_> = row.iter_mut().filter(|cell| cell.is_running()).collect();
        if cells.is_empty() {
            return;
        }
        self.announce(round, Workload::SickMember);
        let workload = SickMember {
            lab: self.lab,
            setup: self.setup(Workload::SickMember),
            peers: cells.iter().map(|cell| &cell.peer).collect(),
            is_brief: self.options.check,
        };
        match workload.measure() {
            Ok(samples) => {
                for (cell, sample) in cells.iter_mut().zip(samples) {
                    cell.record(Ok(sample));
                }
                eprintln!();
            }
            Err(error) => {
                for cell in cells {
                    cell.outcome = Outcome::Failed(format!("{error:#}"));
                }
                eprintln!(" failed");
            }
        }
    }

    fn announce(&self, round: u32, workload: Workload) {
        let elapsed = self.started.elapsed().as_secs();
        eprint!("{}:{:02} round {}/{} {workload} ", elapsed / 60, elapsed % 60, round + 1, self.options.rounds());
    }

    fn setup(&self, workload: Workload) -> Setup<'_> {
        Setup {
            programs: &self.lab.programs,
            templates: &self.templates,
            wire: workload.wire(),
            translates: workload.translates(),
            is_under_pressure: matches!(workload, Workload::BesideBulk | Workload::SlowReaders),
            has_three_members: workload == Workload::SickMember,
            connections: self.connections(workload) + SPARE_CONNECTIONS,
        }
    }

    fn start_proxy(&self, pod: &Network, cell: &Cell) -> Result<Option<Process>> {
        pod.enter()?;
        let proxy = self.setup(cell.workload).start(&cell.peer)?;
        App::new(pod, &self.lab.outside, proxy.as_ref(), cell)?.call_once()?;
        if let Some(proxy) = proxy.as_ref().filter(|_| cell.workload == Workload::Queued) {
            sh(&format!("chrt --all-tasks --idle --pid 0 {}", proxy.pid()))?;
        }
        Ok(proxy)
    }

    fn measure_calls(&self, row: &mut [Cell], order: &[usize], proxies: &[Option<Process>]) {
        let workload = row[0].workload;
        let open = |&number: &usize| {
            let app = App::new(&self.pods[number], &self.lab.outside, proxies[number].as_ref(), &row[number])?;
            anyhow::Ok((timed_calls(&row[number])?, Session::open(app, workload, self.options.system_calls)?))
        };
        let mut sessions: Vec<_> = order.iter().map(open).collect();
        let (turns, time) = workload.turns(self.options.time());
        for _ in 0..turns {
            for slot in &mut sessions {
                if let Some(error) = slot.as_mut().ok().and_then(|(_, session)| session.take_turn(time).err()) {
                    *slot = Err(error);
                }
            }
            eprint!(".");
        }
        for (&number, session) in order.iter().zip(sessions) {
            let (cell, proxy) = (&mut row[number], proxies[number].as_ref());
            let sample = session.and_then(|(timed_before, session)| {
                let mut sample = session.finish()?;
                self.pods[number].enter()?;
                ensure_timed(cell, timed_before, sample[&Metric::Calls] as u64)?;
                if let Some(proxy) = proxy {
                    sample.insert(Metric::PeakRssMib, proxy.peak_rss_kib()? / 1024.0);
                    if matches!(workload, Workload::Bulk | Workload::StandIn | Workload::Queued) {
                        let copied = proxy::copied_percent(cell.peer.kind, proxy)?;
                        sample.extend(copied.map(|percent| (Metric::CopiedPercent, percent)));
                    }
                }
                Ok(sample)
            });
            record(cell, sample, proxy);
        }
    }

    fn measure_alone(
        &self,
        row: &mut [Cell],
        order: &[usize],
        proxies: &mut [Option<Process>],
        measure: &dyn Fn(App<'_>) -> Result<Sample>,
    ) {
        for &number in order {
            // It ends with its turn, so that etcd holds one peer's connections at a time.
            let proxy = proxies[number].take();
            let sample =
                App::new(&self.pods[number], &self.lab.outside, proxy.as_ref(), &row[number]).and_then(measure);
            record(&mut row[number], sample, proxy.as_ref());
            eprint!(".");
        }
    }

    /// For the workloads that open many.
    fn connections(&self, workload: Workload) -> u64 {
        workload.connections().min(if self.options.check { CHECK_CONNECTIONS } else { self.host.max_connections() })
    }
}

fn record(cell: &mut Cell, sample: Result<Sample>, proxy: Option<&Process>) {
    cell.record(match proxy {
        Some(proxy) => sample.map_err(|error| proxy.explain(error)),
        None => sample,
    });
}

/// The count in the current pod's latency histogram, if this cell's calls should show there.
fn timed_calls(cell: &Cell) -> Result<Option<u64>> {
    let is_l7 = cell.peer.kind.is_l7_sidecar() || cell.peer.kind.rules().is_some();
    let timed = is_l7 && !matches!(cell.workload, Workload::Watch | Workload::OwnTls);
    timed.then(|| proxy::sidecar_metric("request_duration_seconds_count")).transpose()
}

/// The sidecar gets no credit for calls that it relayed blind.
fn ensure_timed(cell: &Cell, before: Option<u64>, made: u64) -> Result<()> {
    eventually(|| {
        let Some((before, after)) = before.zip(timed_calls(cell)?) else { return Ok(()) };
        ensure!(after >= before + made, "the sidecar's count went from {before} to {after} over {made} calls");
        Ok(())
    })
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

fn obstacle(kind: Kind, workload: Workload, ktls: bool, programs: &Programs) -> Option<&'static str> {
    match kind {
        _ if !kind.takes_part_in(workload) => Some("takes no part"),
        _ if kind.needs_ktls() && !ktls => Some("this kernel has no kTLS"),
        Kind::EnvoyTcp | Kind::EnvoyH2 if programs.envoy.is_none() => Some("Envoy was not found"),
        Kind::LastRelease if programs.last_release.is_none() => {
            Some("not built with --check or --sidecar, or without git's history")
        }
        Kind::StandInSplice | Kind::StandInCopy if programs.stand_in.is_none() => Some("not built with --sidecar"),
        _ => None,
    }
}
