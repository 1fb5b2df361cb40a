//! The app and the member of a trial. They make one gRPC call, with a large request and a large reply.

use std::error::Error;

use bytes::Bytes;
use h2::{RecvStream, SendStream};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Request, Response};
use tokio::io::BufWriter;
use tokio::net::TcpStream;

use crate::etcd::Method;
use crate::protocol::grpc;
use crate::relay::{Link, LinkStream};

const MESSAGE: usize = 1024 * 1024;
const WINDOW: u32 = 256 * 1024;
/// grpc-go gathers this much for each write, so its frames straddle TLS records.
const WRITE_BUFFER: usize = 32 * 1024;
const GRPC: &str = "application/grpc";

pub async fn call(socket: TcpStream) -> Result<(), Box<dyn Error>> {
    let mut builder = h2::client::Builder::new();
    builder.initial_window_size(WINDOW).initial_connection_window_size(WINDOW);
    let (client, connection) = builder.handshake(BufWriter::with_capacity(WRITE_BUFFER, socket)).await?;
    let calling = async {
        let uri = format!("http://localhost{}", Method::Txn.grpc_path());
        let head = Request::post(uri).header(CONTENT_TYPE, GRPC).body(())?;
        let mut client = client.ready().await?;
        let (reply, mut request) = client.send_request(head, false)?;
        send_message(&mut request)?;
        request.send_data(Bytes::new(), true)?;
        receive_message(reply.await?.into_body()).await
    };
    tokio::select! {
        called = calling => called,
        Err(error) = connection => Err(error.into()),
    }
}

/// It goes on for as long as the connection does.
pub async fn answer(link: Link) -> Result<(), Box<dyn Error>> {
    let (stream, _) = LinkStream::new(link);
    let mut builder = h2::server::Builder::new();
    builder.initial_window_size(WINDOW).initial_connection_window_size(WINDOW);
    let mut connection = builder.handshake(BufWriter::with_capacity(WRITE_BUFFER, stream)).await?;
    let (request, mut respond) = connection.accept().await.ok_or("no call came")??;
    let answering = async {
        receive_message(request.into_body()).await?;
        let head = Response::builder().header(CONTENT_TYPE, GRPC).body(())?;
        let mut reply = respond.send_response(head, false)?;
        send_message(&mut reply)?;
        let mut trailers = HeaderMap::new();
        trailers.insert("grpc-status", HeaderValue::from_static("0"));
        Ok::<_, Box<dyn Error>>(reply.send_trailers(trailers)?)
    };
    tokio::select! {
        Err(error) = answering => Err(error),
        _ = connection.accept() => Ok(()),
    }
}

fn send_message(stream: &mut SendStream<Bytes>) -> Result<(), h2::Error> {
    let mut message = vec![0; grpc::MESSAGE_PREFIX + MESSAGE];
    message[1..grpc::MESSAGE_PREFIX].copy_from_slice(&(MESSAGE as u32).to_be_bytes());
    stream.send_data(message.into(), false)
}

async fn receive_message(mut body: RecvStream) -> Result<(), Box<dyn Error>> {
    let mut received = 0;
    while let Some(data) = body.data().await {
        let length = data?.len();
        body.flow_control().release_capacity(length)?;
        received += length;
    }
    if received == grpc::MESSAGE_PREFIX + MESSAGE { Ok(()) } else { Err("a message was cut short".into()) }
}
