//! The first pieces of a lone unary reply wait for its trailers. Whatever comes instead, they arrive.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::thread::sleep;
use std::time::Duration;

use crate::data_path::MIB;
use crate::lab::{Lab, ServerStream, TLS13, connect, noise};

const OPENING: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
const SETTINGS: &[u8] = b"\0\0\0\x04\0\0\0\0\0";
/// Long enough that the sidecar usually reads one piece before the next comes.
const GAP: Duration = Duration::from_millis(30);

#[test]
fn a_reply_in_three_pieces_reaches_the_app_in_one() {
    const STREAMS: [u8; 8] = [1, 3, 5, 7, 9, 11, 13, 15];
    let lab = Lab::new();
    let server = member(&lab, |connection| {
        for stream in STREAMS {
            receive(connection, &request(stream))?;
            for piece in reply(stream) {
                connection.write_all(&piece)?;
                sleep(GAP);
            }
        }
        Ok(())
    });
    let sidecar = lab.sidecar("");
    let mut app = open(&server);
    let came_whole = STREAMS.map(|stream| {
        let reply = reply(stream).concat();
        app.write_all(&request(stream)).unwrap();
        let first_arrival = app.peek(&mut [0; 256]).unwrap();
        receive(&mut app, &reply).unwrap();
        first_arrival == reply.len()
    });
    // Now and then, the tick that guards against a stall lets a piece out.
    assert!(came_whole.contains(&true));
    sidecar.expect("requests_total method=Range code=OK", STREAMS.len() as u64);
}

#[test]
fn they_arrive_if_the_member_stalls() {
    let lab = Lab::new();
    let server = member(&lab, |connection| {
        answer_without_trailers(connection)?;
        // Closing would push them out, so outlast the app's patience.
        connection.sock.set_read_timeout(None)?;
        io::copy(connection, &mut io::sink()).map(drop)
    });
    let sidecar = lab.sidecar("");
    let mut app = open(&server);
    app.write_all(&request(1)).unwrap();
    receive(&mut app, &without_trailers()).unwrap();
    drop(app);
    sidecar.expect("requests_total method=Range code=Canceled", 1);
}

#[test]
fn they_arrive_if_the_member_closes() {
    let lab = Lab::new();
    let server = member(&lab, answer_without_trailers);
    let sidecar = lab.sidecar("");
    let mut app = open(&server);
    app.write_all(&request(1)).unwrap();
    assert_eq!(rest(app), without_trailers());
    sidecar.expect("requests_total method=Range code=Unavailable", 1);
}

#[test]
fn held_bytes_keep_their_place_in_user_space() {
    held_bytes_keep_their_place("--ktls=off");
}

/// The app makes the sidecar give up parsing, so that what follows them needs no look at all.
pub fn held_bytes_keep_their_place(flags: &str) {
    const PUSH_PROMISE: &[u8] = b"\0\0\0\x05\0\0\0\0\x01";
    let lab = Lab::new();
    let payload = noise(8 * MIB);
    let expected = [without_trailers(), payload.clone()].concat();
    let server = member(&lab, move |connection| {
        answer_without_trailers(connection)?;
        receive(connection, PUSH_PROMISE)?;
        connection.write_all(&payload)
    });
    let sidecar = lab.sidecar(flags);
    let mut app = open(&server);
    app.write_all(&request(1)).unwrap();
    sleep(5 * GAP);
    app.write_all(PUSH_PROMISE).unwrap();
    assert!(rest(app) == expected);
    sidecar.expect("findings_total kind=unparsed_traffic", 1);
}

/// Runs `script` once HTTP/2 has begun. The sidecar's own calls do not fit it, and fail.
fn member(lab: &Lab, script: impl Fn(&mut ServerStream) -> io::Result<()> + Send + Sync + 'static) -> String {
    lab.tls_server_with_h2(TLS13, move |connection| {
        _ = connection.sock.set_nodelay(true);
        _ = receive(connection, OPENING)
            .and_then(|()| connection.write_all(SETTINGS))
            .and_then(|()| script(connection));
    })
}

fn open(server: &str) -> TcpStream {
    let mut app = connect(server);
    app.write_all(OPENING).and_then(|()| receive(&mut app, SETTINGS)).unwrap();
    app
}

fn answer_without_trailers(connection: &mut ServerStream) -> io::Result<()> {
    receive(connection, &request(1))?;
    connection.write_all(&without_trailers())
}

fn receive(from: &mut impl Read, expected: &[u8]) -> io::Result<()> {
    let mut received = vec![0; expected.len()];
    from.read_exact(&mut received)?;
    if received == expected { Ok(()) } else { Err(io::Error::other(format!("received {received:?}"))) }
}

fn rest(mut app: TcpStream) -> Vec<u8> {
    let mut received = Vec::new();
    app.read_to_end(&mut received).unwrap();
    received
}

fn request(stream: u8) -> Vec<u8> {
    frame(1, 5, stream, b"\x04\x16/etcdserverpb.KV/Range\x0f\x10\x10application/grpc")
}

/// Headers, an empty message, and trailers.
fn reply(stream: u8) -> [Vec<u8>; 3] {
    [frame(1, 4, stream, b"\x88"), frame(0, 0, stream, &[0; 5]), frame(1, 5, stream, b"\0\x0bgrpc-status\x010")]
}

fn without_trailers() -> Vec<u8> {
    reply(1)[..2].concat()
}

fn frame(kind: u8, flags: u8, stream: u8, payload: &[u8]) -> Vec<u8> {
    [&[0, 0, payload.len() as u8, kind, flags, 0, 0, 0, stream], payload].concat()
}
