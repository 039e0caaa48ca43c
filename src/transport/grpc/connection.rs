//! One HTTP/2 connection, and the task that drives it.

use std::future::poll_fn;
use std::io::{self, Cursor};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::buf::Chain;
use bytes::{Bytes, BytesMut};
use h2::client::{Builder, SendRequest};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::task::AbortOnDropHandle;

use super::coalesced_writes::CoalescedWrites;
use super::health::Health;

/// Google's limit, which also serves for a peer that names none.
const MAX_STREAMS: usize = 100;
/// Large enough that a reply never waits for a window update.
const STREAM_WINDOW: u32 = 16 << 20;
const CONNECTION_WINDOW: u32 = 64 << 20;
/// A reply that comes in one frame is used where it was read.
const MAX_FRAME: u32 = 4 << 20;

/// The length of what gRPC puts before a message: a compression flag and a 32-bit length.
pub(super) const PREFIX: usize = 5;

/// A message behind its prefix.
pub(super) type Body = Chain<Cursor<[u8; PREFIX]>, Bytes>;

pub(super) struct Connection {
    pub sender: SendRequest<Body>,
    pub health: Arc<Health>,
    /// The buffer of the last reply that came in chunks, to be used again once that reply is
    /// dropped.
    pub spare: Mutex<BytesMut>,
    _driver: AbortOnDropHandle<()>,
}

impl Connection {
    pub async fn start<S>(socket: S, health: Health) -> io::Result<Self>
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let socket = CoalescedWrites::new(socket);
        let (sender, mut h2) = Builder::new()
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(MAX_FRAME)
            .enable_push(false)
            .initial_max_send_streams(0)
            .handshake(socket.share())
            .await
            .map_err(io::Error::other)?;

        // The peer's settings raise the limit from 0, which shows that it speaks HTTP/2.
        let settled = poll_fn(|cx| match Pin::new(&mut h2).poll(cx) {
            Poll::Ready(Ok(())) => Poll::Ready(Err(io::Error::other("it hung up"))),
            Poll::Ready(Err(error)) => Poll::Ready(Err(io::Error::other(error))),
            Poll::Pending if h2.max_concurrent_send_streams() > 0 => Poll::Ready(Ok(())),
            Poll::Pending => Poll::Pending,
        });
        let settled = socket.drive(settled).await.flatten();
        settled
            .map_err(|cause| io::Error::other(format!("the peer did not start gRPC: {cause}")))?;

        let pings = h2.ping_pong().ok_or_else(|| io::Error::other("cannot send pings"))?;
        let health = Arc::new(health);
        health.note_alive();
        let watched = health.clone();
        let driver = AbortOnDropHandle::new(tokio::spawn(async move {
            tokio::select! {
                biased;
                end = socket.drive(h2) => tracing::debug!(?end, "connection closed"),
                () = watched.watch(pings) => tracing::debug!("connection dropped: no answer to a ping"),
            }
            watched.retire();
        }));
        Ok(Self { sender, health, spare: Mutex::default(), _driver: driver })
    }

    /// False after a GOAWAY, a cut, or the end of the runtime that drove it.
    pub fn is_open(&self) -> bool {
        let mut sender = self.sender.clone();
        !matches!(sender.poll_ready(&mut Context::from_waker(Waker::noop())), Poll::Ready(Err(_)))
    }

    /// Whether it is under half full.
    pub fn has_ample_room(&self) -> bool {
        let calls = self.health.calls();
        calls < MAX_STREAMS / 2 && calls < self.capacity().div_ceil(2)
    }

    /// The most calls that it can carry at once.
    pub fn capacity(&self) -> usize {
        self.sender.current_max_send_streams().min(MAX_STREAMS)
    }
}
