//! The path of one session. [`run_session`] lists its phases.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::cancel::{forward_cancel, spawn_cancel};
use super::client::Client;
use super::error::LoginError;
use super::relay::relay_messages;
use super::upstream::{Upstream, refuse_server};
use super::wire::{self, Stream};
use crate::authz::PostgresLogin;
use crate::base::refusal::{Reason, Refusal};
use crate::sandbox::{CancelTarget, Connection, Operation, PolicySnapshot};
use crate::service::postgres::{Startup, StartupPacket};

const AUDIT_METHOD: &str = "SESSION";
/// For a client to take the last bytes of its connection.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// Serves `client`, whose first packet after the negotiation of encryption is `packet`.
pub(crate) async fn serve_client(
    connection: &Arc<Connection>,
    mut client: Client<impl Stream>,
    packet: Result<StartupPacket, LoginError>,
) {
    let mut operation = None;
    let result = match packet {
        Ok(StartupPacket::Session(startup)) => {
            run_session(connection, &mut client, &startup, &mut operation).await
        }
        Ok(StartupPacket::Cancel(key)) => {
            forward_cancel(connection, client.endpoint.clone(), key).await;
            Ok(())
        }
        Ok(StartupPacket::TlsRequest | StartupPacket::GssRequest) => Err(Reason::MalformedRequest
            .with_message("the client asked for encryption again")
            .into()),
        Err(error) => Err(error),
    };
    let mut last_message = Vec::new();
    if let Some((refusal, message)) = result.err().and_then(LoginError::into_report) {
        let begin = || Operation::begin_session(connection, client.endpoint, AUDIT_METHOD, "");
        operation.get_or_insert_with(begin).set_refusal(refusal);
        last_message = message;
    }
    drop(operation);
    let close = async {
        wire::send(&mut client.stream, &last_message).await?;
        client.stream.shutdown().await
    };
    timeout(CLOSE_TIMEOUT, close).await.ok();
}

/// Sets `operation` once the client has logged in.
async fn run_session(
    connection: &Arc<Connection>,
    client: &mut Client<impl Stream>,
    startup: &Startup,
    operation: &mut Option<Arc<Operation>>,
) -> Result<(), LoginError> {
    // 1. Authorize the start-up message, and check the client's password.
    let sandbox = &connection.sandbox;
    let mut snapshot = sandbox.load_snapshot();
    let (service, _) = (snapshot.authorizer).authorize_session(&client.endpoint, startup)?;
    let service_name = service.context.name.clone();
    let mut reply = client.authenticate(startup, service).await?;

    // 2. Get the secret, and journal the session.
    let database = String::from_utf8_lossy(startup.database());
    let endpoint = client.endpoint.clone();
    let session = Operation::begin_session(connection, endpoint, AUDIT_METHOD, &database);
    let operation = operation.insert(session);
    let login = admit_session(operation, &mut snapshot, startup, &service_name).await?;

    // 3. Log in to the server.
    let body_timeout = snapshot.limits().body_timeout;
    let logging_in = Upstream::log_in(sandbox, snapshot.pool.dialer(), &login, startup);
    let upstream = timeout(body_timeout, Box::pin(logging_in)).await;
    let cause = "didn't complete the login within body_timeout";
    let upstream = upstream.map_err(|_| refuse_server(login.endpoint(), cause))??;

    // 4. Complete the client's login, with a cancel key that works only here.
    let cancel_target = upstream.cancel_key.map(|server_key| CancelTarget {
        service_name,
        endpoint: login.endpoint().clone(),
        database: database.into_owned(),
        uses_direct_tls: login.connection().uses_direct_tls,
        server_key,
    });
    drop(login);
    let registration = (cancel_target.clone()).map(|target| sandbox.cancel_keys.register(target));
    if let Some(key) = registration.as_ref().map(|it| it.client_key) {
        let parts: [&[u8]; 2] = [&key.process_id.to_be_bytes(), &key.secret.to_be_bytes()];
        wire::append_message(&mut reply, wire::BACKEND_KEY_DATA, &parts);
    }
    reply.extend(upstream.greeting);
    let sent = wire::send(&mut client.stream, &reply).await;
    sent.map_err(|_| LoginError::Disconnected)?;
    drop(reply);

    // 5. Relay messages, and scan the client's.
    let patterns = snapshot.authorizer.placeholders().patterns().clone();
    let streams = (&mut client.stream, upstream.stream);
    let on_abort = |server| {
        if let Some(target) = &cancel_target {
            spawn_cancel(sandbox, &snapshot, target, server);
        }
    };
    relay_messages(operation, streams, patterns, body_timeout, on_abort).await;
    Ok(())
}

/// Returns the login for the service `service_name`. The client controls how long its own login
/// takes, so this authorizes again, and replaces `snapshot` with the one that it used.
async fn admit_session(
    operation: &Operation,
    snapshot: &mut Arc<PolicySnapshot>,
    startup: &Startup,
    service_name: &str,
) -> Result<PostgresLogin, Refusal> {
    let (sandbox, endpoint) = (operation.sandbox(), &operation.origin.endpoint);
    loop {
        *snapshot = sandbox.load_snapshot();
        let (service, permit) = snapshot.authorizer.authorize_session(endpoint, startup)?;
        if *service.context.name != *service_name {
            let name = &service.context.name;
            return Err(Refusal::foreign_credential("the password", name));
        }
        let secrets = sandbox.get_secrets(snapshot, &permit).await;
        if sandbox.is_current(snapshot) {
            let database = String::from_utf8_lossy(startup.database());
            let login = PostgresLogin::open(&permit, &secrets?, &service.settings, &database)?;
            snapshot.check_request_rate(&permit)?;
            operation.set_database_user(login.user());
            operation.admit(snapshot, &permit)?;
            return Ok(login);
        }
    }
}
