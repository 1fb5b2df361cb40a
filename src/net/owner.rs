//! Finds the app's end of an accepted connection, and so the user that it belongs to.
//!
//! Its addresses do not identify it. Linux gives one source port to connections for different members. Once they are
//! redirected they clash, and NAT gives the later one a random port, which may be that of an unrelated socket. Only a
//! privileged process can ask what the port was, so the nftables backend notes it in the SYN. Without that note, a socket
//! counts as the app's only if it mirrors the accepted one: each has received what the other has sent, at the same time.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use parking_lot::Mutex;

use super::diag::{self, SocketFacts, Traffic};

/// The kernel's times are in ticks, which are at most this long.
const TICK_MS: u32 = 10;
/// How far apart a retransmission or a stalled machine may put the times of the two ends.
const STALL_MS: u32 = 1000;

/// Each connection that is being served, by its `peer` and `dialled`.
static SERVED: Mutex<BTreeMap<(SocketAddr, SocketAddr), Ends>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// A process has it open, though it may have shut down its sending side.
    User(u32),
    /// Its process has closed it, and only the kernel still keeps it.
    Closed,
}

/// The addresses of an accepted connection.
#[derive(Clone, Copy)]
pub struct Ends {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    /// The same as `local`, unless the connection was redirected.
    pub dialled: SocketAddr,
    /// The port of the app's socket, if the rules have noted it.
    pub source_port: Option<u16>,
}

/// Keeps a connection known to [`Ends::of_served`] for as long as it is held.
pub struct Served(Ends);

/// The accepted socket, as it was before and after another socket was looked at.
struct Mirror {
    before: Traffic,
    after: Traffic,
    had_received_fin: bool,
}

impl Owner {
    pub fn uid(self) -> Option<u32> {
        match self {
            Self::User(uid) => Some(uid),
            Self::Closed => None,
        }
    }

    fn of(socket: &SocketFacts) -> Self {
        socket.uid.map_or(Self::Closed, Self::User)
    }
}

impl Ends {
    pub fn of_served(peer: SocketAddr, dialled: SocketAddr) -> Option<Self> {
        SERVED.lock().get(&(peer, dialled)).copied()
    }

    pub fn serve(self) -> Served {
        SERVED.lock().insert((self.peer, self.dialled), self);
        Served(self)
    }

    /// The owner of the app's socket. `None` if the kernel does not say, or it could be either of two users'.
    pub fn owner(self) -> Option<Owner> {
        let owners = self.possible_owners();
        let first = *owners.first()?;
        owners.iter().all(|owner| *owner == first).then_some(first)
    }

    /// The owner of each socket that may be the app's. There are none if the kernel does not say.
    pub fn possible_owners(self) -> Vec<Owner> {
        if self.dialled == self.local {
            return diag::find(self.peer, self.dialled).iter().map(Owner::of).collect();
        }
        match self.source_port {
            Some(port) => self.socket_at(port).iter().map(Owner::of).collect(),
            None => self.owners_behind_nat().unwrap_or_default(),
        }
    }

    fn socket_at(self, port: u16) -> Option<SocketFacts> {
        let source = SocketAddr::new(self.peer.ip(), port);
        if let Some(socket) = diag::find(source, self.dialled) {
            return Some(socket);
        }
        // Only a search finds a socket that is bound to an interface. It is in vain once the connection has ended.
        diag::find(self.local, self.peer)?.traffic?;
        diag::connected_to(self.dialled)?.into_iter().find(|socket| socket.local == source)
    }

    fn owners_behind_nat(self) -> Option<Vec<Owner>> {
        let accepted = diag::find(self.local, self.peer)?;
        let before = accepted.traffic?;
        let mut mirror = Mirror { before, after: before, had_received_fin: accepted.has_received_fin };
        // The sidecar's own sockets are never redirected, and one that passes bytes on looks just like the app's.
        let own_uid = Some(nix::unistd::geteuid().as_raw());
        if let Some(socket) = diag::find(self.peer, self.dialled) {
            let is_mirrored = socket.uid != own_uid && mirror.fits(&socket) && mirror.fits_to_the_tick(&socket);
            if is_mirrored || closed_after_reply(&socket, &accepted) {
                return Some(vec![Owner::of(&socket)]);
            }
        }

        let mut sockets = diag::connected_to(self.dialled)?;
        let accepted = diag::find(self.local, self.peer)?;
        mirror.after = accepted.traffic?;
        sockets.retain(|socket| socket.local.ip() == self.peer.ip() && socket.uid != own_uid && mirror.fits(socket));
        // A socket that has arrived under its own port is another connection's.
        sockets.retain(|socket| {
            socket.local.port() == self.peer.port() || Self::of_served(socket.local, self.dialled).is_none()
        });
        if sockets.iter().any(|socket| mirror.fits_to_the_tick(socket)) {
            sockets.retain(|socket| mirror.fits_to_the_tick(socket));
        }
        if sockets.is_empty() && accepted.has_received_fin {
            return Some(vec![Owner::Closed]);
        }
        Some(sockets.iter().map(Owner::of).collect())
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        SERVED.lock().remove(&(self.0.peer, self.0.dialled));
    }
}

impl Mirror {
    /// Holds for the app's socket, whatever is in flight.
    fn fits(&self, socket: &SocketFacts) -> bool {
        let Some(app) = socket.traffic else { return false };
        // A SYN counts as a byte that was acknowledged, and a FIN also as one that was received.
        let upward = app.bytes_acked <= self.after.bytes_received + 1
            && self.before.bytes_received <= app.bytes_sent + u64::from(socket.has_sent_fin);
        let downward =
            self.before.bytes_acked <= app.bytes_received + 1 && app.bytes_received <= self.after.bytes_sent + 1;
        let [sent, received] = self.gaps_in_time(app);
        upward && downward && (socket.has_sent_fin || !self.had_received_fin) && sent.min(received) <= STALL_MS
    }

    fn fits_to_the_tick(&self, socket: &SocketFacts) -> bool {
        socket.traffic.is_some_and(|app| self.gaps_in_time(app).iter().all(|gap| *gap <= TICK_MS))
    }

    /// By how many milliseconds the two sockets disagree on when data last passed, in each direction.
    fn gaps_in_time(&self, app: Traffic) -> [u32; 2] {
        let gap = |age: u32, one: u32, other: u32| age.abs_diff(age.clamp(one.min(other), one.max(other)));
        [
            gap(app.ms_since_sent, self.before.ms_since_received, self.after.ms_since_received),
            gap(app.ms_since_received, self.before.ms_since_sent, self.after.ms_since_sent),
        ]
    }
}

/// Most connections end this way, so it must need no search. The kernel keeps no counts for such a socket, but it is
/// in this state only for the moment until its peer closes too. An unrelated one would be in TIME_WAIT.
fn closed_after_reply(socket: &SocketFacts, accepted: &SocketFacts) -> bool {
    let waits_for_fin = socket.traffic.is_none() && socket.has_sent_fin && !socket.has_received_fin;
    waits_for_fin && accepted.has_received_fin && accepted.traffic.is_some_and(|traffic| traffic.bytes_sent > 0)
}
