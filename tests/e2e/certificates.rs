//! Certificates of many shapes, on both sides, with etcdctl's own TLS as the oracle.

use std::time::{SystemTime, UNIX_EPOCH};

use crate::lab::{ClusterPlan, Lab, exchange, sh, write};

/// `make NAME ISSUER EXTENSION…` writes NAME.crt and NAME.key, and NAME.chain with the issuers but the root.
/// `ca` adds what a CA needs, and `member` the address.
const TOOLS: &str = r#"
    make() {
        local name=$1 issuer=$2; shift 2
        openssl genpkey -quiet ${KEY:--algorithm ec -pkeyopt ec_paramgen_curve:P-256} -out $name.key
        signer="-CA $issuer.crt -CAkey $issuer.key"; [[ $issuer != self ]] || signer="-key $name.key"
        printf '%s\n' "$@" >extensions
        openssl req -new -key $name.key -subj /CN=${CN:-$name} |
            openssl x509 -req $signer -days ${DAYS:-30} ${HASH:-} ${1:+-extfile extensions} -out $name.crt
        cat $name.crt >$name.chain
        [[ $issuer == self || $issuer == ca || $issuer == top ]] || cat $issuer.chain >>$name.chain
    }
    ca() { make "$@" basicConstraints=critical,CA:TRUE${PATHLEN:+,pathlen:$PATHLEN}; }
    member() { make leaf "$@" subjectAltName=${NAMES:-IP:10.79.0.10}; }
    client() { make leaf "$@"; }
    exec 2>/dev/null
"#;

#[derive(Clone, Copy, Debug)]
enum Both {
    Accept,
    /// With these words in the sidecar's log.
    Refuse(&'static str),
    /// As docs/certificates.md lists.
    OnlySidecarRefuses(&'static str),
    /// With a finding.
    OnlyEtcdctlRefuses(&'static str),
}
use Both::{Accept, OnlyEtcdctlRefuses, OnlySidecarRefuses, Refuse};

/// The root is `top` if the shape makes one, and else the lab's `ca`.
const MEMBERS: &[(&str, Both)] = &[
    ("member ca", Accept),
    ("member ca basicConstraints=CA:TRUE", Accept),
    ("member ca extendedKeyUsage=anyExtendedKeyUsage", Accept),
    ("ca mid ca extendedKeyUsage=anyExtendedKeyUsage; member mid", Accept),
    ("member ca certificatePolicies=critical,2.5.29.32.0", Accept),
    ("ca mid ca certificatePolicies=critical,1.2.3; member mid", Accept),
    (
        "ca mid ca 'nameConstraints=critical,permitted;URI:lab.test'; NAMES=IP:10.79.0.10,URI:spiffe://lab.test/a member mid",
        Accept,
    ),
    ("NAMES='DNS:*.lab' member ca", Accept),
    ("NAMES=DNS:ETCD.lab member ca keyUsage=critical,digitalSignature", Accept),
    ("KEY='-algorithm ed25519' member ca", Accept),
    ("KEY='-algorithm ec -pkeyopt ec_paramgen_curve:P-521' ca mid ca; member mid basicConstraints=CA:TRUE", Accept),
    (
        "KEY='-algorithm rsa' ca mid ca; HASH='-sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:32' member mid",
        Accept,
    ),
    ("member self basicConstraints=CA:TRUE; cp leaf.crt top.crt", Accept),
    ("ca mid ca; member mid basicConstraints=CA:TRUE; cp mid.crt top.crt", Accept),
    ("ca one ca; ca two one; member two; cat leaf.crt one.crt two.crt ca.crt >leaf.chain", Accept),
    ("CN=same ca old self; CN=same ca top self; member top basicConstraints=CA:TRUE; cat old.crt >>top.crt", Accept),
    (
        "KEY='-algorithm ec -pkeyopt ec_paramgen_curve:P-521'; CN=same ca top self; DAYS=90 CN=same ca old self; member top basicConstraints=CA:TRUE; cat old.crt >>top.crt",
        Accept,
    ),
    (
        "ca other self; ca mid ca; openssl req -x509 -key mid.key -subj /CN=mid -CA other.crt -CAkey other.key -days 90 -out cross.crt; member mid basicConstraints=CA:TRUE; cat cross.crt >>leaf.chain",
        Accept,
    ),
    ("member self", Refuse(r#"the certificate "CN=leaf" is self-signed"#)),
    (
        "ca mid ca; member mid; cp leaf.crt leaf.chain",
        Refuse(r#"is issued by "CN=mid", which is not in --cacert and was not sent"#),
    ),
    (
        "CN=same ca top self; member top basicConstraints=CA:TRUE; CN=same ca top self",
        Refuse("the CA of that name in --cacert has another key"),
    ),
    ("DAYS=-1 member ca", Refuse(r#"the certificate "CN=leaf" expired on"#)),
    ("DAYS=-1 ca mid ca; member mid", Refuse(r#"the intermediate "CN=mid" expired on"#)),
    ("DAYS=-1 ca top self; member top basicConstraints=CA:TRUE", Refuse(r#"the root "CN=top" expired on"#)),
    ("member ca extendedKeyUsage=clientAuth", Refuse(r#"the certificate "CN=leaf" lacks the serverAuth"#)),
    ("ca mid ca extendedKeyUsage=clientAuth; member mid", Refuse(r#"the intermediate "CN=mid" lacks the serverAuth"#)),
    ("make mid ca basicConstraints=CA:FALSE; member mid", Refuse(r#"the intermediate "CN=mid" is no CA"#)),
    ("make mid ca; member mid", Refuse(r#"the intermediate "CN=mid" is no CA"#)),
    ("PATHLEN=0 ca one ca; ca two one; member two", Refuse(r#""CN=one" has pathlen:0"#)),
    ("HASH=-sha1 member ca", Refuse(r#""CN=leaf" is signed with SHA-1"#)),
    ("HASH=-sha1 ca mid ca; member mid basicConstraints=CA:TRUE", Refuse(r#""CN=mid" is signed with SHA-1"#)),
    (
        "KEY='-algorithm rsa' ca mid ca; HASH='-sha1 -sigopt rsa_padding_mode:pss' member mid",
        Refuse("an RSA-PSS that is not SHA-2"),
    ),
    ("HASH=-sha224 member ca", Refuse("is signed with an algorithm other than")),
    (
        "KEY='-algorithm ec -pkeyopt ec_paramgen_curve:secp256k1' ca mid ca; member mid",
        Refuse(r#""CN=mid" has a key that is not"#),
    ),
    ("ca mid ca policyConstraints=critical,requireExplicitPolicy:0; member mid", Refuse("policy")),
    ("member ca 1.2.3.4=critical,DER:05:00", Refuse("unknown critical extension 1.2.3.4")),
    ("ca mid ca 'nameConstraints=critical,excluded;IP:10.0.0.0/255.0.0.0'; member mid", Refuse("nameConstraints")),
    (
        "ca top self 'nameConstraints=critical,permitted;DNS:other'; NAMES='DNS:*.lab' member top basicConstraints=CA:TRUE",
        Refuse("nameConstraints"),
    ),
    (
        "ca mid ca 'nameConstraints=critical,permitted;URI:lab.test'; NAMES=IP:10.79.0.10,URI:spiffe://else.test/a member mid",
        Refuse("nameConstraints"),
    ),
    (
        "NAMES=URI:spiffe://lab.test/etcd member ca",
        Refuse(r#"presented URI:spiffe://lab.test/etcd; it is "CN=leaf", issued by "O=lab, CN=ca""#),
    ),
    ("NAMES=DNS:10.79.0.10 member ca", Refuse("its address as an IP entry")),
    ("NAMES='DNS:e*.lab' member ca", Refuse("presented DNS:e*.lab")),
    ("CN=etcd.lab make leaf ca keyUsage=digitalSignature", Refuse("no subject alternative name")),
    (
        "KEY='-algorithm rsa -pkeyopt rsa_keygen_bits:1024' member ca",
        OnlySidecarRefuses(r#""CN=leaf" has an RSA-1024 key"#),
    ),
    (
        "ca mid ca 'nameConstraints=critical,permitted;URI:test'; NAMES=IP:10.79.0.10,URI:spiffe://lab.test/a member mid",
        OnlySidecarRefuses("nameConstraints"),
    ),
    (
        "ca mid ca 'nameConstraints=permitted;DNS:lab'; CN=m0.other member mid basicConstraints=CA:TRUE",
        OnlySidecarRefuses("or a CN"),
    ),
    ("DAYS=-1 ca top self; member top", Refuse(r#"the root "CN=top" expired on"#)),
    (
        "ca top self; member top; openssl x509 -in top.crt -signkey top.key -days -1 >old; cat old top.crt >both; mv both top.crt",
        Accept,
    ),
    ("ca top self extendedKeyUsage=clientAuth; member top", Refuse(r#"the root "CN=top" lacks the serverAuth"#)),
    ("PATHLEN=0 ca top self; ca mid top; member mid", Refuse(r#"the root "CN=top" has pathlen:0"#)),
    ("ca mid ca keyUsage=digitalSignature; member mid", Refuse(r#""CN=mid" lacks the keyCertSign"#)),
    (
        "member ca; ca top self; openssl x509 -in ca.crt -addreject serverAuth -trustout >>top.crt",
        Refuse("is marked in its file as not trusted"),
    ),
    (
        "member ca; ca top self; openssl x509 -in ca.crt -addtrust emailProtection -trustout >>top.crt",
        Refuse("is marked in its file as not trusted"),
    ),
];

const CLIENTS: &[(&str, Both)] = &[
    ("client ca", Accept),
    (
        "client ca basicConstraints=CA:TRUE extendedKeyUsage=anyExtendedKeyUsage certificatePolicies=critical,1.2.3",
        Accept,
    ),
    ("KEY='-algorithm ed25519' client ca keyUsage=digitalSignature", Accept),
    ("ca one ca; ca two one extendedKeyUsage=clientAuth; client two", Accept),
    ("ca mid ca; client mid; cp leaf.crt leaf.chain", Refuse(r#"the client is "CN=leaf", issued by "CN=mid""#)),
    ("DAYS=-1 client ca", Refuse(r#"the certificate "CN=leaf" expired on"#)),
    ("DAYS=-1 ca mid ca; client mid", Refuse(r#"the intermediate "CN=mid" expired on"#)),
    ("client ca extendedKeyUsage=serverAuth", Refuse(r#"the certificate "CN=leaf" lacks the clientAuth"#)),
    ("ca mid ca extendedKeyUsage=serverAuth; client mid", Refuse(r#"the intermediate "CN=mid" lacks the clientAuth"#)),
    ("ca mid ca keyUsage=digitalSignature; client mid", Refuse(r#""CN=mid" lacks the keyCertSign"#)),
    ("make mid ca basicConstraints=CA:FALSE; client mid", Refuse(r#""CN=mid" is no CA"#)),
    ("HASH=-sha1 client ca", Refuse("signed with SHA-1")),
    ("client ca 1.2.3.4=critical,DER:05:00", Refuse("unknown critical extension 1.2.3.4")),
    ("ca mid ca; client mid; cat mid.crt leaf.crt >leaf.chain", OnlyEtcdctlRefuses(r#""CN=leaf" is not the first"#)),
];

#[test]
fn the_sidecar_and_etcdctl_agree_on_a_members_certificates() {
    // etcd reads its certificate again for every handshake.
    agree(MEMBERS, "cp leaf.chain etcd-0.crt; cp leaf.key etcd-0.key; cp top.crt tls/ca.crt || cp ca.crt tls/");
}

#[test]
fn the_sidecar_and_etcdctl_agree_on_a_clients_certificates() {
    agree(CLIENTS, "cp leaf.chain tls/tls.crt; install -m 644 leaf.key tls/tls.key");
}

fn agree(shapes: &[(&str, Both)], install: &str) {
    let lab = Lab::new();
    lab.set_hosts("10.79.0.10 etcd.lab");
    let _cluster = lab.cluster(1);
    write("tools", TOOLS);
    let mut disagreements = Vec::new();
    for (shape, expected) in shapes {
        sh(&format!("rm -f top.*; source tools; {shape}; {install}")).ok();
        let files = "--cacert tls/ca.crt --cert tls/tls.crt --key tls/tls.key";
        let etcdctl = |host| {
            sh(&format!("etcdctl --endpoints https://{host}:2379 {files} --command-timeout 400ms get a"))
                .status
                .success()
        };
        let host = if shape.contains("NAMES=DNS:ETCD") || shape.contains("NAMES='DNS") || shape.contains("CN=etcd") {
            "etcd.lab"
        } else {
            "10.79.0.10"
        };
        let sidecar = lab.sidecar("");
        let connects =
            exchange("10.79.0.10:2379", format!("GET /version HTTP/1.0\r\nHost: {host}\r\n\r\n").as_bytes()).is_ok();
        let accepts = matches!(expected, Accept | OnlySidecarRefuses(_));
        // On a busy machine, a success may need more than one try.
        let oracle = lab.outside(|| (0..if accepts { 20 } else { 1 }).any(|_| etcdctl(host)));
        let (should_connect, words, findings) = match *expected {
            Accept => (true, "listening", 0),
            Refuse(words) | OnlySidecarRefuses(words) => (false, words, 0),
            OnlyEtcdctlRefuses(words) => (true, words, 1),
        };
        let log = || sidecar.output().replace("\\\"", "\"");
        // The log is written by a thread of its own.
        let says = (0..100).any(|_| {
            log().contains(words) || {
                std::thread::sleep(std::time::Duration::from_millis(20));
                false
            }
        });
        let counted = sidecar.metrics().sum("findings_total kind=etcdctl_would_refuse");
        let is_raw = ["Error(", "Other(", "Context {", ", 0x", "BadCertificate"].iter().any(|raw| log().contains(raw));
        if (oracle, connects, says, counted, is_raw) != (accepts, should_connect, true, findings.into(), false) {
            disagreements.push(format!("{shape}\n{expected:?}, but etcdctl: {oracle}, sidecar: {connects}\n{}", log()));
        }
    }
    assert!(disagreements.is_empty(), "{}", disagreements.join("\n"));
}

#[test]
fn a_root_that_its_file_marks_as_trusted_for_servers_is_used_as_by_curl() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    sh("openssl x509 -in ca.crt -addtrust serverAuth -addreject emailProtection -setalias lab -trustout >tls/ca.crt")
        .ok();
    let _sidecar = lab.sidecar("");
    sh("curl -fsS $M0/version; curl -fsS --cacert tls/ca.crt --cert root.crt --key root.key https://10.79.0.10:2379/version").ok();
}

#[test]
fn a_leaf_does_not_hide_an_issuer_that_ends_first() {
    let lab = Lab::new();
    write("tools", TOOLS);
    sh("source tools; DAYS=2 ca top self; DAYS=1 ca mid top; client mid; cp leaf.chain tls/tls.crt; install -m 644 leaf.key tls/tls.key
        member top certificatePolicies=critical,1.2.3; cp leaf.crt etcd-0.crt; install -m 644 leaf.key etcd-0.key
        cat ca.crt top.crt >tls/ca.crt")
    .ok();
    // Where etcd can be held to TLS 1.2, that takes this leaf's key too.
    let is_old = sh("etcd --version").ok().contains("Version: 3.4");
    let flags =
        if is_old { "--trusted-ca-file tls/ca.crt" } else { "--trusted-ca-file tls/ca.crt --tls-max-version TLS1.2" };
    let _cluster = lab.cluster_with(ClusterPlan { size: 1, names: &[], flags, ..ClusterPlan::default() });
    let sidecar = lab.sidecar("");
    sh("etcdctl --endpoints $M0 get a").ok();
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64();
    for (role, days, link) in
        [("client", 1.0, "link=intermediate subject=CN=mid"), ("server", 2.0, "link=root subject=CN=top")]
    {
        sidecar.expect_that(&format!("certificate_expiry_timestamp_seconds role={role}"), |end| {
            (end - now - days * 86_400.0).abs() < 600.0
        });
        sidecar.expect(&format!("certificate_info role={role} {link}"), 1);
    }
    let report = sh("etcd-sidecar doctor --verbose").ok();
    assert!(
        report.contains(r#"the intermediate "CN=mid" is valid until"#)
            && report.contains(r#"the root "CN=top" is valid until"#),
        "{report}"
    );
}
