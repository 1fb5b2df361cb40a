//! Asks the admin port from inside the pod: as the hook that holds the app back, and for a kubelet whose HTTP probes
//! would go to a mesh's proxy.

use std::error::Error;
use std::io;
use std::net::Ipv4Addr;
use std::time::Duration;

use http::{Request, header};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::net::http::send;

const MAX_REPLY: usize = 64 * 1024;
/// The kubelet has a timeout for a probe, but none for a hook.
const TIMEOUT: Duration = Duration::from_secs(120);
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

pub fn probe(port: u16, path: &str) -> Result<(), Box<dyn Error>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let asked = runtime.block_on(async { timeout(TIMEOUT, ask(port, path)).await });
    asked.map_err(|_| format!("port {port} did not answer in {TIMEOUT:?}"))?
}

async fn ask(port: u16, path: &str) -> Result<(), Box<dyn Error>> {
    let request = Request::get(path).header(header::HOST, "localhost").body(String::new())?;
    let reply = send(connect(port).await?, request, MAX_REPLY).await?;
    if reply.status.is_success() { Ok(()) } else { Err(reply.body.trim().into()) }
}

/// A hook may run before the sidecar listens.
async fn connect(port: u16) -> io::Result<TcpStream> {
    loop {
        match TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => sleep(RETRY_INTERVAL).await,
            connected => return connected,
        }
    }
}
