//! Starts a peer's proxy in the current pod.

use std::fs;
use std::net::TcpStream;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail};

use crate::lab::{DIR, ETCD, MEMBERS, PLAIN_ETCD, PROXY_UID};
use crate::metrics;
use crate::peer::{Class, Kind, Peer};
use crate::process::{Process, eventually, output};
use crate::programs::Programs;
use crate::workload::Wire;

const CAPTURE: &str = "127.0.0.1:15379";
const ADMIN: &str = "127.0.0.1:15380";
const IDENTITY: &str = "--cacert ca.crt --cert app.crt --key app.key";

/// What a proxy is configured for.
pub struct Setup<'a> {
    pub programs: &'a Programs,
    /// The directory of the peers' configurations.
    pub templates: &'a Path,
    pub wire: Wire,
    pub translates: bool,
    pub connections: u64,
    /// Then HAProxy does better with smaller buffers.
    pub is_under_pressure: bool,
    /// The other proxies then spread calls over [`MEMBERS`], and check their health.
    pub has_three_members: bool,
}

impl Setup<'_> {
    /// Returns once it listens. `None` for the app that needs no proxy.
    pub fn start(&self, peer: &Peer) -> Result<Option<Process>> {
        let Programs { sidecars, last_release, stand_in, floor, etcd, haproxy, nginx, envoy, .. } = self.programs;
        let app_tls = if self.wire == Wire::Https { "--app-tls terminate --state-dir scratch" } else { "" };
        let translate = if self.translates { "--translate json" } else { "" };
        let sidecar =
            |flags: &str| sidecars[peer.build].command(&format!("run {IDENTITY} {flags} {app_tls} {translate}"));
        let haproxy = |file| anyhow::Ok(haproxy.command(&format!("-db -f {}", self.configure(file)?)));
        let nginx = |file| anyhow::Ok(nginx.command(&format!("-e stderr -p {DIR} -c {}", self.configure(file)?)));
        let envoy = |file| {
            let flags = format!("--concurrency 1 --disable-hot-restart -l error -c {}", self.configure(file)?);
            anyhow::Ok(envoy.as_ref().context("Envoy was not found")?.command(&flags))
        };
        let stand_in = |path| {
            anyhow::Ok(
                stand_in.as_ref().context("no stand-in was built")?.command(&format!("{CAPTURE} {PLAIN_ETCD} {path}")),
            )
        };
        let command = match (peer.kind, self.wire) {
            (Kind::Sidecar, _) => sidecar("--ktls off"),
            (Kind::SidecarL4, _) => sidecar("--ktls off --mode l4"),
            (Kind::SidecarAutoKtls, _) => sidecar("--ktls auto"),
            (Kind::SidecarKtls, _) => sidecar("--ktls on"),
            (Kind::SidecarL4Ktls, _) => sidecar("--ktls on --mode l4"),
            (Kind::SidecarPolicy | Kind::SidecarLargePolicy, _) => sidecar(&policy_flags(peer.kind)?),
            (Kind::SidecarAccessLog, _) => sidecar(&(policy_flags(peer.kind)? + " --access-log scratch/access.log")),
            (Kind::LastRelease, _) => {
                let program = last_release.as_ref().context("it was not built")?;
                program.command(&format!("run {IDENTITY} --ktls off {app_tls} {translate}"))
            }
            (Kind::StandInSplice, _) => stand_in("splice")?,
            (Kind::StandInCopy, _) => stand_in("copy")?,
            (Kind::Floor, _) => floor.command(&format!("{CAPTURE} {ETCD}")),
            (Kind::HaproxyTcp, Wire::OwnTls) => haproxy("haproxy-plain.cfg")?,
            (Kind::HaproxyTcp, Wire::Https) => haproxy("haproxy-https.cfg")?,
            (Kind::HaproxyTcp, _) => haproxy("haproxy-tcp.cfg")?,
            (Kind::HaproxyH2, _) if self.has_three_members => haproxy("haproxy-members.cfg")?,
            (Kind::HaproxyH2, _) => haproxy("haproxy-http.cfg")?,
            (Kind::Nginx, Wire::Json) => nginx("nginx-json.conf")?,
            (Kind::Nginx, _) => nginx("nginx-grpc.conf")?,
            (Kind::EnvoyTcp, Wire::OwnTls) => envoy("envoy-plain.yaml")?,
            (Kind::EnvoyTcp, Wire::Https) => envoy("envoy-https.yaml")?,
            (Kind::EnvoyTcp, _) => envoy("envoy-tcp.yaml")?,
            (Kind::EnvoyH2, _) if self.has_three_members => envoy("envoy-members.yaml")?,
            (Kind::EnvoyH2, _) => envoy("envoy-http.yaml")?,
            (Kind::GrpcProxy, _) => {
                // It exits unless it advertises its own listening address.
                let mut command = etcd.command(&format!(
                    "grpc-proxy start {IDENTITY} {} --data-dir scratch
                    --listen-addr {CAPTURE} --advertise-client-url {CAPTURE}",
                    self.grpc_proxy_upstream()?
                ));
                command.env("GOMAXPROCS", "1");
                command
            }
            (Kind::Direct, _) => return Ok(None),
        };
        let mut proxy = spawn(command)?;
        proxy.wait_until(|| Ok(TcpStream::connect(CAPTURE)?))?;
        // It binds before it writes the CA for apps.
        if matches!(peer.kind.class(), Class::Sidecar | Class::LastRelease) {
            proxy.wait_until(|| sidecar_metric("build_info"))?;
        }
        Ok(Some(proxy))
    }

    fn grpc_proxy_upstream(&self) -> Result<String> {
        if !self.has_three_members {
            return Ok(format!("--endpoints https://{ETCD}"));
        }
        let urls = MEMBERS.map(|ip| format!("https://{ip}:{}", ETCD.port())).join(",");
        // Pings are its only check on a member. gRPC allows none more often than every 10 s, and etcd 3.4 has none.
        let help = output(&mut self.programs.etcd.command("grpc-proxy start --help"))?;
        if help.contains("--dial-keepalive-time") {
            return Ok(format!("--endpoints {urls} --dial-keepalive-time 10s --dial-keepalive-timeout 500ms"));
        }
        Ok(format!("--endpoints {urls}"))
    }

    /// Fills in a template, and returns the file's path.
    fn configure(&self, name: &str) -> Result<String> {
        let text = fs::read_to_string(self.templates.join(name))
            .with_context(|| name.to_owned())?
            .replace("@ETCD_IP@", &ETCD.ip().to_string())
            .replace("@MEMBER_0@", &MEMBERS[0].to_string())
            .replace("@MEMBER_1@", &MEMBERS[1].to_string())
            .replace("@MEMBER_2@", &MEMBERS[2].to_string())
            .replace("@ALPN@", self.wire.alpn())
            .replace("@BUFFER@", if self.is_under_pressure { "65536" } else { "262144" })
            .replace("@CONNECTIONS@", &self.connections.to_string())
            // nginx starts to close connections when fewer than a sixteenth of these are free.
            .replace("@SOCKETS@", &(self.connections * 9 / 4).to_string());
        let path = format!("{DIR}/{name}");
        fs::write(&path, text)?;
        chown(&path, Some(PROXY_UID), None)?;
        Ok(path)
    }
}

/// Writes an enforced policy. Its last rules have the app's keys, and no two rules can be merged.
fn policy_flags(kind: Kind) -> Result<String> {
    let rules = kind.rules().context("this peer has no policy")?;
    let own = ["watched", "written", "small", "large"].map(String::from);
    let prefixes = (own.len()..rules).map(|number| format!("/team-{number}/")).chain(own);
    let text: String = prefixes.map(|prefix| format!("- allow: [read, watch, write]\n  prefix: {prefix}\n")).collect();
    let path = format!("{DIR}/policy-{rules}.yaml");
    fs::write(&path, format!("rules:\n{text}"))?;
    chown(&path, Some(PROXY_UID), None)?;
    Ok(format!("--ktls off --policy {path}"))
}

/// Asks the sidecar, which tries it at start.
pub fn kernel_has_ktls(programs: &Programs) -> Result<bool> {
    let mut sidecar = spawn(programs.sidecars[0].command(&format!("run {IDENTITY} --ktls on")))?;
    // It refuses to start without kernel TLS. Any other fault shows again when it is measured.
    Ok(sidecar.wait_until(|| sidecar_metric("ktls_enabled")).is_ok())
}

/// Scrapes the current pod's sidecar, and adds up the series of one metric.
pub fn sidecar_metric(name: &str) -> Result<u64> {
    sidecar_metric_with(name, "")
}

/// The share of the bytes that were not spliced, since the proxy started. `None` for one that does not tell.
pub fn copied_percent(kind: Kind, proxy: &Process) -> Result<Option<f64>> {
    let (spliced, copied) = match kind.class() {
        Class::Sidecar => (sidecar_metric_with("bytes_total", "splice")?, sidecar_metric_with("bytes_total", "copy")?),
        // It has a line for each connection that has ended, and the last to end is the long one.
        Class::StandIn => eventually(|| {
            let log = proxy.log();
            let numbers = log.split_whitespace().filter_map(|word| word.parse::<u64>().ok());
            match Vec::from_iter(numbers)[..] {
                [.., spliced, copied] if spliced + copied > 1 << 20 => Ok((spliced, copied)),
                _ => bail!("the stand-in has not told of its connection"),
            }
        })?,
        _ => return Ok(None),
    };
    Ok(Some(100.0 * copied as f64 / (spliced + copied) as f64))
}

fn sidecar_metric_with(name: &str, label_value: &str) -> Result<u64> {
    metrics::sum(ADMIN, &format!("etcd_sidecar_{name}"), label_value)
}

fn spawn(mut command: Command) -> Result<Process> {
    let log = format!("{DIR}/proxy-{}.log", fs::read_link("/proc/thread-self/ns/net")?.display());
    Process::spawn(command.uid(PROXY_UID).gid(PROXY_UID), log)
}
