//! Keeps the connections of the sidecar's own calls, since a handshake costs a member far more than a call.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::call::CallError;
use super::channel::Channel;
use super::connector::{Connector, Target};
use crate::net::NamedAddress;
use crate::pki::Trust;

/// Longer than the time between two refreshes.
const IDLE_TTL: Duration = Duration::from_secs(90);
const MAX_KEPT: usize = 32;

pub struct Channels {
    connector: Arc<Connector>,
    kept: Mutex<HashMap<NamedAddress, Kept>>,
}

struct Kept {
    channel: Channel,
    /// A new identity must be tried on a new connection.
    trust: Arc<Trust>,
    used: Instant,
}

impl Channels {
    pub fn new(connector: Arc<Connector>) -> Self {
        Self { connector, kept: Mutex::default() }
    }

    /// The connection that was kept for this target. The server may have closed it since.
    pub fn kept(&self, at: &NamedAddress) -> Option<Channel> {
        let trust = self.connector.trust();
        let mut kept = self.kept.lock();
        let kept = kept.get_mut(at).filter(|kept| Arc::ptr_eq(&kept.trust, &trust))?;
        kept.used = Instant::now();
        Some(kept.channel.clone())
    }

    /// Opens a new one, and keeps it in place of the last.
    pub async fn open(&self, target: &Target) -> Result<Channel, CallError> {
        self.close(&target.at);
        let trust = self.connector.trust();
        let channel = Channel::open(&self.connector, target).await?;
        let mut kept = self.kept.lock();
        if kept.len() < MAX_KEPT {
            kept.insert(target.at.clone(), Kept { channel: channel.clone(), trust, used: Instant::now() });
        }
        Ok(channel)
    }

    pub fn close(&self, at: &NamedAddress) {
        self.kept.lock().remove(at);
    }

    pub fn close_idle(&self, now: Instant) {
        self.kept.lock().retain(|_, kept| now < kept.used + IDLE_TTL);
    }
}
