//! `grants`, against etcd's own auth.

use super::{LOG, logged};
use crate::lab::{Lab, sh};

const AS_ROOT: &str =
    "ETCDCTL_ENDPOINTS=https://10.79.0.10:2379 ETCDCTL_CACERT=ca.crt ETCDCTL_CERT=root.crt ETCDCTL_KEY=root.key";

#[test]
fn a_read_or_a_watch_that_etcd_refused_becomes_no_right() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    cluster.enable_auth();
    let _sidecar = lab.sidecar_with_state(&format!("--access-log={LOG}"));
    for command in ["get /secret/a", "watch --prefix /secret/", "snapshot save backup.db"] {
        assert!(sh(&format!("etcdctl --endpoints $M0 {command}")).fails().contains("permission denied"), "{command}");
    }
    sh("etcdctl --endpoints $M0 put /app/last v").ok();
    logged("/app/last");
    let expected = "# Warning: 3 calls that etcd refused are left out.
mode: audit
rules:
  - allow: [write]
    key: /app/last";
    assert_eq!(sh(&format!("etcd-sidecar grants {LOG}")).ok(), expected);
}

#[test]
fn the_role_lets_each_logged_call_through_or_names_it() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    let _sidecar = lab.sidecar_with_state(&format!("--access-log={LOG}"));
    let etcdctl = |arguments: &str| sh(&format!("etcdctl --endpoints $M0 {arguments}"));
    let failures = || {
        let lease = etcdctl("lease grant 600").ok().split(' ').nth(1).unwrap().to_owned();
        etcdctl(&format!("put /svc/web-x2k9p v --lease {lease}")).ok();
        etcdctl(&format!("lease keep-alive --once {lease}")).ok();
        etcdctl(&format!("lease timetolive --keys {lease}")).ok();
        etcdctl(&format!("lease revoke {lease}")).ok();
        etcdctl("lock /locks/job true").ok();
        let calls = [("LeaseLeases", "lease list"), ("Defragment", "defrag"), ("Status", "endpoint status")];
        Vec::from_iter(calls.into_iter().filter(|(_, command)| etcdctl(command).result().is_err()))
    };
    assert_eq!(failures(), []);
    logged("\"Status\"");
    let commands = sh(&format!("etcd-sidecar grants --output etcdctl --role made {LOG} | tee role.sh")).ok();
    lab.outside(|| sh(&format!("{AS_ROOT} sh -e role.sh")).ok());
    cluster.enable_auth();
    cluster.admin(0, "user grant-role app made").ok();
    for (method, _) in failures() {
        assert!(commands.contains(method), "{method} is not named in {commands}");
    }
}
