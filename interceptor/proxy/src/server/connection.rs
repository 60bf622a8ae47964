//! Selects the protocol of an accepted connection, and serves it.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::TcpStream;
use tokio_util::either::Either;

use super::{postgres, refused_address, tls};
use crate::base::host::{Endpoint, Host};
use crate::base::origin::Origin;
use crate::base::quota::Reservation;
use crate::base::stream::ReadinessGate;
use crate::protocol::tcp::Ingress;
use crate::protocol::{dns, http, tcp};
use crate::sandbox::{Connection, REFUSED_ADDRESS};

const DNS_PORT: u16 = 53;
/// The first byte of a TLS handshake record.
const TLS_HANDSHAKE: u8 = 0x16;
/// The first bytes of HTTP/2 with prior knowledge. The method `PRI` is reserved for it.
const HTTP2_PREFACE_START: [u8; 4] = *b"PRI ";
/// How long operations get to end by themselves after their connection has.
const OPERATION_GRACE_PERIOD: Duration = Duration::from_millis(250);

/// Serves `socket`, which the sandbox opened to `original_dst`. `slot` is its share of the global
/// connection quota.
pub(super) async fn serve_connection(
    connection: Arc<Connection>,
    socket: std::net::TcpStream,
    original_dst: SocketAddr,
    ingress: Ingress,
    slot: Reservation,
) {
    let _guard = ConnectionGuard {
        connection: &connection,
        slot: Some(slot),
    };
    let Ok(socket) = TcpStream::from_std(socket) else {
        return;
    };
    let sandbox = &connection.sandbox;
    let host = match original_dst.ip() {
        _ if ingress == Ingress::HostPort => find_localhost_entry(&connection, original_dst),
        IpAddr::V4(address) => sandbox.addresses.lookup_host(address),
        IpAddr::V6(_) => None,
    };
    let mut endpoint = Endpoint {
        host: host.unwrap_or_else(|| Host::from(original_dst.ip())),
        port: original_dst.port(),
    };
    if endpoint.port == DNS_PORT {
        return Box::pin(dns::serve_tcp(socket, sandbox)).await;
    }
    sandbox.handshake_limiter.acquire().await;
    let mut is_http_client = false;
    if original_dst.ip() == REFUSED_ADDRESS {
        let identify = refused_address::identify_destination(sandbox, &socket, endpoint.port);
        let Some(destination) = Box::pin(identify).await else {
            return;
        };
        (endpoint.host, is_http_client) = (destination.host, destination.is_http);
    }
    if sandbox.load_snapshot().authorizer.has_database(&endpoint) {
        return Box::pin(postgres::serve_connection(&connection, socket, endpoint)).await;
    }
    let is_http = ingress == Ingress::Captured && {
        let authorizer = &sandbox.load_snapshot().authorizer;
        !authorizer.has_tunnel(&endpoint)
            && (is_http_client || authorizer.is_http_port(endpoint.port))
    };
    // In some protocols the server speaks first, so a refusal must not wait for a request.
    if !is_http {
        return Box::pin(tcp::serve_tunnel(&connection, socket, endpoint, ingress)).await;
    }
    let mut first_bytes = [0; HTTP2_PREFACE_START.len()];
    if !matches!(socket.peek(&mut first_bytes).await, Ok(1..)) {
        return;
    }
    let is_tls = first_bytes[0] == TLS_HANDSHAKE;
    let (stream, endpoint, is_http2) = if is_tls {
        let Some((stream, endpoint)) = Box::pin(tls::accept_tls(sandbox, socket, endpoint)).await
        else {
            return;
        };
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        (Either::Left(ReadinessGate::new(stream)), endpoint, is_http2)
    } else {
        (
            Either::Right(socket),
            endpoint,
            first_bytes == HTTP2_PREFACE_START,
        )
    };
    http::serve_connection(&connection, stream, Origin { endpoint, is_tls }, is_http2).await;
}

/// Returns `localhost` if that names `address`, and the policy lists it with that port.
fn find_localhost_entry(connection: &Connection, address: SocketAddr) -> Option<Host> {
    let (host, port) = ("localhost".parse().ok()?, address.port());
    let endpoint = Endpoint { host, port };
    let snapshot = connection.sandbox.load_snapshot();
    let is_listed = snapshot.authorizer.has_tunnel(&endpoint)
        && (endpoint.host.list_loopback_addresses()).contains(&address.ip());
    is_listed.then_some(endpoint.host)
}

/// Makes sure that every operation of a connection is logged, however its task ends.
struct ConnectionGuard<'c> {
    connection: &'c Arc<Connection>,
    /// A draining process waits until it is released.
    slot: Option<Reservation>,
}

impl Drop for ConnectionGuard<'_> {
    fn drop(&mut self) {
        // An upstream that has stopped reading keeps an upload, and therefore its operation, alive.
        if !self.connection.activity.is_idle()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let (connection, slot) = (self.connection.clone(), self.slot.take());
            runtime.spawn(async move {
                tokio::time::sleep(OPERATION_GRACE_PERIOD).await;
                for operation in connection.activity.list_operations() {
                    operation.record_event(Instant::now());
                }
                drop(slot);
            });
        }
    }
}
