//! Asks etcd which keys a lease has, since revoking it deletes them.

use std::time::Duration;

use futures_util::future::BoxFuture;
use http::HeaderMap;
use prost::Message;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::timeout;

use crate::client::{CallError, Channel};
use crate::etcd::Method;
use crate::etcd::messages::{TimeToLiveReply, TimeToLiveRequest};
use crate::protocol::grpc;

/// gRPC's default limit on a reply.
const MAX_REPLY: usize = 4 * 1024 * 1024;
/// Bounds the memory that one connection's replies take.
const MAX_AT_ONCE: usize = 8;
/// Longer than etcd's own wait for a leader, so that the app gets etcd's own error.
const TIMEOUT: Duration = Duration::from_secs(15);

/// Opens another connection to the address that an app's connection has reached.
pub type Opener = Box<dyn Fn() -> BoxFuture<'static, Result<Channel, CallError>> + Send + Sync>;

/// The relay has no stream of its own on the app's connection, so it asks on a second one. That is opened for the first
/// revoke, and lasts as long as the app's.
pub struct SideChannel {
    open: Opener,
    kept: Mutex<Option<Channel>>,
    turns: Semaphore,
}

impl SideChannel {
    pub fn new(open: Opener) -> Self {
        Self { open, kept: Mutex::default(), turns: Semaphore::new(MAX_AT_ONCE) }
    }

    pub async fn keys_of(&self, lease: i64, metadata: HeaderMap) -> Result<Vec<Vec<u8>>, CallError> {
        let _turn = self.turns.acquire().await;
        let channel = self.channel().await?;
        let keys = keys_of(&channel, lease, metadata.clone()).await;
        if !matches!(keys, Err(CallError::Broken(_))) {
            return keys;
        }
        self.kept.lock().await.take();
        if channel.is_open() {
            return keys;
        }
        // The connection may have died while it was idle.
        keys_of(&self.channel().await?, lease, metadata).await
    }

    async fn channel(&self) -> Result<Channel, CallError> {
        let mut kept = self.kept.lock().await;
        if let Some(channel) = &mut *kept
            && channel.accepts_calls()
        {
            return Ok(channel.clone());
        }
        Ok(kept.insert((self.open)().await?).clone())
    }
}

/// `metadata` is the app's own, so that etcd takes the call for the same user's. A lease that is gone has no keys.
pub async fn keys_of(channel: &Channel, lease: i64, metadata: HeaderMap) -> Result<Vec<Vec<u8>>, CallError> {
    let asking = async {
        let (mut requests, replies) = channel.start(Method::LeaseTimeToLive, metadata, MAX_REPLY).await?;
        let request = TimeToLiveRequest { id: lease, keys: true };
        requests.send_now(grpc::frame(false, &request.encode_to_vec()).into(), true);
        let reply = TimeToLiveReply::decode(replies.only().await?).map_err(|_| CallError::not_etcds())?;
        Ok(reply.keys)
    };
    timeout(TIMEOUT, asking).await.unwrap_or_else(|_| Err(CallError::timeout(TIMEOUT)))
}
