//! Serves a connection to a PostgreSQL service's server, with TLS if the client asks for it.

use std::sync::Arc;

use rustls::server::NoServerSessionStorage;
use tokio::net::TcpStream;
use tokio_util::either::Either;

use super::tls;
use crate::base::host::Endpoint;
use crate::dial::POSTGRES_ALPN;
use crate::protocol::postgres::{self, Client, Negotiation};
use crate::sandbox::Connection;

/// Serves `socket`, which the sandbox opened to `endpoint`.
pub(super) async fn serve_connection(
    connection: &Arc<Connection>,
    mut socket: TcpStream,
    endpoint: Endpoint,
) {
    // A session may pause indefinitely, and the relay's buffers don't grow.
    rustix::net::sockopt::set_tcp_user_timeout(&socket, 0).ok();
    let mut certificate_hash = None;
    let (stream, endpoint, packet) = match postgres::negotiate_encryption(&mut socket).await {
        Negotiation::Plain(packet) => (Either::Right(socket), endpoint, packet),
        Negotiation::Tls => {
            let accepting =
                tls::accept_tls_with(&connection.sandbox, socket, endpoint, |config, leaf| {
                    config.alpn_protocols = vec![POSTGRES_ALPN.into()];
                    // A resumed session could bind its channel to an earlier leaf.
                    config.session_storage = Arc::new(NoServerSessionStorage {});
                    config.send_tls13_tickets = 0;
                    certificate_hash = postgres::hash_certificate(leaf);
                });
            let Some((mut stream, endpoint)) = accepting.await else {
                return;
            };
            let packet = postgres::read_startup_packet(&mut stream).await;
            (Either::Left(stream), endpoint, packet)
        }
    };
    let client = Client {
        stream,
        endpoint,
        certificate_hash,
    };
    postgres::serve_client(connection, client, packet).await;
}
