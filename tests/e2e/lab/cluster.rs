//! Real etcd members that demand client certificates. Member N is `etcd-N`, at `10.79.0.1N`.

use std::net::TcpStream;
use std::time::Duration;

use nix::sys::signal::Signal;

use super::process::Output;
use super::{Lab, Leaf, Process, SERVICE, eventually, path, patience, sh, spawn, wait_at_most};

/// In every text here, `#` stands for the member's number.
#[derive(Clone)]
pub struct ClusterPlan {
    pub size: usize,
    /// The subject alternative names of a member's certificate. None keeps an `etcd-#.crt` that is there.
    pub names: &'static [&'static str],
    pub advertise: &'static str,
    pub peer_host: &'static str,
    pub flags: &'static str,
    /// Runs member 0 inside the pod, which takes its address, and has it listen on loopback too.
    pub first_in_pod: bool,
}

impl Default for ClusterPlan {
    fn default() -> Self {
        Self {
            size: 3,
            names: &["10.79.0.1#", "fd79::1#", "10.79.0.100"],
            advertise: "https://10.79.0.1#:2379",
            peer_host: "10.79.0.1#",
            flags: "",
            first_in_pod: false,
        }
    }
}

pub struct Cluster<'a> {
    lab: &'a Lab,
    plan: ClusterPlan,
    pub members: Vec<Process>,
    builds: usize,
}

impl Lab {
    pub fn cluster(&self, size: usize) -> Cluster<'_> {
        self.cluster_with(ClusterPlan { size, ..ClusterPlan::default() })
    }

    pub fn cluster_with(&self, plan: ClusterPlan) -> Cluster<'_> {
        self.ca.issue("root", Leaf::client("root"));
        if plan.first_in_pod {
            self.outside(|| sh("ip address del 10.79.0.10/16 dev hosts; ip address del fd79::10/64 dev hosts").ok());
            sh("ip address add 10.79.0.10/16 dev eth0; ip address add fd79::10/64 dev eth0").ok();
        }
        let mut cluster = Cluster { lab: self, plan, members: Vec::new(), builds: 0 };
        cluster.start();
        cluster
    }
}

impl Cluster<'_> {
    /// Ends every member, and starts a new cluster with the same names and URLs.
    pub fn rebuild(&mut self) {
        self.builds += 1;
        self.wipe();
    }

    /// The same, and with the same ids.
    pub fn wipe(&mut self) {
        self.members.clear();
        sh("rm -r data-?").ok();
        self.start();
    }

    /// Ends a member, and gives its address to a cluster of one with the same CA, named `stranger`.
    pub fn replace_with_stranger(&mut self, number: usize, names: &[&str]) {
        self.members[number].kill();
        if !names.is_empty() {
            self.lab.ca.issue(&format!("etcd-{number}"), Leaf::server(names));
        }
        let command = "etcd --name stranger --data-dir data-stranger --logger zap --enable-v2 \
             --listen-client-urls https://10.79.0.1#:2379 --advertise-client-urls https://stranger.lab:2379 \
             --listen-peer-urls http://127.0.0.1:2390 --initial-advertise-peer-urls http://127.0.0.1:2390 \
             --initial-cluster stranger=http://127.0.0.1:2390 --heartbeat-interval 20 --election-timeout 100 \
             --client-cert-auth --trusted-ca-file ca.crt --cert-file etcd-#.crt --key-file etcd-#.key";
        self.members[number] = self.lab.outside(|| spawn(&command.replace('#', &number.to_string())));
        self.wait_until_serving(number);
        // If it was the leader, a write that the others take before their election would be lost.
        if self.members.len() >= 3 && self.members.iter_mut().all(|member| member.exit_status().is_none()) {
            for other in (0..self.members.len()).filter(|other| *other != number) {
                eventually(|| self.admin(other, "--command-timeout 1s get a").result());
            }
        }
    }

    pub fn address(number: usize) -> String {
        format!("10.79.0.1{number}:2379")
    }

    /// Runs etcdctl as the user `root`, straight to a member and from outside the pod.
    pub fn admin(&self, number: usize, arguments: &str) -> Output {
        let tls = "--insecure-skip-tls-verify --cert root.crt --key root.key";
        self.lab.outside(|| sh(&format!("etcdctl --endpoints https://{} {tls} {arguments}", Self::address(number))))
    }

    pub fn id(&self, number: usize) -> u64 {
        self.status(number)["header"]["member_id"].as_u64().unwrap()
    }

    pub fn leader(&self) -> usize {
        eventually(|| {
            let leader = self.status(0)["leader"].as_u64();
            (0..self.plan.size).find(|number| Some(self.id(*number)) == leader).ok_or("there is no leader".into())
        })
    }

    /// Turns auth on, with a user `app` that may use the keys under `/app/`.
    pub fn enable_auth(&self) {
        for command in [
            "user add root:secret",
            "role add root",
            "user grant-role root root",
            "user add app:secret",
            "role add app",
            "role grant-permission app --prefix readwrite /app/",
            "user grant-role app app",
            "auth enable",
        ] {
            self.admin(0, command).ok();
        }
    }

    /// Makes [`SERVICE`] lead to each member in turn, as kube-proxy would.
    pub fn add_service(&self) {
        let ip = SERVICE.split(':').next().unwrap();
        for number in 0..self.plan.size {
            let share = format!("-m statistic --mode nth --every {} --packet 0", self.plan.size - number);
            let rule = format!("-d {ip} -p tcp {share} -j DNAT --to-destination {}", Self::address(number));
            self.lab.outside(|| sh(&format!("iptables -t nat -A PREROUTING {rule}")).ok());
        }
    }

    /// Drops every packet between the pod and a member; its peers still reach it.
    pub fn black_hole(&self, number: usize) {
        let ip = format!("10.79.0.1{number}");
        self.lab.outside(|| {
            sh(&format!("iptables -A INPUT -i hosts -d {ip} -j DROP; iptables -A OUTPUT -o hosts -s {ip} -j DROP")).ok()
        });
    }

    /// Drops a member's peer traffic in both directions; the pod still reaches it.
    pub fn cut_off_from_peers(&self, number: usize) {
        let rule = "iptables -A OUTPUT -o lo -p tcp";
        let script =
            format!("{rule} -d 10.79.0.1{number} --dport 2380 -j DROP; {rule} -m owner --gid-owner 10{number} -j DROP");
        self.lab.outside(|| sh(&script).ok());
    }

    pub fn restore_network(&self) {
        self.lab.outside(|| sh("iptables -F").ok());
    }

    /// Stops the process, while its kernel goes on answering.
    pub fn freeze(&self, number: usize) {
        self.members[number].signal(Signal::SIGSTOP);
        // The signal takes effect thread by thread.
        let threads = format!("/proc/{}/task/*/status", self.members[number].pid());
        eventually(|| sh(&format!("! grep -h ^State {threads} | grep -v stopped")).result());
    }

    pub fn thaw(&self, number: usize) {
        self.members[number].signal(Signal::SIGCONT);
    }

    /// Ends a member as Kubernetes would. It finishes the calls that it has, and waits some seconds for streams.
    /// It is killed if that takes longer than a pod's default grace period.
    pub fn stop_gracefully(&mut self, number: usize) {
        let member = &mut self.members[number];
        member.signal(Signal::SIGTERM);
        wait_at_most(Duration::from_secs(30), || member.exit_status().is_some());
        member.kill();
    }

    pub fn restart(&mut self, number: usize) {
        self.members[number].kill();
        self.members[number] = self.launch(number, "existing");
        self.wait_until_serving(number);
    }

    /// Takes a member out of the cluster, and adds a new one with the same name and URLs.
    pub fn replace(&mut self, number: usize) {
        let (id, other) = (self.id(number), (number + 1) % self.plan.size);
        self.members[number].kill();
        eventually(|| self.admin(other, &format!("member remove {id:x}")).result());
        eventually(|| {
            self.admin(other, &format!("member add etcd-{number} --peer-urls {}", self.peer_url(number))).result()
        });
        sh(&format!("rm -r data-{number}")).ok();
        self.restart(number);
    }

    /// The sum of the member's own series whose names and labels match a regular expression.
    pub fn metric(&self, number: usize, pattern: &str) -> f64 {
        let url = format!("https://{}/metrics", Self::address(number));
        let lines = self
            .lab
            .outside(|| sh(&format!("curl -fsSk --cert root.crt --key root.key {url} | grep -E '^{pattern}'")).ok());
        lines.lines().map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap()).sum()
    }

    /// Adds a member, with `flags` for `etcdctl member add`.
    pub fn grow(&mut self, flags: &str) {
        let number = self.plan.size;
        // etcd takes no new member until the others have been connected for five seconds.
        eventually(|| {
            self.admin(0, &format!("member add etcd-{number} --peer-urls {} {flags}", self.peer_url(number))).result()
        });
        self.plan.size += 1;
        self.members.push(self.launch(number, "existing"));
        self.wait_until_serving(number);
    }

    fn start(&mut self) {
        self.members = (0..self.plan.size).map(|number| self.launch(number, "new")).collect();
        (0..self.plan.size).for_each(|number| self.wait_until_serving(number));
    }

    fn status(&self, number: usize) -> serde_json::Value {
        serde_json::from_str::<serde_json::Value>(&self.admin(number, "endpoint status -w json").ok()).unwrap()[0]["Status"].take()
    }

    fn peer_url(&self, number: usize) -> String {
        format!("http://{}:2380", self.plan.peer_host).replace('#', &number.to_string())
    }

    fn launch(&self, number: usize, state: &str) -> Process {
        let ClusterPlan { size, names, advertise, flags, first_in_pod, .. } = self.plan;
        let fill = |text: &str| text.replace('#', &number.to_string());
        if !names.is_empty() {
            let names: Vec<_> = names.iter().map(|name| fill(name)).collect();
            self.lab.ca.issue(&fill("etcd-#"), Leaf::server(&names.iter().map(String::as_str).collect::<Vec<_>>()));
        }
        let in_pod = first_in_pod && number == 0;
        let peers: Vec<_> = (0..size).map(|peer| format!("etcd-{peer}={}", self.peer_url(peer))).collect();
        // Its own group lets a rule pick out the member's connections.
        let command = fill(&format!(
            "setpriv --regid 10# --clear-groups etcd --name etcd-# --data-dir {data} --logger zap --enable-v2 \
             --listen-client-urls https://10.79.0.1#:2379,https://[fd79::1#]:2379{loopback} --advertise-client-urls {advertise} \
             --listen-peer-urls http://10.79.0.1#:2380 --initial-advertise-peer-urls {peer} \
             --initial-cluster {peers} --initial-cluster-token build-{builds} --initial-cluster-state {state} --heartbeat-interval 50 --election-timeout {election} \
             --client-cert-auth --trusted-ca-file ca.crt --cert-file etcd-#.crt --key-file etcd-#.key {flags}",
            data = path("data-#"),
            loopback = if in_pod { ",https://127.0.0.1:2379" } else { "" },
            peer = self.peer_url(number),
            builds = self.builds,
            peers = peers.join(","),
            election = patience().as_millis() / 30,
        ));
        if in_pod { spawn(&command) } else { self.lab.outside(|| spawn(&command)) }
    }

    fn wait_until_serving(&self, number: usize) {
        // Each listener reads the certificate as it starts, and etcd exits if a test is replacing it just then.
        let member = &self.members[number];
        let urls = member.command.rsplit("--listen-client-urls").next().unwrap().split_whitespace().next().unwrap();
        eventually(|| {
            let started = member.output().matches("serving client traffic").count();
            (started >= urls.split(',').count()).then_some(()).ok_or(format!("{started} of {urls} are served"))
        });
        self.lab
            .outside(|| eventually(|| TcpStream::connect(Self::address(number)).map_err(|error| error.to_string())));
    }
}
