//! Real Patroni and PostgreSQL, with the configuration in docs/translate.md. Run by `make test-patroni`.

use std::time::Duration;

use crate::lab::{Lab, Process, read, sh, spawn, within, write};
use crate::policy::change_policy;

const RECIPES: &str = include_str!("../../../docs/translate.md");
const AS_POSTGRES: &str = "setpriv --reuid postgres --regid postgres --clear-groups";

fn patroni(number: usize) -> Process {
    let recipe =
        RECIPES.split("```yaml\n").find(|block| block.contains("etcd3:")).unwrap().split("```").next().unwrap();
    let recipe = recipe.replace("etcd-", "10.79.0.1").replace(".example", "");
    let programs = sh("ls -d /usr/lib/postgresql/*/bin | tail -1").ok();
    let own = format!(
        "name: pg{number}
restapi: {{listen: '127.0.0.1:800{number}', connect_address: '127.0.0.1:800{number}'}}
bootstrap: {{dcs: {{ttl: 20, loop_wait: 2, retry_timeout: 6}}, pg_hba: [host all all all trust, host replication all all trust]}}
postgresql:
  listen: 127.0.0.1:543{number}
  connect_address: 127.0.0.1:543{number}
  data_dir: pg/{number}
  bin_dir: {programs}
  pgpass: pg/pass{number}
  parameters: {{unix_socket_directories: .}}
  authentication: {{superuser: {{username: postgres}}, replication: {{username: replicator, password: unused}}}}
"
    );
    write(&format!("pg{number}.yml"), recipe + &own);
    // Something must reap the postmaster, or a demotion hangs.
    spawn(&format!("{AS_POSTGRES} tini -s -- patroni pg{number}.yml"))
}

#[test]
fn patroni_switches_over_outlives_its_member_and_fails_over_under_the_policy_from_a_quiet_log() {
    let lab = Lab::new();
    let mut cluster = lab.cluster(3);
    cluster.enable_auth();
    write("policy.yaml", "mode: audit\nrules: []");
    let sidecar = lab.sidecar_with_state("--policy=policy.yaml --access-log=state/access.log");
    sh("install -d -o postgres pg").ok();
    let soon = |script: &str| within(Duration::from_secs(90), || sh(script).result());
    let sql =
        |number: usize, statement: &str| format!("psql -Atq -h 127.0.0.1 -p 543{number} -U postgres -c '{statement}'");

    let _first = patroni(0);
    soon("curl -fsS 127.0.0.1:8000/primary");
    let second = patroni(1);
    soon(&sql(0, "create table rows as select 1 as n"));
    soon(&sql(1, "select * from rows"));

    // The rest runs under the policy from the quietest of logs: that of a replica which has only joined.
    let log = read("state/access.log");
    let is_quiet = |line: &&str| !line.contains(r#""op":"write""#) || line.contains("/members/pg1");
    write("quiet.log", Vec::from_iter(log.lines().filter(is_quiet)).join("\n"));
    assert!(!read("quiet.log").contains("/leader") && !read("quiet.log").contains(r#""op":"delete"#));
    let policy = sh("etcd-sidecar grants quiet.log").ok();
    assert!(policy.contains("prefix: /app/main/\n") && !policy.contains("/app/\n"), "{policy}");
    change_policy(&sidecar, &policy.replace("audit", "enforce"));

    soon("patronictl -c pg0.yml switchover --candidate pg1 --force | grep Successfully");
    soon("curl -fsS 127.0.0.1:8001/primary && curl -fsS 127.0.0.1:8000/replica");
    soon(&sql(1, "insert into rows values (2)"));

    let renewals = |number: usize| {
        sidecar.metrics().sum(&format!("requests_total member=etcd-{number} method=LeaseKeepAlive code=200"))
    };
    let leader = |at: usize, cluster: &crate::lab::Cluster| {
        cluster.admin(at, "get /app/main/leader -w json").ok().split("kvs").nth(1).map(str::to_owned)
    };
    let held = leader(0, &cluster);
    // Each member in turn, so whichever the primary uses is among them.
    for lost in 0..3 {
        cluster.members[lost].kill();
        let others = || renewals((lost + 1) % 3) + renewals((lost + 2) % 3);
        let before = others();
        within(Duration::from_secs(60), || (others() >= before + 8.0).then_some(()).ok_or("no renewals".into()));
        sh(&sql(1, "insert into rows values (3)")).ok();
        cluster.restart(lost);
    }
    assert!(held.is_some() && leader(0, &cluster) == held, "the primary lost its lock");
    soon(&format!("test $({}) = 5", sql(0, "select count(*) from rows")));

    // tini gives Patroni a process group of its own, so killing tini would not reach it.
    sh(&format!("kill -KILL $(cat /proc/{0}/task/{0}/children)", second.pid())).ok();
    soon("curl -fsS 127.0.0.1:8000/primary");
    sidecar.expect("requests_total method=Authenticate", 0);
    sidecar.expect("policy_decisions_total verdict=denied", 0);
    assert_eq!(sidecar.metrics().sum("findings_total"), sidecar.metrics().sum("findings_total kind=policy_would_deny"));
}
