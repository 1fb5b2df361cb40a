//! Keeps one TLS configuration for each server, and so its sessions and which identity it belongs to.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::ClientConfig;
use tokio::sync::watch;

use crate::net::NamedAddress;
use crate::pki::{Identities, Identity, Trust};
use crate::tls::client_config;

/// A resumed session shows the certificate that it began with, so sessions must not go on for ever.
const SESSIONS_TTL: Duration = Duration::from_secs(300);
const MAX_SERVERS: usize = 128;

pub struct Sessions {
    identities: watch::Receiver<Identities>,
    trust: Arc<Trust>,
    servers: HashMap<NamedAddress, Server>,
    ktls: bool,
}

/// What a handshake is made with.
#[derive(Clone)]
pub struct Setup {
    pub trust: Arc<Trust>,
    pub identity: Arc<Identity>,
    pub config: Arc<ClientConfig>,
}

#[derive(Default)]
struct Server {
    /// The name of the identity that last trusted this server.
    identity: Arc<str>,
    setup: Option<(Setup, Instant)>,
}

impl Sessions {
    pub fn new(mut identities: watch::Receiver<Identities>, ktls: bool) -> Self {
        let trust = Trust::new(identities.borrow_and_update().clone());
        Self { identities, trust, servers: HashMap::new(), ktls }
    }

    pub fn identities(&self) -> watch::Receiver<Identities> {
        self.identities.clone()
    }

    /// The current trust store. It is built anew after every change to an identity.
    pub fn trust(&mut self) -> Arc<Trust> {
        let identities = self.identities.borrow_and_update();
        if identities.has_changed() {
            self.trust = Trust::new(identities.clone());
            for server in self.servers.values_mut() {
                server.setup = None;
            }
        }
        self.trust.clone()
    }

    pub fn setup(&mut self, server: &NamedAddress) -> Setup {
        let trust = self.trust();
        let ktls = self.ktls;
        let server = self.server(server);
        if server.setup.as_ref().is_some_and(|(_, made)| made.elapsed() > SESSIONS_TTL) {
            server.setup = None;
        }
        let make = || {
            let named = trust.identities.iter().find(|identity| identity.name == server.identity);
            let identity = named.unwrap_or(&trust.identities[0]).clone();
            (
                Setup { config: client_config(trust.clone(), identity.clone(), ktls), trust: trust.clone(), identity },
                Instant::now(),
            )
        };
        server.setup.get_or_insert_with(make).0.clone()
    }

    /// Forgets the sessions at a server's address, under any name, and has its next handshake present `identity`.
    pub fn start_over(&mut self, server: &NamedAddress, identity: &Identity) {
        let here = self.servers.iter_mut().filter(|(other, _)| other.address == server.address);
        for (_, other) in here {
            other.setup = None;
        }
        *self.server(server) = Server { identity: identity.name.clone(), setup: None };
    }

    fn server(&mut self, server: &NamedAddress) -> &mut Server {
        if self.servers.len() >= MAX_SERVERS && !self.servers.contains_key(server) {
            self.servers.clear();
        }
        self.servers.entry(server.clone()).or_default()
    }
}
