//! The path of one HTTP request. [`forward_request`] lists its phases.

use std::sync::Arc;
use std::time::SystemTime;

use futures_util::future::BoxFuture;
use http::request::Parts;
use http::{HeaderMap, Request, Response, StatusCode, Version};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use super::refusal::{self, ClientKind};
use super::request_body::RequestBody;
use super::response_body::ResponseBody;
use super::scan_driver::check_response_head;
use super::scanned_body::ScannedBody;
use super::websocket::{self, ByteCounts};
use super::{aws_chunked_body, handled_body, hop_by_hop};
use crate::authz::{self, Permit, Secrets, head};
use crate::base::buffer_sizes::UNACCOUNTED_BODY_BYTES;
use crate::base::origin::Origin;
use crate::base::quota::MemoryReservation;
use crate::base::refusal::Refusal;
use crate::base::scheduler;
use crate::sandbox::{Connection, Operation, PolicySnapshot, Target};
use crate::scan::{ContentEncoding, SecretMatcher};
use crate::service::{Authorization, AuthorizedRequest};
use crate::upstream::{self, Caller, ConnectionLease, PoolKey, UpstreamBody};

/// Returns the response to `request`: the upstream's, or a refusal.
pub(super) fn handle_request(
    connection: &Arc<Connection>,
    origin: &Origin,
    request: Request<Incoming>,
) -> impl Future<Output = Response<ResponseBody>> + use<> {
    let (head, body) = request.into_parts();
    let snapshot = connection.sandbox.load_snapshot();
    let mut origin = origin.clone();
    // Plain HTTP has no SNI. If the address stands for no name, only the request has one.
    if !origin.is_tls && origin.endpoint.host.ip().is_some() {
        origin.endpoint.host = head::get_host(&head).unwrap_or(origin.endpoint.host);
    }
    let target = Target::Request {
        method: head.method.clone(),
        url: head.uri.clone(),
        redacted_path: (snapshot.authorizer).redact_path(&origin, &head.method, head.uri.path()),
    };
    let operation = Operation::begin(connection, origin, target, snapshot.limits().streams);
    let body = RequestBody::new(
        operation.clone(),
        &head,
        body,
        snapshot.limits().body_timeout,
    );
    let client_kind = ClientKind::detect(&head);
    async move {
        let response = match forward_request(&operation, snapshot, head, body).await {
            Ok(response) => response,
            Err(refusal) => {
                refusal::render_response(&operation, client_kind, &operation.set_refusal(refusal))
            }
        };
        operation.set_status(response.status());
        response
    }
}

async fn forward_request(
    operation: &Arc<Operation>,
    mut snapshot: Arc<PolicySnapshot>,
    mut head: Parts,
    body: RequestBody,
) -> Result<Response<ResponseBody>, Refusal> {
    // One read can hold many pipelined requests.
    scheduler::yield_after_slice().await;
    operation.check_quota()?;

    // 1. Authorize the head and the body, and get the secret.
    let (request, mut body, secrets) =
        authorize_request(operation, &mut snapshot, &head, body).await?;
    let permit = &request.permit;
    hop_by_hop::check_upgrade(&head.headers)?;
    let _request_copies = reserve_request_copies(operation, &request)?;

    // 2. Inject the secret.
    let client_upgrade = prepare_headers(permit, &mut head);
    let _body_copies = inject_secrets(operation, permit, &secrets, &mut head, &mut body)?;
    // Nothing may change the request after this.
    if let Some(payload) = authz::sign_request(permit, &secrets, &mut head, SystemTime::now)? {
        aws_chunked_body::wrap_body(operation, &mut body, payload);
    }
    drop(secrets);
    // Taken now, because the token may be replaced before the response arrives.
    let mut matcher = snapshot.get_matcher(permit);

    // 3. Journal the request, and send it.
    let (key, window) = select_pool_key(operation, permit, head.version)?;
    snapshot.check_request_rate(permit)?;
    operation.admit(&snapshot, permit)?;
    let (response, lease) =
        send_upstream(operation, &snapshot, &key, Request::from_parts(head, body)).await?;

    // 4. Let the service replace the credentials in the response, and scan it for secrets.
    let (mut head, body) = response.into_parts();
    // The corporate proxy's error page, or a server behind it, can quote the proxy's login.
    if lease.is_forwarded() {
        matcher = snapshot.pool.dialer().get_proxy_login_matcher();
    }
    let body = handled_body::run_handler(
        operation,
        &snapshot,
        &request,
        &mut head,
        body,
        &mut matcher,
    )
    .await?;
    check_response_head(&head, matcher.as_deref())?;
    let body = match permit.returns_stored_object() && head.status.is_success() {
        true => ScannedBody::new(body, &HeaderMap::new(), matcher.clone())?,
        false if lease.is_forwarded() => {
            ScannedBody::with_raw_fallback(body, &head.headers, matcher.clone())?
        }
        false => ScannedBody::new(body, &head.headers, matcher.clone())?,
    };
    let mut body = ResponseBody::new(operation.clone(), body, lease, window);

    // 5. Relay the response.
    let is_upgraded = head.status == StatusCode::SWITCHING_PROTOCOLS;
    if is_upgraded {
        let relay = create_websocket_relay(
            operation,
            &snapshot,
            permit,
            client_upgrade,
            &mut head,
            matcher,
        );
        body.upgrade = Some(relay?);
    } else {
        body.prefetch().await?;
    }
    hop_by_hop::strip_headers(&mut head.headers, is_upgraded);
    head.version = Version::HTTP_11;
    Ok(Response::from_parts(head, body))
}

/// Returns the permit, the body to send, and the secret. The sandbox controls how long its body
/// takes, so if the policy is replaced meanwhile, this starts again with the new `snapshot`.
async fn authorize_request(
    operation: &Operation,
    snapshot: &mut Arc<PolicySnapshot>,
    head: &Parts,
    mut body: RequestBody,
) -> Result<(Box<AuthorizedRequest>, UpstreamBody, Secrets), Refusal> {
    let sandbox = operation.sandbox();
    loop {
        let authorization = snapshot.authorizer.authorize(&operation.origin, head)?;
        if let Some(inspector) =
            (snapshot.authorizer).create_push_inspector(&authorization, head)?
        {
            Box::pin(body.inspect_push(inspector)).await?;
        }
        let (request, buffered) = match authorization {
            Authorization::Complete(request) => (request, None),
            Authorization::Pending(pending) => {
                let (mut request, buffered) = body.inspect(snapshot, head, pending).await?;
                if let Some(trailers) = &buffered.trailers {
                    request.add_trailers(trailers);
                }
                (request, Some(buffered))
            }
        };
        let secrets = sandbox.get_secrets(snapshot, &request.permit).await;
        if sandbox.is_current(snapshot) {
            let secrets = secrets?;
            let body = match buffered {
                Some(buffered) => UpstreamBody::Buffered(buffered),
                None => body.into_scanned_stream(snapshot, head, &request.permit)?,
            };
            return Ok((request, body, secrets));
        }
        if let Some(buffered) = buffered {
            body.unread(buffered);
        }
        *snapshot = sandbox.load_snapshot();
    }
}

/// Returns the reservation for what is kept of `request` to seal its response, if that is large.
fn reserve_request_copies(
    operation: &Operation,
    request: &AuthorizedRequest,
) -> Result<Option<MemoryReservation>, Refusal> {
    if request.retained_bytes() <= UNACCOUNTED_BODY_BYTES {
        return Ok(None);
    }
    let mut reservation = operation.sandbox().reserve_memory();
    reservation.grow_to(request.retained_bytes())?;
    Ok(Some(reservation))
}

/// Removes the headers that must not go upstream. Returns the client's permitted WebSocket upgrade.
fn prepare_headers(permit: &Permit, head: &mut Parts) -> Option<OnUpgrade> {
    let upgrade = head.extensions.remove::<OnUpgrade>();
    let upgrade = upgrade
        .filter(|_| permit.allows_http2_and_websocket && hop_by_hop::is_websocket(&head.headers));
    hop_by_hop::strip_headers(&mut head.headers, upgrade.is_some());
    if permit.scope.service_index().is_some() || !permit.injections.is_empty() {
        ContentEncoding::filter_accept_encoding(&mut head.headers);
    }
    upgrade
}

/// Applies `permit` to the request. Returns the reservation for a large body that it rewrote.
fn inject_secrets(
    operation: &Operation,
    permit: &Permit,
    secrets: &Secrets,
    head: &mut Parts,
    body: &mut UpstreamBody,
) -> Result<Option<MemoryReservation>, Refusal> {
    let Some(rewritten) = authz::apply_permit(permit, secrets, &operation.origin, head)? else {
        return Ok(None);
    };
    let length = rewritten.len();
    *body = UpstreamBody::Buffered(rewritten.into());
    if length <= UNACCOUNTED_BODY_BYTES {
        return Ok(None);
    }
    let mut reservation = operation.sandbox().reserve_memory();
    // The permit holds a second copy.
    reservation.grow_to(2 * length)?;
    Ok(Some(reservation))
}

/// Returns the kind of upstream connection to use, and the reservation for its HTTP/2 window.
fn select_pool_key(
    operation: &Operation,
    permit: &Permit,
    client_version: Version,
) -> Result<(PoolKey, Option<MemoryReservation>), Refusal> {
    let origin = Origin {
        endpoint: permit.upstream.clone(),
        is_tls: operation.origin.is_tls,
    };
    let (mut http2_window, mut reservation) = (None, None);
    if permit.allows_http2_and_websocket && client_version == Version::HTTP_2 {
        let (window, memory) = operation.sandbox().reserve_http2_window()?;
        (http2_window, reservation) = (Some(window), Some(memory));
    }
    let key = PoolKey {
        origin,
        http2_window,
    };
    Ok((key, reservation))
}

async fn send_upstream(
    operation: &Operation,
    snapshot: &PolicySnapshot,
    key: &PoolKey,
    request: Request<UpstreamBody>,
) -> Result<(Response<Incoming>, ConnectionLease), Refusal> {
    let caller = Caller {
        worker_index: operation.connection.worker_index,
        connection: &operation.connection,
        body_timeout: snapshot.limits().body_timeout,
        report_error: &|refusal| drop(operation.set_refusal(refusal)),
    };
    snapshot
        .pool
        .send_client_request(&caller, key, request)
        .await
}

/// Returns the task that relays frames after the 101 response `head`. It keeps `operation` open.
fn create_websocket_relay(
    operation: &Arc<Operation>,
    snapshot: &PolicySnapshot,
    permit: &Permit,
    client_upgrade: Option<OnUpgrade>,
    head: &mut http::response::Parts,
    matcher: Option<Arc<SecretMatcher>>,
) -> Result<BoxFuture<'static, ()>, Refusal> {
    let upgrades = client_upgrade.zip(head.extensions.remove::<OnUpgrade>());
    let Some((client, upstream)) = upgrades.filter(|_| hop_by_hop::is_websocket(&head.headers))
    else {
        let cause = "it switched to a protocol that wasn't asked for";
        return Err(upstream::create_connection_refusal(
            &operation.origin,
            &cause,
        ));
    };
    let placeholders = snapshot.authorizer.placeholders().patterns();
    let placeholders = permit.scans_body.then(|| placeholders.clone());
    let operation = operation.clone();
    Ok(Box::pin(async move {
        let (Ok(client), Ok(upstream)) = (client.await, upstream.await) else {
            return;
        };
        let byte_counts = ByteCounts {
            sent: &operation.request_bytes,
            received: &operation.response_bytes,
        };
        let (client, upstream) = (TokioIo::new(client), TokioIo::new(upstream));
        let relay = websocket::relay_frames(client, upstream, placeholders, matcher, byte_counts);
        if let Some(refusal) = relay.await {
            operation.set_refusal(refusal);
        }
    }))
}
