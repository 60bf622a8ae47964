//! Streams a request body through the check for a method override.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::request::Parts;
use http_body::{Body, Frame, SizeHint};

use crate::authz::{OverrideScanner, Permit, refuse_undecodable_body};
use crate::base::buffer_sizes::STEP_BYTES;
use crate::base::refusal::Refusal;
use crate::base::scheduler;
use crate::scan::{ContentEncoding, Decoder};

/// A request body that fails before the chunk that holds the value of a method override.
pub(super) struct OverrideChecked<B> {
    body: B,
    check: Option<Box<Check>>,
}

struct Check {
    decoder: Decoder,
    scanner: Box<OverrideScanner>,
    /// The chunk that is being read, and how many of its bytes have been.
    pending: Option<(Bytes, usize)>,
}

impl<B> OverrideChecked<B> {
    /// Wraps `body`, which passes unread unless `permit` and `head` call for the check.
    pub fn new(body: B, permit: &Permit, head: &Parts) -> Result<Self, Refusal> {
        let Some(scanner) = OverrideScanner::for_body(permit, head)? else {
            return Ok(Self { body, check: None });
        };
        let check = Some(Box::new(Check {
            decoder: Decoder::new(
                ContentEncoding::from_headers(&head.headers).map_err(refuse_undecodable_body)?,
            ),
            scanner,
            pending: None,
        }));
        Ok(Self { body, check })
    }

    fn get_pending_chunk(&self) -> Option<&Bytes> {
        Some(&self.check.as_ref()?.pending.as_ref()?.0)
    }
}

impl Check {
    /// Returns the pending chunk, if any, once all of it has passed.
    fn poll_checked(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Refusal>> {
        while let Some((chunk, offset)) = &mut self.pending {
            let step_end = chunk.len().min(*offset + STEP_BYTES);
            let mut unread = &chunk[*offset..step_end];
            let decoded = (self.decoder.feed(&mut unread)).map_err(refuse_undecodable_body)?;
            let has_output = !decoded.is_empty();
            self.scanner.push(decoded)?;
            if !has_output && step_end == chunk.len() && self.decoder.is_drained() {
                break;
            }
            *offset = step_end - unread.len();
            ready!(scheduler::poll_slice(context));
        }
        Poll::Ready(Ok(self.pending.take().map(|(chunk, _)| chunk)))
    }
}

impl<B: Body<Data = Bytes, Error = Refusal> + Unpin> Body for OverrideChecked<B> {
    type Data = Bytes;
    type Error = Refusal;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        let Self { body, check } = self.get_mut();
        let Some(check) = check else {
            return Pin::new(body).poll_frame(context);
        };
        loop {
            if let Some(chunk) = ready!(check.poll_checked(context))? {
                return Poll::Ready(Some(Ok(Frame::data(chunk))));
            }
            let frame = ready!(Pin::new(&mut *body).poll_frame(context)).transpose()?;
            match frame.map(Frame::into_data) {
                Some(Ok(chunk)) => check.pending = Some((chunk, 0)),
                Some(Err(trailers)) => return Poll::Ready(Some(Ok(trailers))),
                None => return Poll::Ready(None),
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.get_pending_chunk().is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let pending_bytes = self.get_pending_chunk().map_or(0, Bytes::len) as u64;
        match self.body.size_hint().exact() {
            Some(rest) => SizeHint::with_exact(rest.saturating_add(pending_bytes)),
            None => SizeHint::default(),
        }
    }
}
