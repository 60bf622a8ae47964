//! Cancels a session's statement, for its client or because the engine ends the session. A cancel
//! request has a connection of its own, and gets no reply.

use std::sync::Arc;

use bytes::BytesMut;
use postgres_protocol::message::frontend;
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use super::upstream::{Upstream, refuse_server};
use crate::base::host::Endpoint;
use crate::base::refusal::{Reason, Refusal};
use crate::sandbox::{CancelTarget, Connection, Operation, PolicySnapshot, Sandbox};
use crate::service::postgres::CancelKey;

const AUDIT_METHOD: &str = "CANCEL";

/// Cancels the statement of the sandbox's session that has `key`. The request was for `endpoint`.
pub(super) async fn forward_cancel(
    connection: &Arc<Connection>,
    endpoint: Endpoint,
    key: CancelKey,
) {
    let target = connection.sandbox.cancel_keys.find_target(key);
    let database = target.as_ref().map_or("", |target| &target.database);
    let operation = Operation::begin_session(connection, endpoint, AUDIT_METHOD, database);
    if let Err(refusal) = admit_and_cancel(&operation, target).await {
        operation.set_refusal(refusal);
    }
}

async fn admit_and_cancel(
    operation: &Operation,
    target: Option<CancelTarget>,
) -> Result<(), Refusal> {
    let refuse = || {
        Reason::ForeignCredential.with_message("no open session of this sandbox has the cancel key")
    };
    let target = target.ok_or_else(refuse)?;
    let snapshot = operation.sandbox().load_snapshot();
    let permit = (snapshot.authorizer).authorize_cancel(&target.service_name, &target.endpoint);
    operation.admit(&snapshot, &permit.ok_or_else(refuse)?)?;
    cancel_statement(&snapshot, &target).await
}

/// Cancels the statement of an aborted session in a new task, and then closes `server`, which is the
/// session's connection: a pooler forgets the key of a closed one.
pub(super) fn spawn_cancel(
    sandbox: &Arc<Sandbox>,
    snapshot: &PolicySnapshot,
    target: &CancelTarget,
    server: impl Send + 'static,
) {
    // A stopping process waits until it is released.
    let slot = sandbox.resources.connections.try_reserve(1, usize::MAX);
    let (owner, cancelling) = (sandbox.clone(), cancel_statement(snapshot, target));
    sandbox.spawn(async move {
        if let Err(refusal) = cancelling.await {
            let (id, cause) = (&owner.id, &refusal.message);
            tracing::warn!("a statement of the sandbox {id} may still be running: {cause}");
        }
        drop((server, slot));
    });
}

/// Sends the cancel request for `target`. The future holds no credential of `snapshot`.
fn cancel_statement(
    snapshot: &PolicySnapshot,
    target: &CancelTarget,
) -> impl Future<Output = Result<(), Refusal>> + use<> {
    let (pool, body_timeout) = (snapshot.pool.clone(), snapshot.limits().body_timeout);
    let (endpoint, uses_direct_tls) = (target.endpoint.clone(), target.uses_direct_tls);
    let (key, mut request) = (target.server_key, BytesMut::new());
    frontend::cancel_request(key.process_id, key.secret, &mut request);
    async move {
        let exchange = async {
            let mut upstream = Upstream::connect(pool.dialer(), &endpoint, uses_direct_tls).await?;
            upstream.send(&request).await?;
            // The server closes once the request can't affect a later statement.
            upstream.stream.read_u8().await.ok();
            Ok(())
        };
        let cause = "didn't process the cancel request within body_timeout";
        (timeout(body_timeout, exchange).await)
            .unwrap_or_else(|_| Err(refuse_server(&endpoint, cause)))
    }
}
