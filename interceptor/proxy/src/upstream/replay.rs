//! Retains a request for retries, until its response head arrives.

use http::Request;
use http::request::Parts;

use super::body::UpstreamBody;
use super::buffered_body::BufferedBody;
use super::recording::{RecordedBody, Upload};

/// The original request, from which each attempt gets a copy.
pub(super) struct Replay {
    head: Parts,
    body: ReplayBody,
}

enum ReplayBody {
    Buffered(BufferedBody),
    Streaming(RecordedBody),
}

impl Replay {
    pub fn new(request: Request<UpstreamBody>) -> Self {
        let (head, body) = request.into_parts();
        let body = match body {
            UpstreamBody::Buffered(body) => ReplayBody::Buffered(body),
            UpstreamBody::Replayed(reader) => ReplayBody::Streaming(reader.into()),
            UpstreamBody::Streaming(source) => ReplayBody::Streaming(RecordedBody::new(source)),
        };
        Self { head, body }
    }

    /// Returns a copy of the request, or `None` if its streamed body cannot be replayed. The
    /// streamed body of each earlier attempt returns an error from now on.
    pub fn start_attempt(&mut self) -> Option<Request<UpstreamBody>> {
        let body = match &mut self.body {
            ReplayBody::Buffered(body) => UpstreamBody::Buffered(body.share_frames()),
            ReplayBody::Streaming(body) => UpstreamBody::Replayed(body.create_reader()?),
        };
        Some(Request::from_parts(self.head.clone(), body))
    }

    /// Frees the original. Returns the upload if a streamed body is still being sent.
    pub fn finish(self) -> Option<Upload> {
        match self.body {
            ReplayBody::Buffered(_) => None,
            ReplayBody::Streaming(body) => body.stop_recording(),
        }
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use futures_util::stream;
    use http_body::{Body, Frame};
    use http_body_util::{BodyExt, StreamBody};

    use super::*;
    use crate::base::buffer_sizes::REPLAY_BUFFER_BYTES;
    use crate::upstream::BoxError;

    fn create_replay(frames: Vec<Result<Vec<u8>, &'static str>>) -> Replay {
        let frames = frames.into_iter().map(|frame| match frame {
            Ok(data) => Ok(Frame::data(Bytes::from(data))),
            Err(message) => Err(BoxError::from(message)),
        });
        let body = StreamBody::new(stream::iter(frames)).boxed_unsync();
        Replay::new(Request::new(UpstreamBody::Streaming(body)))
    }

    #[tokio::test]
    async fn last_attempt_gets_whole_body_after_partial_reads() {
        let frames: Vec<_> = (0..5).map(|index| vec![index; 20_000]).collect();
        let mut replay = create_replay(frames.iter().cloned().map(Ok).collect());
        let mut superseded = Vec::new();
        for frame_count in [1, 3, 0, 2, 4] {
            let mut body = replay.start_attempt().unwrap().into_body();
            for _ in 0..frame_count {
                body.frame().await.unwrap().unwrap();
            }
            superseded.push(body);
        }
        let body = replay.start_attempt().unwrap().into_body();
        assert_eq!(body.collect().await.unwrap().to_bytes(), frames.concat());
        for body in superseded {
            assert!(!body.is_end_stream() && body.collect().await.is_err());
        }
    }

    #[tokio::test]
    async fn body_is_not_replayed_after_error_or_over_limit() {
        let oversized = vec![Ok(vec![0; REPLAY_BUFFER_BYTES]), Ok(vec![0])];
        for frames in [oversized, vec![Ok(vec![0]), Err("truncated")]] {
            let mut replay = create_replay(frames);
            replay.start_attempt().unwrap().collect().await.ok();
            assert!(replay.start_attempt().is_none());
        }
    }
}
