//! A sandbox's listener. It accepts connections, and aborts those that time out or lose access.

use std::collections::HashMap;
use std::io;
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::select_all;
use rustix::net::{SocketFlags, accept_with, sockopt};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::{self, AbortHandle, JoinSet};
use tokio_util::task::AbortOnDropHandle;

use super::connection::serve_connection;
use super::original_dst::ConnectionVerifier;
use crate::audit::EventKind;
use crate::base::async_fd::register_readable;
use crate::base::refusal::Reason;
use crate::base::scheduler;
use crate::base::stream::reset_on_close;
use crate::policy::Limits;
use crate::protocol::dns;
use crate::protocol::tcp::Ingress;
use crate::sandbox::{Connection, Sandbox};

/// A sandbox gets this many connections even when others have used up the global quota.
const GUARANTEED_CONNECTIONS: usize = 8;
/// The pause after `accept` fails for lack of descriptors or memory.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);
const MIN_TIMEOUT_CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// Dropping it closes the sandbox's sockets and all of its connections.
pub(super) struct Listening {
    _tasks: [AbortOnDropHandle<()>; 2],
}

/// Starts serving `sandbox` on its non-blocking `tcp` and `dns` sockets, and on the `host_ports`
/// listeners, each of which has the address that it stands for.
pub(super) fn listen(
    sandbox: &Arc<Sandbox>,
    tcp: TcpListener,
    dns: UdpSocket,
    host_ports: Vec<TcpListener>,
    verifier: ConnectionVerifier,
) -> io::Result<Listening> {
    let worker = &sandbox.resources.workers[sandbox.worker_index];
    let _runtime_guard = worker.enter();
    let snapshot = sandbox.load_snapshot();
    set_socket_options(&tcp, snapshot.limits())?;
    let (tcp, dns) = (
        register_readable(tcp)?,
        tokio::net::UdpSocket::from_std(dns)?,
    );
    let host_ports = host_ports.into_iter().map(register_readable);
    let host_ports = host_ports.collect::<io::Result<_>>()?;
    let listener = Listener {
        sandbox: sandbox.clone(),
        verifier,
        tasks: JoinSet::new(),
        connections: HashMap::new(),
    };
    for service_index in 0..snapshot.credentials.len() {
        sandbox.preconnect(&snapshot, service_index);
    }
    let (draining, lookups) = (
        sandbox.resources.draining.clone(),
        // Boxed, because each future that wraps it would have room for its buffer again.
        Box::pin(dns::serve_udp(dns, sandbox.clone())),
    );
    let tasks = [
        sandbox.spawn(async move { _ = draining.run_until_cancelled(lookups).await }),
        sandbox.spawn(listener.run(tcp, host_ports)),
    ];
    Ok(Listening {
        _tasks: tasks.map(AbortOnDropHandle::new),
    })
}

/// Accepted sockets inherit these options, which saves system calls for each.
fn set_socket_options(listener: &TcpListener, limits: &Limits) -> io::Result<()> {
    sockopt::set_tcp_nodelay(listener, true)?;
    // Loopback has no congestion, and BBR's model and pacing cost CPU for every packet. Reno is
    // always built in.
    sockopt::set_tcp_congestion(listener, "reno")?;
    // The kernel then closes a connection whose peer reads nothing for this long.
    let timeout_ms = i32::try_from(limits.idle_timeout.as_millis()).unwrap_or(i32::MAX);
    Ok(sockopt::set_tcp_user_timeout(
        listener,
        timeout_ms.unsigned_abs(),
    )?)
}

struct Listener {
    sandbox: Arc<Sandbox>,
    verifier: ConnectionVerifier,
    tasks: JoinSet<()>,
    connections: HashMap<task::Id, (Arc<Connection>, AbortHandle)>,
}

impl Listener {
    async fn run(
        mut self,
        socket: AsyncFd<TcpListener>,
        mut host_ports: Vec<AsyncFd<TcpListener>>,
    ) {
        let resources = self.sandbox.resources.clone();
        let (draining, aborting) = (
            resources.draining.child_token(),
            resources.aborting.child_token(),
        );
        let closing = resources.closing.child_token();
        let mut closing_token = Some(resources.closing_connections.token());
        let mut changes = self.sandbox.subscribe();
        let mut next_check = tokio::time::Instant::now();
        // `None` while draining. Updates and timeouts still apply then.
        let mut socket = Some(socket);
        while socket.is_some() || !self.connections.is_empty() {
            tokio::select! {
                biased;
                () = draining.cancelled(), if socket.is_some() => {
                    socket = None;
                    host_ports.clear();
                    self.connections.values().for_each(|(connection, _)| connection.start_draining());
                }
                () = closing.cancelled(), if closing_token.is_some() => {
                    self.connections.values().for_each(|(connection, _)| connection.start_closing());
                    closing_token = None;
                }
                () = aborting.cancelled(), if socket.is_none() => break,
                Ok(()) = changes.changed() => self.apply_new_snapshot(socket.as_ref().map(AsyncFd::get_ref)),
                () = self.sandbox.heap.wait_for_eviction() => self.evict_connections(),
                Some(result) = self.tasks.join_next_with_id() => self.remove_connection(result),
                () = tokio::time::sleep_until(next_check), if !self.connections.is_empty() => {
                    next_check = self.abort_timed_out_connections().into();
                }
                Some((stream, ingress)) = accept_any(socket.as_ref(), &host_ports) => {
                    self.spawn_connection(stream, ingress);
                }
            }
        }
    }

    fn spawn_connection(&mut self, stream: TcpStream, ingress: Ingress) {
        let (sandbox, resources) = (&self.sandbox, &self.sandbox.resources);
        let original_dst = match ingress {
            Ingress::Captured => self.verifier.take_original_dst(&stream),
            // Only the sandbox is in the network namespace that `run` creates.
            Ingress::HostPort => stream.local_addr().ok(),
        };
        // It isn't this sandbox's connection, so it gets no audit event.
        let Some(original_dst) = original_dst else {
            tracing::debug!(
                "refused a connection that the sandbox {} didn't make",
                sandbox.id
            );
            return reset_on_close(&stream);
        };
        let open_count = self.connections.len();
        let global_limit = match open_count < GUARANTEED_CONNECTIONS {
            true => usize::MAX,
            false => resources.max_connections,
        };
        let is_within_limit = open_count < sandbox.load_snapshot().limits().connections;
        let slot = resources.connections.try_reserve(1, global_limit);
        let Some(slot) = slot.filter(|_| is_within_limit) else {
            let refusal = Reason::LimitExceeded.with_message("too many connections are open");
            sandbox.record_refusal(EventKind::Connection, &original_dst.to_string(), &refusal);
            return reset_on_close(&stream);
        };
        // A sandbox's only connection stays on this thread, which has its idle upstream connections.
        let worker_index = (sandbox.worker_index + open_count) % resources.workers.len();
        let connection = Connection::new(sandbox.clone(), worker_index);
        let serving = serve_connection(connection.clone(), stream, original_dst, ingress, slot);
        let serving = sandbox.cpu.schedule(worker_index, serving);
        let task = self
            .tasks
            .spawn_on(serving, &resources.workers[worker_index]);
        self.connections.insert(task.id(), (connection, task));
    }

    fn remove_connection(&mut self, result: Result<(task::Id, ()), task::JoinError>) {
        (self.connections).remove(&result.map_or_else(|error| error.id(), |(id, ())| id));
        if self.connections.is_empty() && self.connections.capacity() > GUARANTEED_CONNECTIONS {
            self.connections.shrink_to_fit();
        }
    }

    /// Aborts each connection with an operation that an update or a revocation has forbidden.
    /// This is what ends a revoked stream.
    fn apply_new_snapshot(&self, socket: Option<&TcpListener>) {
        let snapshot = self.sandbox.load_snapshot();
        if let Some(Err(error)) = socket.map(|it| set_socket_options(it, snapshot.limits())) {
            tracing::warn!(
                "the sandbox {} keeps its old idle_timeout: {error}",
                self.sandbox.id
            );
        }
        self.abort_connections(|connection| {
            // Every operation is checked, so that each gets its refusal in the audit log.
            let operations = connection.activity.list_operations();
            (operations
                .iter()
                .filter(|it| it.reauthorize(&snapshot).is_err()))
            .count()
                > 0
        });
    }

    /// Returns when to call it again. One timer for all connections is cheaper than one for each
    /// request.
    fn abort_timed_out_connections(&self) -> Instant {
        let (limits, now) = (*self.sandbox.load_snapshot().limits(), Instant::now());
        self.abort_connections(|connection| {
            let operations = connection.activity.list_operations();
            (operations.iter()).any(|it| it.check_reader(limits.idle_timeout, now).is_err())
                || connection.activity.has_timed_out(&limits, now)
        });
        now + MIN_TIMEOUT_CHECK_INTERVAL.max(limits.header_timeout.min(limits.idle_timeout) / 4)
    }

    /// Frees the sandbox's memory, because it has the most and the process is over its limit.
    fn evict_connections(&self) {
        if self.connections.is_empty() {
            return;
        }
        let refusal = Reason::LimitExceeded.with_message(
            "the sandbox's connections were closed, because the engine exceeded the memory limit \
             that --max-buffered-bytes sets, and this sandbox was among its largest users",
        );
        (self.sandbox).record_refusal(EventKind::Connection, "*", &refusal);
        self.abort_connections(|connection| {
            for operation in connection.activity.list_operations() {
                operation.set_refusal(refusal.clone());
            }
            true
        });
        self.sandbox.load_snapshot().pool.close_all();
    }

    fn abort_connections(&self, must_abort: impl Fn(&Connection) -> bool) {
        for (connection, task) in self.connections.values() {
            if must_abort(connection) {
                task.abort();
            }
        }
    }
}

/// Accepts a connection on `captured` or on one of `host_ports`. Returns `None` if there is no
/// `captured` listener.
async fn accept_any(
    captured: Option<&AsyncFd<TcpListener>>,
    host_ports: &[AsyncFd<TcpListener>],
) -> Option<(TcpStream, Ingress)> {
    let captured = captured?;
    if host_ports.is_empty() {
        return Some((accept_connection(captured).await, Ingress::Captured));
    }
    let listeners = std::iter::once(captured).chain(host_ports);
    let (accepted, index, _) =
        select_all(listeners.map(|it| Box::pin(accept_connection(it)))).await;
    Some(match index {
        0 => (accepted, Ingress::Captured),
        _ => (accepted, Ingress::HostPort),
    })
}

/// The stream is left unregistered, for its worker.
async fn accept_connection(listener: &AsyncFd<TcpListener>) -> TcpStream {
    // A flood of connections must not starve the worker's other tasks.
    scheduler::yield_after_slice().await;
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let accept = |listener: &TcpListener| Ok(accept_with(listener, flags)?.into());
    loop {
        match listener.async_io(Interest::READABLE, accept).await {
            Ok(stream) => return stream,
            Err(error) => tracing::debug!("can't accept a connection: {error}"),
        }
        tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
    }
}
