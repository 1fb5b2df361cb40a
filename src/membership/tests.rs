//! The state machine on a virtual clock, in a made-up network that carries out its actions.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::machine::{Action, Machine, PATIENCE, Place};
use super::{Event, List, MemberKey, REFRESH_INTERVAL, Snapshot};
use crate::etcd::{Member, MemberId, Responder};
use crate::pki::Certificate;

struct World {
    machine: Machine,
    now: Instant,
    /// What readers would see.
    published: Snapshot,
    /// By the name of the cluster, which its hosts' names end in.
    clusters: HashMap<&'static str, (u64, Vec<Member>)>,
    servers: HashMap<SocketAddr, (&'static str, MemberId, Certificate)>,
    dns: HashMap<String, SocketAddr>,
    dns_is_down: bool,
    probes: usize,
}

fn at(host: u8) -> SocketAddr {
    ([10, 0, 0, host], 2379).into()
}

impl World {
    fn new() -> Self {
        let (machine, published, clusters, servers, dns) = Default::default();
        Self { machine, now: Instant::now(), published, clusters, servers, dns, dns_is_down: false, probes: 0 }
    }

    /// Members `etcd-0` and up, with ids from 1, at the hosts from `first` on.
    fn start(&mut self, cluster: &'static str, id: u64, size: u8, first: u8) {
        self.clusters.insert(cluster, (id, Vec::new()));
        (0..size).for_each(|number| self.add(cluster, number, u64::from(number) + 1, first + number));
    }

    /// It takes the place of any member of the same name.
    fn add(&mut self, cluster: &'static str, number: u8, id: u64, host: u8) {
        let (name, id) = (format!("etcd-{number}"), MemberId(id));
        let (url, members) = (format!("{name}.{cluster}"), &mut self.clusters.get_mut(cluster).unwrap().1);
        members.retain(|member| member.name != name);
        members.push(Member { id, name, client_urls: vec![format!("https://{url}:2379")], ..Member::default() });
        self.dns.insert(url.clone(), at(host)).inspect(|old| _ = self.servers.remove(old));
        self.servers.insert(at(host), (cluster, id, Certificate::for_names(&[&url])));
    }

    fn answer(&self, address: SocketAddr) -> Option<Event> {
        let (cluster, member, certificate) = self.servers.get(&address)?;
        let (id, members) = self.clusters[cluster].clone();
        let list = Some(List { members, identity: "".into(), is_current: true });
        Some(Event::Answered {
            ids: Responder::new(id, member.0)?,
            address,
            certificate: certificate.clone().into(),
            list,
        })
    }

    /// As when an app's connection has the sidecar ask who is there.
    fn visit(&mut self, host: u8) -> MemberKey {
        self.now += Duration::from_millis(1);
        self.handle(self.answer(at(host)).unwrap()).unwrap()
    }

    /// Handles the event and all that follows from it. Returns who was identified first.
    fn handle(&mut self, event: Event) -> Option<MemberKey> {
        let (mut events, mut identified) = (VecDeque::from([event]), None);
        while let Some(event) = events.pop_front() {
            for action in self.machine.handle(event, self.now) {
                match action {
                    Action::Publish => self.published = self.machine.snapshot().clone(),
                    Action::PublishOccupants => {}
                    Action::Identified(member) => _ = identified.get_or_insert(member),
                    Action::Resolve(_) if self.dns_is_down => {}
                    Action::Resolve(endpoint) => {
                        let addresses = self.dns.get(&endpoint.host).copied().into_iter().collect();
                        events.push_back(Event::Resolved(endpoint, addresses));
                    }
                    Action::Probe(cluster, round, place) => {
                        self.probes += 1;
                        let address = match place {
                            Place::Address(address) => Some(address),
                            Place::UrlsOf(member) => self.dns.get(&member.endpoints()[0].host).copied(),
                        };
                        events.extend(address.and_then(|address| self.answer(address)));
                        events.push_back(Event::ProbeEnded(cluster, round));
                    }
                }
            }
        }
        identified
    }

    fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(wake) = self.machine.next_wake().filter(|wake| *wake <= end) {
            self.now = self.now.max(wake);
            self.handle(Event::Wake);
        }
        self.now = end;
    }

    fn label(&self, host: u8) -> String {
        self.published.label_at(at(host)).as_str().to_owned()
    }
}

#[test]
fn one_answer_names_every_member_and_a_sound_cluster_is_asked_once_a_minute() {
    let mut world = World::new();
    world.start("a", 0xa, 3, 10);
    world.visit(10);
    assert_eq!([10, 11, 12, 13].map(|host| world.label(host)), ["etcd-0", "etcd-1", "etcd-2", "10.0.0.13:2379"]);
    world.pass(10 * REFRESH_INTERVAL);
    assert_eq!(world.probes, 10);
    assert_eq!(world.machine.handle(world.answer(at(10)).unwrap(), world.now).len(), 1, "nothing is published");
}

#[test]
fn a_member_that_is_replaced_under_its_name_hands_on_its_label() {
    let mut world = World::new();
    world.start("a", 0xa, 3, 10);
    let old = world.visit(12);
    world.add("a", 2, 9, 12);
    world.pass(REFRESH_INTERVAL);
    assert_eq!(world.published.member_at(at(12)).unwrap().member, MemberId(9));
    assert_eq!((world.label(12).as_str(), world.published.name_of(old)), ("etcd-2", None));
}

#[test]
fn a_member_that_moves_takes_its_label_along() {
    let mut world = World::new();
    world.start("a", 0xa, 3, 10);
    let member = world.visit(10);
    world.add("a", 0, 1, 20);
    world.pass(REFRESH_INTERVAL);
    assert_eq!([world.label(20), world.label(10)], ["etcd-0", "10.0.0.10:2379"]);
    assert_eq!(world.visit(20), member);
}

#[test]
fn twins_stay_apart_and_are_labelled_apart() {
    let mut world = World::new();
    world.start("a", 0xa, 3, 10);
    world.start("clone", 0xa, 3, 20);
    let (own, twin) = (world.visit(10), world.visit(20));
    world.pass(3 * REFRESH_INTERVAL);
    assert_ne!(own.cluster, twin.cluster);
    assert_eq!([world.label(11), world.label(21)], ["etcd-1-2", "etcd-1-2-1"]);
    let addresses = BTreeSet::from_iter(world.published.get(own.cluster).unwrap().addresses());
    assert_eq!(addresses, [10, 11, 12].map(at).into());
}

#[test]
fn a_twin_with_the_same_urls_is_known_by_its_certificate() {
    let mut world = World::new();
    world.start("a", 0xa, 1, 10);
    let own = world.visit(10);
    for (names, is_own) in [(&["etcd-0.a", "more.a"][..], true), (&["etcd-0.a", "etcd-0.a.elsewhere"], false)] {
        world.servers.insert(at(20), ("a", MemberId(1), Certificate::for_names(names)));
        assert_eq!(world.visit(20) == own, is_own, "{names:?}");
    }
}

#[test]
fn a_rebuilt_cluster_takes_over_the_labels_and_an_outage_ends_nothing() {
    let mut world = World::new();
    world.start("a", 0xa, 3, 10);
    let old = world.visit(10).cluster;
    world.servers.clear();
    world.pass(100 * REFRESH_INTERVAL);
    assert!(world.published.get(old).unwrap().is_silent && world.label(11) == "etcd-1");

    world.start("a", 0xb, 3, 20);
    world.visit(20);
    assert!(world.published.get(old).is_none() && world.label(21) == "etcd-1");
}

#[test]
fn an_address_is_not_its_members_while_a_stranger_answers_there() {
    let mut world = World::new();
    world.start("a", 0xa, 3, 10);
    let own = world.visit(10).cluster;
    world.start("b", 0xb, 1, 12);
    let stranger = world.visit(12);
    assert_eq!(world.published.member_at(at(12)), Some(stranger));
    assert_eq!(world.published.get(own).unwrap().addresses_of(MemberId(3)), []);
}

#[test]
fn a_namesake_that_took_a_former_address_does_not_end_it_in_a_later_outage() {
    let mut world = World::new();
    world.start("a", 0xa, 3, 10);
    let own = world.visit(12).cluster;
    world.add("a", 2, 3, 20);
    world.start("b", 0xb, 3, 12);
    world.visit(12);
    world.pass(3 * REFRESH_INTERVAL);
    world.servers.retain(|_, (cluster, ..)| *cluster != "a");
    world.pass(3 * REFRESH_INTERVAL);
    assert!(world.published.get(own).unwrap().is_silent);
}

#[test]
fn a_learner_is_named_and_is_no_voter_until_it_is_promoted() {
    let mut world = World::new();
    world.start("a", 0xa, 2, 10);
    for (is_learner, voters) in [(true, 1), (false, 2)] {
        world.clusters.get_mut("a").unwrap().1[1].is_learner = is_learner;
        let cluster = world.visit(10).cluster;
        assert_eq!(world.published.get(cluster).unwrap().voters_addresses().len(), voters);
        assert_eq!(world.label(11), "etcd-1");
    }
}

#[test]
fn while_dns_is_down_a_new_cluster_settles_in_a_second_and_a_known_one_keeps_its_addresses() {
    let mut world = World::new();
    world.start("a", 0xa, 3, 10);
    world.dns_is_down = true;
    let member = world.visit(10);
    assert!(!world.published.get(member.cluster).unwrap().is_settled);
    world.pass(PATIENCE);
    assert!(world.published.get(member.cluster).unwrap().is_settled);
    assert_eq!(world.published.name_of(member).unwrap(), "etcd-0");

    for dns_is_down in [false, true] {
        world.dns_is_down = dns_is_down;
        world.pass(5 * REFRESH_INTERVAL);
        assert_eq!(world.label(12), "etcd-2");
    }
}

#[test]
fn a_cut_off_members_list_does_not_replace_a_current_one() {
    let mut world = World::new();
    world.start("a", 0xa, 3, 10);
    let cluster = world.visit(10).cluster;
    let members = world.clusters["a"].1[..1].to_vec();
    world.handle(Event::Listed(cluster, List { members, identity: "".into(), is_current: false }));
    assert_eq!(world.published.members(cluster).len(), 3);
}

#[test]
fn a_cluster_from_the_state_file_is_looked_for_at_once() {
    let mut world = World::new();
    world.start("a", 0xa, 3, 10);
    world.handle(Event::Remembered(MemberKey::of(0xa, 2).cluster, world.clusters["a"].1[1].clone()));
    world.pass(PATIENCE);
    assert_eq!(world.label(12), "etcd-2");
}

#[test]
fn clusters_are_bounded() {
    let mut world = World::new();
    for id in 1..100 {
        world.now += Duration::from_millis(1);
        world.handle(Event::Replied { member: MemberKey::of(id, 1), address: at(id as u8) });
    }
    assert!(world.published.clusters().count() == 16 && world.published.get(MemberKey::of(99, 1).cluster).is_some());
}

#[test]
fn in_any_order_of_changes_no_member_is_taken_for_anothers_and_the_snapshot_ends_right() {
    for seed in 0..200 {
        let (mut world, mut random) = (World::new(), fastrand::Rng::with_seed(seed));
        world.start("a", 0xa, 3, 10);
        world.start("twin", 0xa, 3, 20);
        world.start("b", 0xb, 3, 30);
        let mut keys = HashMap::new();
        for step in 0..40 {
            let (cluster, number) = (["a", "twin", "b"][random.usize(..3)], random.u8(..3));
            let name = format!("etcd-{number}");
            let id = world.clusters[cluster].1.iter().find(|member| member.name == name).unwrap().id.0;
            // Addresses that others have left are used again.
            let free = (10..40).filter(|host| !world.servers.contains_key(&at(*host))).nth(random.usize(..8)).unwrap();
            match random.u8(..8) {
                0 => world.add(cluster, number, id, free),
                // Member 0 stays, as some member does whenever others are replaced.
                1 if number != 0 => world.add(cluster, number, 100 + step, free),
                2 => world.clusters.get_mut(cluster).unwrap().1[0].is_learner ^= true,
                3 => world.dns_is_down ^= true,
                4 => world.pass(Duration::from_secs(random.u64(..90))),
                _ => {
                    let SocketAddr::V4(address) = world.dns[&format!("{name}.{cluster}")] else { unreachable!() };
                    let key = world.visit(address.ip().octets()[3]).cluster;
                    let members = world.published.members(key);
                    assert!(
                        members.iter().all(|member| member.client_urls[0].contains(&format!(".{cluster}:"))),
                        "{seed}"
                    );
                    keys.insert(cluster, key);
                }
            }
        }
        world.dns_is_down = false;
        world.pass(3 * REFRESH_INTERVAL);
        for (address, (cluster, member, _)) in world.servers.clone() {
            let Some(key) = keys.get(cluster).filter(|key| world.published.get(**key).is_some()) else { continue };
            let SocketAddr::V4(own) = address else { unreachable!() };
            assert_eq!(world.visit(own.ip().octets()[3]), MemberKey { cluster: *key, member }, "{seed}");
            assert_eq!(world.published.member_at(address), Some(MemberKey { cluster: *key, member }), "{seed}");
        }
    }
}
