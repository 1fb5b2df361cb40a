//! Turns a seed into a script: every kind of fault once, in a random order, with calls during and after each.

use fastrand::Rng;

use super::client::{Call, Client};
use super::topology::{
    ADDRESSES, B, Certificate, Event, Health, MEMBERS_OF_A, SERVERS, SERVICE_NAME, Server, Target, Topology,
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
}

pub enum Step {
    Event(Event),
    /// They run at the same time, and all end before the next step.
    Calls(Vec<Call>),
}

impl Script {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        // Any eight seeds in a row have every setup.
        let setup = Setup {
            ip_in_certificates: seed & 1 != 0,
            twins: seed & 2 != 0,
            sidecar_flags: match (seed + (seed >> 2)) & 1 {
                0 => String::new(),
                _ => format!("--endpoints={SERVICE_NAME}:2379"),
            },
        };
        let mut faults = FAULTS;
        rng.shuffle(&mut faults);
        let mut generator =
            Generator { rng, topology: Topology::new(), script: Self { setup, steps: Vec::new() }, calls: 0 };
        generator.calls_around(0);
        faults.into_iter().for_each(|fault| generator.episode(fault));
        generator.script
    }
}

#[derive(Clone, Copy)]
enum Fault {
    Unhealthy(Health),
    /// A member moves to the vacant address, and B takes the one that it left.
    RecycledAddress,
    /// Two members of A trade addresses.
    SwappedAddresses,
    BadCertificate,
}

const FAULTS: [Fault; 7] = [
    Fault::Unhealthy(Health::Killed),
    Fault::Unhealthy(Health::Paused),
    Fault::Unhealthy(Health::CutFromPod),
    Fault::Unhealthy(Health::CutFromPeers),
    Fault::RecycledAddress,
    Fault::SwappedAddresses,
    Fault::BadCertificate,
];

struct Generator {
    rng: Rng,
    topology: Topology,
    script: Script,
    calls: usize,
}

impl Generator {
    /// A fault, calls that meet it, its repair, and calls that find it repaired.
    fn episode(&mut self, fault: Fault) {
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
        for events in [breaks, repairs] {
            for event in events {
                self.topology.apply(event);
                self.script.steps.push(Step::Event(event));
            }
            self.calls_around(member);
        }
    }

    /// Writes to `member` and calls the Service, over both protocols, so that no fault goes unmet. The rest is random.
    fn calls_around(&mut self, member: Server) {
        let v2 = if crate::lab::has_v2_store() { Client::CurlV2 } else { Client::CurlJson };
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
        Call {
            number: self.calls,
            client,
            target,
            writes,
            // Go's dialler gives a silent address more time than any call here has.
            waits: self.topology.should_answer(target, client != Client::Etcdctl),
            deliverable: self.topology.can_deliver(target),
        }
    }
}
