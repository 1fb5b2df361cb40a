//! Decides which member an app's connection goes to, and which URLs apps are given. Start at `decision.rs`.

mod alias_file;
mod alias_table;
mod aliases;
mod balancer;
mod decision;
mod election;
mod expected;
mod facts;
mod failover;
mod history;
mod intent;
mod late_name;
mod locator;
mod preference;
mod proof;
mod rules;
#[cfg(test)]
mod rules_tests;
mod survey;
mod urls;
mod wanted;

pub use alias_table::may_be_alias;
pub use aliases::{Aliases, NewAlias};
pub use balancer::{Balancer, STAGGER};
pub use decision::{Candidate, Router};
pub use election::DefaultCluster;
pub use expected::Expected;
pub use history::{OpenMark, UnnamedClient};
pub use intent::Intent;
pub use late_name::Guess;
pub use locator::Locator;
pub use urls::{Origin, UrlChooser};
