//! A timer that runs only while it is needed, so that an idle connection causes no wake-ups.

use std::pin::Pin;
use std::task::Context;
use std::time::Duration;

use tokio::time::{self, Sleep};

pub const TICK: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Ticker(Option<Pin<Box<Sleep>>>);

impl Ticker {
    /// It does nothing if the ticker runs already.
    pub fn start(&mut self) {
        self.start_for(TICK);
    }

    pub fn start_for(&mut self, interval: Duration) {
        self.0.get_or_insert_with(|| Box::pin(time::sleep(interval)));
    }

    /// After a tick, the ticker stops until it is started again.
    pub fn poll_tick(&mut self, cx: &mut Context<'_>) -> bool {
        self.0.take_if(|sleep| sleep.as_mut().poll(cx).is_ready()).is_some()
    }
}
