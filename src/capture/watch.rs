//! `init --watch`: keeps capture in effect on a host whose firewall flushes the rules when it reloads.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use memchr::memmem;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{MsgFlags, recv};

use super::error::Error;
use super::{install, is_installed, nftables, routes};
use crate::config::InitSettings;

/// A firewall script that runs `iptables -F` and then `iptables -X` would fail if the rules came back in between.
const SETTLE_TIME: Duration = Duration::from_millis(250);
/// For the legacy backend, which announces no changes, and after a failure.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// For what is not announced as a change of the rules, such as a first IPv6 address.
const IDLE_INTERVAL: Duration = Duration::from_secs(30);
const STOP_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum WatchError {
    #[error(transparent)]
    Rules(#[from] Error),
    #[error("another `init --watch` keeps the rules here: stop it first")]
    AlreadyWatched,
    #[error("`init --watch` did not stop when it was asked to, and would put the rules back: stop it first")]
    StillWatched,
    #[error("--watch cannot make its socket {path:?}: {source}; run it as root, with a writable /run")]
    Socket { path: PathBuf, source: io::Error },
    #[error("cannot watch the rules: {0}")]
    Io(#[from] io::Error),
}

/// Installs the rules and keeps them, until `init --remove` asks it to stop.
pub fn watch(settings: &InitSettings) -> Result<(), WatchError> {
    let path = socket_path()?;
    if connect(&path).is_ok() {
        return Err(WatchError::AlreadyWatched);
    }
    let stop_requests = bind(&path).map_err(|source| WatchError::Socket { path, source })?;
    // Before the rules are installed, so that no flush is missed.
    let changes = nftables::subscribe().ok();
    say(&install(settings)?);
    let table = nftables::create_owned_copy(settings).inspect_err(|error| {
        say(&format!(
            "warning: the kernel refused a table that a flush leaves alone ({error}); it needs Linux 5.12 and \
             nftables. After a flush, etcd traffic is not captured until the rules are back"
        ));
    });
    notify_systemd()?;
    say("watching the rules");

    let (mut last_error, mut check_time) = (None, Duration::ZERO);
    loop {
        let must_poll = changes.is_none() || last_error.is_some() || has_legacy_tables();
        // Reading a large ruleset is slow, and polling should not take more than a twentieth of a core.
        let interval = if must_poll { POLL_INTERVAL } else { IDLE_INTERVAL }.max(20 * check_time);
        match wait(&stop_requests, changes.as_ref(), Instant::now() + interval)? {
            Event::Stop => break,
            Event::RulesChanged if table.is_ok() => std::thread::sleep(SETTLE_TIME),
            Event::RulesChanged | Event::Timeout => {}
        }
        let started = Instant::now();
        let is_whole = is_installed(settings).unwrap_or(false);
        // An interface may have been added, or have lost its routes by going down.
        routes::add();
        check_time = started.elapsed();
        let error = if is_whole { None } else { put_back(settings).err().map(|error| error.to_string()) };
        if let Some(error) = error.as_ref().filter(|_| error != last_error) {
            say(&format!("error: the rules cannot be put back yet: {error}"));
        }
        last_error = error;
    }
    say("stopping, because `init --remove` is taking the rules out");
    Ok(())
}

/// Ends this network namespace's `init --watch`, if there is one, and waits until it has gone.
pub fn stop_watching() -> Result<(), WatchError> {
    let Ok(path) = socket_path() else { return Ok(()) };
    let Ok(watcher) = connect(&path) else { return Ok(()) };
    watcher.send(&[0])?;
    let deadline = Instant::now() + STOP_TIMEOUT;
    while connect(&path).is_ok() {
        if Instant::now() > deadline {
            return Err(WatchError::StillWatched);
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

enum Event {
    Stop,
    RulesChanged,
    Timeout,
}

fn wait(stop_requests: &UnixDatagram, changes: Option<&OwnedFd>, deadline: Instant) -> io::Result<Event> {
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        let sockets = [stop_requests.as_fd()].into_iter().chain(changes.map(AsFd::as_fd));
        let mut sockets: Vec<_> = sockets.map(|socket| PollFd::new(socket, PollFlags::POLLIN)).collect();
        match poll(&mut sockets, PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX)) {
            Ok(0) => break,
            Ok(_) if sockets[0].any() == Some(true) => return Ok(Event::Stop),
            Ok(_) if changes.is_some_and(own_rules_changed) => return Ok(Event::RulesChanged),
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(Event::Timeout)
}

/// Reads all announcements so far. Programs such as kube-proxy change their own rules all the time, which is no
/// reason to read the ruleset.
fn own_rules_changed(changes: &OwnedFd) -> bool {
    let (mut buffer, mut has_changed) = (vec![0; 64 * 1024], false);
    loop {
        match recv(changes.as_raw_fd(), &mut buffer, MsgFlags::empty()) {
            // iptables' chains have the table's name in capitals.
            Ok(length) => {
                has_changed |=
                    memmem::find(&buffer[..length].to_ascii_lowercase(), nftables::TABLE.as_bytes()).is_some();
            }
            // Announcements were lost, and one of them may have been about these rules.
            Err(Errno::ENOBUFS) => has_changed = true,
            Err(_) => return has_changed,
        }
    }
}

fn put_back(settings: &InitSettings) -> Result<(), Error> {
    install(settings).map(|report| say(&format!("the rules were flushed or changed; {report}")))
}

fn has_legacy_tables() -> bool {
    fs::read("/proc/self/net/ip_tables_names").is_ok_and(|names| !names.is_empty())
}

/// Rules belong to a network namespace, and several namespaces may share one `/run`.
fn socket_path() -> io::Result<PathBuf> {
    Ok(format!("/run/etcd-sidecar-watch-{}.sock", fs::metadata("/proc/self/ns/net")?.ino()).into())
}

fn bind(path: &Path) -> io::Result<UnixDatagram> {
    _ = fs::remove_file(path);
    let socket = UnixDatagram::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    Ok(socket)
}

fn connect(path: &Path) -> io::Result<UnixDatagram> {
    let socket = UnixDatagram::unbound()?;
    socket.connect(path).map(|()| socket)
}

/// With `Type=notify`, the units that are ordered after this one wait until the rules are in place.
fn notify_systemd() -> io::Result<()> {
    let Some(name) = std::env::var_os("NOTIFY_SOCKET") else { return Ok(()) };
    let address = match name.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(name)?,
    };
    UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address).map(drop)
}

/// The rules must be kept even if nobody reads this any more.
fn say(line: &str) {
    _ = writeln!(io::stdout(), "{line}");
}
