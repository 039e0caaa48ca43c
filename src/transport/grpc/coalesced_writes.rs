//! Sends all that a connection has to send in few writes.
//!
//! `h2` flushes after each frame with more than 256 bytes of data, and a system call for each is much
//! of a client's CPU. So its flushes do nothing, and one follows each poll of the connection.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, BufWriter, ReadBuf};

const CAPACITY: usize = 512 << 10;

/// Only the connection's own task takes the lock.
pub(super) struct CoalescedWrites<S>(Arc<Mutex<BufWriter<S>>>);

impl<S: AsyncWrite + Unpin> CoalescedWrites<S> {
    pub fn new(socket: S) -> Self {
        Self(Arc::new(Mutex::new(BufWriter::with_capacity(CAPACITY, socket))))
    }

    /// The end that `h2` is given.
    pub fn share(&self) -> Self {
        Self(self.0.clone())
    }

    /// Polls `work`, and sends what it has written whenever it has to wait.
    pub async fn drive<F: Future + Unpin>(&self, mut work: F) -> io::Result<F::Output> {
        poll_fn(|cx| {
            if let Poll::Ready(output) = Pin::new(&mut work).poll(cx) {
                return Poll::Ready(Ok(output));
            }
            ready!(Pin::new(&mut *self.0.lock()).poll_flush(cx))?;
            Poll::Pending
        })
        .await
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for CoalescedWrites<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.0.lock()).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.lock()).poll_shutdown(cx)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for CoalescedWrites<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.lock()).poll_read(cx, buffer)
    }
}
