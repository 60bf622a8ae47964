//! The body of a sandbox's request: counted, subject to a timeout, and inspected or streamed.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::header::EXPECT;
use http::request::Parts;
use http::{HeaderMap, Version};
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::Sleep;

use super::method_override::OverrideChecked;
use super::scanned_body::ScannedBody;
use crate::authz::{BodyHandling, Permit, PushInspector, Scope};
use crate::base::buffer_sizes::{STEP_BYTES, UNACCOUNTED_BODY_BYTES};
use crate::base::media_type::is_grpc;
use crate::base::refusal::{Reason, Refusal};
use crate::base::scheduler;
use crate::sandbox::{Operation, PolicySnapshot};
use crate::service::{AuthorizedRequest, PendingRequest};
use crate::upstream::{BoxError, BufferedBody, UpstreamBody};

/// How long a refused client's input is discarded. Closing earlier would send a TCP reset, which
/// can make the client lose the refusal.
pub(super) const LINGER_TIMEOUT: Duration = Duration::from_secs(5);
/// Parsing can't yield, so a document over this size is parsed on another thread.
const MAX_INLINE_PARSE_BYTES: usize = 12 * 1024;

/// The body of one request.
pub(super) struct RequestBody {
    operation: Arc<Operation>,
    /// Frames that were read under a policy that has since been replaced.
    unread_frames: BufferedBody,
    /// `None` once it has ended.
    body: Option<Incoming>,
    timeout: Option<Duration>,
    timer: Option<Pin<Box<Sleep>>>,
    /// Whether the client sends the rest of the body whatever the response is.
    is_client_sending: bool,
}

impl RequestBody {
    /// Wraps `body`. It fails if no frame arrives for `timeout`.
    pub fn new(operation: Arc<Operation>, head: &Parts, body: Incoming, timeout: Duration) -> Self {
        let is_http1 = head.version < Version::HTTP_2;
        Self {
            operation,
            unread_frames: BufferedBody::default(),
            body: Some(body).filter(|body| !body.is_end_stream()),
            // A gRPC stream may be idle for hours.
            timeout: (is_http1 || !is_grpc(&head.headers)).then_some(timeout),
            timer: None,
            is_client_sending: !(is_http1 && head.headers.contains_key(EXPECT)),
        }
    }

    /// Reads the whole body through the inspector of `pending`, and completes the authorization.
    pub async fn inspect(
        &mut self,
        snapshot: &Arc<PolicySnapshot>,
        head: &Parts,
        mut pending: PendingRequest<'_>,
    ) -> Result<(Box<AuthorizedRequest>, BufferedBody), Refusal> {
        let inspector = &mut pending.inspector;
        let mut buffered = BufferedBody::default();
        let mut next_yield = STEP_BYTES;
        while let Some(frame) = self.frame().await {
            let chunk = match frame?.into_data() {
                Ok(chunk) => chunk,
                Err(frame) => {
                    buffered.trailers = frame.into_trailers().ok().map(Box::new);
                    continue;
                }
            };
            inspector.push(chunk.clone());
            let mut has_more = true;
            while has_more {
                has_more = inspector.process_chunk().map_err(|refusal| {
                    inspector.add_json_path(refusal, buffered.chunks().chain([&chunk[..]]))
                })?;
                if inspector.buffered_bytes() > UNACCOUNTED_BODY_BYTES {
                    let reserve = || Box::new(self.operation.sandbox().reserve_memory());
                    (buffered.reservation.get_or_insert_with(reserve))
                        .grow_to(inspector.buffered_bytes())?;
                }
                if has_more || inspector.processed_bytes() >= next_yield {
                    next_yield = inspector.processed_bytes() + STEP_BYTES;
                    scheduler::yield_after_slice().await;
                }
            }
            buffered.push(chunk);
        }
        if inspector.document_bytes() <= MAX_INLINE_PARSE_BYTES {
            return Ok((pending.finish(head)?, buffered));
        }
        let (body, snapshot, head) = (pending.end_body()?, snapshot.clone(), head.clone());
        let parse = move || body.authorize(&snapshot.authorizer, &head);
        let request = Box::pin(self.operation.sandbox().run_parser(parse)).await?;
        Ok((request, buffered))
    }

    /// Checks the commands of a git push with `inspector`, and leaves the body unconsumed.
    pub async fn inspect_push(&mut self, mut inspector: Box<PushInspector>) -> Result<(), Refusal> {
        let mut prefix = std::mem::take(&mut self.unread_frames);
        prefix
            .chunks()
            .try_for_each(|chunk| inspector.push(chunk))?;
        while !inspector.has_all_commands()
            && let Some(frame) = self.frame().await
        {
            match frame?.into_data() {
                Ok(chunk) => {
                    inspector.push(&chunk)?;
                    prefix.push(chunk);
                }
                Err(frame) => prefix.trailers = frame.into_trailers().ok().map(Box::new),
            }
            if inspector.buffered_bytes() > UNACCOUNTED_BODY_BYTES {
                let reserve = || Box::new(self.operation.sandbox().reserve_memory());
                (prefix.reservation.get_or_insert_with(reserve))
                    .grow_to(inspector.buffered_bytes())?;
            }
        }
        let Err(refusal) = inspector.finish() else {
            self.unread(prefix);
            return Ok(());
        };
        drop(prefix);
        let refusal = self.operation.set_refusal(refusal);
        // git reads the report only after it has sent its whole pack.
        while refusal.report.is_some()
            && let Some(Ok(_)) = self.frame().await
        {}
        Err(refusal)
    }

    /// Makes `frames`, which [`Self::inspect`] returned, the start of the body again.
    pub fn unread(&mut self, frames: BufferedBody) {
        self.unread_frames = frames;
    }

    /// Returns the body as a stream that fails before its end if `permit` forbids its contents.
    pub fn into_scanned_stream(
        self,
        snapshot: &Arc<PolicySnapshot>,
        head: &Parts,
        permit: &Permit,
    ) -> Result<UpstreamBody, Refusal> {
        if self.is_end_stream() {
            return Ok(UpstreamBody::Buffered(BufferedBody::default()));
        }
        let patterns = snapshot.authorizer.placeholders().patterns();
        let patterns = permit.scans_body.then(|| patterns.clone());
        let framing_headers = match permit.body {
            BodyHandling::StreamUndecoded => &HeaderMap::new(),
            _ => &head.headers,
        };
        let (operation, snapshot, scope) = (self.operation.clone(), snapshot.clone(), permit.scope);
        let record_error = move |error: BoxError| -> BoxError {
            let authorizer = &snapshot.authorizer;
            match error.downcast::<Refusal>() {
                // The service knows which field or setting to name.
                Ok(refusal) if refusal.reason == Reason::PlaceholderMisuse => {
                    let advice = authorizer.get_misuse_advice(scope);
                    (operation.set_refusal(authorizer.placeholders().refuse_body(&[], advice)))
                        .into()
                }
                // A client stops its upload when it gets an early response, such as a 413.
                Ok(refusal) if *refusal == refuse_truncated() && operation.has_status() => refusal,
                Ok(refusal) => operation.set_refusal(*refusal).into(),
                Err(error) => error,
            }
        };
        let body = OverrideChecked::new(self, permit, head)?;
        let body = match scope {
            Scope::Public => ScannedBody::with_raw_fallback(body, framing_headers, patterns)?,
            _ => ScannedBody::new(body, framing_headers, patterns)?,
        };
        Ok(UpstreamBody::Streaming(
            body.map_err(record_error).boxed_unsync(),
        ))
    }

    fn poll_timeout(&mut self, context: &mut Context<'_>) -> Poll<Refusal> {
        let Some(timeout) = self.timeout else {
            return Poll::Pending;
        };
        let timer = (self.timer).get_or_insert_with(|| Box::pin(tokio::time::sleep(timeout)));
        timer.as_mut().poll(context).map(|()| {
            self.body = None;
            let message = format!("no more of the request body came for {timeout:?}");
            Reason::LimitExceeded.with_message(message)
        })
    }

    /// Counts a data `frame`, or checks trailers for placeholders.
    fn process_frame(&self, frame: Frame<Bytes>) -> Result<Frame<Bytes>, Refusal> {
        let operation = &self.operation;
        if let Some(chunk) = frame.data_ref() {
            (operation.request_bytes).fetch_add(chunk.len() as u64, Ordering::Relaxed);
        } else if let Some(trailers) = frame.trailers_ref() {
            let snapshot = operation.sandbox().load_snapshot();
            let result = snapshot.authorizer.placeholders().check_trailers(trailers);
            result.map_err(|refusal| operation.set_refusal(refusal))?;
        }
        Ok(frame)
    }
}

fn refuse_truncated() -> Refusal {
    Reason::MalformedRequest.with_message("the request body was cut short, or badly framed")
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = Refusal;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        if let Some(frame) = self.unread_frames.next_frame() {
            return Poll::Ready(Some(Ok(frame)));
        }
        // Polling the body makes hyper send `100 Continue`.
        self.is_client_sending = true;
        let Some(body) = &mut self.body else {
            return Poll::Ready(None);
        };
        let Poll::Ready(frame) = Pin::new(&mut *body).poll_frame(context) else {
            return self.poll_timeout(context).map(|refusal| Some(Err(refusal)));
        };
        if !matches!(frame, Some(Ok(_))) || body.is_end_stream() {
            self.body = None;
        }
        self.timer = None;
        Poll::Ready(frame.map(|frame| self.process_frame(frame.map_err(|_| refuse_truncated())?)))
    }

    fn is_end_stream(&self) -> bool {
        self.unread_frames.is_empty() && self.body.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        let remaining = (self.body.as_ref()).map_or(SizeHint::with_exact(0), Body::size_hint);
        self.unread_frames.size_hint(remaining)
    }
}

impl Drop for RequestBody {
    /// Discards the rest. Many clients read no response until they have sent everything, and some
    /// treat the reset of an HTTP/2 stream as a failure even after its whole response.
    fn drop(&mut self) {
        if let Some(mut body) = self.body.take().filter(|_| self.is_client_sending)
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let discard = tokio::time::timeout(LINGER_TIMEOUT, async move {
                while let Some(Ok(_)) = body.frame().await {}
            });
            runtime.spawn(scheduler::inherit_account(discard));
        }
    }
}
