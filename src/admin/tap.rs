//! The socket that `tap` and `top` read: a line of JSON for each [`Message`]. Its form may change between releases.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio::time;

use crate::telemetry::Telemetry;
use crate::telemetry::activity::{CallRecord, Filter, OpenRecord};

const MAX_LISTENERS: usize = 8;
const OPEN_INTERVAL: Duration = Duration::from_secs(1);
const BATCH: usize = 128;

const MAX_REQUEST: u64 = 64 * 1024;

/// A client starts by sending this, as a line of JSON.
#[derive(Serialize, Deserialize)]
pub struct Request {
    /// Whether it also wants the open watches and leases.
    pub wants_open: bool,
    pub filter: Filter,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message<Call = CallRecord> {
    Call(Call),
    /// The number of calls that were dropped because the client read too slowly.
    Lost(u64),
    Open(OpenRecord),
    Refused(String),
}

pub fn socket_path(state_dir: &Path) -> PathBuf {
    state_dir.join("tap.sock")
}

/// The sidecar works without it, so a failure is only logged.
pub fn start(state_dir: &Path, telemetry: &Arc<Telemetry>) {
    let path = socket_path(state_dir);
    _ = fs::remove_file(&path);
    let bound = UnixListener::bind(&path)
        .and_then(|listener| fs::set_permissions(&path, Permissions::from_mode(0o600)).map(|()| listener));
    match bound {
        Ok(listener) => telemetry.health.spawn("tap", accept(listener, telemetry.clone())),
        Err(error) => tracing::warn!(?path, %error, "tap and top will not work, since their socket cannot be made"),
    }
}

async fn accept(listener: UnixListener, telemetry: Arc<Telemetry>) {
    let (permits, own_uid) = (Arc::new(Semaphore::new(MAX_LISTENERS)), nix::unistd::geteuid().as_raw());
    loop {
        let Ok((mut socket, _)) = listener.accept().await else {
            time::sleep(OPEN_INTERVAL).await;
            continue;
        };
        // The client may have connected before the socket's mode was set.
        if !socket.peer_cred().is_ok_and(|peer| [own_uid, 0].contains(&peer.uid())) {
            continue;
        }
        let (permit, telemetry) = (permits.clone().try_acquire_owned(), telemetry.clone());
        tokio::spawn(async move {
            let mut line = Vec::new();
            BufReader::new((&mut socket).take(MAX_REQUEST)).read_until(b'\n', &mut line).await?;
            let request = serde_json::from_slice(&line)?;
            match permit {
                Ok(_permit) => stream_calls(socket, &telemetry, request).await,
                Err(_) => {
                    socket.write_all(&lines([Message::Refused(format!("{MAX_LISTENERS} others are listening"))])).await
                }
            }
        });
    }
}

async fn stream_calls(
    mut socket: UnixStream,
    telemetry: &Arc<Telemetry>,
    Request { wants_open, filter }: Request,
) -> io::Result<()> {
    let (mut subscription, mut ticks) = (telemetry.activity.subscribe(), time::interval(OPEN_INTERVAL));
    ticks.set_missed_tick_behavior(time::MissedTickBehavior::Delay);
    loop {
        let mut calls = Vec::new();
        let text = tokio::select! {
            _ = subscription.calls.recv_many(&mut calls, BATCH) => {
                let lost = Some(subscription.take_lost()).filter(|lost| *lost > 0).map(Message::Lost);
                lines(calls.iter().filter(|call| filter.wants_call(call)).map(|call| Message::Call(&**call)).chain(lost))
            }
            _ = ticks.tick(), if wants_open => {
                let (telemetry, filter) = (telemetry.clone(), filter.clone());
                let list = move || lines([Message::Open(telemetry.activity.open(&filter, Instant::now()))]);
                tokio::task::spawn_blocking(list).await?
            }
            _ = socket.read_u8() => return Ok(()),
        };
        socket.write_all(&text).await?;
    }
}

fn lines<'a>(messages: impl IntoIterator<Item = Message<&'a CallRecord>>) -> Vec<u8> {
    let mut text = Vec::new();
    for message in messages {
        serde_json::to_writer(&mut text, &message).expect("a record is only text and numbers");
        text.push(b'\n');
    }
    text
}
