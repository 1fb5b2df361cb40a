//! Reads a server's Prometheus metrics.

use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::{Result, ensure};

use crate::process::PATIENCE;

/// Adds up the series of one metric that have this text among their labels.
pub fn sum(address: &str, name: &str, label_value: &str) -> Result<u64> {
    let mut server = TcpStream::connect(address)?;
    server.set_read_timeout(Some(PATIENCE))?;
    server.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
    let mut reply = String::new();
    server.read_to_string(&mut reply)?;
    ensure!(reply.split(' ').nth(1) == Some("200"), "/metrics gave {:?}", reply.lines().next());
    let series = reply.lines().filter(|line| line.starts_with(name) && line.contains(label_value));
    series.map(|line| Ok(line.rsplit(' ').next().unwrap_or(line).parse::<u64>()?)).sum()
}
