//! The `sick-member` workload: the calls that an app loses while one follower of three cannot serve.
//!
//! Every peer has an app of its own, and all of them meet the same fault at the same time.

mod app;
mod cluster;

use std::net::Ipv4Addr;
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};

use self::app::SteadyApp;
use self::cluster::{Cluster, Fault};
use crate::lab::{Lab, MEMBERS, SERVICE};
use crate::peer::{Kind, Peer};
use crate::proxy::Setup;
use crate::results::{Metric, Sample};

const SCENARIOS: [Scenario; 4] = [
    Scenario { metric: Metric::LostHang, fault: Fault::Hang, endpoints: &MEMBERS },
    Scenario { metric: Metric::LostCutOff, fault: Fault::CutOff, endpoints: &MEMBERS },
    Scenario { metric: Metric::LostServiceHang, fault: Fault::Hang, endpoints: &[SERVICE] },
    Scenario { metric: Metric::LostServiceCutOff, fault: Fault::CutOff, endpoints: &[SERVICE] },
];
/// On a busy machine the leader may change, and then the trial says nothing about a sick follower.
const TRIES: usize = 3;

pub struct SickMember<'a> {
    pub lab: &'a Lab,
    pub setup: Setup<'a>,
    pub peers: Vec<&'a Peer>,
    pub is_brief: bool,
}

struct Scenario {
    metric: Metric,
    fault: Fault,
    /// What the app dials.
    endpoints: &'static [Ipv4Addr],
}

enum Trial {
    /// By each peer's app.
    Lost(Vec<usize>),
    LeaderChanged,
}

impl SickMember<'_> {
    /// One sample for each peer.
    pub fn measure(&self) -> Result<Vec<Sample>> {
        let mut samples = vec![Sample::new(); self.peers.len()];
        for scenario in &SCENARIOS {
            for (sample, lost) in samples.iter_mut().zip(self.count_losses(scenario)?) {
                sample.insert(scenario.metric, lost as f64);
            }
            eprint!(".");
        }
        Ok(samples)
    }

    fn count_losses(&self, scenario: &Scenario) -> Result<Vec<usize>> {
        for _ in 0..TRIES {
            match self.try_once(scenario)? {
                Trial::Lost(lost) => return Ok(lost),
                Trial::LeaderChanged => eprint!("(an election)"),
            }
        }
        bail!("the leader changed in each of {TRIES} tries")
    }

    fn try_once(&self, scenario: &Scenario) -> Result<Trial> {
        let cluster = Cluster::start(&self.lab.programs)?;
        let sick = cluster.follower()?;
        let leaders_before = cluster.leaders_seen(sick)?;
        // An app whose one connection leads to a healthy member has nothing to lose.
        cluster.serve(&[MEMBERS[sick]])?;

        let mut proxies = Vec::new();
        let mut apps = Vec::new();
        for (number, peer) in self.peers.iter().enumerate() {
            let pod = self.lab.add_pod_behind(&cluster.router, number, peer.kind != Kind::Direct)?;
            pod.enter()?;
            proxies.push(self.setup.start(peer).with_context(|| peer.name.clone())?);
            apps.push(SteadyApp::start(&self.lab.programs, peer, scenario.endpoints)?);
        }
        self.wait_until_served(&mut apps).context("before the fault")?;
        cluster.serve(&MEMBERS)?;

        let start = SystemTime::now();
        cluster.begin(scenario.fault, sick)?;
        sleep(Duration::from_secs(if self.is_brief { 2 } else { 15 }));
        cluster.end(scenario.fault, sick)?;
        // Calls also fail while the member catches up.
        sleep(Duration::from_secs(if self.is_brief { 0 } else { 15 }));
        let counted = start..SystemTime::now();

        let mut lost = Vec::new();
        for (app, peer) in apps.iter_mut().zip(&self.peers) {
            let count = app.lost_during(&counted).with_context(|| peer.name.clone())?;
            ensure!(count > 0 || peer.kind != Kind::Direct, "the fault cost the app with no proxy nothing");
            lost.push(count);
        }
        if self.is_brief {
            return Ok(Trial::Lost(lost));
        }
        self.wait_until_served(&mut apps).context("after the fault")?;
        if cluster.leaders_seen(sick)? != leaders_before {
            return Ok(Trial::LeaderChanged);
        }
        Ok(Trial::Lost(lost))
    }

    fn wait_until_served(&self, apps: &mut [SteadyApp]) -> Result<()> {
        for (app, peer) in apps.iter_mut().zip(&self.peers) {
            app.wait_until_served().with_context(|| peer.name.clone())?;
        }
        Ok(())
    }
}
