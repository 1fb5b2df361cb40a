//! Turns a seed into a script: faults in a random order, with calls during and after each.

use std::time::Duration;

use fastrand::Rng;

use super::client::{Call, Client};
use super::topology::{
    ADDRESSES, Address, B, Certificate, Event, Health, MEMBERS_OF_A, SERVERS, SERVICE_NAME, Server, Target, Topology,
};

pub struct Script {
    pub setup: Setup,
    pub steps: Vec<Step>,
}

#[derive(Debug)]
pub struct Setup {
    /// Certificates hold the server's first IP address as well as its names.
    pub ip_in_certificates: bool,
    /// B has A's cluster id, and the member id of A's first member, as a clone of A would.
    pub twins: bool,
    pub sidecar_flags: String,
    pub features: Features,
    /// How many watches the grpcio app reads slowly.
    pub slow_watches: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Features {
    None,
    AccessLog,
    /// One that allows everything.
    Policy,
}

const FEATURES: [Features; 3] = [Features::None, Features::AccessLog, Features::Policy];

pub enum Step {
    Event(Event),
    /// They run at the same time, and all end before the next step.
    Calls(Vec<Call>),
    /// Gives every watch an event. An idle connection that a fault has broken shows it only then.
    Mark,
    /// Waits until the last event is this old.
    Lasts(Duration),
    /// Many new connections to all members of A.
    Burst,
    /// As in a new pod, the sidecar knows nothing of who had an address before.
    NewSidecar,
    /// Waits until the long-lived apps work again, which ends the episode.
    Recovers(Episode),
}

/// One fault, from its start until the long-lived apps have recovered.
#[derive(Clone, Copy)]
pub struct Episode {
    pub fault: Fault,
    /// How many times it ends connections, whoever does their TLS.
    pub breaks: usize,
    /// How many members it cuts off from the pod, while others answer.
    pub cuts: usize,
}

impl Script {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let short = SHORT_SCRIPTS.iter().find(|(short_seed, _)| *short_seed == seed);
        // Any eight seeds in a row have every setup, and any 24 have each with all the features.
        let setup = Setup {
            ip_in_certificates: seed & 1 != 0,
            twins: seed & 2 != 0,
            sidecar_flags: match (seed + (seed >> 2)) & 1 {
                0 => String::new(),
                _ => format!("--endpoints={SERVICE_NAME}:2379"),
            },
            features: FEATURES[seed as usize % FEATURES.len()],
            slow_watches: if short.is_some() { 1 } else { 20 },
        };
        let mut faults = match short {
            Some((_, faults)) => faults.to_vec(),
            None => FAULTS.to_vec(),
        };
        rng.shuffle(&mut faults);
        let mut generator =
            Generator { rng, topology: Topology::new(), script: Self { setup, steps: Vec::new() }, calls: 0 };
        generator.episode(Fault::None);
        for fault in faults {
            generator.episode(fault);
        }
        generator.script
    }

    pub fn episodes(&self) -> Vec<Episode> {
        let episode = |step: &Step| if let Step::Recovers(episode) = step { Some(*episode) } else { None };
        self.steps.iter().filter_map(episode).collect()
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// Every script begins with it, so that the long-lived apps have started before any call is timed.
    None,
    Unhealthy(Health),
    /// A member moves to the vacant address, and B takes the one that it left.
    RecycledAddress,
    /// Two members of A trade addresses.
    SwappedAddresses,
    BadCertificate,
    GracefulRestart,
    LongPause,
    /// Of the pod's whole network.
    Outage,
    Burst,
}

const LONG_PAUSE: Duration = Duration::from_secs(10);
const OUTAGE: Duration = Duration::from_secs(12);

const FAULTS: [Fault; 11] = [
    Fault::Unhealthy(Health::Killed),
    Fault::Unhealthy(Health::Paused),
    Fault::Unhealthy(Health::CutFromPod),
    Fault::Unhealthy(Health::CutFromPeers),
    Fault::RecycledAddress,
    Fault::SwappedAddresses,
    Fault::BadCertificate,
    Fault::GracefulRestart,
    Fault::LongPause,
    Fault::Outage,
    Fault::Burst,
];

/// The seeds that `make test` runs have one slow fault each, and few others. Any other seed has them all.
const SHORT_SCRIPTS: [(u64, &[Fault]); 3] = [
    (1, &[Fault::LongPause, Fault::RecycledAddress, Fault::Unhealthy(Health::CutFromPod)]),
    (2, &[Fault::Outage, Fault::SwappedAddresses, Fault::Burst]),
    (3, &[Fault::GracefulRestart, Fault::BadCertificate]),
];

struct Generator {
    rng: Rng,
    topology: Topology,
    script: Script,
    calls: usize,
}

impl Generator {
    fn episode(&mut self, fault: Fault) {
        let first_step = self.script.steps.len();
        // The faults of one fixed member hit member 0, which every long-lived app uses.
        match fault {
            Fault::None => {}
            Fault::Burst => self.script.steps.push(Step::Burst),
            Fault::GracefulRestart => {
                self.happen(&[Event::Stops(0)]);
                self.calls_around(0);
                self.happen(&[Event::Becomes(0, Health::Up)]);
                self.calls_around(0);
            }
            Fault::LongPause => {
                self.happen(&[Event::Becomes(0, Health::Paused)]);
                self.calls_around(0);
                self.script.steps.push(Step::Lasts(LONG_PAUSE));
                self.happen(&[Event::Becomes(0, Health::Up)]);
                self.calls_around(0);
            }
            Fault::Outage => {
                self.happen(&[Event::OutageBegins]);
                self.script.steps.push(Step::Lasts(OUTAGE));
                self.happen(&[Event::OutageEnds]);
                self.calls_around(0);
            }
            _ => self.fault_of_any_member(fault),
        }
        let mut episode = Episode { fault, breaks: 0, cuts: 0 };
        for step in &self.script.steps[first_step..] {
            match step {
                Step::Event(Event::Becomes(_, Health::Killed) | Event::Stops(_)) | Step::NewSidecar => {
                    episode.breaks += 1
                }
                // Two addresses change hands.
                Step::Event(Event::Moves(..)) => episode.breaks += 2,
                Step::Event(Event::Becomes(_, Health::CutFromPod)) => episode.cuts += 1,
                _ => {}
            }
        }
        self.script.steps.push(Step::Recovers(episode));
    }

    /// A fault, calls that meet it, its repair, and calls that find it repaired.
    fn fault_of_any_member(&mut self, fault: Fault) {
        // Member 0 has the Service's first address, so only its faults make a client fail over.
        let member = if self.rng.bool() { 0 } else { self.rng.usize(MEMBERS_OF_A) };
        let other = (member + self.rng.usize(1..3)) % 3;
        let address = self.topology.address;
        let (mut breaks, mut repairs) = match fault {
            Fault::Unhealthy(health) => {
                (vec![Event::Becomes(member, health)], vec![Event::Becomes(member, Health::Up)])
            }
            Fault::RecycledAddress => {
                let vacant = ADDRESSES.into_iter().find(|address| self.topology.holder(*address).is_none()).unwrap();
                let moves = vec![Event::Moves(member, vacant), Event::Moves(B, address[member]), Event::Published(B)];
                (moves, vec![Event::Published(member)])
            }
            Fault::SwappedAddresses => {
                (vec![Event::Moves(member, address[other])], vec![Event::Published(member), Event::Published(other)])
            }
            Fault::BadCertificate => {
                let bad = self.rng.choice([Certificate::Expired, Certificate::FromAnotherCa]).unwrap();
                // A running member would go on resuming the sessions that it began with its valid certificate.
                let restart_with = |certificate| {
                    let becomes = |health| Event::Becomes(member, health);
                    vec![becomes(Health::Killed), Event::ServerCertificate(member, certificate), becomes(Health::Up)]
                };
                (restart_with(bad), restart_with(Certificate::Valid))
            }
            _ => unreachable!("{fault:?} has a script of its own"),
        };
        match self.rng.usize(..4) {
            0 => breaks.push(Event::NewClientCertificate),
            1 => breaks.push(Event::ServerCertificate(other, Certificate::Valid)),
            // A second fault, which leaves A its quorum.
            2 if !matches!(fault, Fault::Unhealthy(Health::CutFromPod)) => {
                breaks.push(Event::Becomes(other, Health::CutFromPod));
                repairs.push(Event::Becomes(other, Health::Up));
            }
            _ => {}
        }
        self.happen(&breaks);
        self.calls_around(member);
        if matches!(fault, Fault::RecycledAddress) && self.script.setup.ip_in_certificates {
            self.new_pod_dials(address[member]);
        }
        self.happen(&repairs);
        self.calls_around(member);
    }

    fn happen(&mut self, events: &[Event]) {
        for event in events {
            self.topology.apply(*event);
            self.script.steps.push(Step::Event(*event));
        }
        self.script.steps.push(Step::Mark);
    }

    /// With no memory of the address, only the certificate can tell the sidecar that B has taken it.
    fn new_pod_dials(&mut self, address: Address) {
        if MEMBERS_OF_A.contains(&address) {
            let target = Target::Ip(address);
            // B is up, so the refusal is prompt, and a wrong acceptance must get its time.
            let write = |client| Call { waits: true, ..self.call(client, target, true) };
            let calls = [Client::Etcdctl, Client::CurlJson].map(write).to_vec();
            self.script.steps.extend([Step::NewSidecar, Step::Calls(calls)]);
        }
    }

    /// Writes to `member` and calls the Service, over both protocols, so that no fault goes unmet. The rest is random.
    fn calls_around(&mut self, member: Server) {
        // No policy allows etcd's own v2 store.
        let has_v2 = crate::lab::has_v2_store() && self.script.setup.features != Features::Policy;
        let v2 = if has_v2 { Client::CurlV2 } else { Client::CurlJson };
        let curl = self.rng.choice([Client::CurlJson, v2]).unwrap();
        let any_client = self.rng.choice([Client::Etcdctl, Client::CurlJson, v2]).unwrap();
        let any_server = self.rng.usize(SERVERS);
        let mut plan = vec![
            (Client::Etcdctl, self.one_server(member), true),
            (v2, self.one_server(member), true),
            (Client::Etcdctl, Target::Service, self.rng.bool()),
            (curl, Target::Service, self.rng.bool()),
            (any_client, self.one_server(any_server), self.rng.usize(..3) == 0),
        ];
        // etcdctl uses whichever endpoint is ready first. If one of them cannot commit, its outcome is luck.
        if !self.topology.health.contains(&Health::CutFromPeers) {
            plan.push((Client::Etcdctl, Target::List, self.rng.bool()));
        }
        let calls = plan.into_iter().map(|(client, target, writes)| self.call(client, target, writes)).collect();
        self.script.steps.push(Step::Calls(calls));
    }

    fn one_server(&mut self, server: Server) -> Target {
        let by_ip = self.script.setup.ip_in_certificates && self.rng.usize(..3) == 0;
        if by_ip { Target::Ip(server) } else { Target::Name(server) }
    }

    fn call(&mut self, client: Client, target: Target, writes: bool) -> Call {
        self.calls += 1;
        // Go's dialler gives a silent address more time than any call here has.
        let answerable = self.topology.should_answer(target, client != Client::Etcdctl);
        Call {
            number: self.calls,
            client,
            target,
            writes,
            answerable,
            waits: answerable,
            deliverable: self.topology.can_deliver(target),
        }
    }
}
