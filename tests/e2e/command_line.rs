//! Flags, variables, and what a mistake in them says.

use std::net::TcpListener;

use crate::lab::{Lab, Sidecar, sh};

#[test]
fn a_bad_flag_gives_one_line_that_names_it() {
    let _lab = Lab::new();
    for (arguments, words) in [
        ("run --mod l4", &["--mod", "--mode"][..]),
        ("run --mode l5", &["--mode", "l7, l4"]),
        ("run --connect-timeout 5", &["--connect-timeout", "500ms"]),
        ("run --connect-timeout 0s", &["--connect-timeout", "above zero"]),
        ("run --drain-timeout 9999years", &["--drain-timeout", "24h"]),
        ("run --threads 0", &["--threads"]),
        ("run --server-name '*.etcd'", &["--server-name", "wildcard"]),
        ("run --listen 0.0.0.0:2379 --endpoints a", &["--listen", "loopback"]),
        ("run --listen 127.0.0.1:2379", &["--listen needs --endpoints"]),
        ("run --listen 127.0.0.1:2379 --endpoints localhost:2379", &["own --listen address"]),
        ("run --no-capture", &["--no-capture needs --listen"]),
        ("run --state-dir /proc/none", &["--state-dir", "/proc/none"]),
        ("init --etcd-ports 2379,0", &["--etcd-ports", "1 to 65535"]),
        ("init --etcd-ports 15379", &["--capture-port"]),
        ("init --include-cidrs $'10.0.0.0/8\\n-j ACCEPT'", &["--include-cidrs"]),
        ("init --capture-uids 2379", &["--proxy-uid"]),
        ("init --http-proxy 10.79.0.200:2379", &["--http-proxy", "--etcd-ports"]),
        ("start", &["start"]),
    ] {
        sh(&format!("etcd-sidecar {arguments}")).fails_with_one_line(words);
    }
    assert!(!sh("etcd-sidecar init --http-proxy socks5://user:hunter2@proxy:1").fails().contains("hunter2"));
}

#[test]
fn an_unreadable_file_or_a_port_in_use_gives_one_line() {
    let _lab = Lab::new();
    sh("etcd-sidecar run --cacert missing.crt").fails_with_one_line(&["--cacert", "missing.crt", "no such file"]);
    sh("etcd-sidecar run --cert tls").fails_with_one_line(&["--cert", "directory"]);
    sh("cp tls/tls.key private.key; chmod 600 private.key; setpriv --reuid 7 etcd-sidecar run --key private.key")
        .fails_with_one_line(&["private.key", "uid 7"]);
    for (port, flag) in [(15379, "--capture-port"), (15380, "--admin"), (2379, "--listen")] {
        let _taken = TcpListener::bind(("127.0.0.1", port)).unwrap();
        sh("etcd-sidecar run --listen 127.0.0.1:2379 --endpoints etcd").fails_with_one_line(&[
            &port.to_string(),
            flag,
            "in use",
        ]);
    }
}

#[test]
fn flags_are_variables_and_a_services_variables_do_no_harm() {
    let _lab = Lab::new();
    let variables = "env ETCD_SIDECAR_PORT=tcp://10.79.0.100:443 ETCD_SIDECAR_SERVICE_HOST=10.79.0.100 ETCD_SIDECAR_SERVER_NAME= \
                     ETCD_SIDECAR_LOG_FORMAT=json ETCD_SIDECAR_NO_CAPTURE=1 ETCD_SIDECAR_LISTEN=localhost:2379 ETCD_SIDECAR_ENDPOINTS=a,b";
    let sidecar = Sidecar::run_as(2379, variables, "");
    assert!(sidecar.get("/readyz").contains(" 200 "));
    for line in sidecar.output().lines() {
        assert!(serde_json::from_str::<serde_json::Value>(line).unwrap()["message"].is_string());
    }
    assert!(sh("ETCD_SIDECAR_ETCD_PORTS=4001,4002 etcd-sidecar init --dry-run").ok().contains("dport 4002"));
}

#[test]
fn ktls_on_starts_only_where_auto_would_use_it() {
    let lab = Lab::new();
    let available = lab.sidecar("").metrics().sum("ktls_enabled") == 1.0;
    if available {
        lab.sidecar("--ktls=on").expect("ktls_enabled", 1);
    } else {
        sh("etcd-sidecar run --ktls on").fails_with_one_line(&["--ktls on", "modprobe tls"]);
    }
    lab.sidecar("--ktls=off").expect("ktls_enabled", 0);
}

#[test]
fn bash_completes_a_commands_flags() {
    let _lab = Lab::new();
    let script = "source <(etcd-sidecar completion bash); COMP_WORDS=(etcd-sidecar run --fen) COMP_CWORD=2; \
        $(complete -p etcd-sidecar | grep -oP -- '-F \\K\\S+') etcd-sidecar --fen run; echo $COMPREPLY";
    assert_eq!(sh(script).ok(), "--fence-leaderless");
}

#[test]
fn the_short_help_of_run_fits_a_screen_and_the_long_one_has_the_rest() {
    let _lab = Lab::new();
    let short = sh("etcd-sidecar run -h").ok();
    assert!(short.lines().count() <= 30 && short.lines().all(|line| line.len() <= 80), "{short}");
    assert!(
        short.contains("--cacert") && short.contains("--state-dir") && !short.contains("--app-ca-copier"),
        "{short}"
    );
    assert!(sh("etcd-sidecar run --help").ok().contains("ETCD_SIDECAR_DRAIN_TIMEOUT"));
}
