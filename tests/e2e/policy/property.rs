//! Random policies and random calls, against real etcd. The expected verdicts come from trying every key of a small
//! key space, with none of the sidecar's code.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::{change_policy, client, field, is_denied, number, range, sidecar_under};
use crate::lab::Lab;
use crate::lab::grpc::{Client, WatchReply};

const RIGHTS: [&str; 5] = ["read", "watch", "write", "delete", "deleteRange"];

struct Rule {
    rights: Vec<&'static str>,
    text: String,
    is_prefix: bool,
}

/// A right, a key, and the end of its range.
type Touch = (&'static str, String, String);

struct Model {
    rules: Vec<Rule>,
    /// Rules and ranges start and end at these keys, so a range that is not covered has one that is not.
    probes: Vec<String>,
}

/// Every text of one to `length` of these letters.
fn words(letters: &str, length: usize) -> Vec<String> {
    let shorter = if length > 1 { words(letters, length - 1) } else { Vec::new() };
    let starts = shorter.into_iter().chain([String::new()]);
    starts.flat_map(|start| letters.chars().map(move |letter| format!("{start}{letter}"))).collect()
}

fn key(rng: &mut Rng) -> String {
    (0..rng.usize(1..=2)).map(|_| rng.char('a'..='c')).collect()
}

impl Model {
    fn random(rng: &mut Rng) -> Self {
        let rule = |_| Rule {
            rights: RIGHTS.into_iter().filter(|_| rng.u8(..4) > 0).collect(),
            text: if rng.u8(..20) == 0 { String::new() } else { key(rng) },
            is_prefix: rng.u8(..4) > 0,
        };
        let rules =
            (0..5).map(rule).filter(|rule| !rule.rights.is_empty() && (rule.is_prefix || !rule.text.is_empty()));
        Self { rules: rules.collect(), probes: words("\0abcd", 3) }
    }

    fn yaml(&self) -> String {
        let rule = |Rule { rights, text, is_prefix }: &Rule| {
            format!("{{allow: {rights:?}, {}: {text:?}}}", if *is_prefix { "prefix" } else { "key" })
        };
        format!("rules: [{}]", Vec::from_iter(self.rules.iter().map(rule)).join(", "))
    }

    fn allows(&self, right: &str, key: &str) -> bool {
        let has_key = |rule: &&Rule| if rule.is_prefix { key.starts_with(&rule.text) } else { key == rule.text };
        let has_right =
            |rule: &Rule| rule.rights.contains(&right) || right == "delete" && rule.rights.contains(&"deleteRange");
        self.rules.iter().filter(has_key).any(has_right)
    }

    fn is_inside(&self, (right, key, end): &Touch) -> bool {
        let in_range = |probe: &&String| *probe == key || *probe > key && (end == "\0" || *probe < end);
        self.probes.iter().filter(in_range).all(|probe| self.allows(right, probe))
    }
}

/// Makes requests, and notes what they touch.
struct Requests<'a> {
    rng: &'a mut Rng,
    touched: Vec<Touch>,
}

impl Requests<'_> {
    fn keys(&mut self) -> (String, String) {
        let start = key(self.rng);
        let (head, last) = start.split_at(start.len() - 1);
        let end = match self.rng.u8(..10) {
            0 => "\0".to_owned(),
            1 | 2 => Some(key(self.rng)).filter(|end| *end > start).unwrap_or_default(),
            3..6 => format!("{head}{}", char::from(last.as_bytes()[0] + 1)),
            _ => String::new(),
        };
        (start, end)
    }

    fn touch(&mut self, right: &'static str, (key, end): &(String, String)) {
        self.touched.push((right, key.clone(), end.clone()));
    }

    fn range(&mut self, right: &'static str) -> Vec<u8> {
        let keys = self.keys();
        self.touch(right, &keys);
        range(keys.0, keys.1)
    }

    /// Its method, its field in a transaction, and its message.
    fn operation(&mut self, depth: usize) -> (&'static str, u32, Vec<u8>) {
        let (mut keys, wants_previous) = (self.keys(), self.rng.u8(..3) == 0);
        match self.rng.usize(..if depth < 3 { 5 } else { 3 }) {
            0 => ("Range", 1, self.range("read")),
            1 => {
                keys.1.clear();
                self.touch("write", &keys);
                wants_previous.then(|| self.touch("read", &keys));
                let value = format!("<{}>", keys.0);
                ("Put", 2, [range(keys.0, value), number(4, wants_previous.into())].concat())
            }
            2 => {
                self.touch(if keys.1.is_empty() { "delete" } else { "deleteRange" }, &keys);
                wants_previous.then(|| self.touch("read", &keys));
                ("DeleteRange", 3, [range(keys.0, keys.1), number(3, wants_previous.into())].concat())
            }
            _ => {
                let mut message = Vec::new();
                if self.rng.bool() {
                    self.touch("read", &keys);
                    let end = if keys.1.is_empty() { Vec::new() } else { field(64, keys.1) };
                    message = field(1, [number(1, self.rng.u64(..2)), field(3, keys.0), end].concat());
                }
                for branch in [2, 3] {
                    if self.rng.u8(..3) > 0 {
                        let (_, tag, operation) = self.operation(depth + 1);
                        message.extend(field(branch, field(tag, operation)));
                    }
                }
                ("Txn", 4, message)
            }
        }
    }
}

/// Each key, and the revision of its last change.
fn store(cluster: &crate::lab::Cluster) -> BTreeMap<String, String> {
    let fields = cluster.admin(0, "get --prefix '' -w fields").ok();
    let of = |name| fields.lines().filter_map(move |line| Some(line.strip_prefix(name)?.trim_matches('"').to_owned()));
    of("\"Key\" : ").zip(of("\"ModRevision\" : ")).collect()
}

/// Whether it was allowed, and the reply.
async fn send(client: &Client, requests: &mut Requests<'_>) -> (bool, Vec<u8>) {
    if requests.rng.u8(..8) == 0 {
        let create = field(1, requests.range("watch"));
        let mut stream = client.open("/etcdserverpb.Watch/Watch", &[], &create, false).await.unwrap();
        return (!stream.next::<WatchReply>().await.unwrap().canceled, Vec::new());
    }
    let (method, _, message) = requests.operation(0);
    let reply = client.call_bytes(&format!("/etcdserverpb.KV/{method}"), &[], &message).await;
    (!is_denied(&reply), reply.unwrap_or_default())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn no_key_outside_a_policy_is_changed_or_revealed_and_no_call_inside_it_is_denied() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    let sidecar = sidecar_under(&lab, "rules: []", "");
    let (client, keys, mut verdicts) = (client().await, words("abc", 2), [0, 0]);
    let puts: String = keys.iter().map(|key| format!("put {key} <{key}>\n")).collect();
    for seed in 1..=10 {
        let rng = &mut Rng::with_seed(seed);
        let model = Model::random(rng);
        change_policy(&sidecar, &model.yaml());
        cluster.admin(0, &format!("txn <<'END'\n\n{puts}\n\nEND")).ok();
        let before = store(&cluster);
        assert_eq!(before.len(), keys.len());
        for _ in 0..150 {
            let mut requests = Requests { rng, touched: Vec::new() };
            let (was_allowed, reply) = send(&client, &mut requests).await;
            let case = format!("seed {seed}: {:?} under {}", requests.touched, model.yaml());
            assert_eq!(was_allowed, requests.touched.iter().all(|touch| model.is_inside(touch)), "{case}");
            let reply = String::from_utf8_lossy(&reply);
            assert!(
                keys.iter().all(|key| model.allows("read", key) || !reply.contains(&format!("<{key}>"))),
                "{case}: {reply:?}"
            );
            verdicts[usize::from(was_allowed)] += 1;
        }
        let after = store(&cluster);
        for key in keys.iter().filter(|key| after.get(*key) != before.get(*key)) {
            assert!(model.allows(if after.contains_key(key) { "write" } else { "delete" }, key), "seed {seed}: {key}");
        }
    }
    assert!(verdicts.iter().all(|count| *count > 300), "too few calls were denied, or allowed: {verdicts:?}");
}
