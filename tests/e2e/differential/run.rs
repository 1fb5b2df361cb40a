//! Plays a script once, in a lab of its own, and records what the app saw and what the clusters hold.

use std::time::{Duration, Instant};

use super::apps::{Apps, Goal, History};
use super::client::{Call, Outcome, Transport};
use super::script::{Features, Script, Setup, Step};
use super::servers::Servers;
use super::store::{Store, steady_keys_in_b};
use crate::lab::{Lab, Sidecar, sh, steady, wait_at_most, write};

const ALLOW_EVERYTHING: &str = r#"
rules:
  - allow: [read, watch, write, deleteRange, lock]
    prefix: ""
  - allow: [lease, metrics]
"#;

pub struct Run {
    /// In the script's order.
    pub outcomes: Vec<Outcome>,
    pub logs: [(Store, Vec<String>); 4],
    pub apps: History,
    pub steady_keys_in_b: u64,
    pub sidecar_log: String,
}

pub fn run(script: &Script, transport: Transport) -> Run {
    let lab = Lab::new();
    steady::install();
    let mut servers = Servers::start(&lab, &script.setup);
    let mut sidecar = (transport == Transport::Captured).then(|| start_sidecar(&lab, &script.setup));
    let mut sidecar_log = String::new();
    let mut apps = Apps::start(transport, script.setup.slow_watches);
    let mut outcomes = Vec::new();
    let mut last_event = Instant::now();
    for step in &script.steps {
        match step {
            Step::Event(event) => {
                servers.apply(*event);
                last_event = Instant::now();
            }
            Step::Calls(calls) => outcomes.extend(make_together(calls, transport)),
            Step::Mark => _ = servers.mark(),
            Step::Lasts(length) => std::thread::sleep(length.saturating_sub(last_event.elapsed())),
            Step::Burst => apps.burst(),
            Step::NewSidecar => {
                if let Some(old) = &mut sidecar {
                    old.kill();
                    sidecar_log += &old.output();
                    *old = start_sidecar(&lab, &script.setup);
                }
            }
            Step::Recovers(_) => {
                let repaired_at = steady::now() - last_event.elapsed().as_secs_f64();
                apps.end_episode(&Goal { repaired_at, revision: servers.mark() });
                if let Some(sidecar) = &sidecar {
                    wait_until_none_is_avoided(sidecar);
                }
            }
        }
    }
    let apps = apps.stop(servers.mark());
    // Every fault is repaired by now. A request that the sidecar still holds gets its chance to land.
    if let Some(sidecar) = &sidecar {
        sidecar.expect("connections_active", 0);
        sidecar_log += &sidecar.output();
    }
    Run {
        outcomes,
        logs: Store::ALL.map(|store| (store, store.log(&lab))),
        apps,
        steady_keys_in_b: steady_keys_in_b(&lab),
        sidecar_log,
    }
}

impl Run {
    /// The stores that hold the call's write.
    pub fn landed(&self, call: Call) -> impl Iterator<Item = Store> {
        self.logs.iter().filter(move |(_, log)| log.contains(&call.value())).map(|(store, _)| *store)
    }
}

fn start_sidecar(lab: &Lab, setup: &Setup) -> Sidecar {
    let feature = match setup.features {
        Features::None => "",
        Features::AccessLog => {
            sh("install -o 2379 /dev/null access.log").ok();
            "--access-log=access.log"
        }
        Features::Policy => {
            write("policy.yaml", ALLOW_EVERYTHING);
            "--policy=policy.yaml"
        }
    };
    lab.sidecar(&format!("{} {feature}", setup.sidecar_flags))
}

/// Otherwise the next fault could hit the member that calls are still being steered to.
fn wait_until_none_is_avoided(sidecar: &Sidecar) {
    wait_at_most(Duration::from_secs(10), || sidecar.metrics().sum("member_avoided") == 0.0);
}

fn make_together(calls: &[Call], transport: Transport) -> Vec<Outcome> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = calls.iter().map(|call| scope.spawn(move || call.make(transport))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
