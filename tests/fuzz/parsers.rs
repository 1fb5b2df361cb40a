//! One check for each parser that the project wrote. The parsers are compiled in by path, so that
//! they need not be public and the fuzzer need not build the TLS stack.

#![allow(dead_code, unused_imports, reason = "the modules serve the whole sidecar, which is not here")]

#[path = "../../src/tools/grants/log.rs"]
mod access_log;
#[path = "../../src/tls/client_hello.rs"]
mod client_hello;
#[path = "../../src/etcd/mod.rs"]
mod etcd;
#[path = "../../src/tools/check/exposition.rs"]
mod exposition;
#[path = "../../src/protocol/tests/gated.rs"]
mod gated;
#[path = "../../src/protocol/tests/harness.rs"]
mod harness;
#[path = "../../src/net/address.rs"]
mod net;
#[path = "../../src/tls/odd_sni.rs"]
mod odd_sni;
#[path = "../../src/policy/mod.rs"]
mod policy;
#[path = "../../src/tls/post_handshake.rs"]
mod post_handshake;
#[path = "../../src/protocol/mod.rs"]
mod protocol;
#[path = "../../src/yaml/mod.rs"]
mod yaml;

use etcd::json::{Objects, Signature};
use harness::{Harness, Script, assert_splits_agree, assert_unchanged};
use net::{HostPort, ProxyAddress};
use protocol::{FirstCall, Http1, Observer, PREFACE, Protocol, ProxyLeg, ProxyRequest, Side};

/// In an input, this ends one side's turn. The app speaks first.
const TURN: &[u8] = b"~~";
const EMPTY_SETTINGS: &[u8] = &[0, 0, 0, 4, 0, 0, 0, 0, 0];

pub fn http1(input: &[u8]) {
    let Some((sizes, script)) = script(input) else { return };
    let observed = assert_splits_agree(|| Observer::new(Protocol::Http1, false), &script, &sizes);
    assert_unchanged(&script, &observed.expect("it goes blind instead of failing"));
    assert_splits_agree(|| Observer::new(Protocol::Http1, true), &script, &sizes).expect("so it does when it rewrites");
}

pub fn http2(input: &[u8]) {
    let Some((sizes, turns)) = script(input) else { return };
    let script =
        [vec![(Side::App, [PREFACE, EMPTY_SETTINGS].concat()), (Side::Member, EMPTY_SETTINGS.into())], turns].concat();
    let observed = assert_splits_agree(|| Observer::new(Protocol::Http2, false), &script, &sizes);
    assert_unchanged(&script, &observed.expect("it goes blind instead of failing"));
    // How a rewritten list is cut into frames depends on when credit arrives, so splits may differ.
    _ = Harness::new(Observer::new(Protocol::Http2, true)).play(&script, &sizes);
}

/// The input goes on from the headers of a call, since a fuzzer would seldom find those.
pub fn gate(input: &[u8]) {
    let Some((method, input)) = input.split_first() else { return };
    let Some((sizes, turns)) = script(input) else { return };
    let method = etcd::Method::ALL[usize::from(*method) % etcd::Method::ALL.len()];
    let mut block = Vec::new();
    for (name, value) in [(":method", "POST"), (":path", method.grpc_path()), ("content-type", "application/grpc")] {
        protocol::http2::hpack::encode_literal(name.as_bytes(), value.as_bytes(), &mut block);
    }
    let headers = [&[0, 0, block.len() as u8, 1, 4, 0, 0, 0, 1], &block[..]].concat();
    let opening =
        vec![(Side::Member, EMPTY_SETTINGS.into()), (Side::App, [PREFACE, EMPTY_SETTINGS, &headers].concat())];
    let script = [opening, turns].concat();
    let rules = gated::Rules::default();
    if let Ok(enforced) = Harness::new(rules.observer()).play(&script, &sizes) {
        gated::assert_member_has_no_denied_request(&enforced.output[Side::App as usize]);
    }
    rules.is_audit.store(true, std::sync::atomic::Ordering::Relaxed);
    assert_unchanged(&script, &Harness::new(rules.observer()).play(&script, &sizes).expect("an audit never fails"));
}

pub fn first_call(input: &[u8]) {
    let all = [PREFACE, input].concat();
    let play = |size| {
        let mut first = FirstCall::default();
        let passed: Vec<_> = all.chunks(size).flat_map(|piece| first.push(piece)).collect();
        (first.authority(), first.has_cancelled_call(), passed, first.into_held())
    };
    let whole = play(all.len());
    assert_eq!([&whole.2[..], &whole.3].concat(), all);
    assert_eq!(play(1), whole);
}

pub fn http_proxy(input: &[u8]) {
    let Some((sizes, script)) = script(input) else { return };
    for direct in [false, true] {
        let leg =
            || ProxyLeg { etcd_ports: vec![2379], target: HostPort::endpoint("etcd").ok().filter(|_| direct), direct };
        let observer = || Observer::Http1(Box::new(Http1::new(direct, Some(leg()))));
        // The next leg must be able to start with what this one hands over.
        if let Some(diverted) =
            assert_splits_agree(observer, &script, &sizes).ok().and_then(|transcript| transcript.diverted)
        {
            assert!(matches!(ProxyRequest::parse(&diverted), Ok(Some(_))));
        }
    }
    _ = (ProxyRequest::parse(input), ProxyRequest::starts(input));
}

/// Each format, plain and compressed, by way of the reply that carries it.
pub fn member_list(input: &[u8]) {
    let Some((choice, body)) = input.split_first() else { return };
    let encoding = ["identity", "gzip", "deflate"][usize::from(choice / 3 % 3)];
    let (protocol, request, reply) = if choice % 3 == 0 {
        let fields = |fields: &[(&str, &str)]| -> Vec<u8> {
            let literal = |(name, value): &(&str, &str)| {
                [&[0, name.len() as u8], name.as_bytes(), &[value.len() as u8], value.as_bytes()].concat()
            };
            fields.iter().flat_map(literal).collect()
        };
        let frame = |kind, flags, payload: &[u8]| {
            [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags, 0, 0, 0, 1], payload].concat()
        };
        let request = fields(&[(":path", "/etcdserverpb.Cluster/MemberList"), ("content-type", "application/grpc")]);
        let headers = fields(&[(":status", "200"), ("grpc-encoding", encoding)]);
        let message = protocol::grpc::frame(encoding != "identity", body);
        let reply = [EMPTY_SETTINGS, &frame(1, 4, &headers), &frame(0, 1, &message)].concat();
        (Protocol::Http2, [PREFACE, EMPTY_SETTINGS, &frame(1, 4, &request)].concat(), reply)
    } else {
        let request = format!("GET /v2/{} HTTP/1.1\r\n\r\n", if choice % 3 == 1 { "members" } else { "machines" });
        let head = format!("HTTP/1.1 200 OK\r\nContent-Encoding: {encoding}\r\n\r\n");
        (Protocol::Http1, request.into_bytes(), [head.as_bytes(), body].concat())
    };
    let script = vec![(Side::App, request), (Side::Member, reply)];
    _ = Harness::new(Observer::new(protocol, true)).play(&script, &[]);
}

/// An app's own TLS, where it is ended and where it passes.
pub fn app_tls(input: &[u8]) {
    _ = client_hello::ClientHello::parse(input);
    let Some((sizes, script)) = script(input) else { return };
    let observed = assert_splits_agree(|| Observer::new(Protocol::Tls, false), &script, &sizes);
    assert_unchanged(&script, &observed.expect("it never fails"));
}

/// As a body of requests in pieces, and as a member's reply.
pub fn json(input: &[u8]) {
    let [method, piece, bytes @ ..] = input else { return };
    let Some(signature) = etcd::Method::ALL.get(usize::from(*method)).and_then(|method| Signature::of(*method)) else {
        return;
    };
    let split = |piece: usize| {
        let (mut objects, mut found) = (Objects::default(), Vec::new());
        for piece in bytes.chunks(piece) {
            objects.push(piece);
            found.extend(std::iter::from_fn(|| objects.next().ok()?));
        }
        found
    };
    let objects = split(usize::MAX);
    assert_eq!(objects.first(), split(usize::from(*piece) + 1).first());
    objects.iter().for_each(|object| _ = signature.request(&object.json));
    let reply = |piece: usize| {
        let mut json = Vec::new();
        let mut writer = signature.reply(bytes.len(), &mut json);
        bytes.chunks(piece).chain([&[][..]]).try_for_each(|piece| writer.write(piece, &mut json)).ok()?;
        assert!(writer.is_done());
        serde_json::from_slice::<serde::de::IgnoredAny>(&json).expect("what is written is JSON");
        Some(json)
    };
    assert_eq!(reply(usize::MAX), reply(usize::from(*piece) + 1));
}

/// The sniffer, and the readers of addresses.
pub fn first_bytes(input: &[u8]) {
    let whole = Protocol::sniff(input);
    for length in 0..input.len().min(32) {
        assert!(Protocol::sniff(&input[..length]).is_none_or(|seen| Some(seen) == whole));
    }
    _ = protocol::request_host(input);
    let text = String::from_utf8_lossy(input);
    _ = (ProxyAddress::parse(&text), HostPort::from_url(&text));
    if let Ok(endpoint) = HostPort::endpoint(&text) {
        assert_eq!(HostPort::endpoint(&endpoint.to_string()), Ok(endpoint));
    }
}

/// The handshake messages that a kTLS socket hands over, in records of any size.
pub fn tls_control(input: &[u8]) {
    let Some((size, bytes)) = input.split_first() else { return };
    let mut reader = post_handshake::Reader::default();
    _ = bytes.chunks(usize::from(*size) + 1).try_for_each(|record| reader.read(record).map(drop));
}

/// Whatever is read is written so that it reads back the same.
pub fn manifest(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    for document in yaml::split(&text) {
        document.heading();
        let Ok(value) = yaml::Reader::default().read(&document) else { continue };
        let written = yaml::write(&value).expect("every value can be written");
        let [again] = &yaml::split(&written)[..] else { panic!("not one document: {written}") };
        assert_eq!(yaml::Reader::default().read(again), Ok(value), "{written}");
    }
}

/// As a policy's file, and as a line of an access log.
pub fn policy(input: &[u8]) {
    let policy = policy::Policy::parse(input).or_else(|_| policy::Policy::parse(b"rules: [{allow: read, prefix: a}]"));
    let policy = policy.unwrap();
    access_log::Totals::default().add(input, &mut |line, needs| {
        needs.iter().for_each(|need| _ = (policy.allows(line.uid, None, need), need.to_string()));
    });
}

/// The reader agrees with the generated decoder, or refuses.
pub fn needs(input: &[u8]) {
    let [method, size, message @ ..] = input else { return };
    let Some(&method) = etcd::Method::ALL.get(usize::from(*method)) else { return };
    etcd::needs::oracle::assert_reader_agrees(method, message, usize::from(*size) + 1);
}

/// A damaged line hides no other.
pub fn scrape(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let metrics = format!("etcd_sidecar_a{{{text}\netcd_sidecar_a{{b=\"c\"}} 1\n");
    let read = exposition::series(&metrics, "a").map(|(labels, value)| (exposition::label(labels, "b"), value));
    assert_eq!(read.last(), Some(("c", 1.0)));
}

/// The first three bytes say how the rest is split.
fn script(input: &[u8]) -> Option<(Vec<usize>, Script)> {
    let (sizes, mut rest) = input.split_first_chunk::<3>()?;
    let mut script = Script::new();
    for from in [Side::App, Side::Member].into_iter().cycle() {
        let Some(end) = memchr::memmem::find(rest, TURN) else {
            script.push((from, rest.to_vec()));
            break;
        };
        script.push((from, rest[..end].to_vec()));
        rest = &rest[end + TURN.len()..];
    }
    Some((sizes.map(|size| usize::from(size % 32)).into(), script))
}
