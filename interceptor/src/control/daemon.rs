//! Runs the engine as a service: startup, signals, replacement and shutdown.

use std::net::SocketAddr;
use std::path::{PathBuf, absolute};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use interceptor_proxy::dial::HttpProxy;
use sd_notify::NotifyState;
use tokio::net::{TcpListener, UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};

use super::listeners::{ControlServer, bind};
use super::replacement::{Inheritance, OldEngine, Outcome, REPLACEMENT_SOCKET, RunningEngine};
use crate::capture::CaptureBackend;
use crate::credential::CredentialManager;
use crate::process::ProxyLauncher;
use crate::registry::Registry;
use crate::registry::handover::InheritedSandboxes;
use crate::registry::state_directory::{SOCKET, StateDirectory, remove_if_present};
use crate::supervisor::{
    AuditFiles, JournalSet, ReplacedSupervisor, Supervisor, SupervisorSettings,
};

const DEFAULT_STOP_TIMEOUT: Duration = Duration::from_secs(10);
/// A model's reply can stream for more than ten minutes.
const DEFAULT_REPLACEMENT_TIMEOUT: Duration = Duration::from_mins(30);
/// The time that operations which began after `SIGTERM` get, while no connection is accepted.
const STOP_GRACE_PERIOD: Duration = Duration::from_millis(300);
/// With the second that a proxy takes to report activity, bounds the counts that are lost with it.
const COUNTER_SAVE_DELAY: Duration = Duration::from_secs(4);
const DEFAULT_AUDIT_LOG: &str = "audit.jsonl";

pub struct Options {
    pub state_dir: PathBuf,
    pub pin_dir: PathBuf,
    pub cdi_dir: PathBuf,
    pub audit_log: Option<PathBuf>,
    pub metrics_listen: Option<SocketAddr>,
    pub drain_timeout: Option<Duration>,
    /// Whether to take over from a running engine.
    pub replace: bool,
    pub workers: Option<usize>,
    pub max_buffered_bytes: Option<usize>,
    pub http_proxy: Option<HttpProxy>,
}

/// An engine that is ready to serve.
struct Engine {
    registry: Arc<Registry>,
    server: ControlServer,
    replacement_listener: UnixListener,
}

/// Calls `on_ready`, and runs until SIGTERM, SIGINT or a replacement. After a signal, the sandboxes
/// stay blocked until the next engine starts. After a replacement, the caller must shut this runtime
/// down, and then finish the returned supervisor.
pub async fn serve(
    options: Options,
    on_ready: impl FnOnce(),
) -> Result<Option<ReplacedSupervisor>> {
    // Installed first, so that a signal during a slow start is queued and doesn't kill the process.
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hangup = signal(SignalKind::hangup())?;

    let launcher = ProxyLauncher::new()?;
    let before_stop = || {
        // The old engine can't be resumed, so an unusable log must fail first.
        if let Some(path) = &options.audit_log {
            AuditFiles::new(path, JournalSet::for_engine(&options.state_dir))?.open_log()?;
        }
        notify_main_pid();
        Ok(())
    };
    let (state_directory, old_engine) = match options.replace {
        true => OldEngine::find(&options.state_dir, before_stop).await?,
        false => (StateDirectory::lock(&options.state_dir)?, None),
    };
    let root = state_directory.root().to_owned();
    let audit_log = match &options.audit_log {
        Some(path) => absolute(path)?,
        None => root.join(DEFAULT_AUDIT_LOG),
    };
    state_directory.check_audit_log(&audit_log)?;
    let (supervisor, proxy_ready) = Supervisor::start(SupervisorSettings {
        launcher,
        credentials: CredentialManager::default().with_snapshot_key(&root),
        audit_files: Some(AuditFiles::new(&audit_log, JournalSet::for_engine(&root))?),
        http_proxy: options.http_proxy.clone(),
        worker_count: options.workers,
        max_buffered_bytes: options.max_buffered_bytes,
        on_refusal: None,
    })?;
    let engine = match old_engine {
        None => {
            state_directory.link_audit_log(&audit_log)?;
            start_engine(&options, &supervisor, proxy_ready, state_directory).await?
        }
        Some(old_engine) => {
            let replacing = async {
                proxy_ready.await?;
                replace_engine(&options, &supervisor, state_directory, old_engine).await
            };
            match replacing.await {
                Ok(engine) => engine,
                Err(error) => {
                    supervisor.stop(Duration::ZERO).await;
                    return Err(error.context("the running engine was not replaced"));
                }
            }
        }
    };
    let registry = &engine.registry;
    if options.replace {
        if let Err(error) = registry.state_directory().link_audit_log(&audit_log) {
            tracing::warn!("`interceptor logs` may not find the audit log: {error:#}");
        }
        notify_main_pid();
    }
    tracing::info!("ready on {}", root.join(SOCKET).display());
    notify_systemd(NotifyState::Ready);
    on_ready();

    let rotations = async {
        while hangup.recv().await.is_some() {
            supervisor.reopen_audit_log();
        }
    };
    let save_counters = async {
        loop {
            supervisor.wait_for_activity().await;
            sleep(COUNTER_SAVE_DELAY).await;
            supervisor.save_counters().await;
        }
    };
    let running_engine = RunningEngine {
        supervisor: &supervisor,
        registry,
        server: &engine.server,
        replacement_listener: &engine.replacement_listener,
    };
    let result = tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        () = rotations => Ok(()),
        () = save_counters => Ok(()),
        () = engine.server.accept_connections() => Ok(()),
        result = registry.process_kernel_events() => result.context("cannot read the kernel's reports"),
        outcome = running_engine.wait_for_replacement() => match outcome {
            Outcome::Stop => Ok(()),
            Outcome::Replaced(replaced) => {
                tracing::info!("replaced by a new engine");
                return Ok(Some(replaced));
            }
        },
    };

    tracing::info!("stopping; sandboxes stay blocked until the next start");
    notify_systemd(NotifyState::Stopping);
    let removed = [SOCKET, REPLACEMENT_SOCKET].map(|name| remove_if_present(&root.join(name)));
    drop((engine.server, engine.replacement_listener));
    let stop_timeout = options.drain_timeout.unwrap_or(DEFAULT_STOP_TIMEOUT);
    let cleanup = timeout(stop_timeout, registry.wait_for_cleanup());
    _ = tokio::join!(supervisor.close_connections(stop_timeout), cleanup);
    supervisor.stop(stop_timeout.min(STOP_GRACE_PERIOD)).await;
    result?;
    removed.into_iter().collect::<Result<(), _>>()?;
    Ok(None)
}

async fn start_engine(
    options: &Options,
    supervisor: &Arc<Supervisor>,
    proxy_ready: impl Future<Output = Result<()>>,
    state_directory: StateDirectory,
) -> Result<Engine> {
    let root = state_directory.root().to_owned();
    let metrics_listener = open_metrics_listener(options, None).await?;
    let kernel = CaptureBackend::load(&options.pin_dir, None)?;
    proxy_ready.await?;
    let sandboxes = InheritedSandboxes::new();
    let registry = open_registry(options, supervisor, kernel, state_directory, sandboxes)?;
    supervisor.synchronize().await;
    let replacement_listener = bind(&root.join(REPLACEMENT_SOCKET))?;
    let control_listener = bind(&root.join(SOCKET))?;
    Ok(Engine {
        server: ControlServer::new(registry.clone(), control_listener, metrics_listener),
        registry,
        replacement_listener,
    })
}

/// On an error, `old_engine` resumes.
async fn replace_engine(
    options: &Options,
    supervisor: &Arc<Supervisor>,
    state_directory: StateDirectory,
    mut old_engine: OldEngine,
) -> Result<Engine> {
    let Inheritance {
        pin_lock,
        control_listener,
        replacement_listener,
        metrics_listener,
        control_connections,
        sandboxes,
        proxies,
        totals,
    } = old_engine.suspend().await?;
    let takeover = supervisor.prepare_takeover(totals).await;
    let metrics_listener = open_metrics_listener(options, metrics_listener).await?;
    let control_listener = UnixListener::from_std(control_listener)?;
    let replacement_listener = UnixListener::from_std(replacement_listener)?;
    let control_connections = control_connections.into_iter().map(UnixStream::from_std);
    let control_connections = control_connections.collect::<Result<Vec<_>, _>>()?;
    let kernel = CaptureBackend::load(&options.pin_dir, Some(pin_lock))?;
    let registry = open_registry(options, supervisor, kernel, state_directory, sandboxes)?;
    supervisor.check_proxy().await?;

    old_engine.commit().await?;
    notify_main_pid();
    drop(old_engine);
    // `SO_PEERCRED` reports the last caller of `listen`, and a later engine may signal that PID.
    if let Err(error) = rustix::net::listen(&control_listener, libc::SOMAXCONN) {
        tracing::warn!("the control socket still reports the old engine's PID: {error}");
    }
    let drain_timeout = options.drain_timeout.unwrap_or(DEFAULT_REPLACEMENT_TIMEOUT);
    supervisor.take_over(takeover, proxies, drain_timeout).await;
    tracing::info!("took over from the running engine");
    let server = ControlServer::new(registry.clone(), control_listener, metrics_listener);
    for connection in control_connections {
        server.spawn_connection(connection);
    }
    Ok(Engine {
        registry,
        server,
        replacement_listener,
    })
}

fn open_registry(
    options: &Options,
    supervisor: &Arc<Supervisor>,
    kernel: Arc<CaptureBackend>,
    state_directory: StateDirectory,
    inherited: InheritedSandboxes,
) -> Result<Arc<Registry>> {
    supervisor.set_handshake_map(kernel.cgroups.open_handshake_map()?)?;
    let cdi_dir = absolute(&options.cdi_dir)?;
    Registry::open(
        supervisor.clone(),
        kernel,
        state_directory,
        cdi_dir,
        inherited,
    )
}

/// Returns the listener for `--metrics-listen`, which is `inherited` if that has the same address.
async fn open_metrics_listener(
    options: &Options,
    inherited: Option<std::net::TcpListener>,
) -> Result<Option<TcpListener>> {
    let Some(address) = options.metrics_listen else {
        return Ok(None);
    };
    let listener = match inherited.filter(|it| it.local_addr().ok() == Some(address)) {
        Some(listener) => TcpListener::from_std(listener),
        None => TcpListener::bind(address).await,
    };
    let context = || format!("cannot listen on {address}; give --metrics-listen a free address");
    listener.map(Some).with_context(context)
}

/// Call it before the old engine exits, or systemd stops the whole service.
fn notify_main_pid() {
    notify_systemd(NotifyState::MainPid(std::process::id()));
}

fn notify_systemd(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify the service manager: {error}");
    }
}
