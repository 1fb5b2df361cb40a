//! gRPC gives its name only with its first call, after the member has answered. Until then the sidecar has to guess,
//! and a wrong guess is remembered for a moment, so that the client's next connection fares better.

use std::net::SocketAddr;
use std::time::Instant;

use super::history::LateRefusal;
use super::{Candidate, Intent, Router};
use crate::telemetry::Failure;

impl Router {
    /// The name to send as SNI, if a call has just asked for one that the server at this address did not have.
    /// A router there may have another server for it.
    pub fn name_to_try(&self, address: SocketAddr) -> Option<String> {
        match self.history.lock().refusal(address, Instant::now())? {
            LateRefusal::WrongServer { name, .. } => name.clone(),
            LateRefusal::WrongAddress => None,
        }
    }

    /// Before the first call. A server that has just been refused, and that no app is known to want, is refused
    /// at once: the client then leaves it out, as it would after a failed handshake of its own.
    pub(super) fn admit_for_now(&self, candidate: Candidate<'_>) -> Result<(), Failure> {
        let (history, own) = (self.history.lock(), candidate.server.certificate().fingerprint);
        match history.refusal(candidate.target.at.address, Instant::now()) {
            Some(LateRefusal::WrongServer { fingerprint, failure, .. })
                if *fingerprint == own && !history.has_accepted(own) =>
            {
                Err(failure.clone())
            }
            _ => Ok(()),
        }
    }

    pub async fn admit_first_call(&self, intent: &Intent, candidate: Candidate<'_>) -> Result<(), Failure> {
        let Err(failure) = self.admit(intent, candidate).await else { return Ok(()) };
        let (address, mut name) = (candidate.target.at.address, intent.names().first().cloned());
        // A router at this address has a route only for names that lead to it.
        if let Some(given) = &name
            && self.unless_it_leads_here(given, candidate).await.is_some()
        {
            name = None;
        }
        let fingerprint = candidate.server.certificate().fingerprint;
        let refusal = LateRefusal::WrongServer { name, fingerprint, failure: failure.clone() };
        self.history.lock().add_refusal(address, refusal, Instant::now());
        Err(failure)
    }
}
