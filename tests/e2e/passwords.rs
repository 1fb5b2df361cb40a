//! Auth by password, where the client certificate is no user. Recent etcd then keeps its member list
//! from the sidecar.

use crate::aliases::distinct_members;
use crate::lab::{ClusterPlan, Lab, sh};
use crate::listen::settles_on;

#[test]
fn names_aliases_and_the_listeners_choice_need_no_credentials() {
    let lab = Lab::new();
    let flags = "--client-cert-auth=false --bcrypt-cost=4";
    let cluster = lab.cluster_with(ClusterPlan { flags, advertise: "https://etcd-#.gone:2379", ..Default::default() });
    cluster.enable_auth();
    let sidecar = lab.sidecar("--listen=127.0.0.1:2379 --endpoints=$ALL");
    let etcdctl = "etcdctl --user root:secret --endpoints $M0";

    assert_eq!(distinct_members(etcdctl), 3);
    sh(&format!("{etcdctl} put a b")).ok();
    sidecar.expect("requests_total member=etcd-0 method=Put code=OK", 1);
    sidecar.expect("member_info", 3);
    sidecar.expect("connect_errors_total", 0);
    assert!(sh("etcd-sidecar doctor --verbose").ok().contains("etcd-2"));

    settles_on(&["etcd-0", "etcd-1", "etcd-2"]);
    cluster.cut_off_from_peers(2);
    settles_on(&["etcd-0", "etcd-1"]);
}
