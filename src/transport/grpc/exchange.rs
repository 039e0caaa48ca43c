//! One request and its reply, on one HTTP/2 stream.

use std::hint::black_box;
use std::io::Cursor;
use std::sync::Once;

use bytes::{Buf, Bytes, BytesMut};
use h2::{Reason, RecvStream};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, Request, StatusCode};
use percent_encoding::percent_decode;

use super::connection::{Connection, PREFIX};
use crate::status::Code;
use crate::transport::RpcFailure;

/// The service names no limit. This one only keeps a damaged length from taking all memory.
const MAX_REPLY: usize = 256 << 20;
/// The largest buffer that a connection keeps for its next reply.
const MAX_SPARE: usize = 4 << 20;

/// Keeps glibc from handing the memory of each bulk call back to the kernel, and faulting it in again
/// for the next, which would be a third of the call's CPU.
///
/// It trims its heap above twice the largest block that it has ever unmapped. This block is never
/// touched, so it takes no memory, and it does nothing under other allocators.
fn raise_trim_threshold() {
    static RAISED: Once = Once::new();
    RAISED.call_once(|| drop(black_box(Vec::<u8>::with_capacity(MAX_SPARE))));
}

pub(super) async fn run(
    connection: &Connection,
    head: Request<()>,
    message: Bytes,
) -> Result<Bytes, RpcFailure> {
    let [a, b, c, d] = u32::try_from(message.len())
        .map_err(|_| RpcFailure::never_sent(Code::InvalidArgument, "the request is over 4 GiB"))?
        .to_be_bytes();
    raise_trim_threshold();
    let (response, mut stream) =
        connection.sender.clone().send_request(head, false).map_err(not_taken)?;
    let queued = stream.send_data(Cursor::new([0, a, b, c, d]).chain(message), true).is_ok();

    let (head, mut body) = match response.await {
        Ok(response) => response.into_parts(),
        Err(error) if !queued || was_refused(&error) => return Err(not_taken(error)),
        Err(error) => return Err(broken(error)),
    };
    connection.health.note_reply();
    if let Some(status) = status_in(&head.headers) {
        return Err(status.err().unwrap_or_else(|| unreadable("it holds no message")));
    }
    if head.status != StatusCode::OK {
        return Err(from_proxy(head.status));
    }
    let content_type = head.headers.get(CONTENT_TYPE);
    if !content_type.is_some_and(|value| value.as_bytes().starts_with(b"application/grpc")) {
        return Err(unreadable("it is not gRPC"));
    }

    let reply = read_message(connection, &mut body).await?;
    let trailers = body.trailers().await.map_err(broken)?;
    trailers.as_ref().and_then(status_in).ok_or_else(|| unreadable("it has no status"))??;
    reply.ok_or_else(|| unreadable("its message is missing or cut short"))
}

/// Reads the body to its end. `None` if it holds less than a message, as it may before an error.
async fn read_message(
    connection: &Connection,
    body: &mut RecvStream,
) -> Result<Option<Bytes>, RpcFailure> {
    let Some(mut first) = next_chunk(connection, body).await? else { return Ok(None) };
    let total = loop {
        if let Some(&prefix) = first.first_chunk() {
            break PREFIX + message_length(prefix)?;
        }
        let Some(chunk) = next_chunk(connection, body).await? else { return Ok(None) };
        first = [first, chunk].concat().into();
    };

    let mut whole = first;
    if whole.len() < total {
        let mut buffer = std::mem::take(&mut *connection.spare.lock());
        if !buffer.try_reclaim(total) {
            buffer = BytesMut::with_capacity(total);
        }
        buffer.extend_from_slice(&std::mem::take(&mut whole));
        while buffer.len() < total {
            let Some(chunk) = next_chunk(connection, body).await? else { return Ok(None) };
            buffer.extend_from_slice(&chunk);
        }
        whole = buffer.split().freeze();
        if total <= MAX_SPARE {
            *connection.spare.lock() = buffer;
        }
    }
    if whole.len() > total || next_chunk(connection, body).await?.is_some() {
        return Err(unreadable("it holds more than one message"));
    }
    whole.advance(PREFIX);
    Ok(Some(whole))
}

/// The next chunk that is not empty.
async fn next_chunk(
    connection: &Connection,
    body: &mut RecvStream,
) -> Result<Option<Bytes>, RpcFailure> {
    while let Some(chunk) = body.data().await.transpose().map_err(broken)? {
        connection.health.note_reply();
        body.flow_control().release_capacity(chunk.len()).map_err(broken)?;
        if !chunk.is_empty() {
            return Ok(Some(chunk));
        }
    }
    Ok(None)
}

fn message_length([compressed, length @ ..]: [u8; PREFIX]) -> Result<usize, RpcFailure> {
    if compressed != 0 {
        return Err(unreadable("it is compressed, which was not asked for"));
    }
    usize::try_from(u32::from_be_bytes(length))
        .ok()
        .filter(|&length| length <= MAX_REPLY)
        .ok_or_else(|| unreadable("it is over 256 MiB"))
}

fn status_in(headers: &HeaderMap) -> Option<Result<(), RpcFailure>> {
    let number = headers.get("grpc-status")?.to_str().ok().and_then(|text| text.parse().ok());
    Some(match number.map(Code::from_number) {
        Some(None) => Ok(()),
        Some(Some(code)) => {
            let message = headers.get("grpc-message").map_or(&[][..], |value| value.as_bytes());
            Err(RpcFailure::answered(code, percent_decode(message).decode_utf8_lossy()))
        }
        None => Err(unreadable("its status is not a number")),
    })
}

/// HTTP/2 promises that a refused stream was not processed, nor one above the last that a GOAWAY
/// names. Those are the only streams that `h2` fails with the peer's GOAWAY.
fn was_refused(error: &h2::Error) -> bool {
    error.is_remote() && (error.is_go_away() || error.reason() == Some(Reason::REFUSED_STREAM))
}

fn not_taken(error: h2::Error) -> RpcFailure {
    RpcFailure::never_sent(Code::Unavailable, format!("the request was not taken: {error}"))
}

fn broken(error: h2::Error) -> RpcFailure {
    RpcFailure::unanswered(Code::Unavailable, format!("the call was cut off: {error}"))
}

fn unreadable(why: &str) -> RpcFailure {
    RpcFailure::unanswered(Code::Internal, format!("the reply cannot be read: {why}"))
}

/// An HTTP status with no gRPC one comes from a proxy, so the service may still have acted.
fn from_proxy(status: StatusCode) -> RpcFailure {
    let code = match status.as_u16() {
        401 => Code::Unauthenticated,
        403 => Code::PermissionDenied,
        404 => Code::Unimplemented,
        408 | 429 | 500.. => Code::Unavailable,
        _ => Code::Internal,
    };
    RpcFailure::unanswered(code, format!("the reply was HTTP {status}, with no gRPC status"))
}
