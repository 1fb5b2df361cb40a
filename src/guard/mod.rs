//! Holds calls to the policy and its limits, for the relay's gate and for the gateway alike.
//!
//! `state` is the process's part, `judge` is one app connection's, and `scheduler` serves that to the gate.

mod judge;
mod lease_keys;
mod limiter;
mod reload;
mod scheduler;
mod state;

pub use judge::AppJudge;
pub use lease_keys::Opener;
pub use limiter::Slot;
pub use reload::PolicyFile;
pub use scheduler::GateScheduler;
pub use state::Guard;
