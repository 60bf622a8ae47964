//! One connection to an upstream, in the HTTP version that ALPN or the client selected.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use http::{Request, Response};
use hyper::body::Incoming;
use hyper::client::conn::{TrySendError, http1, http2};
use hyper_util::rt::TokioIo;
use tokio_util::either::Either;

use super::body::UpstreamBody;
use super::failure::{create_connection_refusal, find_certificate_refusal};
use super::http_version::{convert_to_absolute_form, convert_to_http1, convert_to_http2};
use super::key::PoolKey;
use super::lease::ConnectionLease;
use super::ping_timer::PingTimer;
use super::shared_dial::DialGuard;
use super::transport::{Stream, Transport};
use crate::base::buffer_sizes;
use crate::base::quota::NestedReservation;
use crate::base::refusal::Refusal;
use crate::base::stream::ReadinessGate;
use crate::dial::{Alpn, DialError, Dialer, Peer};

/// How long an unused connection counts as fresh. It is below the shortest common idle timeout.
const FRESH_LIFETIME: Duration = Duration::from_millis(750);

pub(super) type SendResult = Result<Response<Incoming>, TrySendError<Request<UpstreamBody>>>;
pub(super) type ResponseFuture = Pin<Box<dyn Future<Output = SendResult> + Send>>;

/// The memory address of a client connection. `UpstreamConnection::owner` prevents its reuse.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct ClientId(usize);

impl ClientId {
    pub fn from_connection<C>(connection: &Arc<C>) -> Self {
        Self(Arc::as_ptr(connection).addr())
    }
}

/// An upstream connection's previous use, relative to one client connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Usage {
    /// It was just opened, and has carried no request.
    Fresh,
    /// Its last request came from this client connection.
    Reused,
    /// An HTTP/2 connection that another client connection used last, or that is no longer fresh.
    Inherited,
}

/// An established connection and the state that decides its reuse.
pub(super) struct UpstreamConnection {
    pub key: PoolKey,
    sender: Sender,
    peer: Peer,
    pub lease: ConnectionLease,
    pub last_used: Instant,
    /// The client connection that sent its last request.
    owner: Option<Weak<dyn Send + Sync>>,
}

enum Sender {
    Http1(http1::SendRequest<UpstreamBody>),
    Http2(http2::SendRequest<UpstreamBody>),
}

impl UpstreamConnection {
    /// Returns a new connection to `key`. The requests that wait for `shared_dial` get the dial
    /// error, or resume when the stream limit is known.
    pub async fn open(
        dialer: &Dialer,
        key: &PoolKey,
        socket_slot: NestedReservation,
        mut shared_dial: Option<DialGuard>,
    ) -> Result<Self, Refusal> {
        let dialed = connect(dialer, key).await.map_err(|error| {
            let refusal = error.to_refusal();
            if let Some(dial) = &shared_dial {
                dial.0.failure.get_or_init(|| refusal.clone());
            }
            refusal
        })?;
        let lease = ConnectionLease::new(socket_slot);
        let status = lease.status();
        status.set_dial_outcome(
            matches!(dialed.peer, Peer::Proxy { .. }),
            dialed.has_certificate_request,
        );
        let transport = Transport::new(dialed.stream, status.clone());
        let sender = match dialed.http2_window {
            Some(window) => start_http2(transport, window, &lease, shared_dial.take()).await,
            None => start_http1(transport, &lease).await,
        };
        Ok(Self {
            sender: sender.map_err(|error| {
                find_certificate_refusal(&key.origin, status)
                    .unwrap_or_else(|| create_connection_refusal(&key.origin, &error))
            })?,
            peer: dialed.peer,
            lease,
            key: key.clone(),
            last_used: Instant::now(),
            owner: None,
        })
    }

    /// Returns whether this connection can start a request for `key` at `now`.
    pub fn can_send_to(&self, key: &PoolKey, now: Instant) -> bool {
        let is_ready = match &self.sender {
            Sender::Http1(sender) => sender.is_ready(),
            // Past the server's limit, a request would wait for streams that may never end.
            Sender::Http2(sender) => {
                sender.is_ready()
                    && self.lease.has_capacity()
                    && !self.lease.status().is_unresponsive(now)
            }
        };
        is_ready && self.key == *key && self.is_reusable(now)
    }

    pub fn is_multiplexed(&self) -> bool {
        matches!(self.sender, Sender::Http2(..))
    }

    /// Returns the stream limit of an HTTP/2 connection whose SETTINGS have arrived.
    pub fn get_max_streams(&self) -> Option<usize> {
        let status = self.lease.status();
        (self.is_multiplexed() && status.has_received()).then(|| status.max_streams())
    }

    /// Returns whether it can carry another request, at `now` or once it is ready.
    pub fn is_reusable(&self, now: Instant) -> bool {
        let is_closed = match &self.sender {
            Sender::Http1(sender) => sender.is_closed(),
            Sender::Http2(sender) => sender.is_closed(),
        };
        let status = self.lease.status();
        !is_closed
            && !self.is_orphaned(now)
            && !status.is_reuse_disabled()
            && !status.is_keep_alive_expired(now - self.last_used)
    }

    pub fn is_owned_by(&self, client: ClientId) -> bool {
        let owner = self.owner.as_ref();
        owner.is_some_and(|owner| ClientId(owner.as_ptr().addr()) == client)
    }

    /// Returns whether it has carried no request, and is too new for an idle timeout at `now`.
    pub fn is_fresh(&self, now: Instant) -> bool {
        self.owner.is_none() && now - self.last_used < FRESH_LIFETIME
    }

    /// Returns whether this is an HTTP/1 connection that is neither fresh nor has a live owner.
    fn is_orphaned(&self, now: Instant) -> bool {
        let has_owner = self
            .owner
            .as_ref()
            .is_some_and(|owner| owner.strong_count() > 0);
        !self.is_multiplexed() && !has_owner && !self.is_fresh(now)
    }

    fn get_usage(&self, client: ClientId, now: Instant) -> Usage {
        if self.is_owned_by(client) {
            Usage::Reused
        } else if self.is_fresh(now) {
            Usage::Fresh
        } else {
            Usage::Inherited
        }
    }

    /// Records that `client` sends a request at `now`. Returns the previous usage.
    pub fn assign_to<C: Send + Sync + 'static>(&mut self, client: &Arc<C>, now: Instant) -> Usage {
        let usage = self.get_usage(ClientId::from_connection(client), now);
        if usage != Usage::Reused {
            self.owner = Some(Arc::<C>::downgrade(client));
        }
        self.last_used = now;
        usage
    }

    /// Sends `request`, which has either an origin-form URI and a `Host` header, or an absolute
    /// URI.
    pub fn send(&mut self, mut request: Request<UpstreamBody>) -> ResponseFuture {
        match &mut self.sender {
            Sender::Http1(sender) => {
                convert_to_http1(&mut request);
                if let Peer::Proxy { authorization } = &self.peer {
                    convert_to_absolute_form(&mut request, &self.key.origin, authorization);
                }
                Box::pin(sender.try_send_request(request))
            }
            Sender::Http2(sender) => {
                convert_to_http2(&mut request, &self.key.origin);
                Box::pin(sender.try_send_request(request))
            }
        }
    }
}

/// A connection on which HTTP has not started yet.
struct DialedStream {
    stream: Stream,
    peer: Peer,
    /// The stream window, if the connection uses HTTP/2.
    http2_window: Option<u32>,
    has_certificate_request: bool,
}

async fn connect(dialer: &Dialer, key: &PoolKey) -> Result<DialedStream, DialError> {
    let endpoint = &key.origin.endpoint;
    if !key.origin.is_tls {
        let (socket, peer) = match (dialer.connect_sibling(endpoint).await?, key.http2_window) {
            (Some(socket), _) => (socket, Peer::Server),
            // The client has prior knowledge that the server accepts HTTP/2.
            (None, Some(_)) => (dialer.connect_tcp(endpoint).await?, Peer::Server),
            (None, None) => dialer.connect_plain_http(endpoint).await?,
        };
        return Ok(DialedStream {
            stream: Either::Right(socket),
            peer,
            http2_window: key.http2_window,
            has_certificate_request: false,
        });
    }
    let alpn = key.http2_window.map_or(Alpn::Http1, |_| Alpn::Http2OrHttp1);
    let (stream, has_certificate_request) = dialer.connect_tls_with_details(endpoint, alpn).await?;
    let is_multiplexed = stream.get_ref().1.alpn_protocol() == Some(b"h2");
    Ok(DialedStream {
        stream: Either::Left(ReadinessGate::new(stream)),
        peer: Peer::Server,
        http2_window: key.http2_window.filter(|_| is_multiplexed),
        has_certificate_request,
    })
}

async fn start_http1(transport: Transport, lease: &ConnectionLease) -> hyper::Result<Sender> {
    let (mut sender, driver) = http1::Builder::new()
        .preserve_header_case(true)
        // As curl accepts them. The response is serialized again, so its client never sees them.
        .allow_spaces_after_header_name_in_responses(true)
        .allow_obsolete_multiline_headers_in_responses(true)
        .ignore_invalid_headers_in_responses(true)
        .max_headers(buffer_sizes::MAX_HTTP1_HEADER_COUNT)
        .max_buf_size(buffer_sizes::HTTP1_BUFFER_BYTES)
        .handshake(TokioIo::new(transport))
        .await?;
    lease.executor().spawn(driver.with_upgrades());
    sender.ready().await.map(|()| Sender::Http1(sender))
}

async fn start_http2(
    transport: Transport,
    window: u32,
    lease: &ConnectionLease,
    mut shared_dial: Option<DialGuard>,
) -> hyper::Result<Sender> {
    let status = lease.status().clone();
    // The server's SETTINGS are awaited like a response, so the PING timeout applies to them.
    status.record_request(Instant::now());
    let (sender, mut driver) = http2::Builder::new(lease.executor())
        .initial_stream_window_size(window)
        // The sum of all stream windows, so that an unread response cannot block other streams.
        .initial_connection_window_size(window * buffer_sizes::MAX_STREAMS_PER_CONNECTION as u32)
        .max_send_buf_size(buffer_sizes::STREAM_SEND_BUFFER_BYTES)
        .max_header_list_size(buffer_sizes::MAX_RESPONSE_HEADER_BYTES)
        .timer(PingTimer(status.clone()))
        .keep_alive_interval(buffer_sizes::PING_AFTER)
        .keep_alive_timeout(buffer_sizes::PING_TIMEOUT)
        .keep_alive_while_idle(true)
        .handshake(TokioIo::new(transport))
        .await?;
    lease.executor().spawn(poll_fn(move |context| {
        if status.has_received() {
            status.set_max_streams(driver.current_max_send_streams());
            drop(shared_dial.take());
        } else {
            status.first_read_waker.register(context.waker());
        }
        Pin::new(&mut driver).poll(context)
    }));
    Ok(Sender::Http2(sender))
}
