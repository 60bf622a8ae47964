//! An HTTP body that is relayed only as far as it has been scanned.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::HeaderMap;
use http::header::CONTENT_RANGE;
use http_body::{Body, Frame, SizeHint};

use super::scan_driver::{ScanDriver, ScanPolicy};
use crate::base::refusal::Refusal;
use crate::scan::{Framing, UnsupportedEncoding};
use crate::upstream::BoxError;

pin_project_lite::pin_project! {
    /// Fails with a boxed [`Refusal`] before the last byte of a match, or of an undecodable body.
    pub(super) struct ScannedBody<B, P> {
        #[pin]
        body: B,
        scan: Option<Box<ScanState<P>>>,
    }
}

struct ScanState<P> {
    driver: ScanDriver<P>,
    has_unscanned_data: bool,
    has_input_ended: bool,
    trailers: Option<Box<HeaderMap>>,
    refusal: Option<Refusal>,
}

impl<B: Body, P: ScanPolicy> ScannedBody<B, P> {
    /// Wraps `body`, whose framing `headers` give. With no `policy`, it passes unscanned.
    pub fn new(body: B, headers: &HeaderMap, policy: Option<P>) -> Result<Self, Refusal> {
        // The response to HEAD, for example, names an encoding and has no body.
        let Some(policy) = policy.filter(|_| !body.is_end_stream()) else {
            return Ok(Self { body, scan: None });
        };
        let framing = Framing::from_headers(headers);
        let framing = framing.map_err(|cause| P::refuse_undecodable("body", &cause))?;
        let scan = Some(Box::new(ScanState {
            driver: ScanDriver::new(policy, framing, "body"),
            has_unscanned_data: false,
            has_input_ended: false,
            trailers: None,
            refusal: None,
        }));
        Ok(Self { body, scan })
    }

    /// Like [`Self::new`], but content that can't be decoded is scanned as it is. It is for hosts
    /// that get no credential.
    pub fn with_raw_fallback(
        body: B,
        headers: &HeaderMap,
        policy: Option<P>,
    ) -> Result<Self, Refusal> {
        let headers = match Framing::from_headers(headers) {
            // `Transfer-Encoding` is not forwarded, so the receiver could not decode the body.
            Ok(_) | Err(UnsupportedEncoding::Transfer) => headers,
            // A server that ignores `Content-Range` decodes the body from its start.
            Err(UnsupportedEncoding::Range) => &{
                let mut headers = headers.clone();
                headers.remove(CONTENT_RANGE);
                headers
            },
            Err(_) => &HeaderMap::new(),
        };
        let mut scanned = Self::new(body, headers, policy)?;
        if let Some(scan) = &mut scanned.scan {
            scan.driver.allows_undecodable = true;
        }
        Ok(scanned)
    }
}

impl<P: ScanPolicy> ScanState<P> {
    fn push_frame(&mut self, frame: Option<Frame<Bytes>>, is_last: bool) {
        let (data, is_last) = match frame.map(Frame::into_data) {
            Some(Ok(data)) => (data, is_last),
            Some(Err(frame)) => {
                self.trailers = frame.into_trailers().ok().map(Box::new);
                (Bytes::new(), true)
            }
            None => (Bytes::new(), true),
        };
        if let Some(trailers) = &self.trailers
            && self
                .driver
                .policy
                .patterns()
                .find_header(trailers)
                .is_some()
        {
            self.refusal = Some(P::refuse_match("trailers"));
        }
        self.driver.scanner.push(data, is_last);
        self.has_unscanned_data = true;
        self.has_input_ended = is_last;
    }

    fn poll_scan(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Refusal>> {
        if self.has_unscanned_data && self.refusal.is_none() {
            self.refusal = ready!(self.driver.poll_scan(context)).err();
            self.has_unscanned_data = self.refusal.is_some();
        }
        Poll::Ready(self.refusal.clone().map_or(Ok(()), Err))
    }
}

impl<B, P> Body for ScannedBody<B, P>
where
    B: Body<Data = Bytes, Error: Into<BoxError>>,
    P: ScanPolicy,
{
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let mut this = self.project();
        let Some(scan) = this.scan else {
            return this.body.poll_frame(context).map_err(Into::into);
        };
        loop {
            ready!(scan.poll_scan(context))?;
            if let Some(data) = scan.driver.scanner.pop() {
                return Poll::Ready(Some(Ok(Frame::data(data))));
            }
            if scan.has_input_ended {
                let trailers = scan.trailers.take();
                return Poll::Ready(trailers.map(|fields| Ok(Frame::trailers(*fields))));
            }
            let frame = ready!(this.body.as_mut().poll_frame(context)).transpose();
            scan.push_frame(frame.map_err(Into::into)?, this.body.is_end_stream());
        }
    }

    fn is_end_stream(&self) -> bool {
        let Some(scan) = &self.scan else {
            return self.body.is_end_stream();
        };
        scan.has_input_ended
            && !scan.has_unscanned_data
            && scan.driver.scanner.buffered_len() == 0
            && scan.trailers.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        let buffered = (self.scan.as_ref()).map_or(0, |scan| scan.driver.scanner.buffered_len());
        let remaining = self.body.size_hint();
        let mut hint = SizeHint::new();
        hint.set_lower(remaining.lower().saturating_add(buffered));
        if let Some(upper) = remaining.upper() {
            hint.set_upper(upper.saturating_add(buffered));
        }
        hint
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use futures_util::stream;
    use http::HeaderValue;
    use http::header::CONTENT_ENCODING;
    use http_body_util::{BodyExt, Empty, Full, StreamBody};

    use super::*;
    use crate::base::refusal::Reason;
    use crate::scan::{ContentEncoding, PatternSet, SecretMatcher};

    const PATTERN: &str = "token_kq83hfz0w7mvb2x9";

    fn create_matcher() -> Option<Arc<SecretMatcher>> {
        Some(Arc::new(SecretMatcher::new([PATTERN.as_bytes()])))
    }

    fn create_headers(encoding: &'static str) -> HeaderMap {
        HeaderMap::from_iter([(CONTENT_ENCODING, HeaderValue::from_static(encoding))])
    }

    async fn read_refusal(mut body: impl Body<Data = Bytes, Error = BoxError> + Unpin) -> Reason {
        let error = body.frame().await.unwrap().unwrap_err();
        assert!(!body.is_end_stream());
        error.downcast::<Refusal>().unwrap().reason
    }

    #[tokio::test]
    async fn complete_body_is_one_frame_and_is_not_copied() {
        let data = Bytes::from_static(b"ends in a run");
        let body = ScannedBody::new(Full::new(data.clone()), &HeaderMap::new(), create_matcher());
        let mut body = body.unwrap();
        assert_eq!(body.size_hint().exact(), Some(13));
        let frame = body.frame().await.unwrap().unwrap().into_data().unwrap();
        assert_eq!((frame.as_ptr(), frame.len()), (data.as_ptr(), data.len()));
        assert!(body.is_end_stream());
        assert_eq!(body.size_hint().exact(), Some(0));
    }

    #[tokio::test]
    async fn trailers_follow_the_data_and_are_scanned() {
        let create_body = |trailer| {
            let frames = [
                Frame::data(Bytes::from("ends in a run")),
                Frame::trailers(create_headers(trailer)),
            ];
            let body = StreamBody::new(stream::iter(frames.map(Ok::<_, BoxError>)));
            ScannedBody::new(body, &HeaderMap::new(), create_matcher()).unwrap()
        };
        let clean = create_body("clean").collect().await.unwrap();
        assert_eq!(clean.trailers(), Some(&create_headers("clean")));
        assert_eq!(clean.to_bytes(), "ends in a run");

        let error = create_body(PATTERN).collect().await.unwrap_err();
        assert_eq!(
            error.downcast::<Refusal>().unwrap().reason,
            Reason::SecretReflected
        );
    }

    #[tokio::test]
    async fn refused_upload_withholds_its_last_chunk() {
        let create_body = |encoded: &[u8]| {
            let body = Full::new(Bytes::copy_from_slice(encoded));
            let patterns = Some(Arc::new(PatternSet::new([PATTERN])));
            ScannedBody::new(body, &create_headers("gzip"), patterns).unwrap()
        };
        let misuse = create_body(&ContentEncoding::GZIP.encode(PATTERN.as_bytes()).unwrap());
        assert_eq!(read_refusal(misuse).await, Reason::PlaceholderMisuse);
        let truncated = create_body(&ContentEncoding::GZIP.encode(b"harmless").unwrap()[..20]);
        assert_eq!(read_refusal(truncated).await, Reason::MalformedRequest);
    }

    #[test]
    fn only_scanned_body_needs_supported_encoding() {
        let (body, headers) = (
            Full::new(Bytes::from_static(b"?")),
            create_headers("unknown"),
        );
        assert!(ScannedBody::new(body.clone(), &headers, create_matcher()).is_err());
        assert!(ScannedBody::new(body, &headers, None::<Arc<SecretMatcher>>).is_ok());
        assert!(ScannedBody::new(Empty::<Bytes>::new(), &headers, create_matcher()).is_ok());
    }
}
