//! The steps by which a proxy process ends its traffic, for a stop or for a replacement.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::base::host::Host;
use crate::ipc::SandboxKey;
use crate::sandbox::{Resources, Sandbox};

const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// How long aborted connections get to write their audit events.
const ABORT_TIMEOUT: Duration = Duration::from_secs(1);
/// Keeps the names of all sandboxes within one frame.
const MAX_EXPORTED_NAMES: usize = 100_000;

/// The names that each sandbox has resolved.
pub(super) type ResolvedNames = Vec<(SandboxKey, Vec<String>)>;

/// Runs [`Command::CloseConnections`](crate::ipc::Command::CloseConnections).
pub(super) async fn close_connections(resources: &Resources, close_timeout: Duration) {
    resources.closing.cancel();
    let connections = &resources.closing_connections;
    connections.close();
    timeout(close_timeout, connections.wait()).await.ok();
}

/// Runs [`Command::StopAccepting`](crate::ipc::Command::StopAccepting).
pub(super) async fn stop_accepting(
    resources: &Resources,
    sandboxes: Vec<(SandboxKey, Arc<Sandbox>)>,
) -> ResolvedNames {
    resources.draining.cancel();
    // A worker may be answering a query.
    wait_for_workers(resources).await;
    let max_count = MAX_EXPORTED_NAMES / sandboxes.len().max(1);
    let list_names = |(key, sandbox): (SandboxKey, Arc<Sandbox>)| {
        let hosts = sandbox.addresses.list_hosts(max_count);
        (key, hosts.iter().map(|host| host.as_str().into()).collect())
    };
    sandboxes.into_iter().map(list_names).collect()
}

/// Gives each of `names` its synthetic address in `sandbox`. The policy still decides on access.
pub(super) fn import_names(sandbox: &Sandbox, names: &[String]) {
    for host in names.iter().rev().flat_map(|name| name.parse::<Host>()) {
        sandbox.addresses.get_or_assign(&host);
    }
}

/// Runs [`Command::Drain`](crate::ipc::Command::Drain).
pub(super) async fn drain(resources: &Resources, drain_timeout: Duration) -> Result<()> {
    let wait_until_idle = async || {
        while resources.connections.used() > 0 {
            sleep(POLL_INTERVAL).await;
        }
    };
    resources.draining.cancel();
    // A worker may be accepting a connection.
    wait_for_workers(resources).await;
    if timeout(drain_timeout, wait_until_idle()).await.is_err() {
        let connection_count = resources.connections.used();
        tracing::warn!("{connection_count} connections were still busy at the deadline");
        // Aborting them here, rather than by exiting, gives each operation its final audit event.
        resources.aborting.cancel();
        timeout(ABORT_TIMEOUT, wait_until_idle()).await.ok();
    }
    let audit = resources.audit.clone();
    let close_log = move || {
        audit.close();
        audit.flush();
    };
    Ok(spawn_blocking(close_log).await?)
}

/// Returns when each worker has finished the poll that it was in.
async fn wait_for_workers(resources: &Resources) {
    for worker in &resources.workers {
        worker.spawn(async {}).await.ok();
    }
}
