//! One round of the trial: the real relay carries a large call over loopback, and only its own CPU time is counted.

use std::error::Error;
use std::future::poll_fn;
use std::io;
use std::net::Ipv4Addr;
use std::time::Duration;

use nix::time::ClockId;
use tokio::net::TcpStream;

use super::peers;
use crate::net::Listener;
use crate::protocol::{Observer, Protocol, Sides};
use crate::relay::stand_in::BytesByPath;
use crate::relay::{DataPath, Link, Progress, Relay};
use crate::tls::{Handover, SelfSigned};

const MIB: f64 = 1024.0 * 1024.0;

pub async fn cpu_per_mib(tls: &SelfSigned, handover: Handover) -> Result<Duration, Box<dyn Error>> {
    let (app, from_app) = socket_pair().await?;
    let (mut to_member, mut member) = socket_pair().await?;
    let (client, server) = tokio::try_join!(tls.connect(&mut to_member), tls.accept(&mut member))?;
    let mut from_app = Link::plain(from_app);
    let mut to_member = Link::plain(to_member);
    to_member.encrypt(client, handover)?;
    let mut member = Link::plain(member);
    member.encrypt(server, Handover::Never)?;

    let mut bytes = BytesByPath::default();
    let mut spent = Duration::ZERO;
    let links = Sides { app: &mut from_app, member: &mut to_member };
    let relay = Relay::new(links, Vec::new(), Observer::new(Protocol::Http2, false), &mut bytes);
    tokio::select! {
        biased;
        called = peers::call(app) => called?,
        Err(error) = peers::answer(member) => return Err(error),
        error = run_timed(relay, &mut spent) => return Err(error),
    }
    // This happens if no pipe is free. The time would then say nothing about splice.
    if handover == Handover::AtOnce && bytes.spliced < bytes.copied {
        return Err("most bytes could not be spliced".into());
    }
    Ok(spent.div_f64((bytes.spliced + bytes.copied) as f64 / MIB))
}

/// It returns only if the relay fails.
async fn run_timed(mut relay: impl DataPath, spent: &mut Duration) -> Box<dyn Error> {
    loop {
        let timed = poll_fn(|cx| {
            let before = cpu_time()?;
            let progress = relay.poll_run(cx);
            *spent += cpu_time()?.saturating_sub(before);
            progress.map(nix::Result::Ok)
        });
        match timed.await {
            Ok(Progress::Notice(_)) => {}
            Ok(Progress::FirstCall(_) | Progress::Ended(_)) => return "the connection ended early".into(),
            Err(error) => return error.into(),
        }
    }
}

fn cpu_time() -> nix::Result<Duration> {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from)
}

/// The end that dialled, and the one that accepted.
async fn socket_pair() -> io::Result<(TcpStream, TcpStream)> {
    let mut listener = Listener::bind((Ipv4Addr::LOCALHOST, 0).into(), "--ktls").map_err(io::Error::other)?;
    let dialled = TcpStream::connect(listener.address()?).await?;
    dialled.set_nodelay(true)?;
    loop {
        let accepted = listener.accept().await;
        if accepted.peer == dialled.local_addr()? {
            return Ok((dialled, accepted.socket));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_round_in_user_space_carries_its_call_and_is_timed() {
        let cpu = cpu_per_mib(&SelfSigned::new().unwrap(), Handover::Never).await.unwrap();
        assert!(cpu > Duration::from_micros(20), "{cpu:?}");
    }
}
