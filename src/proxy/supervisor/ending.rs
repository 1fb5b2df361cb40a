//! What the end of a data path means: a close, a lost connection, or a setback.

use super::Supervisor;
use crate::client::Connected;
use crate::net::reset_on_close;
use crate::protocol::Side;
use crate::proxy::connection::Outcome;
use crate::proxy::recorder::Recorder;
use crate::proxy::setback::Setback;
use crate::relay::CloseReason;
use crate::telemetry::{Failure, Loss};
use crate::tls::{Fault, classify};

pub struct Ending {
    pub(super) reason: CloseReason,
    pub(super) app_closed_first: bool,
}

impl Supervisor<'_> {
    /// Requests that the kernel still holds must not reach the member after the app has been told of a failure.
    pub fn conclude_relay(
        &self,
        ending: Ending,
        member: &Connected,
        recorder: &mut Recorder,
    ) -> Result<Outcome, Setback> {
        let outcome = self.conclude(ending, recorder);
        if matches!(outcome, Ok(Outcome::Reset) | Err(_)) {
            reset_on_close(member.link.socket());
        }
        outcome
    }

    pub fn conclude(&self, ending: Ending, recorder: &mut Recorder) -> Result<Outcome, Setback> {
        let failed = |failure| Setback::failed(self.at.address, failure);
        match ending.reason {
            CloseReason::Closed => Ok(Outcome::Close),
            CloseReason::Diverted(bytes) => Ok(Outcome::Divert(bytes)),
            CloseReason::Failed(Side::App, _) | CloseReason::Aborted => Ok(Outcome::Reset),
            CloseReason::ClosedAfterHandshake => Err(failed(classify::closed_after_handshake())),
            CloseReason::Unreachable(failure) => Err(failed(*failure)),
            CloseReason::Malformed(problem) => Err(Setback::Unparsed(problem)),
            CloseReason::KeyExhausted => Err(self.tls_failure(&Fault::KeyUsageLimit).map_or(Setback::Harmless, failed)),
            // It is counted as a failure, but closed cleanly, since a reset could discard the last reply.
            CloseReason::KeyNearLimit => {
                if let Some(failure) = self.tls_failure(&Fault::KeyUsageLimit) {
                    self.proxy.count(&failed(failure));
                }
                Ok(Outcome::Close)
            }
            CloseReason::Failed(Side::Member, fault) => {
                if let Some(failure) = self.tls_failure(&fault) {
                    return Err(failed(failure));
                }
                if !ending.app_closed_first && !self.is_explained {
                    recorder.lost(if fault.is_timeout() { Loss::Timeout } else { Loss::Reset });
                }
                Ok(Outcome::Reset)
            }
        }
    }

    fn tls_failure(&self, fault: &Fault) -> Option<Failure> {
        classify::after_handshake(fault, &self.trusted.as_ref()?.identity)
    }
}
