//! Tracks which control connections have a call in progress, and can keep new calls unread.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::UnixStream;

/// The open control connections.
#[derive(Default)]
pub(super) struct CallTracker {
    connections: Mutex<Vec<Weak<CallState>>>,
    is_paused: Arc<AtomicBool>,
}

/// The progress of one connection's call.
pub(super) struct CallState {
    socket: OwnedFd,
    /// Set from the first byte of a request until its response is flushed.
    is_busy: AtomicBool,
    has_response: AtomicBool,
    reader: AtomicWaker,
}

/// A control connection that updates its [`CallState`].
pub(super) struct TrackedStream {
    stream: UnixStream,
    pub state: Arc<CallState>,
    is_paused: Arc<AtomicBool>,
}

impl CallTracker {
    pub fn track(&self, stream: UnixStream) -> io::Result<TrackedStream> {
        let state = Arc::new(CallState {
            socket: stream.as_fd().try_clone_to_owned()?,
            is_busy: AtomicBool::new(false),
            has_response: AtomicBool::new(false),
            reader: AtomicWaker::new(),
        });
        let mut connections = self.connections.lock();
        connections.retain(|state| state.strong_count() > 0);
        connections.push(Arc::downgrade(&state));
        Ok(TrackedStream {
            stream,
            state,
            is_paused: self.is_paused.clone(),
        })
    }

    /// While `is_paused`, the next request of each connection stays in its socket.
    pub fn set_paused(&self, is_paused: bool) {
        self.is_paused.store(is_paused, Relaxed);
        self.list_states().iter().for_each(|it| it.reader.wake());
    }

    pub fn has_call_in_progress(&self) -> bool {
        self.list_states().iter().any(|it| it.is_busy.load(Relaxed))
    }

    pub fn clone_sockets(&self) -> io::Result<Vec<OwnedFd>> {
        let states = self.list_states();
        states.iter().map(|it| it.socket.try_clone()).collect()
    }

    fn list_states(&self) -> Vec<Arc<CallState>> {
        let connections = self.connections.lock();
        connections.iter().filter_map(Weak::upgrade).collect()
    }
}

impl CallState {
    /// Returns the output of `call`, which produces one response.
    pub async fn run_call<T>(&self, call: impl Future<Output = T>) -> T {
        // A pipelined request has been read together with the previous one.
        self.is_busy.store(true, Relaxed);
        self.has_response.store(false, Relaxed);
        let response = call.await;
        self.has_response.store(true, Relaxed);
        response
    }
}

impl AsyncRead for TrackedStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.is_paused.load(Relaxed) && !self.state.is_busy.load(Relaxed) {
            self.state.reader.register(context.waker());
            return Poll::Pending;
        }
        let result = ready!(Pin::new(&mut self.stream).poll_read(context, buffer));
        self.state.is_busy.store(true, Relaxed);
        Poll::Ready(result)
    }
}

impl AsyncWrite for TrackedStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        // hyper flushes only when its own buffer is empty, and a socket has no buffer to flush.
        if self.state.has_response.swap(false, Relaxed) {
            self.state.is_busy.store(false, Relaxed);
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
