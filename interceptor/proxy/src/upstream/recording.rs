//! Records a streamed request body as it is read, so that a retry can read it from the start.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use http_body_util::combinators::UnsyncBoxBody;
use parking_lot::Mutex;

use super::buffered_body::{BoxError, BufferedBody};
use crate::base::buffer_sizes::REPLAY_BUFFER_BYTES;

/// A streamed body that creates one [`ReplayReader`] for each attempt.
pub(super) struct RecordedBody(Arc<Mutex<Recording>>);

struct Recording {
    /// `None` once the body has ended or been cancelled.
    source: Option<UnsyncBoxBody<Bytes, BoxError>>,
    /// Every frame read from `source`. `None` once the body cannot be replayed.
    recorded: Option<BufferedBody>,
    /// The recorded frames that the current attempt has not read yet.
    backlog: BufferedBody,
    /// The number of the only attempt that may read. Incrementing it invalidates every reader.
    attempt: u32,
    /// Whether the body was polled since the last check for a stall.
    has_progressed: bool,
    /// Whether the last poll of `source` returned `Pending`.
    is_awaiting_source: bool,
}

impl RecordedBody {
    pub fn new(source: UnsyncBoxBody<Bytes, BoxError>) -> Self {
        Self(Arc::new(Mutex::new(Recording {
            source: Some(source),
            recorded: Some(BufferedBody::default()),
            backlog: BufferedBody::default(),
            attempt: 0,
            has_progressed: true,
            is_awaiting_source: false,
        })))
    }

    /// Returns a reader at the start of the body, and invalidates earlier readers. Returns `None`
    /// if the source has failed or more than `REPLAY_BUFFER` bytes have been read.
    pub fn create_reader(&self) -> Option<ReplayReader> {
        let mut recording = self.0.lock();
        recording.backlog = recording.recorded.as_mut()?.share_frames();
        recording.attempt += 1;
        Some(ReplayReader {
            recording: self.0.clone(),
            attempt: recording.attempt,
        })
    }

    /// Frees the recorded frames. Returns the upload if a reader still exists.
    pub fn stop_recording(self) -> Option<Upload> {
        self.0.lock().recorded = None;
        (Arc::strong_count(&self.0) > 1).then(|| Upload(Arc::downgrade(&self.0)))
    }
}

impl From<ReplayReader> for RecordedBody {
    fn from(reader: ReplayReader) -> Self {
        Self(reader.recording)
    }
}

/// A streamed request body that is still being sent after the response head has arrived.
pub(super) struct Upload(Weak<Mutex<Recording>>);

impl Upload {
    /// Drops the body's source once the upstream has accepted nothing for `timeout`, and returns
    /// true. Returns false if the upload ends first.
    pub async fn cancel_when_stalled(self, timeout: Duration) -> bool {
        loop {
            let Some(shared) = self.0.upgrade() else {
                return false;
            };
            {
                let mut recording = shared.lock();
                if !std::mem::take(&mut recording.has_progressed) && !recording.is_awaiting_source {
                    recording.attempt += 1;
                    recording.source = None;
                    return true;
                }
            }
            drop(shared);
            tokio::time::sleep(timeout).await;
        }
    }
}

/// The body of one attempt: the recorded frames, then the unread frames of the source.
pub struct ReplayReader {
    recording: Arc<Mutex<Recording>>,
    attempt: u32,
}

impl Recording {
    fn record_frame(&mut self, frame: &Frame<Bytes>) {
        let length = frame.data_ref().map_or(0, Bytes::len);
        self.recorded
            .take_if(|recorded| recorded.len() + length > REPLAY_BUFFER_BYTES);
        match (&mut self.recorded, frame.data_ref()) {
            (Some(recorded), Some(data)) => recorded.push(data.clone()),
            (Some(recorded), None) => {
                recorded.trailers = frame.trailers_ref().cloned().map(Box::new);
            }
            (None, _) => {}
        }
    }
}

impl Body for ReplayReader {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let mut recording = self.recording.lock();
        if recording.attempt != self.attempt {
            return Poll::Ready(Some(Err("the upload was cancelled".into())));
        }
        recording.has_progressed = true;
        if let Some(frame) = recording.backlog.next_frame() {
            return Poll::Ready(Some(Ok(frame)));
        }
        let Some(source) = &mut recording.source else {
            return Poll::Ready(None);
        };
        let next = Pin::new(&mut *source).poll_frame(context);
        let has_ended = source.is_end_stream();
        recording.is_awaiting_source = next.is_pending();
        match &next {
            Poll::Ready(Some(Ok(frame))) => {
                recording.record_frame(frame);
                recording.source.take_if(|_| has_ended);
            }
            // The truncated body must never be sent as a complete one.
            Poll::Ready(Some(Err(_))) => {
                recording.recorded = None;
                recording.source = None;
                recording.attempt += 1;
            }
            Poll::Ready(None) => recording.source = None,
            Poll::Pending => {}
        }
        next
    }

    fn is_end_stream(&self) -> bool {
        let recording = self.recording.lock();
        recording.attempt == self.attempt
            && recording.backlog.is_empty()
            && recording.source.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let recording = self.recording.lock();
        let source = recording.source.as_ref();
        let rest = source.map_or(SizeHint::with_exact(0), Body::size_hint);
        recording.backlog.size_hint(rest)
    }
}
