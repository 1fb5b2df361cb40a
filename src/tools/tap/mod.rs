//! `tap` and `top`: the app's calls, as the running sidecar sees them.

mod feed;
mod lines;
mod screen;
mod settings;
mod summary;
mod tables;
mod units;

pub use lines::tap;
pub use screen::top;
pub use settings::TapSettings;
