//! Finds the running sidecar, and reads what it knows through its admin port.

use std::fs;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::net::TcpSocket;
use tokio::time;

use super::DoctorSettings;
use super::cluster::{self, Examination};
use super::counters::Counters;
use crate::config::{Published, RunSettings};
use crate::protocol::Member;
use crate::upstream::http::fetch;

const FIRST_TIMEOUT: Duration = Duration::from_millis(1500);
const LATER_TIMEOUT: Duration = Duration::from_millis(500);
/// Above a scrape in which every label is at its cap.
const MAX_REPLY: usize = 64 * 1024 * 1024;

pub struct Sidecar {
    pub admin: SocketAddr,
    pub snapshot: Snapshot,
}

/// What a sidecar knew before any member was checked.
pub struct Snapshot {
    pub(super) settings: Published,
    pub(super) members: Vec<KnownMember>,
    pub(super) counters: Counters,
}

#[derive(Debug, thiserror::Error)]
pub enum Absence {
    #[error("nothing listens at {0}")]
    NotListening(SocketAddr),
    #[error("{0}: {1}")]
    Unusable(SocketAddr, String),
}

/// An entry of `/members`.
#[derive(serde::Deserialize)]
pub struct KnownMember {
    name: String,
    #[serde(deserialize_with = "hexadecimal")]
    id: u64,
    #[serde(deserialize_with = "hexadecimal")]
    pub cluster_id: u64,
    learner: bool,
    client_urls: Vec<String>,
    peer_urls: Vec<String>,
    pub addresses: Vec<SocketAddr>,
    pub alias: Option<SocketAddr>,
}

impl Sidecar {
    pub async fn find(settings: &DoctorSettings) -> Result<Self, Absence> {
        let flagged = if settings.was_given("admin") { None } else { admin_flag_of_running_sidecar() };
        let mut admin = flagged.unwrap_or(settings.admin);
        if admin.ip().is_unspecified() {
            admin.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let get = |path| get(admin, path, FIRST_TIMEOUT);
        let (published, members, metrics) = tokio::try_join!(get("/settings"), get("/members"), get("/metrics"))?;
        let snapshot =
            parse("/settings", &published).and_then(|published| Snapshot::new(published, &members, &metrics));
        Ok(Self { admin, snapshot: snapshot.map_err(|problem| Absence::Unusable(admin, problem))? })
    }

    pub fn has_own_uid(&self) -> bool {
        self.snapshot.settings.uid == nix::unistd::geteuid().as_raw()
    }

    /// Has the sidecar check the identity and the members, with its own settings.
    pub async fn checkup(&self) -> Result<Examination, String> {
        let reply = get(self.admin, "/checkup", cluster::BUDGET + LATER_TIMEOUT).await;
        parse("/checkup", &reply.map_err(|absence| absence.to_string())?)
    }

    pub async fn counters(&self) -> Result<Counters, Absence> {
        Ok(Counters::parse(&get(self.admin, "/metrics", LATER_TIMEOUT).await?))
    }
}

impl Snapshot {
    /// `members` and `metrics` are the bodies of those routes.
    pub fn new(settings: Published, members: &str, metrics: &str) -> Result<Self, String> {
        #[derive(serde::Deserialize)]
        struct Table {
            members: Vec<KnownMember>,
        }
        let Table { members } = parse("/members", members)?;
        Ok(Self { settings, members, counters: Counters::parse(metrics) })
    }
}

impl KnownMember {
    pub fn member(&self) -> Member {
        // The roster adds the id again, if the name is still not unique.
        let name = self.name.strip_suffix(&format!("-{:x}", self.id)).unwrap_or(&self.name).to_owned();
        let (client_urls, peer_urls) = (self.client_urls.clone(), self.peer_urls.clone());
        Member { id: self.id, name, client_urls, peer_urls, is_learner: self.learner }
    }
}

async fn get(admin: SocketAddr, path: &str, timeout: Duration) -> Result<String, Absence> {
    let unusable = |problem: String| Absence::Unusable(admin, format!("{path}: {problem}"));
    let connect = async {
        // From loopback, which some routes demand, even if the port is bound to the pod's address.
        let (socket, source): (_, IpAddr) = match admin {
            SocketAddr::V4(_) => (TcpSocket::new_v4()?, Ipv4Addr::LOCALHOST.into()),
            SocketAddr::V6(_) => (TcpSocket::new_v6()?, Ipv6Addr::LOCALHOST.into()),
        };
        socket.bind((source, 0).into())?;
        socket.connect(admin).await
    };
    let request = async {
        let stream = connect.await.map_err(|error| match error.kind() {
            ErrorKind::ConnectionRefused => Absence::NotListening(admin),
            _ => unusable(format!("{error}; the address must be this machine's")),
        })?;
        match fetch(stream, admin, path, "", MAX_REPLY).await.map_err(unusable)? {
            reply if reply.status.is_success() => Ok(reply.body),
            reply => Err(unusable(format!("HTTP {}", reply.status))),
        }
    };
    time::timeout(timeout, request).await.unwrap_or_else(|_| Err(unusable(format!("no reply in {timeout:?}"))))
}

/// The error leaves out the body, which may be some other program's.
fn parse<T: DeserializeOwned>(path: &str, body: &str) -> Result<T, String> {
    serde_json::from_str(body).map_err(|_| format!("{path}: the reply is not a sidecar's"))
}

fn hexadecimal<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    let text: String = serde::Deserialize::deserialize(deserializer)?;
    u64::from_str_radix(&text, 16).map_err(serde::de::Error::custom)
}

/// The one setting that the admin port cannot tell. Only a sidecar in this network namespace counts.
fn admin_flag_of_running_sidecar() -> Option<SocketAddr> {
    // Unlike `ns/net`, this can be looked at across uids, and each namespace has its own.
    let namespace = |process: &Path| fs::metadata(process.join("net/dev")).map(|file| file.ino()).ok();
    let own = namespace(Path::new("/proc/self"))?;
    fs::read_dir("/proc").ok()?.flatten().map(|entry| entry.path()).find_map(|process| {
        fs::read(process.join("comm")).ok().filter(|name| name == b"etcd-sidecar\n")?;
        namespace(&process).filter(|theirs| *theirs == own)?;
        admin_flag(&String::from_utf8_lossy(&fs::read(process.join("cmdline")).ok()?))
    })
}

fn admin_flag(command_line: &str) -> Option<SocketAddr> {
    let mut arguments = command_line.split('\0').skip(1);
    arguments.next().filter(|command| *command == "run")?;
    let flag = arguments.find(|argument| *argument == "--admin" || argument.starts_with("--admin="))?;
    RunSettings::bind_address(flag.strip_prefix("--admin=").or_else(|| arguments.next())?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_admin_flag_is_read_in_both_spellings_and_only_of_run() {
        let port = |line: &str| admin_flag(&line.replace(' ', "\0")).map(|admin| admin.port());
        assert_eq!(port("etcd-sidecar run --mode l4 --admin 9000"), Some(9000));
        assert_eq!(port("etcd-sidecar run --admin=127.0.0.1:9001"), Some(9001));
        for line in ["etcd-sidecar run", "etcd-sidecar run --admin", "etcd-sidecar doctor --admin 9000", ""] {
            assert_eq!(port(line), None, "{line}");
        }
    }
}
