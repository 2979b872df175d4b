//! Holds small writes back until the connection's next turn.
//!
//! h2 flushes after every 16 KiB frame, which costs as much again as encrypting it. And when many small
//! replies are due, answering all and then sending all keeps each kind of code in the CPU's caches.

use std::{
    future::poll_fn,
    io::{self, IoSlice, Write},
    mem::take,
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Wake, Waker},
};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::server::TlsStream;

use crate::task::{Budget, Share};

/// More would leave the CPU's cache before it is sent.
const HTTP2_BATCH: usize = 128 << 10;
/// Manifests, but not blobs, which HTTP/1 writes in large pieces as it is.
const HTTP1_BATCH: usize = 8 << 10;
static TLS_BUFFERS: Budget = Budget::new(8 << 20, 16 << 10, 512 << 10);

/// The stream as hyper sees it. Only [`serve`] makes one, and sends what it holds back.
pub struct Batched<S>(Arc<Mutex<State<S>>>);

struct State<S> {
    stream: TlsStream<S>,
    share: Share,
    held: usize,
    limit: usize,
    /// Whether anything was held back in this turn, so that more may follow.
    is_busy: bool,
}

/// Tells hyper's own wake-ups from our extra turns, in which polling it would be wasted.
struct Bell {
    has_rung: AtomicBool,
    task: Waker,
}

/// Runs `http` over the stream. Must stay within one task.
pub async fn serve<S, F>(stream: TlsStream<S>, http: impl FnOnce(Batched<S>) -> F)
where
    S: AsyncRead + AsyncWrite + Unpin,
    F: Future<Output = ()>,
{
    let limit = if stream.get_ref().1.alpn_protocol() == Some(b"h2") { HTTP2_BATCH } else { HTTP1_BATCH };
    let state = Arc::new(Mutex::new(State { stream, share: TLS_BUFFERS.join(), held: 0, limit, is_busy: false }));
    let mut http = pin!(http(Batched(state.clone())));
    let bell = Arc::new(Bell { has_rung: true.into(), task: poll_fn(|cx| Poll::Ready(cx.waker().clone())).await });
    let waker = Waker::from(bell.clone());
    poll_fn(|_| {
        let cx = &mut Context::from_waker(&waker);
        let progress = if bell.has_rung.swap(false, Ordering::AcqRel) { http.as_mut().poll(cx) } else { Poll::Pending };
        let state = &mut *state.lock();
        if take(&mut state.is_busy) && progress.is_pending() {
            bell.task.wake_by_ref();
        } else if take(&mut state.held) > 0 {
            // A full or broken socket rings the bell, and hyper flushes whenever it is polled.
            let _ = Pin::new(&mut state.stream).poll_flush(cx);
        }
        progress
    })
    .await;
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.has_rung.store(true, Ordering::Release);
        self.task.wake_by_ref();
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for Batched<S> {
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let State { stream, share, held, limit, is_busy } = &mut *self.0.lock();
        let session = stream.get_mut().1;
        session.set_buffer_limit(Some(share.bytes()));
        let fits = *held + slices.iter().map(|slice| slice.len()).sum::<usize>() <= *limit;
        // The session's own writer only encrypts, and takes nothing once its buffer is full.
        let taken = if fits { session.writer().write_vectored(slices)? } else { 0 };
        if taken > 0 {
            (*held, *is_busy) = (*held + taken, true);
            return Poll::Ready(Ok(taken));
        }
        (*held, *is_busy) = (0, false);
        Pin::new(stream).poll_write_vectored(cx, slices)
    }

    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = self.0.lock();
        if state.is_busy {
            return Poll::Ready(Ok(()));
        }
        state.held = 0;
        Pin::new(&mut state.stream).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.lock().stream).poll_shutdown(cx)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for Batched<S> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.lock().stream).poll_read(cx, buffer)
    }
}
