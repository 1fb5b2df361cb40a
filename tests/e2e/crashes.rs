//! `--restart-on-crash`.

use nix::sys::signal::Signal;

use crate::lab::{Cluster, Lab, connect, eventually, keep_alive_call, sh, spawn};

#[test]
fn an_app_that_connects_during_a_crash_is_served_and_no_other_process_gets_the_port() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let mut sidecar = lab.sidecar_with_state("--restart-on-crash");
    let child = format!("$(xargs </proc/{0}/task/{0}/children)", sidecar.pid());
    for signal in ["KILL", "ABRT"] {
        // The gap lasts for as long as the parent is paused.
        sidecar.signal(Signal::SIGSTOP);
        sh(&format!("kill -{signal} {child}")).ok();
        eventually(|| sh(&format!("grep zombie /proc/{child}/status")).result());
        std::net::TcpListener::bind("127.0.0.1:15379").unwrap_err();
        let app = connect(&Cluster::address(0));
        sidecar.signal(Signal::SIGCONT);
        assert!(keep_alive_call(&app).unwrap().contains("etcdserver"));
        sidecar.wait_for(&format!("ended by SIG{signal}"));
        sidecar.expect("findings_total kind=sidecar_crashed", 1);
    }

    let app = connect(&Cluster::address(0));
    keep_alive_call(&app).unwrap();
    sidecar.signal(Signal::SIGTERM);
    sidecar.wait_for("draining");
    keep_alive_call(&app).unwrap();
    drop(app);
    assert!(sidecar.wait().success());
}

#[test]
fn a_failed_start_is_not_repeated_and_the_child_does_not_outlive_its_parent() {
    let lab = Lab::new();
    sh("etcd-sidecar run --restart-on-crash --cert absent").fails_with_one_line(&["no such file"]);
    lab.sidecar("--restart-on-crash").signal(Signal::SIGKILL);
    eventually(|| std::net::TcpListener::bind("127.0.0.1:15379").map_err(|error| error.to_string()));
}

#[test]
fn a_pods_sidecar_does_not_run_until_capture_works_and_its_hook_waits_for_it() {
    let _lab = Lab::new();
    let run =
        "setpriv --reuid 2379 --regid 2379 --clear-groups etcd-sidecar run --restart-on-crash --exit-unless-ready";
    let mut refused = spawn(run);
    refused.wait_for("etcd-sidecar: capture is not in effect");
    assert_eq!(refused.wait().code(), Some(1));

    let mut hook = spawn("etcd-sidecar probe 15380 /readyz");
    sh("etcd-sidecar init").ok();
    let _sidecar = spawn(run);
    assert!(hook.wait().success());
}
