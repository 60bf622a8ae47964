//! Sends one request: selects or dials a connection, and retries if the request was not processed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::header::PROXY_AUTHORIZATION;
use http::{HeaderMap, HeaderName, Request, Response, StatusCode, Version};
use hyper::body::Incoming;

use super::body::UpstreamBody;
use super::connection::{ClientId, ResponseFuture, SendResult, UpstreamConnection, Usage};
use super::failure::{Failure, create_connection_refusal, find_certificate_refusal};
use super::key::PoolKey;
use super::lease::ConnectionLease;
use super::pool::Pool;
use super::replay::Replay;
use crate::base::buffer_sizes::UNRESPONSIVE_AFTER;
use crate::base::media_type::is_grpc;
use crate::base::refusal::{Refusal, Retry};

/// A server that limits the requests on a connection may refuse one request several times.
const MAX_ATTEMPTS: u32 = 16;
/// The delay after a REFUSED_STREAM, multiplied by the number of earlier attempts.
const REFUSED_STREAM_BACKOFF: Duration = Duration::from_millis(10);

static KEEP_ALIVE: HeaderName = HeaderName::from_static("keep-alive");

/// The context of a request that the pool sends.
pub struct Caller<'c, C> {
    /// The index of the worker that runs the request.
    pub worker_index: usize,
    /// The client's connection. Only its identity and lifetime are used.
    pub connection: &'c Arc<C>,
    /// The maximum time for which the upstream may accept no request data.
    pub body_timeout: Duration,
    /// Called if the request is cancelled while its connection is unresponsive.
    pub report_error: &'c (dyn Fn(Refusal) + Sync),
}

/// The state of a request across its attempts.
struct PendingRequest {
    /// The next attempt's request. `None` while an attempt is in progress.
    request: Option<Request<UpstreamBody>>,
    replay: Option<Replay>,
    is_grpc: bool,
}

/// One transmission of a request on one connection.
struct Attempt {
    response: ResponseFuture,
    lease: ConnectionLease,
    usage: Usage,
    is_multiplexed: bool,
}

impl PendingRequest {
    fn send_on<C: Send + Sync + 'static>(
        &mut self,
        connection: &mut UpstreamConnection,
        caller: &Caller<'_, C>,
        now: Instant,
    ) -> Attempt {
        let usage = connection.assign_to(caller.connection, now);
        let is_multiplexed = connection.is_multiplexed();
        if self.replay.is_none() && is_multiplexed {
            self.replay = self.request.take().map(Replay::new);
            self.request = self.replay.as_mut().and_then(Replay::start_attempt);
        }
        let request = self.request.take().expect("each attempt has a request");
        let lease = connection.lease.clone();
        lease.status().set_write_timeout(caller.body_timeout);
        // gRPC servers close a connection after a few PINGs between two responses.
        if !(is_multiplexed && self.is_grpc) {
            lease.status().record_request(now);
        }
        Attempt {
            response: connection.send(request),
            lease,
            usage,
            is_multiplexed,
        }
    }

    /// Sets `self.request` to the next attempt's request, or to `None` if `attempt`, which ended
    /// with `failure`, must not be retried. hyper returns `unsent_request` if it wrote none of it.
    fn prepare_retry(
        &mut self,
        attempt: &Attempt,
        unsent_request: Option<Request<UpstreamBody>>,
        failure: Failure,
    ) {
        let is_new_http1 = !attempt.is_multiplexed && attempt.usage == Usage::Fresh;
        self.request = match (unsent_request, failure) {
            // The server closed a new connection before its first request, so it is failing.
            (Some(_), _) if is_new_http1 => None,
            (Some(request), _) => Some(request),
            (None, Failure::GoAway | Failure::RefusedStream) => {
                self.replay.as_mut().and_then(Replay::start_attempt)
            }
            (None, _) => None,
        };
    }
}

impl Attempt {
    /// Returns the response head. Calls `report_error` if this future is dropped while the HTTP/2
    /// connection to `key` is unresponsive.
    async fn wait_for_response(
        &mut self,
        key: &PoolKey,
        report_error: &(dyn Fn(Refusal) + Sync),
    ) -> SendResult {
        let mut guard = CancellationGuard {
            lease: self.is_multiplexed.then_some(&self.lease),
            key,
            report_error,
        };
        let result = self.response.as_mut().await;
        guard.lease = None;
        result
    }

    /// Returns the refusal for a last attempt that ended with `error`, classified as `failure`.
    fn create_refusal(
        &self,
        key: &PoolKey,
        failure: Failure,
        error: &hyper::Error,
        is_unsent: bool,
    ) -> Refusal {
        let was_reused = self.usage == Usage::Reused;
        let refusal = failure.into_refusal(&key.origin, error, was_reused);
        if is_unsent && self.is_multiplexed {
            return refusal.with_retry(Retry::Unprocessed);
        }
        // Clients retry after a reset of a reused connection. Without a proxy, an HTTP/2 client
        // would use HTTP/1 with an HTTP/1 upstream, and would then retry after a FIN too.
        let is_retried_by_clients = self.lease.status().was_reset() || !self.is_multiplexed;
        if failure == Failure::Disconnected && was_reused && is_retried_by_clients {
            return refusal.with_retry(Retry::ReusedConnectionReset);
        }
        refusal
    }
}

impl Pool {
    /// Sends `request` to `key` for `caller`. Returns the response, and the lease that keeps its
    /// connection open.
    pub async fn send_client_request<C: Send + Sync + 'static>(
        self: &Arc<Self>,
        caller: &Caller<'_, C>,
        key: &PoolKey,
        request: Request<UpstreamBody>,
    ) -> Result<(Response<Incoming>, ConnectionLease), Refusal> {
        let is_from_http2 = request.version() == Version::HTTP_2;
        let mut pending = PendingRequest {
            is_grpc: is_from_http2 && is_grpc(request.headers()),
            request: Some(request),
            replay: None,
        };
        let mut attempt_count = 0;
        loop {
            let mut attempt = match self.send_on_ready_connection(caller, key, &mut pending) {
                Some(attempt) => attempt,
                None => Box::pin(self.dial_and_send(caller, key, &mut pending)).await?,
            };
            let mut error = match attempt.wait_for_response(key, caller.report_error).await {
                Ok(response) => {
                    if response.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED
                        && attempt.lease.is_forwarded()
                        && let Some(error) = self.dialer().report_login_error(&key.origin.endpoint)
                    {
                        return Err(error.to_refusal());
                    }
                    apply_timeouts(&attempt, pending, response.headers(), caller.body_timeout);
                    return Ok((response, attempt.lease));
                }
                Err(error) => error,
            };

            let status = attempt.lease.status();
            let mut unsent_request = error.take_message();
            if let Some(request) = &mut unsent_request {
                // The next connection may be a tunnel to the server.
                request.headers_mut().remove(PROXY_AUTHORIZATION);
            }
            let error = error.into_error();
            let has_partial_response =
                !attempt.is_multiplexed && status.awaiting_read_since().is_none();
            let failure = Failure::classify(&error, has_partial_response);
            if failure == Failure::Disconnected
                && let Some(refusal) = find_certificate_refusal(&key.origin, status)
            {
                return Err(refusal);
            }
            let is_unsent = unsent_request.is_some();
            if is_unsent || failure == Failure::GoAway {
                status.disable_reuse();
            }
            pending.prepare_retry(&attempt, unsent_request, failure);
            attempt_count += 1;
            if pending.request.is_none() || attempt_count == MAX_ATTEMPTS {
                return Err(attempt.create_refusal(key, failure, &error, is_unsent));
            }
            drop(attempt);
            if failure == Failure::RefusedStream {
                Box::pin(tokio::time::sleep(
                    REFUSED_STREAM_BACKOFF * (attempt_count - 1),
                ))
                .await;
            }
        }
    }

    fn send_on_ready_connection<C: Send + Sync + 'static>(
        &self,
        caller: &Caller<'_, C>,
        key: &PoolKey,
        pending: &mut PendingRequest,
    ) -> Option<Attempt> {
        let (client, now) = (ClientId::from_connection(caller.connection), Instant::now());
        let mut shard = self.lock_shard(caller.worker_index);
        let connection = shard.find_connection(key, client, now)?;
        Some(pending.send_on(connection, caller, now))
    }

    /// Sends `pending` on the connection of a dial in progress, or else on a new connection.
    async fn dial_and_send<C: Send + Sync + 'static>(
        self: &Arc<Self>,
        caller: &Caller<'_, C>,
        key: &PoolKey,
        pending: &mut PendingRequest,
    ) -> Result<Attempt, Refusal> {
        loop {
            let Some(dial) = self.lock_shard(caller.worker_index).join_dial(key) else {
                break;
            };
            dial.ended.cancelled().await;
            if let Some(failure) = dial.failure.get() {
                return Err(failure.clone());
            }
            if let Some(attempt) = self.send_on_ready_connection(caller, key, pending) {
                return Ok(attempt);
            }
        }
        let socket_slot = self.reserve_socket(caller.worker_index)?;
        let shared_dial = {
            let mut shard = self.lock_shard(caller.worker_index);
            shard.may_multiplex(key).then(|| shard.register_dial(key))
        };
        let connection =
            UpstreamConnection::open(self.dialer(), key, socket_slot, shared_dial).await?;
        Ok(
            self.insert_connection(caller.worker_index, connection, |connection| {
                pending.send_on(connection, caller, Instant::now())
            }),
        )
    }
}

/// Sets the timeouts of the connection of `attempt`, after a response head with `headers`.
fn apply_timeouts(
    attempt: &Attempt,
    pending: PendingRequest,
    headers: &HeaderMap,
    body_timeout: Duration,
) {
    let status = attempt.lease.status();
    if !attempt.is_multiplexed {
        if let Some(timeout) = parse_keep_alive_timeout(headers) {
            status.set_keep_alive(timeout);
        }
        return;
    }
    // HTTP/2 flow control can stall an upload without triggering TCP_USER_TIMEOUT, and after the
    // response no client remains to cancel it. gRPC streams are exempt: their client sets the limit.
    let upload = pending.replay.and_then(Replay::finish);
    if let Some(upload) = upload.filter(|_| !pending.is_grpc) {
        let status = status.clone();
        attempt.lease.executor().spawn(async move {
            if upload.cancel_when_stalled(body_timeout).await {
                status.disable_reuse();
            }
        });
    }
}

fn parse_keep_alive_timeout(headers: &HeaderMap) -> Option<Duration> {
    let values = headers.get_all(&KEEP_ALIVE).into_iter();
    values
        .filter_map(|value| value.to_str().ok())
        .flat_map(|value| value.split(','))
        .filter_map(|parameter| parameter.split_once('='))
        .find(|(name, _)| name.trim().eq_ignore_ascii_case("timeout"))
        .and_then(|(_, seconds)| seconds.trim().trim_matches('"').parse::<u32>().ok())
        .map(|seconds| Duration::from_secs(seconds.into()))
}

/// Reports an error if a request is cancelled while its HTTP/2 connection is unresponsive.
struct CancellationGuard<'r> {
    /// `None` on an HTTP/1 connection, and once the attempt has ended.
    lease: Option<&'r ConnectionLease>,
    key: &'r PoolKey,
    report_error: &'r (dyn Fn(Refusal) + Sync),
}

impl Drop for CancellationGuard<'_> {
    fn drop(&mut self) {
        if self
            .lease
            .is_some_and(|lease| lease.status().is_unresponsive(Instant::now()))
        {
            let cause = format!("the server sent nothing for over {UNRESPONSIVE_AFTER:?}");
            (self.report_error)(create_connection_refusal(&self.key.origin, &cause));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keep_alive_timeout_is_parsed_among_other_parameters() {
        for (value, expected_seconds) in [
            ("timeout=5", Some(5)),
            ("max=100, Timeout = \"1\"", Some(1)),
            ("timeout=0,max=1", Some(0)),
            ("max=5", None),
            ("timeout=-1", None),
            ("timeout=99999999999999999999", None),
        ] {
            let headers = HeaderMap::from_iter([(KEEP_ALIVE.clone(), value.parse().unwrap())]);
            let expected = expected_seconds.map(Duration::from_secs);
            assert_eq!(parse_keep_alive_timeout(&headers), expected, "{value}");
        }
    }
}
