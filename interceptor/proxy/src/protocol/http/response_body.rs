//! The body of a response to the sandbox. The operation ends when it is dropped.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http_body::{Body, Frame, SizeHint};

use super::handled_body::UnscannedBody;
use super::scanned_body::ScannedBody;
use crate::base::quota::MemoryReservation;
use crate::base::refusal::{Reason, Refusal};
use crate::base::scheduler::TaskYield;
use crate::sandbox::Operation;
use crate::scan::SecretMatcher;
use crate::upstream::{self, BufferedBody, ConnectionLease};

/// A response whose declared length is at most this is read whole before its head is sent, unless
/// that takes longer than `PREFETCH_TIMEOUT`.
const MAX_PREFETCH_BYTES: u64 = 16 * 1024;
const PREFETCH_TIMEOUT: Duration = Duration::from_millis(250);

/// Chunks are coalesced until they fill a TLS record.
const COALESCED_BYTES: usize = 16 * 1024;

type UpstreamResponseBody = ScannedBody<UnscannedBody, Arc<SecretMatcher>>;

pub(super) struct ResponseBody {
    pub operation: Arc<Operation>,
    /// The WebSocket relay to run once the head is sent.
    pub upgrade: Option<BoxFuture<'static, ()>>,
    /// Read from `remaining` already, and not yet sent.
    buffered: BufferedBody,
    /// None once it has ended.
    remaining: Option<UpstreamResponseBody>,
    /// Set while the upstream's task delivers the next chunk of a burst.
    burst_yield: Option<TaskYield>,
    /// Why the upstream's body ended early. The client gets what arrived before that, as it would
    /// with no proxy, so it knows that the request was processed.
    truncation: Option<Box<Truncation>>,
    lease: Option<ConnectionLease>,
    /// The reservation for the upstream's HTTP/2 window.
    _window: Option<MemoryReservation>,
}

struct Truncation {
    refusal: Refusal,
    /// hyper discards what it has buffered when a body fails, so the task yields once to let it flush.
    has_yielded: bool,
}

impl ResponseBody {
    pub fn new(
        operation: Arc<Operation>,
        body: UpstreamResponseBody,
        lease: ConnectionLease,
        window: Option<MemoryReservation>,
    ) -> Self {
        Self {
            operation,
            upgrade: None,
            buffered: BufferedBody::default(),
            remaining: Some(body).filter(|body| !body.is_end_stream()),
            burst_yield: None,
            truncation: None,
            lease: Some(lease),
            _window: window,
        }
    }

    pub fn from_bytes(operation: Arc<Operation>, body: Bytes) -> Self {
        Self {
            operation,
            upgrade: None,
            buffered: body.into(),
            remaining: None,
            burst_yield: None,
            truncation: None,
            lease: None,
            _window: None,
        }
    }

    /// Reads what is available without delaying a stream. While the head is unsent, the scan can
    /// still return a whole refusal, and head and body are sent in one write.
    pub async fn prefetch(&mut self) -> Result<(), Refusal> {
        if self
            .size_hint()
            .exact()
            .is_some_and(|length| length <= MAX_PREFETCH_BYTES)
        {
            return self.read_until_timeout().await;
        }
        poll_fn(|context| match self.poll_ahead(context) {
            Poll::Pending => Poll::Ready(Ok(())),
            read => read,
        })
        .await
    }

    async fn read_until_timeout(&mut self) -> Result<(), Refusal> {
        let mut timer = None;
        let mut has_yielded = false;
        poll_fn(|context| {
            while self.remaining.is_some() && self.poll_ahead(context)?.is_ready() {}
            if self.remaining.is_none() {
                return Poll::Ready(Ok(()));
            }
            // The upstream's task usually has the rest already, so most responses need no timer.
            if !std::mem::replace(&mut has_yielded, true) {
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
            let timer = timer.get_or_insert_with(|| Box::pin(tokio::time::sleep(PREFETCH_TIMEOUT)));
            timer.as_mut().poll(context).map(Ok)
        })
        .await
    }

    fn poll_ahead(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Refusal>> {
        let Some(remaining) = &mut self.remaining else {
            return Poll::Ready(Ok(()));
        };
        let frame = ready!(Pin::new(&mut *remaining).poll_frame(context));
        if frame.is_none() || remaining.is_end_stream() {
            self.remaining = None;
        }
        let frame = match frame.transpose() {
            Ok(frame) => frame,
            Err(error) => {
                let is_from_scan = error.is::<Refusal>();
                let refusal = self
                    .operation
                    .set_refusal(match error.downcast::<Refusal>() {
                        Ok(refusal) => *refusal,
                        Err(error) => {
                            upstream::create_connection_refusal(&self.operation.origin, &error)
                        }
                    });
                if is_from_scan || refusal.reason != Reason::UpstreamUnreachable {
                    return Poll::Ready(Err(refusal));
                }
                self.remaining = None;
                self.truncation = Some(Box::new(Truncation {
                    refusal,
                    has_yielded: false,
                }));
                None
            }
        };
        match frame.map(Frame::into_data) {
            Some(Ok(chunk)) => self.buffered.push(chunk),
            Some(Err(frame)) => self.buffered.trailers = frame.into_trailers().ok().map(Box::new),
            None => {}
        }
        Poll::Ready(Ok(()))
    }

    /// Reads chunks that have already arrived, so that a burst of small ones goes out in one write.
    /// The upstream's task delivers them one at a time, so this yields after each. It never waits.
    fn poll_burst(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Refusal>> {
        if self.burst_yield.is_some_and(|it| !it.has_ended()) {
            return Poll::Pending;
        }
        let mut has_yielded = self.burst_yield.take().is_some();
        while self.remaining.is_some() && self.buffered.len() < COALESCED_BYTES {
            match self.poll_ahead(context)? {
                Poll::Ready(()) => has_yielded = false,
                Poll::Pending if self.buffered.is_empty() => return Poll::Pending,
                Poll::Pending if has_yielded || !self.is_in_burst() => break,
                Poll::Pending => {
                    self.burst_yield = Some(TaskYield::begin(context));
                    return Poll::Pending;
                }
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Returns whether the upstream's task may have read more than has been buffered here.
    fn is_in_burst(&self) -> bool {
        (self.lease.as_ref()).is_some_and(|lease| lease.has_read_more_than(self.buffered.len()))
    }

    fn poll_next(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Result<Option<Frame<Bytes>>, Refusal>> {
        if self.buffered.is_empty() || self.burst_yield.is_some() {
            ready!(self.poll_burst(context))?;
        }
        Poll::Ready(Ok(self.buffered.next_frame()))
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = Refusal;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        let next = self.poll_next(context);
        self.operation
            .is_awaiting_upstream
            .store(next.is_pending(), Ordering::Relaxed);
        let frame = ready!(next)?;
        if frame.is_none()
            && let Some(truncation) = &mut self.truncation
        {
            if std::mem::replace(&mut truncation.has_yielded, true) {
                return Poll::Ready(Some(Err(truncation.refusal.clone())));
            }
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let length = frame
            .as_ref()
            .and_then(Frame::data_ref)
            .map_or(0, Bytes::len);
        self.operation
            .response_bytes
            .fetch_add(length as u64, Ordering::Relaxed);
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.buffered.is_empty() && self.remaining.is_none() && self.truncation.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        if self.truncation.is_some() {
            return SizeHint::default();
        }
        let remaining = self
            .remaining
            .as_ref()
            .map_or(Some(0), |remaining| remaining.size_hint().exact());
        self.buffered
            .size_hint(remaining.map_or_else(SizeHint::default, SizeHint::with_exact))
    }
}
