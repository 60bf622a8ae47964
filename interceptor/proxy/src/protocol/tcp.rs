//! `[allow] tcp`: a tunnel whose bytes are relayed without inspection.

use std::sync::Arc;
use std::time::Instant;

use tokio::io::copy_bidirectional_with_sizes;
use tokio::net::TcpStream;

use crate::base::host::Endpoint;
use crate::base::origin::Origin;
use crate::base::refusal::Refusal;
use crate::base::stream::{ReadinessGate, reset_on_close};
use crate::sandbox::{Connection, Operation, Target};

const BUFFER_BYTES: usize = 64 * 1024;

/// How a connection has reached the proxy.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ingress {
    /// The kernel redirected it.
    Captured,
    /// Through a listener that `run` binds in the sandbox for a loopback port of the host.
    HostPort,
}

/// Relays `client` to `endpoint`, or resets it if the policy doesn't allow that.
pub(crate) async fn serve_tunnel(
    connection: &Arc<Connection>,
    client: TcpStream,
    endpoint: Endpoint,
    ingress: Ingress,
) {
    let origin = Origin {
        endpoint,
        is_tls: false,
    };
    let operation = Operation::begin(connection, origin, Target::Tunnel, 0);
    let mut upstream = match connect_upstream(&operation, ingress).await {
        Ok(upstream) => ReadinessGate::new(upstream),
        Err(refusal) => {
            operation.set_refusal(refusal);
            return reset_on_close(&client);
        }
    };
    // A database client may pause indefinitely, and a tunnel's buffers don't grow.
    rustix::net::sockopt::set_tcp_user_timeout(&client, 0).ok();
    // Logged when it opens, because a tunnel may last for days.
    operation.record_event(Instant::now());
    let mut client = ReadinessGate::new(client);
    let copy =
        copy_bidirectional_with_sizes(&mut client, &mut upstream, BUFFER_BYTES, BUFFER_BYTES);
    if copy.await.is_err() {
        reset_on_close(client.get_ref());
    }
}

async fn connect_upstream(operation: &Operation, ingress: Ingress) -> Result<TcpStream, Refusal> {
    let snapshot = operation.sandbox().load_snapshot();
    let permit = snapshot
        .authorizer
        .authorize_tunnel(&operation.origin.endpoint)?;
    operation.admit(&snapshot, &permit)?;
    let (dialer, endpoint) = (snapshot.pool.dialer(), permit.upstream());
    let stream = match ingress {
        Ingress::Captured => match dialer.connect_sibling(endpoint).await.transpose() {
            Some(result) => result,
            None => dialer.connect_tcp(endpoint).await,
        },
        Ingress::HostPort => dialer.connect_loopback(endpoint).await,
    };
    stream.map_err(|error| error.to_refusal())
}
