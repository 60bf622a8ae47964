//! Accepts control and metrics connections, and pauses them for a replacement.

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::net::{TcpListener, UnixListener, UnixStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;

use super::call_tracker::CallTracker;
use super::server::{Caller, READ_TIMEOUT, serve_connection};
use crate::registry::Registry;
use crate::registry::state_directory::remove_if_present;

/// Anyone may reach the metrics listener, and must not be able to use up the descriptors.
const MAX_METRICS_CONNECTIONS: usize = 32;
/// For the same reason, a pause waits only this long for the metrics connections.
const METRICS_PAUSE_TIMEOUT: Duration = Duration::from_secs(1);
const PAUSE_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// The listeners of the control API, and their connections.
pub struct ControlServer {
    registry: Arc<Registry>,
    control_listener: UnixListener,
    metrics_listener: Option<TcpListener>,
    calls: CallTracker,
    metrics_connections: TaskTracker,
    is_paused: watch::Sender<bool>,
}

/// Dropping it resumes the server.
pub struct Pause<'s>(&'s ControlServer);

/// Binds under another name first, so that the socket appears listening and with its final mode.
pub fn bind(socket: &Path) -> Result<UnixListener> {
    let temp_path = socket.with_extension("new");
    let publish = || {
        remove_if_present(&temp_path)?;
        // Clients need the final name to fit a socket address.
        std::os::unix::net::SocketAddr::from_pathname(socket)?;
        let listener = UnixListener::bind(&temp_path)?;
        fs::set_permissions(&temp_path, Permissions::from_mode(0o600))?;
        fs::rename(&temp_path, socket).map(|()| listener)
    };
    publish().with_context(|| format!("cannot listen on {}; check --state-dir", socket.display()))
}

impl ControlServer {
    /// Accepts nothing until [`Self::accept_connections`] is polled.
    pub fn new(
        registry: Arc<Registry>,
        control_listener: UnixListener,
        metrics_listener: Option<TcpListener>,
    ) -> Self {
        let metrics_connections = TaskTracker::new();
        metrics_connections.close();
        Self {
            registry,
            control_listener,
            metrics_listener,
            calls: CallTracker::default(),
            metrics_connections,
            is_paused: watch::Sender::new(false),
        }
    }

    /// Never returns. While the server is paused, connections wait in the kernel.
    pub async fn accept_connections(&self) {
        let mut is_paused = self.is_paused.subscribe();
        let permits = Arc::new(Semaphore::new(MAX_METRICS_CONNECTIONS));
        loop {
            _ = is_paused.wait_for(|is_paused| !is_paused).await;
            tokio::select! {
                biased;
                _ = is_paused.changed() => {}
                _ = async { tokio::join!(self.accept_control(), self.accept_metrics(&permits)) } => {}
            }
        }
    }

    /// Serves the control connection `stream` in a task of its own.
    pub fn spawn_connection(&self, stream: UnixStream) {
        let caller = match stream.peer_cred() {
            Ok(peer) if peer.uid() == 0 => Caller::Root,
            _ => Caller::OtherUser,
        };
        match self.calls.track(stream) {
            Ok(stream) => {
                let state = Some(stream.state.clone());
                tokio::spawn(serve_connection(
                    stream,
                    state,
                    caller,
                    self.registry.clone(),
                ));
            }
            Err(error) => tracing::warn!("cannot serve a control connection: {error}"),
        }
    }

    /// Begins no more calls, and waits for those in progress.
    pub async fn pause(&self) -> Pause<'_> {
        let pause = Pause(self);
        self.set_paused(true);
        _ = timeout(METRICS_PAUSE_TIMEOUT, self.metrics_connections.wait()).await;
        while self.calls.has_call_in_progress() {
            sleep(PAUSE_POLL_INTERVAL).await;
        }
        pause
    }

    /// Returns duplicates of the control listener and of the metrics listener.
    pub fn clone_listeners(&self) -> io::Result<(OwnedFd, Option<OwnedFd>)> {
        let metrics = self.metrics_listener.as_ref().map(AsFd::as_fd);
        Ok((
            self.control_listener.as_fd().try_clone_to_owned()?,
            metrics.map(|it| it.try_clone_to_owned()).transpose()?,
        ))
    }

    /// Returns duplicates of the control connections. While paused, each is between two calls.
    pub fn clone_connections(&self) -> io::Result<Vec<OwnedFd>> {
        self.calls.clone_sockets()
    }

    fn set_paused(&self, is_paused: bool) {
        self.is_paused.send_replace(is_paused);
        self.calls.set_paused(is_paused);
    }

    async fn accept_control(&self) {
        loop {
            if let Some((stream, _)) = backoff_on_error(self.control_listener.accept().await).await
            {
                self.spawn_connection(stream);
            }
        }
    }

    async fn accept_metrics(&self, permits: &Arc<Semaphore>) {
        while let Some(listener) = &self.metrics_listener
            && let Ok(permit) = permits.clone().acquire_owned().await
        {
            let Some((stream, _)) = backoff_on_error(listener.accept().await).await else {
                continue;
            };
            let registry = self.registry.clone();
            let connection = serve_connection(stream, None, Caller::MetricsClient, registry);
            self.metrics_connections.spawn(async move {
                _ = timeout(READ_TIMEOUT, connection).await;
                drop(permit);
            });
        }
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.0.set_paused(false);
    }
}

/// `accept` fails at once while no descriptor is free, so this pauses after an error.
pub(super) async fn backoff_on_error<T>(accepted: io::Result<T>) -> Option<T> {
    if let Err(error) = &accepted {
        tracing::debug!("cannot accept a control connection: {error}");
        sleep(Duration::from_millis(100)).await;
    }
    accepted.ok()
}
