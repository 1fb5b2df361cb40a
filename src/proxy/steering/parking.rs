//! Leaves the connection that replaces a steered one waiting for SETTINGS, so that the client's balancer skips it.
//!
//! Each GOAWAY issues one ticket, and the client redials at once. So any other client, such as an operator's etcdctl,
//! still reaches the member.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::time::sleep;

use super::clients::OtherConnections;
use super::{Steering, Stuck};
use crate::capture::app_socket;
use crate::membership::MemberKey;
use crate::protocol::{Protocol, go_away};
use crate::proxy::first_bytes::linger;
use crate::proxy::setback::Setback;
use crate::relay::Link;
use crate::routing::UnnamedClient;

const TICKET_LIFETIME: Duration = Duration::from_secs(2);
/// How long the client's calls have to turn up on another member. etcd's client reopens a stream after 500 ms.
const PROOF_TIMEOUT: Duration = Duration::from_millis(1500);
const LOOK_INTERVAL: Duration = Duration::from_millis(100);
/// A gRPC client gives a dial up after 20 s, and then backs off for up to two minutes. A GOAWAY before that makes it
/// dial again at once.
const MAX_STAY: Duration = Duration::from_secs(15);
const MAX_FUTILE: usize = 512;

#[derive(Default)]
pub struct Tickets {
    issued: Mutex<Vec<Ticket>>,
    /// The clients whose calls turned up nowhere else, with the count of calls that did not change.
    futile: Mutex<HashMap<UnnamedClient, u64>>,
}

struct Ticket {
    client: UnnamedClient,
    member: MemberKey,
    authority: String,
    issued: Instant,
    /// The count of calls on the other members at the GOAWAY. `None` once the client is known to use them.
    calls_before: Option<u64>,
    /// Otherwise the calls on the other members may be another client's, and this one may know no other member.
    is_same_client: bool,
}

impl Tickets {
    /// Whether steering this client has been tried, and the other connections have stayed idle since.
    pub fn was_futile(&self, stuck: &Stuck, others: OtherConnections) -> bool {
        self.futile.lock().get(&stuck.client) == Some(&others.calls)
    }

    fn issue(&self, ticket: Ticket) {
        let mut issued = self.issued.lock();
        issued.retain(Ticket::is_valid);
        issued.push(ticket);
    }

    fn take(&self, client: UnnamedClient) -> Option<Ticket> {
        let mut issued = self.issued.lock();
        issued.retain(Ticket::is_valid);
        let position = issued.iter().position(|ticket| ticket.client == client)?;
        Some(issued.swap_remove(position))
    }

    fn note_futile(&self, client: UnnamedClient, calls: u64) {
        let mut futile = self.futile.lock();
        if futile.len() >= MAX_FUTILE {
            futile.clear();
        }
        futile.insert(client, calls);
    }
}

impl Ticket {
    fn is_valid(&self) -> bool {
        self.issued.elapsed() < TICKET_LIFETIME
    }
}

impl Steering {
    /// Call it just before the GOAWAY.
    pub fn expect_replacement(&self, stuck: &Stuck) {
        let Some(others) = self.other_connections(stuck.client, stuck.member, &stuck.authority) else { return };
        self.tickets.issue(Ticket {
            client: stuck.client,
            member: stuck.member,
            authority: stuck.authority.clone(),
            issued: Instant::now(),
            calls_before: (!others.is_same_client).then_some(others.calls),
            is_same_client: others.is_same_client,
        });
    }

    /// Returns when the connection may go on to its member, which is at once unless it replaces a steered one.
    pub async fn park(&self, client: UnnamedClient, app: &mut Link, protocol: Protocol) -> Result<(), Setback> {
        match self.tickets.take(client) {
            Some(ticket) => Box::pin(self.stay(ticket, app, protocol)).await,
            None => Ok(()),
        }
    }

    async fn stay(&self, mut ticket: Ticket, app: &mut Link, protocol: Protocol) -> Result<(), Setback> {
        while self.health.avoids(ticket.member)
            && let Some(others) = self.other_connections(ticket.client, ticket.member, &ticket.authority)
        {
            ticket.calls_before.take_if(|before| *before != others.calls);
            let waited = ticket.issued.elapsed();
            if ticket.calls_before.is_some() && waited > PROOF_TIMEOUT {
                self.tickets.note_futile(ticket.client, others.calls);
                break;
            }
            if app_socket::has_left(app.socket()) {
                return Err(Setback::AppClosed);
            }
            // If the member can answer some of its calls, it is not steered again.
            if waited > MAX_STAY && !ticket.is_same_client {
                break;
            }
            if waited > MAX_STAY && protocol == Protocol::Http2 {
                self.tickets.issue(Ticket { issued: Instant::now(), ..ticket });
                linger(app, &go_away("etcd-sidecar: the member is still avoided")).await;
                return Err(Setback::AppClosed);
            }
            sleep(LOOK_INTERVAL).await;
        }
        Ok(())
    }
}
