//! The relay and the HTTP/2 observer over plain TCP, so that the benchmark can time splicing on a kernel
//! without kTLS. The command has no way here.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::TcpStream;

use super::{EventSink, Link, Progress, Relay};
use crate::etcd::Operation;
use crate::net::{Accepted, Dialer, Listener};
use crate::protocol::{Call, Fact, Observer, Protocol, Side, Sides};
use crate::telemetry::Path;

/// Relays each connection to `member`, and prints how many bytes it had spliced and copied when it ends.
pub fn stand_in(listen: SocketAddr, member: SocketAddr, splices: bool) -> io::Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let (mut listener, dialer) = (Listener::bind(listen, "apps").map_err(io::Error::other)?, Dialer::default());
        loop {
            let Accepted { socket, .. } = listener.accept().await;
            if let Ok(dialled) = dialer.dial(member, Duration::from_secs(5)).await {
                tokio::spawn(relay(socket, dialled.socket, splices));
            }
        }
    })
}

async fn relay(app: TcpStream, member: TcpStream, splices: bool) {
    let [mut app, mut member] = [app, member].map(if splices { Link::plain } else { Link::plain_without_splice });
    let (links, mut bytes) = (Sides { app: &mut app, member: &mut member }, BytesByPath::default());
    let mut relay = Relay::new(links, Vec::new(), Observer::new(Protocol::Http2, false), &mut bytes);
    while let Progress::Notice(_) = relay.run().await {}
    println!("{} spliced, {} copied", bytes.spliced, bytes.copied);
}

#[derive(Default)]
pub(super) struct BytesByPath {
    pub spliced: usize,
    pub copied: usize,
}

impl EventSink for BytesByPath {
    fn stream_opened(&mut self, _: Operation) {}

    fn finished(&mut self, _: Call) {}

    fn learned(&mut self, _: Fact) {}

    fn wants_keys(&mut self) -> bool {
        false
    }

    fn moved(&mut self, _: Side, path: Path, count: usize) {
        match path {
            Path::Splice => self.spliced += count,
            Path::Copy => self.copied += count,
        }
    }

    fn rtt(&mut self, _: Duration) {}
}
