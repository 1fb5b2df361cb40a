//! Tables for the rules. A made-up network answers their questions. Each row gives the verdict, and in brackets the
//! questions that it took, since every question makes an app wait.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use clap::{Args, FromArgMatches};

use super::facts::{Facts, OpenQuestion};
use super::history::{History, Visit};
use super::rules::{AcceptedAs, Case, NotAccepted};
use super::{Expected, Intent};
use crate::client::{CallError, Claim};
use crate::config::ClusterSettings;
use crate::etcd::{Member, MemberId, Responder};
use crate::membership::{Event, List, Machine, MemberKey, Unconfirmed};
use crate::net::HostPort;
use crate::pki::{Certificate, Chain, Identity, Trusted};
use crate::telemetry::{Failure, Reason, TlsReason};

/// The address that the app has dialled.
const HERE: &str = "10.0.0.1";

struct World {
    server: Arc<Trusted>,
    sni: Option<&'static str>,
    settings: ClusterSettings,
    history: History,
    machine: Machine,
    /// Each name with its address. The search domain is `db.svc`.
    dns: Vec<(&'static str, &'static str)>,
    /// What the server says when it is asked who it is.
    responder: Result<Option<MemberKey>, CallError>,
    /// What a probe of another address finds.
    unprobed: Option<Event>,
}

#[test]
fn a_name_is_proved_by_the_certificate() {
    for (certificate, flags, name, verdict) in [
        ("a.lab", "", "a.lab", "name a.lab []"),
        ("*.lab", "", "a.lab", "name a.lab []"),
        ("a.lab", "--no-dns-names", "a.lab", "name a.lab []"),
        ("etcd.db.svc", "", "etcd.db.svc.cluster.local", "name etcd.db.svc.cluster.local []"),
        ("*.etcd.db.svc", "", "etcd.db.svc", "name etcd.db.svc []"),
        ("etcd.db.svc", "", "etcd", "name etcd [full]"),
        ("*.etcd.db.svc", "", "etcd", "name etcd [full]"),
        ("etcd.other.svc", "", "etcd", "ServerNameMismatch [full word check]"),
        ("etcd.db.svc", "--no-dns-names", "etcd", "ServerNameMismatch [word check]"),
        ("*.etcd.db.svc", "--no-dns-names", "etcd.db.svc", "ServerNameMismatch [check]"),
        ("b.lab", "", "a.lab", "ServerNameMismatch [check]"),
        ("b.lab 10.0.0.1", "", "a.lab", "AppNameMismatch [check confirm]"),
        ("b.lab", "--server-name=b.lab", "a.lab", "configured []"),
        ("10.0.0.1", "--endpoints=a.lab", "a.lab", "name a.lab [check]"),
        ("10.0.0.1", "--endpoints=b.lab", "a.lab", "AppNameMismatch [check confirm]"),
    ] {
        let world = World::new(certificate, flags).dns("etcd.db.svc", "10.96.0.1");
        assert_eq!(world.decide(&named(name)), verdict, "{certificate} {flags} {name}");
    }
}

#[test]
fn a_common_name_counts_with_the_address_and_no_dns_name() {
    for (certificate, flags, name, verdict) in [
        ("CN=a.lab 10.0.0.1", "", "a.lab", "name a.lab []"),
        ("CN=A.Lab 10.0.0.1", "--no-dns-names", "a.lab", "name a.lab []"),
        ("CN=*.lab 10.0.0.1", "", "a.lab", "name a.lab []"),
        ("CN=b.lab 10.0.0.1", "", "a.lab", "AppNameMismatch [check confirm]"),
        ("CN=m1.a.lab 10.0.0.1", "", "a.lab", "AppNameMismatch [check confirm]"),
        ("CN=a.lab 10.0.0.1 localhost", "", "a.lab", "AppNameMismatch [check confirm]"),
        ("CN=a.lab 10.0.0.2", "", "a.lab", "ServerNameMismatch [check]"),
        // A fixed word stays one, or it would be refused at the members that have another CN.
        ("CN=etcd 10.0.0.1", "", "etcd", "address 10.0.0.1 [word]"),
    ] {
        let world = World::new(certificate, flags).dns("a.lab", HERE);
        assert_eq!(world.decide(&named(name)), verdict, "{certificate} {flags}");
    }
}

#[test]
fn an_address_needs_the_certificate_or_the_operator() {
    for (certificate, flags, verdict) in [
        ("10.0.0.1", "", "address 10.0.0.1 []"),
        ("10.0.0.2", "", "ServerNameMismatch [proof]"),
        ("here.lab", "", "ServerNameMismatch [proof]"),
        ("localhost", "", "ServerNameMismatch [proof]"),
        ("here.lab", "--endpoints=here.lab", "address here.lab [proof]"),
        ("there.lab", "--endpoints=there.lab", "ServerNameMismatch [proof]"),
        ("there.lab", "--server-name=there.lab", "configured []"),
    ] {
        let world = World::new(certificate, flags).dns("here.lab", HERE).dns("there.lab", "10.0.0.2");
        assert_eq!(world.decide(&Intent::Address), verdict, "{certificate} {flags}");
    }
}

#[test]
fn a_member_list_vouches_for_an_address_only_if_the_endpoints_name_its_cluster() {
    let listed = |flags| World::new("m1.lab", flags).dns("m1.lab", HERE).knows(answer(1, 2, "m2.lab", "m1.lab m2.lab"));
    for (world, verdict) in [
        (listed(""), "ServerNameMismatch [proof]"),
        (listed("--endpoints=m2.lab"), "address m1.lab [proof]"),
        (listed("").visited("m2.lab", server("m2.lab", "")), "ServerNameMismatch [proof]"),
    ] {
        assert_eq!(world.decide(&Intent::Address), verdict);
    }
}

#[test]
fn a_fixed_word_is_ignored_unless_it_resolves_or_has_been_accepted() {
    let world = || World::new("10.0.0.1", "");
    for (world, verdict) in [
        (world(), "address 10.0.0.1 [word]"),
        (World::new("10.0.0.2", ""), "ServerNameMismatch [word proof]"),
        (world().dns("etcd", "10.0.0.2"), "AppNameMismatch [word check confirm]"),
        (world().visited("etcd", server("etcd", "")), "AppNameMismatch [check confirm]"),
    ] {
        assert_eq!(world.decide(&named("etcd")), verdict);
    }
}

#[test]
fn http_1_may_name_only_its_member_and_grpc_any_member_of_the_cluster() {
    for (intent, verdict) in [
        (named("m1.lab"), "name m1.lab [check confirm]"),
        (named("m2.lab"), "AppNameMismatch [check confirm]"),
        (authority("m1.lab"), "name m1.lab [check dns confirm]"),
        (authority("m2.lab"), "name m2.lab [check dns confirm]"),
        (authority("other.lab"), "AppNameMismatch [check dns confirm probe]"),
        (authority("other.lab,m2.lab"), "name m2.lab [check dns confirm probe dns confirm]"),
    ] {
        let world = World::new("10.0.0.1", "").dns("m1.lab", HERE).member_of("m1.lab m2.lab");
        assert_eq!(world.decide(&intent), verdict, "{intent:?}");
    }
}

#[test]
fn grpc_may_send_a_name_that_leads_elsewhere() {
    let world = |flags| World::new("10.0.0.1", flags).dns("there.lab", "10.0.0.2").dns("here.lab", HERE);
    let both = "--endpoints=here.lab,there.lab";
    let listed = || world("").member_of("m1.lab m2.lab");
    let sibling = answer(1, 2, "there.lab", "m1.lab m2.lab");
    let stranger = answer(2, 2, "there.lab", "x1.lab x2.lab");
    for (world, name, verdict) in [
        (World { sni: Some("here.lab"), ..world(both) }, "there.lab", "name there.lab [check dns]"),
        // The server has no ids, and so no member list.
        (world(""), "there.lab", "name there.lab [check dns confirm]"),
        (world(""), "here.lab", "AppNameMismatch [check dns confirm]"),
        (World { responder: Err(silence()), ..world("") }, "there.lab", "AppNameMismatch [check dns confirm]"),
        (World { unprobed: Some(sibling), ..listed() }, "there.lab", "name there.lab [check dns confirm probe]"),
        (World { unprobed: Some(stranger), ..listed() }, "there.lab", "AppNameMismatch [check dns confirm probe]"),
    ] {
        assert_eq!(world.decide(&authority(name)), verdict);
    }
}

#[test]
fn a_name_moves_to_another_cluster_only_with_proof_from_the_same_identity() {
    let moved = |certificate, earlier| World::new(certificate, "--endpoints=a.lab").visited("a.lab", earlier);
    let unproved = || moved("new.lab 10.0.0.1", server("old.lab", ""));
    let no_grpc = CallError::Unreadable("not gRPC".to_owned());
    let sibling = answer(1, 2, "old.lab", "m1.lab m2.lab");
    for (world, verdict) in [
        (moved("a.lab", server("old.lab", "")), "name a.lab []"),
        (moved("a.lab", server("a.lab", "extra")), "OtherCluster []"),
        (moved("old.lab 10.0.0.1", server("old.lab", "")), "name a.lab [check]"),
        (unproved().member_of("m1.lab old.lab"), "name a.lab [check confirm]"),
        (unproved().member_of("m1.lab m2.lab"), "OtherCluster [check confirm probe]"),
        (
            World { unprobed: Some(sibling), ..unproved().member_of("m1.lab m2.lab") },
            "name a.lab [check confirm probe]",
        ),
        (unproved(), "name a.lab [check confirm]"),
        (World { responder: Err(no_grpc), ..unproved() }, "name a.lab [check confirm]"),
        (World { responder: Err(silence()), ..unproved() }, "OtherCluster [check confirm]"),
    ] {
        assert_eq!(world.decide(&named("a.lab")), verdict);
    }
}

#[test]
fn an_address_moves_to_another_cluster_only_with_proof_from_the_same_identity() {
    for (certificate, identity, verdict) in [
        ("new.lab 10.0.0.1", "", "address 10.0.0.1 []"),
        ("new.lab 10.0.0.1", "extra", "OtherCluster []"),
        ("new.lab", "", "OtherCluster [proof confirm probe]"),
    ] {
        let world = World::new(certificate, "--endpoints=new.lab").dns("new.lab", HERE).member_of("new.lab");
        let world = world.visited(HERE, server("old.lab", identity));
        assert_eq!(world.decide(&Intent::Address), verdict, "{certificate} {identity}");
    }
}

#[test]
fn a_listener_reaches_only_its_cluster_and_an_alias_only_its_member() {
    let cluster = |id| Expected { cluster: Some(MemberKey::of(id, 1).cluster), member: None };
    let member = |id| Expected { member: Some(MemberId(id)), ..cluster(1) };
    let world = |flags| World::new("m1.lab 10.0.0.1", flags).member_of("m1.lab m2.lab");
    for (world, expected, verdict) in [
        (world(""), cluster(1), "configured [check confirm]"),
        (world(""), cluster(2), "OtherCluster [check confirm]"),
        (world("--server-name=m1.lab"), cluster(2), "OtherCluster [check confirm]"),
        (world(""), member(1), "configured [check confirm]"),
        (world(""), member(2), "OtherCluster [check confirm]"),
        (World::new("10.0.0.2", ""), cluster(1), "ServerNameMismatch [check]"),
        // With no ids to expect, the endpoint that was dialled counts as the app's name.
        (world(""), Expected::ANY, "address 10.0.0.1 []"),
        (World { sni: Some("m1.lab"), ..world("") }, Expected::ANY, "name m1.lab []"),
    ] {
        assert_eq!(world.decide(&Intent::Listener(expected)), verdict, "{expected:?}");
    }
}

impl World {
    fn new(certificate: &str, flags: &str) -> Self {
        let command = ClusterSettings::augment_args(clap::Command::new("test").no_binary_name(true));
        let matches = command.try_get_matches_from(flags.split_whitespace()).unwrap();
        Self {
            server: server(certificate, ""),
            sni: None,
            settings: ClusterSettings::from_arg_matches(&matches).unwrap(),
            history: History::default(),
            machine: Machine::default(),
            dns: Vec::new(),
            responder: Ok(None),
            unprobed: None,
        }
    }

    fn dns(mut self, name: &'static str, ip: &'static str) -> Self {
        self.dns.push((name, ip));
        self
    }

    /// An app that dialled this has been let through to that server.
    fn visited(mut self, dialled: &str, server: Arc<Trusted>) -> Self {
        let visit = Visit { at: address("10.0.0.2").into(), server, accepted_as: dialled.to_owned() };
        self.history.add_visit(HostPort { host: dialled.to_owned(), port: 2379 }, visit);
        self
    }

    fn knows(mut self, event: Event) -> Self {
        self.machine.handle(event, Instant::now());
        self
    }

    /// The server is member 1 of cluster 1, whose members advertise these hosts.
    fn member_of(mut self, hosts: &str) -> Self {
        self.responder = Ok(Some(MemberKey::of(1, 1)));
        self.knows(Event::Listed(MemberKey::of(1, 1).cluster, list(hosts)))
    }

    fn decide(mut self, intent: &Intent) -> String {
        let mut facts = Facts::default();
        let mut asked = Vec::new();
        let verdict = loop {
            assert!(asked.len() < 20, "the questions do not end: {asked:?}");
            let case = Case {
                address: address(HERE),
                server: &self.server,
                sni: self.sni,
                settings: &self.settings,
                history: &self.history,
                snapshot: self.machine.snapshot(),
                facts: &facts,
            };
            match case.decide(intent) {
                Ok(AcceptedAs::Name(name)) => break format!("name {name}"),
                Ok(AcceptedAs::Address(name)) => break format!("address {name}"),
                Ok(AcceptedAs::Configured) => break "configured".to_owned(),
                Err(NotAccepted::Refused(failure)) => match failure.reason {
                    Reason::Tls(reason) => break format!("{reason:?}"),
                    other => panic!("{other:?}"),
                },
                Err(NotAccepted::Needs(question)) => asked.push(self.find_out(question, &mut facts)),
            }
        };
        format!("{verdict} [{}]", asked.join(" "))
    }

    /// Returns what the tables call the question.
    fn find_out(&mut self, question: OpenQuestion, facts: &mut Facts) -> &'static str {
        let certificate = self.server.chain.leaf();
        match question {
            OpenQuestion::FullNames(names) => {
                let known = names.into_iter().filter(|name| !self.resolve(name).is_empty());
                facts.full_names = Some(known.map(|name| (name.clone(), format!("{name}.db.svc"))).collect());
                "full"
            }
            OpenQuestion::WordResolves(word) => {
                facts.word_resolves = Some(!self.resolve(&word).is_empty());
                "word"
            }
            OpenQuestion::Addresses(name) => {
                facts.addresses.insert(name.clone(), Some(self.resolve(&name)));
                "dns"
            }
            OpenQuestion::AddressProof(claims) => {
                facts.address_proof = Some(self.prove(claims));
                "proof"
            }
            OpenQuestion::AddressCheck => {
                let own = certificate.dns_names.iter().map(|name| Claim::own(name));
                facts.address_check = Some(self.prove(own.collect()).map(|_name| ()));
                "check"
            }
            OpenQuestion::Confirmation(wanted) => {
                let answer = match self.responder.clone() {
                    Ok(Some(member)) if wanted.includes(member, certificate, self.machine.snapshot()) => Ok(()),
                    Ok(other) => Err(Unconfirmed::Other(other)),
                    Err(error) => Err(Unconfirmed::Failed(error)),
                };
                facts.confirmations.push((wanted, answer));
                "confirm"
            }
            OpenQuestion::Probed(addresses) => {
                if let Some(event) = self.unprobed.take() {
                    self.machine.handle(event, Instant::now());
                }
                facts.probed.push(addresses);
                "probe"
            }
        }
    }

    fn resolve(&self, name: &str) -> Vec<SocketAddr> {
        let full = format!("{name}.db.svc");
        self.dns.iter().filter(|(known, _)| *known == name || *known == full).map(|(_, ip)| address(ip)).collect()
    }

    fn prove(&self, mut claims: Vec<Claim>) -> Result<String, Failure> {
        claims.extend(self.settings.endpoints.iter().map(|endpoint| Claim::own(&endpoint.host)));
        claims.retain(|claim| self.resolve(&claim.host).contains(&address(HERE)));
        let mut names = claims.into_iter().flat_map(|claim| claim.names).chain([HERE.to_owned()]);
        let proved = names.find(|name| self.server.chain.leaf().is_valid_for(name));
        proved.ok_or_else(|| Failure::tls(TlsReason::ServerNameMismatch, ""))
    }
}

fn named(name: &str) -> Intent {
    Intent::of_host(Some(name))
}

fn authority(names: &str) -> Intent {
    Intent::of_authority(names)
}

fn address(ip: &str) -> SocketAddr {
    SocketAddr::new(ip.parse().unwrap(), 2379)
}

fn silence() -> CallError {
    CallError::Broken("no answer".to_owned())
}

fn certificate(names: &str) -> Certificate {
    let alternative_names: Vec<_> = names.split(' ').filter(|name| !name.starts_with("CN=")).collect();
    let mut certificate = Certificate::for_names(&alternative_names);
    certificate.common_name = names.split(' ').find_map(|name| name.strip_prefix("CN=")).map(str::to_owned);
    certificate
}

fn server(names: &str, identity: &str) -> Arc<Trusted> {
    let chain = Chain::assemble(certificate(names), &[], &[]);
    let identity = Identity { name: identity.into(), pair: None, bundle: Vec::new(), findings: Vec::new() };
    Arc::new(Trusted { expiry: chain.expiry().into(), chain, identity: identity.into() })
}

/// Members with ids from 1.
fn list(hosts: &str) -> List {
    let mut members = Vec::new();
    for (id, host) in (1..).zip(hosts.split(' ')) {
        members.push(Member {
            id: MemberId(id),
            client_urls: vec![format!("https://{host}:2379")],
            ..Member::default()
        });
    }
    List { members, identity: "".into(), is_current: true }
}

/// A member at another address has answered a probe.
fn answer(cluster: u64, member: u64, names: &str, hosts: &str) -> Event {
    Event::Answered {
        ids: Responder::new(cluster, member).unwrap(),
        address: address("10.0.0.2"),
        certificate: certificate(names).into(),
        list: Some(list(hosts)),
    }
}
