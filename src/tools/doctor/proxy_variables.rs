//! Proxy variables that would take etcd's traffic past the sidecar.

use super::pod::{Capture, Pod};
use crate::config::CaptureSettings;
use crate::net::{HostPort, ProxyAddress};
use crate::telemetry::{Diagnosis, Setting};
use crate::tools::report::{Check, Status, Topic};

/// gRPC clients follow the HTTPS ones even for an `http://` endpoint.
const VARIABLES: [&str; 7] =
    ["HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy", "grpc_proxy"];

/// `hosts` are the ones that an app may dial.
pub fn checks(hosts: &[HostPort], pod: &Pod<'_>) -> Vec<Check> {
    let set = VARIABLES.into_iter().filter_map(|name| Some((name, variable(name)?)));
    let mut checks: Vec<_> = set.map(|(name, value)| check(name, &value, hosts, pod)).collect();
    if checks.is_empty() {
        checks.push(Check::new(Topic::Proxy, "here", "no proxy variable is set"));
    }
    if pod.is_pod() {
        checks.push(
            Check::new(Topic::Proxy, "other containers", "their variables cannot be seen from here").not_checked(),
        );
    }
    checks
}

fn check(name: &str, value: &str, hosts: &[HostPort], pod: &Pod<'_>) -> Check {
    // The value may hold a password, so only a host and port that were parsed are shown.
    let proxy = ProxyAddress::parse(value).ok();
    let shown = proxy.as_ref().map_or_else(|| "a proxy that is not http://".to_owned(), |proxy| proxy.0.to_string());
    // A client that reads a variable in one case prefers the exceptions in that case too.
    let [first, second] = if name.ends_with("PROXY") { ["NO_PROXY", "no_proxy"] } else { ["no_proxy", "NO_PROXY"] };
    let exceptions = variable(first).or_else(|| variable(second)).unwrap_or_default();
    let diverted: Vec<_> = hosts.iter().filter(|host| !is_exempt(host, &exceptions)).map(HostPort::to_string).collect();
    let is_captured = |ProxyAddress(proxy): &ProxyAddress| pod.policy.captures_proxy(proxy);

    let check = |detail: String| Check::new(Topic::Proxy, name, detail);
    if matches!(pod.capture, Capture::InEffect(_)) && proxy.as_ref().is_some_and(is_captured) {
        check(format!("{shown} is in {}, so the sidecar takes etcd's requests out", Setting::HttpProxy))
    } else if hosts.is_empty() {
        check(format!("it names {shown}, but etcd's hosts are not known")).not_checked()
    } else if diverted.is_empty() {
        check(format!("etcd's hosts are exempt from {shown}"))
    } else {
        let status = if pod.is_pod() { Status::Fail } else { Status::Warn };
        check(format!("{shown} would get the requests for {}", diverted.join(", ")))
            .because(status, Diagnosis::ProxyDivertsEtcd.cause())
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()).filter(|value| !value.trim().is_empty())
}

/// Reads `NO_PROXY` as Go does, since most etcd clients are written in it.
fn is_exempt(endpoint: &HostPort, exceptions: &str) -> bool {
    let covers = |entry: &str| {
        if let Ok(network) = CaptureSettings::cidr(entry) {
            return endpoint.ip().is_some_and(|ip| network.contains(&ip));
        }
        let Some(entry) = HostPort::from_authority(entry.trim_start_matches('*'), endpoint.port) else { return false };
        let suffix = format!(".{}", entry.host.trim_start_matches('.'));
        entry.port == endpoint.port
            && (entry.host == endpoint.host || endpoint.ip().is_none() && endpoint.host.ends_with(&suffix))
    };
    endpoint.is_local() || exceptions.split(',').map(str::trim).any(|entry| entry == "*" || covers(entry))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exceptions_cover_names_suffixes_networks_and_ports() {
        for (host, exceptions, exempt) in [
            ("etcd-0.etcd.svc", "localhost, .SVC", true),
            ("etcd-0.etcd.svc", "*.etcd.svc", true),
            ("etcd-0.etcd.svc", "etcd.svc:2379", true),
            ("etcd-0.etcd.svc", "etcd.svc:443", false),
            ("etcd-0.etcd.svc", "cd.svc,10.0.0.0/8,,", false),
            ("etcd.svc", ".etcd.svc", false),
            ("10.1.2.3", "10.0.0.0/8", true),
            ("10.1.2.3", "10.1.2.3:2379", true),
            ("10.1.2.3", "2.3,10.1.2.30", false),
            ("[fd00::1]", "fd00::1", true),
            ("etcd", "*", true),
            ("127.0.0.1", "", true),
        ] {
            assert_eq!(is_exempt(&HostPort::endpoint(host).unwrap(), exceptions), exempt, "{host} in {exceptions}");
        }
    }
}
