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
use super::members::{self, Checkup};
use crate::admin::Status;
use crate::config::RunSettings;
use crate::net::http::fetch;
use crate::telemetry::ProblemCount;

const FIRST_TIMEOUT: Duration = Duration::from_millis(1500);
const LATER_TIMEOUT: Duration = Duration::from_millis(500);
/// Larger than a `/status` in which every list is at its limit.
const MAX_REPLY: usize = 64 * 1024 * 1024;

pub struct Sidecar {
    pub admin: SocketAddr,
    /// Read before any member was checked.
    pub status: Status,
}

#[derive(Debug, thiserror::Error)]
pub enum AdminError {
    #[error("nothing listens at {0}")]
    NotListening(SocketAddr),
    #[error("{0}: {1}")]
    Unusable(SocketAddr, String),
}

impl Sidecar {
    pub async fn find(settings: &DoctorSettings) -> Result<Self, AdminError> {
        let flagged = if settings.was_given("admin") { None } else { admin_flag_of_running_sidecar() };
        let mut admin = flagged.unwrap_or(settings.admin);
        if admin.ip().is_unspecified() {
            admin.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        Ok(Self { admin, status: get(admin, "/status", FIRST_TIMEOUT).await? })
    }

    pub fn has_own_uid(&self) -> bool {
        self.status.settings.uid == nix::unistd::geteuid().as_raw()
    }

    /// Has the sidecar check the identity and the members, with its own settings.
    pub async fn checkup(&self) -> Result<Checkup, AdminError> {
        get(self.admin, "/checkup", members::BUDGET + LATER_TIMEOUT).await
    }

    /// The counts that have risen since it was found.
    pub async fn counted_since(&self) -> Vec<ProblemCount> {
        let now = get::<Status>(self.admin, "/status", LATER_TIMEOUT).await;
        now.map(|now| now.counted_since(&self.status)).unwrap_or_default()
    }
}

async fn get<T: DeserializeOwned>(admin: SocketAddr, path: &str, timeout: Duration) -> Result<T, AdminError> {
    let unusable = |problem: String| AdminError::Unusable(admin, format!("{path}: {problem}"));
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
            ErrorKind::ConnectionRefused => AdminError::NotListening(admin),
            _ => unusable(format!("{error}; the address must be this machine's")),
        })?;
        match fetch(stream, admin, path, "", MAX_REPLY).await.map_err(|error| unusable(error.to_string()))? {
            // The error leaves out the body, which may be some other program's.
            reply if reply.status.is_success() => {
                serde_json::from_str(&reply.body).map_err(|_| unusable("the reply is not a sidecar's".to_owned()))
            }
            reply => Err(unusable(format!("HTTP {}", reply.status))),
        }
    };
    time::timeout(timeout, request).await.unwrap_or_else(|_| Err(unusable(format!("no reply in {timeout:?}"))))
}

/// Reads `--admin` from the command line of a sidecar in this network namespace. doctor asks the admin port for all
/// other settings.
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
