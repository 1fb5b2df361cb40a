//! Decides which destinations are captured. `init` turns these clauses into rules, and `run` and `doctor` evaluate
//! them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;

use crate::config::CaptureSettings;
use crate::net::{HostPort, ProxyAddress, is_local};
use crate::telemetry::{Phrase, phrase};

/// The first clause that matches decides.
#[derive(Clone)]
pub struct Policy(Vec<Clause>);

#[derive(Clone, Copy)]
pub struct Clause {
    pub hosts: Hosts,
    /// `None` for every port.
    pub port: Option<u16>,
    pub verdict: Verdict,
}

#[derive(Clone, Copy)]
pub enum Hosts {
    Any,
    /// Loopback, and the pod's own addresses.
    Local,
    In(IpNet),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Etcd,
    HttpProxy,
    /// Left alone, for this reason.
    Exempt(&'static Phrase),
}

const LEFT_OUT: Verdict = Verdict::Exempt(&phrase!([IncludeCidrs, " or ", ExcludeCidrs, " leaves it out"]));

impl Policy {
    pub fn new(settings: &CaptureSettings) -> Self {
        let proxy = |hosts, port| Clause { hosts, port: Some(port), verdict: Verdict::HttpProxy };
        let one = |ip: IpAddr| Hosts::In(ip.into());
        let (mut clauses, mut named_proxies) = (Vec::new(), Vec::new());
        // A proxy that was named by its address is captured even if that is the pod's own.
        for ProxyAddress(address) in &settings.http_proxy {
            match address.ip() {
                Some(ip) => clauses.push(proxy(one(ip), address.port)),
                None if address.is_local() => clauses.extend(
                    [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()].map(|ip| proxy(one(ip), address.port)),
                ),
                // A proxy with a DNS name may change its address, so it is matched by port alone.
                None => named_proxies.push(proxy(Hosts::Any, address.port)),
            }
        }
        if !settings.capture_local {
            let verdict = Verdict::Exempt(&phrase!(["it is the pod's own, and ", CaptureLocal, " is not set"]));
            clauses.push(Clause { hosts: Hosts::Local, port: None, verdict });
        }
        clauses.extend(named_proxies);
        let excluded = settings.exclude_cidrs.iter();
        clauses.extend(excluded.map(|net| Clause { hosts: Hosts::In(*net), port: None, verdict: LEFT_OUT }));
        let included = match settings.include_cidrs.as_slice() {
            [] => vec![Hosts::Any],
            nets => nets.iter().copied().map(Hosts::In).collect(),
        };
        for hosts in included {
            let ports = settings.etcd_ports.iter();
            clauses.extend(ports.map(|port| Clause { hosts, port: Some(*port), verdict: Verdict::Etcd }));
        }
        Self(clauses)
    }

    pub fn verdict(&self, destination: SocketAddr, own_addresses: &[IpAddr]) -> Verdict {
        let ip = destination.ip();
        self.decide(destination, is_local(ip) || own_addresses.contains(&ip))
    }

    /// For a destination that has reached the sidecar, by capture or in a proxy request, local or not.
    pub fn classify(&self, destination: SocketAddr) -> Verdict {
        self.decide(destination, false)
    }

    /// Whether traffic to a proxy is captured. One that has a name may be at any remote address.
    pub fn captures_proxy(&self, proxy: &HostPort) -> bool {
        let ip = proxy.ip().or(proxy.is_local().then_some(Ipv4Addr::LOCALHOST.into()));
        let covers = |clause: &Clause| match (clause.hosts, ip) {
            (_, Some(ip)) => self.verdict(SocketAddr::new(ip, proxy.port), &[]) == Verdict::HttpProxy,
            (hosts, None) => matches!(hosts, Hosts::Any) && clause.port == Some(proxy.port),
        };
        self.0.iter().filter(|clause| clause.verdict == Verdict::HttpProxy).any(covers)
    }

    pub(super) fn clauses(&self) -> &[Clause] {
        &self.0
    }

    fn decide(&self, destination: SocketAddr, is_local: bool) -> Verdict {
        let on_port = |clause: &&Clause| clause.port.is_none_or(|port| port == destination.port());
        if !self.0.iter().filter(on_port).any(|clause| clause.port.is_some()) {
            return Verdict::Exempt(&phrase!(["its port is not in ", EtcdPorts]));
        }
        let holds = |clause: &&Clause| match clause.hosts {
            Hosts::Any => true,
            Hosts::Local => is_local,
            Hosts::In(net) => net.contains(&destination.ip()),
        };
        self.0.iter().filter(on_port).find(holds).map_or(LEFT_OUT, |clause| clause.verdict)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(flags: &str) -> Policy {
        Policy::new(&crate::config::parse(flags))
    }

    #[test]
    fn each_flag_decides_as_its_rule_does() {
        for (flags, destination, expected) in [
            ("", "10.0.0.1:2379", "Etcd"),
            ("", "10.0.0.1:2380", "--etcd-ports"),
            ("", "10.0.0.2:2379", "--capture-local"),
            ("", "[::1]:2379", "--capture-local"),
            ("--capture-local", "10.0.0.2:2379", "Etcd"),
            ("--include-cidrs 10.0.0.0/8", "[fd00::1]:2379", "--include-cidrs"),
            ("--include-cidrs 10.0.0.0/8 --exclude-cidrs 10.0.0.1", "10.0.0.1:2379", "--exclude-cidrs"),
            ("--http-proxy proxy:3128 --exclude-cidrs 10.0.0.1", "10.0.0.1:3128", "HttpProxy"),
            ("--http-proxy proxy:3128", "127.0.0.1:3128", "--capture-local"),
            ("--http-proxy localhost:3128", "[::1]:3128", "HttpProxy"),
            ("--http-proxy 10.0.0.9:3128", "10.0.0.1:3128", "Exempt"),
        ] {
            let verdict = policy(flags).verdict(destination.parse().unwrap(), &["10.0.0.2".parse().unwrap()]);
            let said = match verdict {
                Verdict::Exempt(reason) => format!("Exempt: {reason}"),
                captured => format!("{captured:?}"),
            };
            assert!(said.contains(expected), "{flags} {destination}: {said}");
        }
    }

    #[test]
    fn a_proxy_with_a_name_is_captured_only_by_its_port() {
        let captures = |flag, proxy| policy(flag).captures_proxy(&HostPort::endpoint(proxy).unwrap());
        assert!(captures("--http-proxy a:3128", "b:3128") && captures("--http-proxy a:3128", "10.0.0.1:3128"));
        assert!(
            !captures("--http-proxy a:3128", "localhost:3128") && !captures("--http-proxy 10.0.0.1:3128", "a:3128")
        );
    }
}
