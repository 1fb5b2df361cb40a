//! New certificates, keys and bundles, with no restart.

use std::time::Duration;

use crate::lab::steady::{self, App, AppPlan, Library, MARKER, now};
use crate::lab::{
    Ca, ClusterPlan, Lab, Leaf, Sidecar, connect, eventually, http_get, keep_alive_call, sh, spawn, within,
};

const MEMBER: &str = "10.79.0.10:2379";
/// A script that prints one request at once, and another when the file `go` exists.
const TWO_REQUESTS: &str = r"request() { printf 'GET /version HTTP/1.1\r\nHost: 10.79.0.10\r\n\r\n'; }
    request; until [[ -e go ]]; do sleep 0.1; done; request";
const PROMISED: Duration = Duration::from_secs(5);

/// Publishes `next.crt` and `next.key` as the kubelet does: a new directory, then one rename.
fn swap_secret(generation: i64) {
    sh(&format!(
        "cd tls; mkdir ..{generation}; cp ../ca.crt ..{generation}/; cp ../next.crt ..{generation}/tls.crt; cp ../next.key ..{generation}/tls.key
         ln -s ..{generation} ..new; mv -T ..new ..data; rm -rf ..{}
         for file in ca.crt tls.crt tls.key; do [[ -L $file ]] || ln -sf ..data/$file .; done",
        generation - 1
    ))
    .ok();
}

#[track_caller]
fn await_reloads(sidecar: &Sidecar, result: &str, count: i64) {
    within(PROMISED, || match sidecar.metrics().sum(&format!("identity_reloads_total result={result}")) as i64 {
        seen if seen == count => Ok(()),
        seen => Err(format!("{seen} reloads were {result}, not {count}")),
    });
}

fn assert_expiry_is_that_of(sidecar: &Sidecar, role: &str, file: &str) {
    let expiry = sh(&format!("date +%s -d \"$(openssl x509 -noout -enddate -in {file} | cut -d= -f2)\"")).ok();
    sidecar.expect(&format!("certificate_expiry_timestamp_seconds role={role}"), expiry.parse().unwrap());
}

#[test]
fn a_secret_swapped_again_and_again_changes_who_the_pod_is() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    cluster.enable_auth();
    lab.ca.issue("next", Leaf::client("app"));
    swap_secret(0);
    let sidecar = lab.sidecar("");
    let open = connect(MEMBER);
    keep_alive_call(&open).unwrap();

    for (generation, user) in (1..).zip(["root", "app", "root"]) {
        lab.ca.issue("next", Leaf::client(user).valid_for_days(40 + generation));
        swap_secret(generation);
        await_reloads(&sidecar, "ok", generation);
        // A resumed session would still be the last user's.
        for _ in 0..2 {
            assert_eq!(sh("etcdctl --endpoints $M0 put /only-root a").status.success(), user == "root");
        }
        assert_expiry_is_that_of(&sidecar, "client", "next.crt");
    }
    keep_alive_call(&open).unwrap();
    sidecar.expect("identity_reloads_total result=error", 0);
}

#[test]
fn after_a_new_bundle_only_that_is_trusted() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = lab.sidecar("");
    let open = connect(MEMBER);
    keep_alive_call(&open).unwrap();

    let next = Ca::new("next-ca");
    sh("cat next-ca.crt >tls/ca.crt").ok();
    await_reloads(&sidecar, "ok", 1);
    http_get(MEMBER, "/version").unwrap_err();
    sidecar.expect("tls_errors_total reason=server_untrusted", 1);
    assert_expiry_is_that_of(&sidecar, "ca", "next-ca.crt");

    next.issue("etcd-0", Leaf::server(&["10.79.0.10"]));
    http_get(MEMBER, "/version").unwrap();
    keep_alive_call(&open).unwrap();
}

#[test]
fn a_members_renewed_certificate_is_seen_although_sessions_resume() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = lab.sidecar("");
    lab.ca.issue("etcd-0", Leaf::server(&["10.79.0.10"]).valid_for_seconds(5));
    // Each handshake spends one ticket and earns one, so these could resume for ever.
    http_get(MEMBER, "/version").unwrap();
    lab.ca.issue("etcd-0", Leaf::server(&["10.79.0.10"]));
    std::thread::sleep(Duration::from_secs(6));
    eventually(|| http_get(MEMBER, "/version").map_err(|error| error.to_string()));
    assert_expiry_is_that_of(&sidecar, "server", "etcd-0.crt");
    sidecar.expect_that("tls_errors_total", |errors| errors <= 1.0);
}

#[test]
fn a_half_written_or_mismatched_set_keeps_the_last_good_one() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = lab.sidecar("");
    sh("cp tls/tls.crt first.crt").ok();
    lab.ca.issue("next", Leaf::client("app").valid_for_days(50));

    for (count, (change, logged)) in (1..).zip([
        ("head -c 300 next.crt >tls/tls.crt", "cut off"),
        ("cat next.crt >tls/tls.crt", "does not match"),
        ("rm tls/tls.key", "no such file"),
    ]) {
        sh(change).ok();
        await_reloads(&sidecar, "error", count);
        assert!(sidecar.wait_for(logged).contains("keeping the last good one"));
        http_get(MEMBER, "/version").unwrap();
        assert_expiry_is_that_of(&sidecar, "client", "first.crt");
    }
    sh("cat next.key >tls/tls.key").ok();
    await_reloads(&sidecar, "ok", 1);
    assert_expiry_is_that_of(&sidecar, "client", "next.crt");
}

fn start_apps(url: &str) -> [App; 3] {
    [Library::Go, Library::Grpcio, Library::Json].map(|library| {
        let mut app = App::start(&AppPlan {
            library,
            urls: vec![url.to_owned()],
            deadline: Duration::from_secs(20),
            slow_watches: 0,
        });
        await_calls(&mut app);
        app
    })
}

/// Waits until five calls that start from now on have ended.
fn await_calls(app: &mut App) {
    let since = now();
    eventually(|| {
        let ended = app.record().calls.values().filter(|call| call.start > since && call.end.is_some()).count();
        if ended >= 5 { Ok(()) } else { Err(format!("{ended} calls have ended")) }
    });
}

/// The errors of the calls that started after `since`. A renewal is left out, since its stream may be ended.
fn errors(app: &mut App, since: f64) -> Vec<String> {
    await_calls(app);
    let calls = app.record().calls.values().filter(|call| call.start > since && call.name != "renewal");
    calls.filter_map(|call| call.error.clone()).collect()
}

#[test]
fn running_apps_move_to_a_new_user_with_no_failed_call_and_the_old_one_can_be_deleted() {
    let lab = Lab::new();
    steady::install();
    let cluster = lab.cluster(1);
    cluster.enable_auth();
    for step in ["user grant-role app root", "user add next --no-password", "user grant-role next root"] {
        cluster.admin(0, step).ok();
    }
    lab.ca.issue("next", Leaf::client("app"));
    swap_secret(0);
    let sidecar = lab.sidecar("");
    let mut apps = start_apps(&format!("http://{MEMBER}"));
    let connections = sidecar.metrics().sum("connections_total");

    lab.ca.issue("next", Leaf::client("app"));
    swap_secret(1);
    await_reloads(&sidecar, "ok", 1);
    apps.iter_mut().for_each(await_calls);
    assert_eq!(sidecar.metrics().sum("connections_total"), connections);

    lab.ca.issue("next", Leaf::client("next"));
    swap_secret(2);
    sidecar.expect_some("connections_old_identity");
    assert!(sh("etcd-sidecar doctor").stdout.contains("WARN old_identity"));
    within(Duration::from_secs(60), || match sidecar.metrics().sum("connections_old_identity") {
        0.0 => Ok(()),
        left => Err(format!("{left} connections have the old user")),
    });
    cluster.admin(0, "user delete app").ok();
    cluster.admin(0, &format!("put {MARKER} v")).ok();
    for app in &mut apps {
        assert_eq!(errors(app, 0.0), [""; 0], "{:?}", app.library);
        eventually(|| app.record().events.get("marker").map(drop).ok_or("the watch has had no event".into()));
    }
}

#[test]
fn an_idle_http_1_connection_stays_open_and_gives_up_the_old_user_at_once() {
    for flags in ["--translate=none", "--translate=json"] {
        let lab = Lab::new();
        let _cluster = lab.cluster(1);
        let sidecar = lab.sidecar(&format!("{flags} --first-byte-timeout=500ms"));
        let open = connect(MEMBER);
        keep_alive_call(&open).unwrap();
        lab.ca.issue("next", Leaf::client("next"));
        swap_secret(0);
        await_reloads(&sidecar, "ok", 1);
        sidecar.expect("connections_active", 0);
        sidecar.expect("connections_old_identity", 0);
        std::thread::sleep(Duration::from_secs(1));
        keep_alive_call(&open).unwrap();
        keep_alive_call(&open).unwrap();
        sidecar.expect("connections_total", 2);
    }
}

#[test]
fn so_does_one_in_tls() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = crate::app_tls::terminating(&lab, "");
    let _app = spawn(&format!("openssl s_client -quiet -connect {MEMBER} < <({TWO_REQUESTS})"));
    sidecar.expect("requests_total code=200", 1);
    lab.ca.issue("next", Leaf::client("next"));
    swap_secret(0);
    sidecar.expect("connections_active", 0);
    sh("touch go").ok();
    sidecar.expect("requests_total code=200", 2);
}

#[test]
fn an_app_that_shows_the_old_users_certificate_keeps_its_connection() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = crate::app_tls::terminating(&lab, "");
    let _app = spawn(&format!(
        "openssl s_client -quiet -connect {MEMBER} -cert tls/tls.crt -key tls/tls.key < <({TWO_REQUESTS})"
    ));
    sidecar.expect("requests_total code=200", 1);
    lab.ca.issue("next", Leaf::client("next"));
    swap_secret(0);
    sidecar.expect("connections_old_identity", 1);
    sh("touch go").ok();
    sidecar.expect("requests_total code=200", 2);
    sidecar.expect("connections_total", 1);
}

#[test]
fn the_steps_for_a_new_ca_fail_no_call_but_at_the_members_own_restarts() {
    let lab = Lab::new();
    steady::install();
    sh("cp ca.crt trusted.crt").ok();
    lab.ca.issue("etcd-0", Leaf::server(&["10.79.0.10"]));
    let plan = ClusterPlan { size: 1, names: &[], flags: "--trusted-ca-file trusted.crt", ..ClusterPlan::default() };
    let mut cluster = lab.cluster_with(plan);
    let sidecar = lab.sidecar("");
    let mut apps = start_apps(&format!("http://{MEMBER}"));
    let next = Ca::new("next-ca");
    let mut restart = |apps: &mut [App; 3], since| {
        for app in apps.iter_mut() {
            assert_eq!(errors(app, since), [""; 0], "{:?}", app.library);
        }
        cluster.restart(0);
        eventually(|| sh("etcdctl --endpoints $M0 put a b").result());
        // An HTTP client learns of the restart only from its next call.
        apps.iter_mut().for_each(await_calls);
        now()
    };

    sh("cat ca.crt next-ca.crt | tee trusted.crt >both; mv both tls/ca.crt").ok();
    await_reloads(&sidecar, "ok", 1);
    let since = restart(&mut apps, 0.0);
    next.issue("next", Leaf::client("app"));
    next.issue("etcd-0", Leaf::server(&["10.79.0.10"]));
    sh("cp next.key tls/tls.key; cp next.crt tls/tls.crt").ok();
    await_reloads(&sidecar, "ok", 2);
    let since = restart(&mut apps, since);
    sh("cp next-ca.crt tls/ca.crt").ok();
    await_reloads(&sidecar, "ok", 3);
    sh("etcdctl --endpoints $M0 put a b").ok();
    for app in &mut apps {
        assert_eq!(errors(app, since), [""; 0], "{:?}", app.library);
    }
}
