//! Sends a large request in few writes.
//!
//! `h2` flushes after each frame of 16 KiB, and a system call for each is much of a bulk write's CPU.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, BufWriter, ReadBuf};

/// A frame of this size is full, so another is likely to follow.
const FULL_FRAME: usize = 16 << 10;
const CAPACITY: usize = 128 << 10;

pub(super) struct CoalescedWrites<S> {
    socket: BufWriter<S>,
    since_flush: usize,
}

impl<S: AsyncWrite> CoalescedWrites<S> {
    pub fn new(socket: S) -> Self {
        Self { socket: BufWriter::with_capacity(CAPACITY, socket), since_flush: 0 }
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
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.socket).poll_write_vectored(cx, slices);
        if let Poll::Ready(Ok(len)) = written {
            self.since_flush += len;
        }
        written
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if std::mem::take(&mut self.since_flush) < FULL_FRAME {
            return Pin::new(&mut self.socket).poll_flush(cx);
        }
        // The flush is put off, since another frame is likely. In case none comes, the connection
        // is polled again, and each poll ends in a flush.
        cx.waker().wake_by_ref();
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for CoalescedWrites<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(cx, buffer)
    }
}
