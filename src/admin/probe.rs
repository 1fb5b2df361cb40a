//! Asks the admin port from inside the pod, for a kubelet whose HTTP probes would go to a mesh's proxy.

use std::error::Error;
use std::net::Ipv4Addr;

use http::{Request, header};
use tokio::net::TcpStream;

use crate::net::http::send;

const MAX_REPLY: usize = 64 * 1024;

/// It has no timeout, since the kubelet has one.
pub fn probe(port: u16, path: &str) -> Result<(), Box<dyn Error>> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let request = Request::get(path).header(header::HOST, "localhost").body(String::new())?;
        let reply = send(TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?, request, MAX_REPLY).await?;
        if reply.status.is_success() { Ok(()) } else { Err(reply.body.trim().into()) }
    })
}
