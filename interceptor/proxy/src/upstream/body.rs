//! The body of a request to an upstream.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use http_body_util::combinators::UnsyncBoxBody;

use super::buffered_body::{BoxError, BufferedBody};
use super::recording::ReplayReader;

/// A request body that the pool can send.
pub enum UpstreamBody {
    /// A body that is entirely in memory.
    Buffered(BufferedBody),
    /// A body that is read while it is sent.
    Streaming(UnsyncBoxBody<Bytes, BoxError>),
    /// A `Streaming` body that the pool records for retries.
    Replayed(ReplayReader),
}

impl Body for UpstreamBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        match self.get_mut() {
            Self::Buffered(body) => Poll::Ready(body.next_frame().map(Ok)),
            Self::Streaming(stream) => Pin::new(stream).poll_frame(context),
            Self::Replayed(reader) => Pin::new(reader).poll_frame(context),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Buffered(body) => body.is_empty(),
            Self::Streaming(stream) => stream.is_end_stream(),
            Self::Replayed(reader) => reader.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Buffered(body) => body.size_hint(SizeHint::with_exact(0)),
            Self::Streaming(stream) => stream.size_hint(),
            Self::Replayed(reader) => reader.size_hint(),
        }
    }
}
