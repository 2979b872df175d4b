//! Holds small writes back until the connection's next turn.
//!
//! h2 flushes after every 16 KiB frame, which costs as much again as encrypting it. And when many small
//! replies are due, answering all and then sending all keeps each kind of code in the CPU's caches.

use std::{
    io::{self, IoSlice, Write},
    pin::Pin,
    task::{Context, Poll, Waker},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::server::TlsStream;

/// More would leave the CPU's cache before it is sent.
const HTTP2_BATCH: usize = 128 << 10;
/// Manifests, but not blobs, which HTTP/1 writes in large pieces as it is.
const HTTP1_BATCH: usize = 8 << 10;

pub struct Batched<S: AsyncRead + AsyncWrite + Unpin> {
    stream: TlsStream<S>,
    held: usize,
    limit: usize,
    /// Whether anything was held back since the last flush, so that more is likely to follow.
    is_busy: bool,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Batched<S> {
    pub fn new(stream: TlsStream<S>) -> Self {
        let limit = if stream.get_ref().1.alpn_protocol() == Some(b"h2") { HTTP2_BATCH } else { HTTP1_BATCH };
        Self { stream, held: 0, limit, is_busy: false }
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for Batched<S> {
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let fits = self.held + slices.iter().map(|slice| slice.len()).sum::<usize>() <= self.limit;
        // The session's own writer only encrypts, and takes nothing once its buffer is full.
        let taken = if fits { self.stream.get_mut().1.writer().write_vectored(slices)? } else { 0 };
        if taken > 0 {
            (self.held, self.is_busy) = (self.held + taken, true);
            return Poll::Ready(Ok(taken));
        }
        (self.held, self.is_busy) = (0, false);
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// A flush that follows a write is put off. hyper flushes whenever it is polled, so waking it ensures another.
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if std::mem::take(&mut self.is_busy) {
            cx.waker().wake_by_ref();
            return Poll::Ready(Ok(()));
        }
        self.held = 0;
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

/// hyper drops a connection that fails without flushing it, since it believes that it already has.
impl<S: AsyncRead + AsyncWrite + Unpin> Drop for Batched<S> {
    fn drop(&mut self) {
        if self.held > 0 {
            let _ = Pin::new(&mut self.stream).poll_flush(&mut Context::from_waker(Waker::noop()));
        }
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for Batched<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}
