//! gRPC on bare HTTP/2.

use std::sync::{Arc, mpsc};
use std::time::Instant;

use bytes::{Buf, Bytes, BytesMut};
use h2::RecvStream;
use h2::server::SendResponse;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Request, Response};
use tokio::net::{TcpListener, TcpStream};

use super::DELAY;
use super::replies::Replies;

/// gRPC's compression flag and length.
const PREFIX: usize = 5;

/// Takes a reply and the time at which its request arrived.
pub type DelayLine = mpsc::Sender<(Instant, SendResponse<Bytes>, Bytes)>;

/// Sends replies late from a thread, whose sleep is far more precise than tokio's millisecond.
pub fn delay_line() -> DelayLine {
    let (line, queue): (DelayLine, _) = mpsc::channel();
    std::thread::spawn(move || {
        for (arrived, respond, reply) in queue {
            std::thread::sleep((arrived + DELAY).saturating_duration_since(Instant::now()));
            let _ = send(respond, reply);
        }
    });
    line
}

pub async fn listen(listener: TcpListener, replies: Arc<Replies>, delay: Option<DelayLine>) {
    loop {
        let (socket, _) = listener.accept().await.unwrap();
        socket.set_nodelay(true).unwrap();
        tokio::spawn(serve(socket, replies.clone(), delay.clone()));
    }
}

async fn serve(
    socket: TcpStream,
    replies: Arc<Replies>,
    delay: Option<DelayLine>,
) -> Result<(), h2::Error> {
    let mut connection = h2::server::Builder::new()
        .max_concurrent_streams(100)
        .initial_window_size(16 << 20)
        .initial_connection_window_size(64 << 20)
        .handshake(socket)
        .await?;
    while let Some((request, respond)) = connection.accept().await.transpose()? {
        tokio::spawn(answer(request, respond, replies.clone(), delay.clone()));
    }
    Ok(())
}

async fn answer(
    request: Request<RecvStream>,
    respond: SendResponse<Bytes>,
    replies: Arc<Replies>,
    delay: Option<DelayLine>,
) -> Result<(), h2::Error> {
    let (head, mut body) = request.into_parts();
    let mut message = BytesMut::new();
    while let Some(piece) = body.data().await.transpose()? {
        body.flow_control().release_capacity(piece.len())?;
        message.extend_from_slice(&piece);
    }
    message.advance(PREFIX);
    let arrived = Instant::now();

    let mut reply = vec![0; PREFIX];
    replies.write(head.uri.path().rsplit('/').next().unwrap(), message.freeze(), &mut reply);
    let length = (reply.len() - PREFIX) as u32;
    reply[1..PREFIX].copy_from_slice(&length.to_be_bytes());
    match delay {
        Some(line) => line.send((arrived, respond, reply.into())).unwrap(),
        None => send(respond, reply.into())?,
    }
    Ok(())
}

fn send(mut respond: SendResponse<Bytes>, reply: Bytes) -> Result<(), h2::Error> {
    let mut head = Response::new(());
    head.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    let mut trailers = HeaderMap::new();
    trailers.insert("grpc-status", HeaderValue::from_static("0"));
    let mut stream = respond.send_response(head, false)?;
    stream.send_data(reply, false)?;
    stream.send_trailers(trailers)
}
