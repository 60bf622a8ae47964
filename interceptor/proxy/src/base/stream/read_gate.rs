//! Skips reads that would return `Pending`.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker, ready};

use tokio::io::{AsyncRead, ReadBuf};

use crate::base::scheduler;

/// hyper polls for a read whenever its task runs, and each poll passes through TLS to the socket.
/// After the stream returns `Pending`, this wrapper polls it again only once its waker has fired.
///
/// It also yields between reads when the time slice has ended, so that a peer which always has data
/// cannot keep the worker.
pub struct ReadinessGate<S> {
    pub(super) stream: S,
    /// The readiness flag and the `Waker` built from it. `None` before the first poll.
    registration: Option<(Arc<ReadinessWaker>, Waker)>,
    /// Whether the last poll returned `Ready`.
    has_read: bool,
}

struct ReadinessWaker {
    may_have_data: AtomicBool,
    task_waker: Waker,
}

impl Wake for ReadinessWaker {
    fn wake(self: Arc<Self>) {
        self.may_have_data.store(true, Ordering::Release);
        self.task_waker.wake_by_ref();
    }
}

impl<S> ReadinessGate<S> {
    /// Wraps `stream`.
    pub fn new(stream: S) -> Self {
        Self {
            stream,
            registration: None,
            has_read: false,
        }
    }

    /// Returns the wrapped stream.
    pub fn get_ref(&self) -> &S {
        &self.stream
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for ReadinessGate<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        output: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self {
            stream,
            registration,
            has_read,
        } = self.get_mut();
        if std::mem::take(has_read) {
            ready!(scheduler::poll_slice(context));
        }
        registration.take_if(|(readiness, _)| !readiness.task_waker.will_wake(context.waker()));
        let (readiness, waker) = registration.get_or_insert_with(|| {
            let readiness = Arc::new(ReadinessWaker {
                may_have_data: AtomicBool::new(true),
                task_waker: context.waker().clone(),
            });
            (readiness.clone(), readiness.into())
        });
        if !readiness.may_have_data.swap(false, Ordering::Acquire) {
            return Poll::Pending;
        }
        let read = Pin::new(stream).poll_read(&mut Context::from_waker(waker), output);
        if read.is_ready() {
            *has_read = true;
            readiness.may_have_data.store(true, Ordering::Relaxed);
        }
        read
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::time::Duration;

    use futures_util::{poll, stream};
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::sync::mpsc;
    use tokio_util::io::StreamReader;

    use super::*;

    #[tokio::test]
    async fn read_gate_skips_poll_until_woken() {
        let (sender, mut receiver) = mpsc::unbounded_channel::<io::Result<&[u8]>>();
        let poll_count = Cell::new(0);
        let mut reader = ReadinessGate::new(StreamReader::new(stream::poll_fn(|context| {
            poll_count.set(poll_count.get() + 1);
            receiver.poll_recv(context)
        })));
        for _ in 0..3 {
            assert!(poll!(std::pin::pin!(reader.read_u8())).is_pending());
        }
        assert_eq!(poll_count.get(), 1);

        sender.send(Ok(&[1, 2])).unwrap();
        assert_eq!(reader.read_u8().await.unwrap(), 1);
        assert_eq!(reader.read_u8().await.unwrap(), 2);
    }

    #[tokio::test]
    async fn read_gate_wakes_new_owner_task() {
        let (mut writer, reader) = tokio::io::duplex(1);
        let mut reader = ReadinessGate::new(reader);
        assert!(poll!(std::pin::pin!(reader.read_u8())).is_pending());

        let new_owner = tokio::spawn(async move { reader.read_u8().await.unwrap() });
        tokio::task::yield_now().await;
        writer.write_u8(7).await.unwrap();
        let read = tokio::time::timeout(Duration::from_secs(30), new_owner).await;
        assert_eq!(read.unwrap().unwrap(), 7);
    }
}
