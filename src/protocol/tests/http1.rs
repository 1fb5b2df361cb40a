//! HTTP/1, to members and to proxies.

use proptest::prelude::*;

use super::harness::{Harness, Script, Transcript, assert_splits_agree, assert_unchanged};
use super::{calls, damaged, seeded, splits};
use crate::etcd::Responder;
use crate::net::HostPort;
use crate::protocol::Side::{self, App, Member};
use crate::protocol::{Event, Http1, Notice, Observer, Protocol, ProxyLeg};

const LIST: &str = r#"{"members":[{"id":"a","clientURLs":["https://a:2379"]}]}"#;
const REWRITTEN: &str = r#"{"members":[{"id":"a","clientURLs":["http://a:2379"]}]}"#;

fn observer(rewrite: bool) -> Observer {
    Observer::new(Protocol::Http1, rewrite)
}

/// A leg to the member at `etcd:2379`, or to the real proxy.
fn leg(direct: bool) -> Observer {
    let target = direct.then(|| HostPort::endpoint("etcd").unwrap());
    Observer::Http1(Box::new(Http1::new(direct, Some(ProxyLeg { etcd_ports: vec![2379], target, direct }))))
}

fn script(steps: &[(Side, &str)]) -> Script {
    steps.iter().map(|(from, text)| (*from, text.replace('\n', "\r\n").into_bytes())).collect()
}

fn text(transcript: &Transcript, from: Side) -> String {
    String::from_utf8_lossy(&transcript.output[from as usize]).replace("\r\n", "\n")
}

fn conversation() -> Script {
    script(&[
        (App, "PUT /v2/keys/a HTTP/1.1\nExpect: 100-continue\nTransfer-Encoding: chunked\n\n"),
        (Member, "HTTP/1.1 100 Continue\n\n"),
        (App, "A;name=x\nvalue=1234\n0\nTrailer: 1\n\n"),
        (Member, "HTTP/1.1 201 Created\nContent-Length: 2\n\n{}"),
        (
            App,
            "HEAD /health HTTP/1.1\n\nDELETE /v2/members/a HTTP/1.1\n\n\nGET /v2/keys/a%20b?quorum=true HTTP/1.1\n\n",
        ),
        (Member, "HTTP/1.1 200 OK\nContent-Length: 500\n\nHTTP/1.1 204 No Content\n\n"),
        (Member, "HTTP/1.1 404 Not Found\nContent-Length: 23\n\n{\"errorCode\":100,\"a\":1}"),
        (App, "POST http://etcd:2379/v3/kv/range HTTP/1.1\ncontent-length: 2\n\n{}GET /v2/members HTTP/1.1\n\n"),
        (
            Member,
            "HTTP/1.1 200 OK\nTransfer-Encoding: chunked\n\n12\n{\"cluster_id\":\"9\",\n11\n\"member_id\": \"7\"}\n0\n\n",
        ),
        (Member, &format!("HTTP/1.1 200 OK\nContent-Length: {}\n\n{LIST}", LIST.len())),
        (App, "GET /v3/watch HTTP/1.1\nUpgrade: h2c\n\nGET /v3/watch HTTP/1.1\nUpgrade: websocket\n\nnot HTTP"),
        (Member, "HTTP/1.1 400 No\nContent-Length: 0\n\nHTTP/1.1 101 Switching Protocols\n\nnor this"),
    ])
}

#[test]
fn every_framing_is_followed_on_one_connection() {
    let transcript = assert_splits_agree(|| observer(false), &conversation(), &[1]).unwrap();
    assert_unchanged(&conversation(), &transcript);
    assert_eq!(
        calls(&transcript.events),
        ["PUT 201", "/health 200", "DELETE 204", "GET 404", "Range 200", "GET 200", "Watch 400", "Watch 101"]
    );
    assert!(transcript.events.contains(&Event::Notice(Notice::Identified(Responder::new(9, 7).unwrap()))));
    assert!(transcript.events.contains(&Event::Notice(Notice::V2KeyNotFound(b"/a b".into()))));
    assert!(
        matches!(&transcript.events[0], Event::Finished(call) if (call.request_bytes, call.response_bytes) == (10, 2))
    );
}

proptest! {
    #![proptest_config(seeded(600))]

    #[test]
    fn any_split_of_even_a_damaged_conversation_gives_the_same(script in damaged(conversation()), sizes in splits()) {
        assert_unchanged(&script, &assert_splits_agree(|| observer(false), &script, &sizes).unwrap());
        assert_splits_agree(|| observer(true), &script, &sizes).unwrap();
        _ = assert_splits_agree(|| leg(false), &script, &sizes);
    }
}

#[test]
fn a_list_keeps_its_framing_and_its_other_headers() {
    let (start, end) = LIST.split_at(0x20);
    let (length, new_length) = (LIST.len(), REWRITTEN.len());
    for (reply, expected) in [
        (
            format!("content-length: {length}\nX: 1\n\n{LIST}"),
            format!("content-length: {new_length}\nX: 1\n\n{REWRITTEN}"),
        ),
        (
            format!("Transfer-Encoding: chunked\n\n20\n{start}\n{:x}\n{end}\n0\nT: 1\n\n", end.len()),
            format!("Transfer-Encoding: chunked\n\n{new_length:x}\n{REWRITTEN}\n0\nT: 1\n\n"),
        ),
        (format!("\n{LIST}"), format!("\n{REWRITTEN}")),
    ] {
        let script = script(&[(App, "GET /v2/members HTTP/1.1\n\n"), (Member, &format!("HTTP/1.1 200 OK\n{reply}"))]);
        let transcript = assert_splits_agree(|| observer(true), &script, &[3, 0]).unwrap();
        assert_eq!(text(&transcript, Member), format!("HTTP/1.1 200 OK\n{expected}"));
    }
}

#[test]
fn a_list_that_is_broken_or_too_large_goes_through_and_is_reported() {
    for body in [LIST[1..].to_owned(), LIST.to_owned() + &" ".repeat(1024 * 1024)] {
        let reply = format!("HTTP/1.1 200 OK\nContent-Length: {}\n\n{body}", body.len());
        let script = script(&[(App, "GET /v2/members HTTP/1.1\n\n"), (Member, &reply)]);
        let transcript = assert_splits_agree(|| observer(true), &script, &[9000]).unwrap();
        assert_unchanged(&script, &transcript);
        assert!(matches!(transcript.events[..], [Event::Notice(Notice::ListUnchanged(_)), Event::Finished(_)]));
    }
}

#[test]
fn an_unreadable_request_goes_blind_to_a_member_and_nowhere_through_a_proxy() {
    let oversized = format!("GET / HTTP/1.1\nX: {}\n\n", "x".repeat(70_000));
    for request in [
        "GET\tnonsense\n\n",
        &oversized,
        "PUT / HTTP/1.1\nContent-Length: 1\nTransfer-Encoding: chunked\n\n",
        "PUT / HTTP/1.1\nContent-Length: +1\n\n",
        "PUT / HTTP/1.1\nTransfer-Encoding: chunked\n\nfffffffffffffffff\n",
    ] {
        let script = script(&[(App, request)]);
        let transcript = assert_splits_agree(|| observer(true), &script, &[700]).unwrap();
        assert_unchanged(&script, &transcript);
        assert!(matches!(transcript.events.last(), Some(Event::Notice(Notice::Unparsed(_)))), "{request:.80}");
        assert_splits_agree(|| leg(false), &script, &[700]).unwrap_err();
    }
}

#[test]
fn a_member_gets_a_proxy_request_without_what_was_the_proxys() {
    let request = "GET http://ETCD:2379?a HTTP/1.1\nPROXY-Authorization: Basic c2VjcmV0\nHost: etcd\nProxy-Connection: keep-alive\n\n";
    let transcript = assert_splits_agree(|| leg(true), &script(&[(App, request)]), &[2]).unwrap();
    assert_eq!(text(&transcript, App), "GET /?a HTTP/1.1\nHost: etcd\n\n");
}

#[test]
fn no_byte_of_an_etcd_request_goes_to_the_proxy() {
    let other = "GET http://example.lab/ HTTP/1.1\nProxy-Authorization: x\n\n";
    for etcd in [
        "PUT http://etcd:2379/v2/keys/a HTTP/1.1\n\n",
        "CONNECT [fd79::10]:2379 HTTP/1.1\n\n",
        "GET http://localhost:15400/ HTTP/1.1\n\n",
    ] {
        let script = script(&[(App, other), (App, etcd), (Member, "HTTP/1.1 200 OK\nContent-Length: 0\n\n")]);
        let transcript = assert_splits_agree(|| leg(false), &script, &[1]).unwrap();
        assert_eq!(text(&transcript, App), other);
        assert_eq!(transcript.diverted.as_ref(), Some(&script[1].1));
    }
    let unfinished = script(&[(App, other), (App, "PUT http://etcd:2379/v2/keys/a")]);
    assert_eq!(text(&assert_splits_agree(|| leg(false), &unfinished, &[1]).unwrap(), App), other);
}

#[test]
fn once_the_proxy_has_closed_no_other_upstream_answers_in_its_place() {
    let other = "GET http://example.lab/ HTTP/1.1\n\n";
    let script = script(&[
        (App, other),
        (App, "GET http://etcd:2379/ HTTP/1.1\n\n"),
        (Member, "HTTP/1.1 200 OK\n\nuntil the end"),
    ]);
    let transcript = assert_splits_agree(|| leg(false), &script, &[1]).unwrap();
    assert_eq!((text(&transcript, App).as_str(), transcript.diverted), (other, None));
}

#[test]
fn a_list_is_rewritten_even_for_a_call_that_was_given_up_on() {
    let mut harness = Harness::new(observer(true));
    harness.send(App, b"GET /v2/members HTTP/1.1\r\n\r\n").unwrap();
    harness.observer.abandon(App, &mut harness.report);
    let transcript = harness.play(&script(&[(Member, &format!("HTTP/1.1 200 OK\n\n{LIST}"))]), &[]).unwrap();
    assert!(text(&transcript, Member).ends_with(REWRITTEN));
}

#[test]
fn a_reply_behind_a_list_is_timed_without_the_wait() {
    let mut harness = Harness::new(Observer::new(Protocol::Http1, true));
    harness.unanswered = Some(Vec::new());
    harness.send(App, b"GET /v2/machines HTTP/1.1\r\n\r\nGET /health HTTP/1.1\r\n\r\n").unwrap();
    harness.send(Member, b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhttps://aHTTP/1.1 204 OK\r\n\r\n").unwrap();
    harness.report.now += std::time::Duration::from_secs(1);
    harness.answer_one().unwrap();
    let last = harness.transcript.events.last();
    assert!(matches!(last, Some(Event::Finished(call)) if call.duration.is_zero()), "{last:?}");
    assert_eq!(calls(&harness.transcript.events), ["GET 200", "/health 204"]);
}
