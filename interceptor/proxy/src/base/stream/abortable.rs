//! Lets a connection end with a TCP reset while hyper owns its stream.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, ReadBuf};

/// Calls `abort` on its stream when it is dropped, if `is_aborted` is set by then.
pub struct Abortable<S> {
    /// The wrapped stream.
    pub stream: S,
    /// Set by the connection's owner to request a reset.
    pub is_aborted: Arc<AtomicBool>,
    /// Configures the stream so that closing it sends a reset.
    pub abort: fn(&S),
}

impl<S> Drop for Abortable<S> {
    fn drop(&mut self) {
        if self.is_aborted.load(Ordering::Relaxed) {
            (self.abort)(&self.stream);
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Abortable<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}
