//! The upstream's response body, as a service's handler rewrites it.
//!
//! It precedes the scan for the service's secrets, because a server may repeat a secret that it
//! was sent in a field that becomes a handle again.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::response::Parts;
use http::{HeaderMap, StatusCode};
use http_body::{Body, Frame, SizeHint};
use http_body_util::Either;
use hyper::body::Incoming;

use super::scan_driver::{ScanPolicy, check_response_head};
use crate::base::buffer_sizes::STEP_BYTES;
use crate::base::json_rewriter::refuse_unreadable_response;
use crate::base::quota::MemoryReservation;
use crate::base::refusal::Refusal;
use crate::base::scheduler;
use crate::credential::{IssuedSecrets, SecretList};
use crate::sandbox::{Operation, PolicySnapshot};
use crate::scan::{ContentEncoding, Decoder, Scanner, SecretMatcher};
use crate::service::{AuthorizedRequest, HandlerOutput, ResponseHandler};
use crate::upstream::{self, BoxError};

/// This much output is produced before the head is sent, so that a refusal is a whole response.
const READ_AHEAD_BYTES: usize = 128 * 1024;
/// The head is sent after this much output, even if the handler would read more first.
const MAX_READ_AHEAD_BYTES: usize = 4 * 1024 * 1024;
const MAX_FRAME_BYTES: usize = 2 * READ_AHEAD_BYTES;
/// What the decoder and the handler are charged to the quota of buffered bytes.
const HANDLER_BYTES: usize = 128 * 1024;
/// Headers that describe the upstream's bytes, besides their framing.
const DIGEST_HEADERS: [&str; 5] = [
    "content-digest",
    "content-md5",
    "digest",
    "repr-digest",
    "x-amz-crc32",
];

/// A response body before the scan for secrets.
pub(super) type UnscannedBody = Either<Incoming, Box<HandledBody>>;

/// Fails with a boxed [`Refusal`] if the handler refuses the body.
pub(super) struct HandledBody {
    operation: Arc<Operation>,
    service_name: Arc<str>,
    handler: ResponseHandler,
    /// `None` once it has ended.
    body: Option<Incoming>,
    trailers: Option<HeaderMap>,
    /// The part of the last chunk that is yet to be decoded.
    undecoded: Bytes,
    decoder: Decoder,
    bytes_since_yield: usize,
    output: HandlerOutput,
    /// Output that has been checked. It is sent in parts, so that `reservation` covers most of it.
    unsent: Bytes,
    /// The output is withheld until this is complete.
    pending_store: Option<BoxFuture<'static, Result<(), Refusal>>>,
    echo_scan: EchoScan,
    reservation: MemoryReservation,
}

/// Finds a second occurrence of a secret that this response issues. The scan that follows
/// withholds the end of each chunk whatever its secrets are, so no part of a match is sent.
struct EchoScan {
    service_secrets: Arc<IssuedSecrets>,
    secrets: SecretList,
    matcher: Option<SecretMatcher>,
    scanner: Scanner,
}

impl EchoScan {
    /// Takes the secrets and the body of `output`. Fails if that has a secret of this response.
    fn take_body(&mut self, output: &mut HandlerOutput) -> Result<Bytes, Refusal> {
        let mut has_changed = false;
        for issued in output.secrets.drain(..) {
            self.service_secrets.insert(&issued.secret);
            has_changed |= self.secrets.insert(&issued.secret);
        }
        if has_changed {
            self.matcher = Some(self.secrets.build_matcher());
        }
        match (self.matcher.as_ref()).and_then(|it| self.scanner.push(it.patterns(), &output.body))
        {
            Some(_) => Err(Arc::<SecretMatcher>::refuse_match("body")),
            None => Ok(std::mem::take(&mut output.body).into()),
        }
    }
}

/// Runs the handler that the service of `request` has for its response, if any. Returns the body
/// that `head` then describes. If that is the upstream's own, the secrets that `head` had are added
/// to `matcher`, which it will be scanned with.
pub(super) async fn run_handler(
    operation: &Arc<Operation>,
    snapshot: &PolicySnapshot,
    request: &AuthorizedRequest,
    head: &mut Parts,
    body: Incoming,
    matcher: &mut Option<Arc<SecretMatcher>>,
) -> Result<UnscannedBody, Refusal> {
    let service_index = request.permit.scope.credential_index();
    let service = service_index.map(|index| &snapshot.authorizer.services()[index]);
    let Some((service, handler)) =
        service.zip(snapshot.authorizer.create_response_handler(request))
    else {
        return Ok(Either::Left(body));
    };
    let service = service.context();
    let handled = Box::new(HandledBody {
        operation: operation.clone(),
        service_name: service.name.clone(),
        handler,
        body: None,
        trailers: None,
        undecoded: Bytes::new(),
        decoder: Decoder::new(ContentEncoding::Identity),
        bytes_since_yield: 0,
        output: HandlerOutput::default(),
        unsent: Bytes::new(),
        pending_store: None,
        echo_scan: EchoScan {
            service_secrets: snapshot.credentials[service.index].issued_secrets().clone(),
            secrets: SecretList::default(),
            matcher: None,
            scanner: Scanner::default(),
        },
        reservation: operation.sandbox().reserve_memory(),
    });
    // Boxed, to keep the future of an ordinary request small.
    Box::pin(handled.read_ahead(head, body, matcher)).await
}

impl HandledBody {
    /// Reads `body` until it ends or may stream, and updates `head` for the output.
    async fn read_ahead(
        mut self: Box<Self>,
        head: &mut Parts,
        body: Incoming,
        matcher: &mut Option<Arc<SecretMatcher>>,
    ) -> Result<UnscannedBody, Refusal> {
        let reads_body = self.handler.process_head(head, &mut self.output)?;
        self.store_event();
        // The response to HEAD, for example, has framing headers and no body.
        if !reads_body || body.is_end_stream() {
            poll_fn(|context| self.poll_store(context)).await?;
            self.echo_scan.take_body(&mut self.output)?;
            check_response_head(head, self.echo_scan.matcher.as_ref())?;
            if let Some(issued) = self.echo_scan.matcher.take() {
                let matchers = Vec::from_iter(matcher.take().into_iter().chain([Arc::new(issued)]));
                *matcher = Some(Arc::new(SecretMatcher::join(&matchers)));
            }
            return Ok(Either::Left(body));
        }
        // A range could begin inside a credential.
        if head.status == StatusCode::PARTIAL_CONTENT {
            return Err(refuse_unreadable_response("it is partial content"));
        }
        let encoding = ContentEncoding::from_headers(&head.headers);
        self.decoder = Decoder::new(encoding.map_err(refuse_unreadable_response)?);
        self.body = Some(body);
        while self.body.is_some() && !self.is_read_ahead_complete() {
            let result = poll_fn(|context| self.poll_step(context)).await;
            result.map_err(|error| match error.downcast::<Refusal>() {
                Ok(refusal) => *refusal,
                Err(error) => upstream::create_connection_refusal(&self.operation.origin, &error),
            })?;
        }
        poll_fn(|context| self.poll_store(context)).await?;
        self.unsent = self.echo_scan.take_body(&mut self.output)?;
        check_response_head(head, self.echo_scan.matcher.as_ref())?;
        self.update_headers(&mut head.headers);
        Ok(Either::Right(self))
    }

    fn is_read_ahead_complete(&self) -> bool {
        let length = self.output.body.len();
        length > MAX_READ_AHEAD_BYTES || (length > READ_AHEAD_BYTES && self.handler.can_stream())
    }

    fn update_headers(&self, headers: &mut HeaderMap) {
        for name in [CONTENT_ENCODING, CONTENT_LENGTH, TRANSFER_ENCODING] {
            headers.remove(name);
        }
        for name in DIGEST_HEADERS {
            headers.remove(name);
        }
        if let Some(length) = self.size_hint().exact() {
            headers.insert(CONTENT_LENGTH, length.into());
        }
    }

    /// Processes at most one decoded chunk, or reads one frame.
    fn poll_step(&mut self, context: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        ready!(self.poll_store(context))?;
        if self.bytes_since_yield >= STEP_BYTES {
            self.bytes_since_yield = 0;
            ready!(scheduler::poll_slice(context));
        }
        let mut input = &self.undecoded[..];
        let decoded = (self.decoder.feed(&mut input)).map_err(refuse_unreadable_response)?;
        let decoded_length = decoded.len();
        if decoded_length > 0 {
            self.handler.process_chunk(decoded, &mut self.output)?;
        }
        self.undecoded = self.undecoded.slice_ref(input);
        self.bytes_since_yield += decoded_length;
        if !self.decoder.is_drained() {
            self.bytes_since_yield += STEP_BYTES;
        } else if decoded_length == 0 {
            ready!(self.poll_input(context))?;
        }
        self.store_event();
        let buffered_bytes = self.output.body.len() + self.handler.buffered_bytes();
        if buffered_bytes > READ_AHEAD_BYTES {
            self.reservation.grow_to(HANDLER_BYTES + buffered_bytes)?;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_input(&mut self, context: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        let Some(body) = &mut self.body else {
            return Poll::Ready(Ok(()));
        };
        let frame = ready!(Pin::new(body).poll_frame(context)).transpose()?;
        match frame.map(Frame::into_data) {
            Some(Ok(chunk)) => self.undecoded = chunk,
            Some(Err(frame)) => self.trailers = frame.into_trailers().ok(),
            None => {
                (self.decoder.ensure_complete()).map_err(refuse_unreadable_response)?;
                self.handler.finish(&mut self.output)?;
                self.body = None;
            }
        }
        Poll::Ready(Ok(()))
    }

    fn store_event(&mut self) {
        if let Some(event) = self.output.event.take() {
            let store = (self.operation.sandbox()).store_event(self.service_name.clone(), event);
            self.pending_store = Some(Box::pin(store));
        }
    }

    fn poll_store(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Refusal>> {
        let Some(store) = &mut self.pending_store else {
            return Poll::Ready(Ok(()));
        };
        let result = ready!(store.as_mut().poll(context));
        self.pending_store = None;
        Poll::Ready(result)
    }
}

impl Body for HandledBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let this = self.get_mut();
        while this.unsent.is_empty() && this.body.is_some() {
            ready!(this.poll_step(context))?;
            this.unsent = this.echo_scan.take_body(&mut this.output)?;
        }
        ready!(this.poll_store(context))?;
        if !this.unsent.is_empty() {
            let chunk = this.unsent.split_to(this.unsent.len().min(MAX_FRAME_BYTES));
            return Poll::Ready(Some(Ok(Frame::data(chunk))));
        }
        let trailers = this.trailers.take();
        if let Some((trailers, matcher)) = trailers.as_ref().zip(this.echo_scan.matcher.as_ref())
            && matcher.matches_headers(trailers)
        {
            let refusal = Arc::<SecretMatcher>::refuse_match("trailers");
            return Poll::Ready(Some(Err(refusal.into())));
        }
        Poll::Ready(trailers.map(|fields| Ok(Frame::trailers(fields))))
    }

    fn is_end_stream(&self) -> bool {
        self.size_hint().exact() == Some(0)
    }

    fn size_hint(&self) -> SizeHint {
        match self.body.is_none() && self.trailers.is_none() {
            true => SizeHint::with_exact(self.unsent.len() as u64),
            false => SizeHint::default(),
        }
    }
}
