//! Streams an `aws-chunked` request body: scans its object, and signs its chunks again.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;

use crate::authz::sigv4::ChunkedPayload;
use crate::base::buffer_sizes::{STEP_BYTES, UNACCOUNTED_BODY_BYTES};
use crate::base::quota::MemoryReservation;
use crate::base::refusal::{Reason, Refusal};
use crate::base::scheduler;
use crate::sandbox::Operation;
use crate::scan::{PatternSet, Scanner};
use crate::upstream::{BoxError, BufferedBody, UpstreamBody};

/// Fails before the last byte of a placeholder, even one that is split between chunks.
struct AwsChunkedBody {
    operation: Arc<Operation>,
    body: UpstreamBody,
    payload: Box<ChunkedPayload>,
    patterns: Arc<PatternSet>,
    scanner: Scanner,
    /// The frame that is being read, and how many of its bytes have been.
    input: Bytes,
    offset: usize,
    has_ended: bool,
    reservation: MemoryReservation,
}

/// Makes `body` pass through `payload`.
pub(super) fn wrap_body(
    operation: &Arc<Operation>,
    body: &mut UpstreamBody,
    payload: Box<ChunkedPayload>,
) {
    let snapshot = operation.sandbox().load_snapshot();
    let wrapped = AwsChunkedBody {
        operation: operation.clone(),
        body: std::mem::replace(body, UpstreamBody::Buffered(BufferedBody::default())),
        payload,
        patterns: snapshot.authorizer.placeholders().patterns().clone(),
        scanner: Scanner::default(),
        input: Bytes::new(),
        offset: 0,
        has_ended: false,
        reservation: operation.sandbox().reserve_memory(),
    };
    *body = UpstreamBody::Streaming(wrapped.boxed_unsync());
}

impl AwsChunkedBody {
    /// Reads the rest of `input`, and returns the bytes that may then be sent.
    fn poll_output(&mut self, context: &mut Context<'_>) -> Poll<Result<Bytes, Refusal>> {
        while self.offset < self.input.len() {
            ready!(scheduler::poll_slice(context));
            let end = self.input.len().min(self.offset + STEP_BYTES);
            self.payload.push(&self.input[self.offset..end], |data| {
                match self.scanner.push(&self.patterns, data) {
                    Some(_) => Err(Reason::PlaceholderMisuse
                        .with_message("a credential's placeholder was found in the request body")),
                    None => Ok(()),
                }
            })?;
            self.offset = end;
        }
        if self.payload.buffered_bytes() > UNACCOUNTED_BODY_BYTES {
            // A vector that grows by doubling holds up to twice its length.
            self.reservation
                .grow_to(2 * self.payload.buffered_bytes())?;
        }
        if self.has_ended {
            self.payload.finish()?;
        }
        self.offset = 0;
        let input = std::mem::take(&mut self.input);
        Poll::Ready(Ok(match self.payload.is_rewritten() {
            true => self.payload.take_output().into(),
            false => input,
        }))
    }

    fn buffered_bytes(&self) -> usize {
        let copied_bytes = if self.payload.is_rewritten() {
            self.offset
        } else {
            0
        };
        self.input.len() - copied_bytes + self.payload.buffered_bytes()
    }
}

impl Body for AwsChunkedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let this = self.get_mut();
        loop {
            let output = ready!(this.poll_output(context));
            let output = output.map_err(|refusal| this.operation.set_refusal(refusal))?;
            if !output.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(output))));
            }
            if this.has_ended {
                return Poll::Ready(None);
            }
            let frame = ready!(Pin::new(&mut this.body).poll_frame(context)).transpose()?;
            this.has_ended = frame.is_none() || this.body.is_end_stream();
            // HTTP trailers are dropped: this framing has its own.
            this.input = frame.and_then(|it| it.into_data().ok()).unwrap_or_default();
        }
    }

    fn is_end_stream(&self) -> bool {
        self.has_ended && self.buffered_bytes() == 0
    }

    fn size_hint(&self) -> SizeHint {
        match self.body.size_hint().exact() {
            Some(rest) => SizeHint::with_exact(rest.saturating_add(self.buffered_bytes() as u64)),
            None => SizeHint::default(),
        }
    }
}
