//! Decides which member an app's connection goes to, and which URLs apps are given.

mod balancer;
mod expected;
mod home;
mod locator;
mod urls;

pub use balancer::Balancer;
pub use expected::Expected;
pub use locator::Locator;
pub use urls::{Origin, UrlChooser};
