//! Decides which member an app's connection goes to, and which URLs apps are given. Start at `decision.rs`.

mod balancer;
mod decision;
mod expected;
mod failover;
mod first_call;
mod history;
mod home;
mod intent;
mod locator;
mod proof;
mod urls;

pub use balancer::Balancer;
pub use decision::{Candidate, Router};
pub use expected::Expected;
pub use intent::Intent;
pub use locator::Locator;
pub use urls::{Origin, UrlChooser};
