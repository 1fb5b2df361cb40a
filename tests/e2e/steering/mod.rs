//! One member is sick while the cluster is well. These tests check where calls go; `bench/` counts how many are lost.

mod harmless;
mod moves;

use std::time::Duration;

use crate::lab::steady::{App, AppPlan, Library, Seconds, now};
use crate::lab::{Cluster, Lab, SERVICE, Sidecar, eventually, sh};

fn follower(cluster: &Cluster) -> usize {
    (cluster.leader() + 1) % 3
}

fn start(library: Library, addresses: &[String]) -> App {
    let urls = match library {
        Library::Go => addresses.iter().map(|address| format!("http://{address}")).collect(),
        Library::Grpcio | Library::Json => vec![format!("http://{}", addresses.join(","))],
    };
    let mut app = App::start(&AppPlan { library, urls, deadline: Duration::from_secs(2), slow_watches: 0 });
    expect_successes(&mut app, now(), 6);
    app
}

/// Makes the Service lead to this member alone, until [`unpin_service`].
fn pin_service(lab: &Lab, member: usize) {
    let ip = SERVICE.split(':').next().unwrap();
    let rule = format!("-d {ip} -p tcp -j DNAT --to-destination {}", Cluster::address(member));
    lab.outside(|| sh(&format!("iptables -t nat -I PREROUTING {rule}")).ok());
}

fn unpin_service(lab: &Lab) {
    lab.outside(|| sh("iptables -t nat -D PREROUTING 1").ok());
}

/// Waits for this many small calls in a row that began after `since` and succeeded. Without steering, at least every
/// third would go to the sick member.
#[track_caller]
fn expect_successes(app: &mut App, since: Seconds, count: usize) {
    let library = app.library;
    eventually(|| {
        let mut in_a_row = 0;
        for call in app.record().calls.values().filter(|call| call.name == "small" && call.start > since) {
            in_a_row = if call.end.is_some() && call.error.is_none() { in_a_row + 1 } else { 0 };
            if in_a_row == count {
                return Ok(());
            }
        }
        Err(format!("the {library:?} app has had no {count} successes in a row"))
    });
}

/// Waits until the member answers another of the app's calls.
#[track_caller]
fn expect_in_use(sidecar: &Sidecar, member: usize) {
    let answered = format!("requests_total member=etcd-{member} code=OK");
    let before = sidecar.metrics().sum(&answered);
    sidecar.expect_that(&answered, |count| count > before);
}
