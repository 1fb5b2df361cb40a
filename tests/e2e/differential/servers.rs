//! Two real etcd clusters with one CA, and the network and DNS between them and the pod.
//!
//! Server N always listens at address N. NAT decides which server the pod finds at an address, so a move
//! needs no restart, and the test can always reach every server from outside the pod.

use super::script::Setup;
use super::store::{header, put_marker};
use super::topology::{
    ADDRESSES, B, Certificate, Event, Health, MEMBERS_OF_A, SERVERS, SERVICE_NAME, Server, Topology, ip, name,
};
use crate::lab::{Ca, Cluster, ClusterPlan, Lab, Leaf, Process, eventually, sh, spawn};

pub struct Servers<'a> {
    lab: &'a Lab,
    setup: &'a Setup,
    topology: Topology,
    a: Cluster<'a>,
    _b: Process,
}

impl<'a> Servers<'a> {
    pub fn start(lab: &'a Lab, setup: &'a Setup) -> Self {
        lab.outside(|| sh(&format!("ip address add {}/16 dev hosts", ip(ADDRESSES.end - 1))).ok());
        SERVERS.for_each(|server| issue(lab, setup, server, Certificate::Valid));
        // B starts first, since a twin calls A's peer URLs until it has become a cluster of its own.
        let b = lab.outside(|| start_b(setup.twins));
        let a = lab.cluster_with(ClusterPlan {
            names: &[],
            advertise: "https://etcd-#.a.lab:2379",
            // Without it, a member that comes back would unseat the leader in the middle of the next calls.
            flags: "--pre-vote",
            ..ClusterPlan::default()
        });
        let servers = Self { lab, setup, topology: Topology::new(), a, _b: b };
        servers.write_dns();
        servers.write_rules();
        servers.wait_for_quorum();
        let cluster_id = |server| eventually(|| header(lab, server))["cluster_id"].take();
        assert_eq!(cluster_id(0) == cluster_id(B), setup.twins, "only twins have the same cluster id");
        servers
    }

    /// Returns once the clusters have settled, so that no call's outcome depends on the timing of an election.
    pub fn apply(&mut self, event: Event) {
        let before = self.topology.health;
        self.topology.apply(event);
        match event {
            Event::Becomes(server, health) => {
                self.write_rules();
                match (before[server], health) {
                    (_, Health::Killed) => self.a.members[server].kill(),
                    (Health::Killed, _) => self.a.restart(server),
                    (_, Health::Paused) => self.a.freeze(server),
                    (Health::Paused, _) => self.a.thaw(server),
                    (Health::CutFromPod, _) | (_, Health::CutFromPod) => return,
                    _ => {}
                }
                self.wait_for_quorum();
            }
            Event::Stops(server) => {
                self.a.stop_gracefully(server);
                self.wait_for_quorum();
            }
            Event::Moves(..) | Event::OutageBegins | Event::OutageEnds => self.write_rules(),
            Event::Published(_) => self.write_dns(),
            Event::ServerCertificate(server, certificate) => issue(self.lab, self.setup, server, certificate),
            Event::NewClientCertificate => self.lab.ca.issue("tls/tls", Leaf::client("app")),
        }
    }

    /// Gives every watch an event, and returns its revision.
    pub fn mark(&self) -> u64 {
        let member = MEMBERS_OF_A.into_iter().find(|member| self.can_answer(*member)).unwrap();
        eventually(|| put_marker(self.lab, member))
    }

    fn wait_for_quorum(&self) {
        for member in MEMBERS_OF_A {
            if self.can_answer(member) {
                eventually(|| header(self.lab, member));
            }
        }
    }

    /// The JSON gateway shows the member's certificate to the member itself, so it needs a valid one.
    fn can_answer(&self, member: Server) -> bool {
        matches!(self.topology.health[member], Health::Up | Health::CutFromPod)
            && self.topology.certificate[member] == Certificate::Valid
    }

    fn write_dns(&self) {
        let line = |server: Server, name: &str| format!("{} {name}\n", ip(self.topology.in_dns[server]));
        // B's line is first, so an address that it takes over has B's reverse name.
        let own_names = SERVERS.rev().map(|server| line(server, &name(server)));
        let service = MEMBERS_OF_A.map(|member| line(member, SERVICE_NAME));
        self.lab.set_hosts(&own_names.chain(service).collect::<String>());
    }

    fn write_rules(&self) {
        const RESET: &str = "-j REJECT --reject-with tcp-reset";
        let (mut nat, mut filter) = (String::new(), String::new());
        if self.topology.outage {
            filter += "-A INPUT -i hosts -j DROP\n-A OUTPUT -o hosts -j DROP\n";
        }
        for address in ADDRESSES {
            let dialled = format!("-A INPUT -i hosts -p tcp -m conntrack --ctorigdst {}", ip(address));
            let Some(server) = self.topology.holder(address) else {
                filter += &format!("{dialled} {RESET}\n");
                continue;
            };
            nat += &format!("-A PREROUTING -i hosts -d {} -j DNAT --to-destination {}\n", ip(address), ip(server));
            if self.topology.health[server] == Health::CutFromPod {
                filter += &format!("{dialled} -j DROP\n-A OUTPUT -o hosts -s {} -j DROP\n", ip(server));
            }
            // The new holder of an address knows nothing of the connections to the last one.
            filter += &format!("{dialled} ! -d {} {RESET}\n", ip(server));
            // Resets rather than drops, so that the peers do not wait out TCP's backoff after the repair.
            if self.topology.health[server] == Health::CutFromPeers {
                filter += &format!("-A OUTPUT -p tcp -d {} --dport 2380 {RESET}\n", ip(server));
                filter +=
                    &format!("-A OUTPUT -p tcp -m multiport --ports 2380 -m owner --gid-owner 10{server} {RESET}\n");
            }
        }
        let script = format!("iptables-restore <<END\n*nat\n{nat}COMMIT\n*filter\n{filter}COMMIT\nEND");
        self.lab.outside(|| sh(&script).ok());
    }
}

/// etcd reads its certificate for every handshake, so a new one takes effect at once.
fn issue(lab: &Lab, setup: &Setup, server: Server, certificate: Certificate) {
    let (name, ip, file) = (name(server), ip(server), format!("etcd-{server}"));
    let mut names = vec![name.as_str(), if server == B { "b.lab" } else { SERVICE_NAME }];
    names.extend(setup.ip_in_certificates.then_some(ip.as_str()));
    let leaf = Leaf::server(&names);
    match certificate {
        Certificate::Valid => lab.ca.issue(&file, leaf),
        Certificate::Expired => lab.ca.issue(&file, leaf.valid_for_days(-1)),
        Certificate::FromAnotherCa => Ca::new("another-ca").issue(&file, leaf),
    }
}

/// etcd's ids are hashes of the peer URLs and the token. So a twin is founded with A's, and then drops its peers.
fn start_b(twin: bool) -> Process {
    let peers: Vec<_> = MEMBERS_OF_A.map(|member| format!("etcd-{member}=http://{}:2380", ip(member))).collect();
    let (peer_url, peers) = match twin {
        true => (format!("http://{}:2380", ip(0)), peers.join(",")),
        false => (format!("http://{}:2380", ip(B)), format!("etcd-0=http://{}:2380", ip(B))),
    };
    let command = format!(
        "etcd --name etcd-0 --data-dir data-b --logger zap --enable-v2 --heartbeat-interval 20 --election-timeout 100 \
         --listen-client-urls https://{ip}:2379 --advertise-client-urls https://{name}:2379 \
         --listen-peer-urls http://{ip}:2380 --initial-advertise-peer-urls {peer_url} \
         --initial-cluster {peers} --initial-cluster-token build-0 \
         --client-cert-auth --trusted-ca-file ca.crt --cert-file etcd-{B}.crt --key-file etcd-{B}.key",
        ip = ip(B),
        name = name(B),
    );
    if twin {
        // By its second election it has written the founding members to its log. With pre-votes it would hold none.
        spawn(&format!("{command} --pre-vote=false")).wait_for("became candidate at term 3");
    }
    let b = spawn(&format!("{command} --force-new-cluster={twin}"));
    b.wait_for("serving client traffic");
    b
}
