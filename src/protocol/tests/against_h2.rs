//! The observer between `h2`'s client and `h2`'s server, which check every frame and window.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use proptest::collection::vec;
use proptest::prelude::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

use super::harness::Harness;
use super::{calls, member_list, seeded};
use crate::protocol::{Event, Notice, Observer, PREFACE, Protocol, Side};

#[derive(Clone, Debug)]
enum Call {
    /// A reply of this size, with this gRPC status.
    Range(usize, u8),
    /// This many members, over gRPC.
    List(usize),
    /// Larger than the default windows.
    LongList,
    JsonList,
}

#[derive(Clone, Debug)]
struct Scenario {
    stream_window: u32,
    table_size: u32,
    read_size: usize,
    new_url: fn(&str) -> String,
    /// Whether lists get their URLs only when nothing else is left to do, newest first.
    slow_urls: bool,
    /// The calls of one batch are made at once.
    batches: Vec<Vec<Call>>,
}

const SHRINK: fn(&str) -> String = |_| "http://a".to_owned();
const GROW: fn(&str) -> String = |url| format!("http://127.0.0.1:15400/{}", url.repeat(8));

impl Call {
    fn reply(&self, new_url: fn(&str) -> String) -> Vec<u8> {
        let url = new_url("https://etcd-0.etcd.ns.svc:2379");
        match *self {
            Self::Range(size, _) => vec![size as u8; size],
            Self::List(members) => member_list(&vec![url; members]),
            Self::LongList => member_list(&vec![new_url(&"https://etcd".repeat(30)); 250]),
            Self::JsonList => format!(r#"{{"members":[{{"id":"a","clientURLs":["{url}"]}}]}}"#).into_bytes(),
        }
    }
}

proptest! {
    #![proptest_config(seeded(96))]

    #[test]
    fn replies_counts_and_windows_are_exact(
        stream_window in prop_oneof![7..200_u32, Just(65_535), Just(0x7fff_ffff)],
        table_size in prop_oneof![Just(0), 0..300_u32, Just(4096)],
        read_size in prop_oneof![7..64_usize, Just(65_536)],
        grow in any::<bool>(),
        slow_urls in any::<bool>(),
        batches in vec(vec(prop_oneof![
            3 => (0..3000_usize, 0..3_u8).prop_map(|(size, status)| Call::Range(size, status)),
            3 => (0..6_usize).prop_map(Call::List),
            1 => Just(Call::JsonList),
        ], 1..6), 1..6),
    ) {
        Scenario { stream_window, table_size, read_size, new_url: if grow { GROW } else { SHRINK }, slow_urls, batches }.run();
    }
}

#[test]
fn a_list_larger_than_both_windows_gets_through_beside_other_replies() {
    for new_url in [SHRINK, GROW] {
        let batches = vec![vec![Call::Range(200_000, 0), Call::LongList, Call::Range(200_000, 0), Call::LongList]; 3];
        Scenario { stream_window: 65_535, table_size: 4096, read_size: 5000, new_url, slow_urls: true, batches }.run();
    }
}

#[test]
fn twenty_thousand_rewrites_leak_no_credit() {
    for new_url in [SHRINK, GROW] {
        let batches = vec![[vec![Call::List(1); 20], vec![Call::Range(5000, 0)]].concat(); 1000];
        Scenario {
            stream_window: 65_535,
            table_size: 4096,
            read_size: 65_536,
            new_url,
            slow_urls: new_url("").len() > 8,
            batches,
        }
        .run();
    }
}

impl Scenario {
    fn run(self) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        runtime.block_on(async {
            let ((app, app_end), (member, member_end)) = (tokio::io::duplex(1 << 24), tokio::io::duplex(1 << 24));
            let all = self.batches.concat();
            tokio::spawn(serve(member, all.clone()));
            let mut harness = Harness::new(Observer::new(Protocol::Http2, true));
            harness.new_url = self.new_url;
            harness.unanswered = self.slow_urls.then(Vec::new);
            let mut input = [Vec::new(), Vec::new()];
            tokio::select! {
                () = relay(&mut harness, [app_end, member_end], self.read_size, &mut input) => unreachable!(),
                () = tokio::time::sleep(Duration::from_secs(120)) => panic!("deadlock"),
                () = self.make_calls(app) => {}
            }

            let expected = all.iter().map(|call| match call {
                Call::Range(_, status) => ["Range OK", "Range Canceled", "Range Unknown"][usize::from(*status)],
                Call::List(_) | Call::LongList => "MemberList OK",
                Call::JsonList => "GET 200",
            });
            let (mut expected, mut seen): (Vec<_>, _) =
                (expected.chain(["Range OK"]).collect(), calls(&harness.transcript.events));
            expected.sort_unstable();
            seen.sort_unstable();
            assert_eq!(seen, expected);
            assert!(!harness.transcript.events.iter().any(|event| matches!(
                event,
                Event::Notice(Notice::Unparsed(_)) | Event::Notice(Notice::ListUnchanged(_))
            )));
            let output = &harness.transcript.output;
            assert_eq!(connection_window(&input[0], &output[1]), connection_window(&output[0], &input[1]));
        });
    }

    async fn make_calls(&self, socket: DuplexStream) {
        let mut builder = h2::client::Builder::new();
        builder.initial_window_size(self.stream_window).header_table_size(self.table_size);
        let (client, connection) = builder.handshake::<_, Bytes>(socket).await.unwrap();
        tokio::spawn(connection);
        let call = async |number: usize, call: &Call| {
            let (path, content_type) = match call {
                Call::Range(..) => ("etcdserverpb.KV/Range", "application/grpc"),
                Call::List(_) | Call::LongList => ("etcdserverpb.Cluster/MemberList", "application/grpc"),
                Call::JsonList => ("v2/members", "text/plain"),
            };
            let request = http::Request::get(format!("http://etcd/{path}")).header("content-type", content_type);
            let request = request.header("number", number).header(format!("x-{}", number % 7), filler(number));
            let response =
                client.clone().ready().await.unwrap().send_request(request.body(()).unwrap(), true).unwrap().0;
            let (head, mut stream) = response.await.unwrap().into_parts();
            assert_eq!(head.headers["filler"], filler(number));
            let mut body = Vec::new();
            while let Some(data) = stream.data().await.transpose().unwrap() {
                body.extend_from_slice(&data);
                stream.flow_control().release_capacity(data.len()).unwrap();
            }
            assert!(body == call.reply(self.new_url), "{call:?}");
            assert_eq!(stream.trailers().await.unwrap().is_some(), content_type == "application/grpc");
        };
        let mut numbers = 0..;
        for batch in &self.batches {
            join_all(batch.iter().zip(&mut numbers).map(|(one, number)| call(number, one))).await;
        }
        call(usize::MAX, &SETTLING).await;
    }
}

/// Enough that the app sends a WINDOW_UPDATE, which clears any deficit.
const SETTLING: Call = Call::Range(66_000, 0);

/// Fills HPACK's tables, and is long enough at times to need CONTINUATION frames.
fn filler(number: usize) -> String {
    format!("{number}|Z~").repeat(if number % 4001 == 5 { 6000 } else { number % 5 })
}

async fn serve(socket: DuplexStream, calls: Vec<Call>) {
    let mut connection = h2::server::handshake(socket).await.unwrap();
    while let Some(Ok((request, mut respond))) = connection.accept().await {
        let number: usize = request.headers()["number"].to_str().unwrap().parse().unwrap();
        let call = calls.get(number).unwrap_or(&SETTLING);
        let (body, json) = (call.reply(str::to_owned), matches!(call, Call::JsonList));
        let mut response = http::Response::builder().header("filler", filler(number));
        if json {
            response = response.header("content-length", body.len());
        }
        let mut stream = respond.send_response(response.body(()).unwrap(), false).unwrap();
        stream.send_data(body.into(), json).unwrap();
        if !json {
            let status = if let Call::Range(_, status) = call { u16::from(*status) } else { 0 };
            stream.send_trailers([("grpc-status".parse().unwrap(), status.into())].into_iter().collect()).unwrap();
        }
    }
}

async fn relay(
    harness: &mut Harness,
    [mut app, mut member]: [DuplexStream; 2],
    read_size: usize,
    input: &mut [Vec<u8>; 2],
) {
    let (mut from_app, mut from_member, mut written) = (vec![0; read_size], vec![0; read_size], [0; 2]);
    loop {
        let (from, bytes) = tokio::select! {
            biased;
            length = read(&mut app, &mut from_app) => (Side::App, &from_app[..length]),
            length = read(&mut member, &mut from_member) => (Side::Member, &from_member[..length]),
            () = tokio::task::yield_now(), if harness.unanswered.as_ref().is_some_and(|lists| !lists.is_empty()) => {
                harness.answer_one().unwrap();
                (Side::Member, &[][..])
            }
        };
        input[from as usize].extend_from_slice(bytes);
        harness.send(from, bytes).unwrap();
        for ((sink, output), written) in
            [&mut member, &mut app].into_iter().zip(&harness.transcript.output).zip(&mut written)
        {
            sink.write_all(&output[*written..]).await.unwrap();
            *written = output.len();
        }
    }
}

async fn read(peer: &mut DuplexStream, buffer: &mut [u8]) -> usize {
    Some(peer.read(buffer).await.unwrap()).filter(|length| *length > 0).expect("a peer hung up")
}

/// The connection's window as one end sees it: the credit in one stream, less the DATA in the other.
fn connection_window(from_app: &[u8], from_member: &[u8]) -> i64 {
    let mut window = 0;
    for (mut rest, is_app) in [(&from_app[PREFACE.len()..], true), (from_member, false)] {
        while let [a, b, c, kind, _, s0, s1, s2, s3, after @ ..] = rest {
            let Some((payload, next)) = after.split_at_checked(u32::from_be_bytes([0, *a, *b, *c]) as usize) else {
                break;
            };
            match (is_app, kind, [s0, s1, s2, s3]) {
                (true, 8, [0, 0, 0, 0]) => window += i64::from(u32::from_be_bytes(payload.try_into().unwrap())),
                (false, 0, _) => window -= payload.len() as i64,
                _ => {}
            }
            rest = next;
        }
    }
    window
}
