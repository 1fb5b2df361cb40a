//! The state of the servers, their addresses and DNS, and what a call can meet in that state. Does no I/O.

use std::ops::Range;

/// Servers 0 to 2 are the members of cluster A. Server 3 is all of cluster B.
pub type Server = usize;
pub const MEMBERS_OF_A: Range<Server> = 0..3;
pub const B: Server = 3;
pub const SERVERS: Range<Server> = 0..4;

/// Address N is `10.79.0.1N`. Server N starts at address N, and one address is always vacant.
pub type Address = usize;
pub const ADDRESSES: Range<Address> = 0..5;

/// Has an address for each member of A, as a headless Service does.
pub const SERVICE_NAME: &str = "a.lab";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ClusterName {
    A,
    B,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Health {
    Up,
    Killed,
    /// The process is stopped, and its kernel still accepts connections.
    Paused,
    /// Every packet between it and the pod is dropped.
    CutFromPod,
    /// It takes requests from the pod, and cannot commit them.
    CutFromPeers,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Certificate {
    Valid,
    Expired,
    FromAnotherCa,
}

#[derive(Clone, Copy, Debug)]
pub enum Event {
    Becomes(Server, Health),
    /// The server shuts down in good order. After that it is as if killed.
    Stops(Server),
    /// Every packet to or from the pod is dropped.
    OutageBegins,
    OutageEnds,
    /// The server takes the address, and whoever held it takes the server's old one. DNS does not follow.
    Moves(Server, Address),
    /// DNS catches up with the server's address.
    Published(Server),
    ServerCertificate(Server, Certificate),
    NewClientCertificate,
}

/// What the app is configured with.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    Name(Server),
    /// The address that the server started at, which is the one in its certificate.
    Ip(Server),
    Service,
    /// The names of all members of A, as a list of endpoints.
    List,
}

#[derive(Clone)]
pub struct Topology {
    pub health: [Health; 4],
    pub address: [Address; 4],
    pub in_dns: [Address; 4],
    pub certificate: [Certificate; 4],
    pub outage: bool,
}

impl Topology {
    pub fn new() -> Self {
        Self {
            health: [Health::Up; 4],
            address: [0, 1, 2, 3],
            in_dns: [0, 1, 2, 3],
            certificate: [Certificate::Valid; 4],
            outage: false,
        }
    }

    pub fn apply(&mut self, event: Event) {
        match event {
            Event::Becomes(server, health) => self.health[server] = health,
            Event::Stops(server) => self.health[server] = Health::Killed,
            Event::OutageBegins => self.outage = true,
            Event::OutageEnds => self.outage = false,
            Event::Moves(server, address) => {
                if let Some(holder) = self.holder(address) {
                    self.address[holder] = self.address[server];
                }
                self.address[server] = address;
            }
            Event::Published(server) => self.in_dns[server] = self.address[server],
            Event::ServerCertificate(server, certificate) => self.certificate[server] = certificate,
            Event::NewClientCertificate => {}
        }
    }

    pub fn holder(&self, address: Address) -> Option<Server> {
        SERVERS.into_iter().find(|server| self.address[*server] == address)
    }

    /// Whether a request for `target` has anywhere to go: one of its addresses leads to a member of the right
    /// cluster that can finish a handshake with a valid certificate.
    pub fn can_deliver(&self, target: Target) -> bool {
        self.servers_behind(target).any(|server| {
            cluster_of(server) == target.cluster()
                && self.certificate[server] == Certificate::Valid
                && matches!(self.health[server], Health::Up | Health::CutFromPeers)
        })
    }

    /// Whether a client with its own TLS should get an answer. `skips_silence` says that its dialler soon goes on
    /// from an address that drops packets to the name's next one.
    pub fn should_answer(&self, target: Target, skips_silence: bool) -> bool {
        let serves =
            |server: Server| self.health[server] == Health::Up && self.certificate[server] == Certificate::Valid;
        match target {
            Target::Name(server) | Target::Ip(server) => self.servers_behind(target).eq([server]) && serves(server),
            Target::List => MEMBERS_OF_A.into_iter().any(|member| self.should_answer(Target::Name(member), false)),
            // A dialler stays with the first address that accepts, whatever happens in the handshake.
            Target::Service => self
                .servers_behind(target)
                .find(|server| match self.health[*server] {
                    Health::Killed => false,
                    Health::CutFromPod => !skips_silence,
                    _ => true,
                })
                .is_some_and(|server| server != B && serves(server)),
        }
    }

    /// In the order that a dialler tries them.
    fn servers_behind(&self, target: Target) -> impl Iterator<Item = Server> {
        let addresses = match target {
            Target::Name(server) => vec![self.in_dns[server]],
            Target::Ip(server) => vec![server],
            Target::Service | Target::List => self.in_dns[MEMBERS_OF_A].to_vec(),
        };
        addresses.into_iter().filter_map(|address| self.holder(address))
    }
}

impl Target {
    pub fn cluster(self) -> ClusterName {
        match self {
            Self::Name(server) | Self::Ip(server) => cluster_of(server),
            Self::Service | Self::List => ClusterName::A,
        }
    }

    pub fn hosts(self) -> Vec<String> {
        match self {
            Self::Name(server) => vec![name(server)],
            Self::Ip(server) => vec![ip(server)],
            Self::Service => vec![SERVICE_NAME.to_owned()],
            Self::List => MEMBERS_OF_A.map(name).collect(),
        }
    }
}

pub fn name(server: Server) -> String {
    if server == B { "etcd-0.b.lab".to_owned() } else { format!("etcd-{server}.{SERVICE_NAME}") }
}

pub fn ip(address: Address) -> String {
    format!("10.79.0.1{address}")
}

fn cluster_of(server: Server) -> ClusterName {
    if server == B { ClusterName::B } else { ClusterName::A }
}
