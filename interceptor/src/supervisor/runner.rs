//! The supervisor's state, and its operations on sandboxes and on the whole engine.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZero;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use anyhow::{Context as _, Result};
use futures_util::future::join_all;
use interceptor_proxy::audit::{EngineCounters, LifecycleEvent, SandboxIdentity};
use interceptor_proxy::dial::{Egress, HttpProxy};
use interceptor_proxy::ipc::{
    Command, ProxySettings, ProxyStatus, RefusalReport, ResourceUsage, SandboxKey,
};
use interceptor_proxy::service::{LogoutQueue, PendingLogout};
use parking_lot::Mutex;
use tokio::sync::{Notify, RwLock};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::active_policy::ValidatedPolicy;
use super::audit_files::AuditFiles;
use super::context::Context;
use super::proxy_link::Proxy;
use super::sandbox::{KeySource, Sandbox, SavedSandbox, StateWriter};
use crate::credential::CredentialManager;
use crate::process::ProxyLauncher;

const DEFAULT_MAX_WORKERS: usize = 8;
/// Covers the proxy's own timeouts for aborting connections and flushing the log.
const DRAIN_MARGIN: Duration = Duration::from_secs(10);

/// The settings of an engine.
pub struct SupervisorSettings {
    pub launcher: ProxyLauncher,
    pub credentials: CredentialManager,
    /// With none, events are only counted.
    pub audit_files: Option<AuditFiles>,
    pub http_proxy: Option<HttpProxy>,
    /// The default is one for each core, up to 8.
    pub worker_count: Option<usize>,
    pub max_buffered_bytes: Option<usize>,
    /// Called for each refusal that gets its own line in the audit log.
    pub on_refusal: Option<Box<dyn Fn(RefusalReport) + Send + Sync>>,
}

/// Owns the sandboxes of one engine, and the proxy process that serves them.
pub struct Supervisor {
    pub(super) context: Arc<Context>,
    pub(super) launcher: ProxyLauncher,
    pub(super) proxy_settings: ProxySettings,
    pub(super) audit_files: Option<AuditFiles>,
    pub(super) on_refusal: Option<Box<dyn Fn(RefusalReport) + Send + Sync>>,
    pub(super) handshake_map: Mutex<Option<OwnedFd>>,
    sandboxes: Mutex<HashMap<SandboxKey, Weak<Sandbox>>>,
    /// The last totals of each proxy process, by its id.
    pub(super) totals: Mutex<BTreeMap<u32, EngineCounters>>,
    /// Notified when a proxy reports audit events.
    pub(super) activity: Notify,
    /// Read-locked while an event is stored or a proxy is started. A handover write-locks it.
    pub(super) request_gate: Arc<RwLock<()>>,
    pub(super) stopping: CancellationToken,
    pub(super) proxy_tasks: TaskTracker,
    /// From the last status of the current proxy.
    usage: Mutex<ResourceUsage>,
}

impl Supervisor {
    /// Starts the supervisor's thread, with the caller's capabilities, and the proxy process. The
    /// future resolves when the proxy is ready, and has logged the journals of dead processes.
    pub fn start(
        settings: SupervisorSettings,
    ) -> Result<(Arc<Self>, impl Future<Output = Result<()>> + use<>)> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let handle = runtime.handle().clone();
        thread::Builder::new()
            .name("supervisor".into())
            .spawn(move || runtime.block_on(std::future::pending::<()>()))
            .context("cannot start the supervisor's thread")?;
        let core_count = thread::available_parallelism().map_or(1, NonZero::get);
        let egress = Egress::new(settings.http_proxy.clone());
        let supervisor = Arc::new(Self {
            context: Context::new(handle.clone(), settings.credentials, egress),
            launcher: settings.launcher,
            proxy_settings: ProxySettings {
                worker_count: settings
                    .worker_count
                    .unwrap_or(core_count.min(DEFAULT_MAX_WORKERS)),
                max_buffered_bytes: settings.max_buffered_bytes,
                http_proxy: settings.http_proxy,
                max_journal_bytes: settings
                    .audit_files
                    .as_ref()
                    .map(AuditFiles::max_journal_bytes),
                reports_refusals: settings.on_refusal.is_some(),
            },
            audit_files: settings.audit_files,
            on_refusal: settings.on_refusal,
            handshake_map: Mutex::default(),
            sandboxes: Mutex::default(),
            totals: Mutex::default(),
            activity: Notify::new(),
            request_gate: Arc::default(),
            usage: Mutex::default(),
            stopping: CancellationToken::new(),
            proxy_tasks: TaskTracker::new(),
        });
        let _runtime_guard = handle.enter();
        let (proxy, receiver, ready) = supervisor.start_proxy()?;
        supervisor
            .proxy_tasks
            .spawn(supervisor.clone().supervise_proxy(proxy, receiver));
        supervisor.proxy_tasks.close();
        Ok((supervisor, ready))
    }

    /// Gives the proxy the eBPF `map` of TCP handshakes. Call it before [`Sandbox::listen`].
    pub fn set_handshake_map(&self, map: OwnedFd) -> Result<()> {
        let mut handshake_map = self.handshake_map.lock();
        self.context
            .proxy
            .send(&Command::SetHandshakeMap, vec![map.try_clone()?]);
        *handshake_map = Some(map);
        Ok(())
    }

    /// Returns a new, inactive sandbox. Fails if a credential can't be fetched.
    pub async fn create_sandbox(
        &self,
        identity: SandboxIdentity,
        policy: ValidatedPolicy,
        key_source: KeySource,
        writer: StateWriter,
    ) -> Result<Arc<Sandbox>> {
        Sandbox::create(&self.context, identity, policy, key_source, writer).await
    }

    /// Returns the inactive sandbox that `saved` holds.
    pub fn restore_sandbox(
        &self,
        identity: SandboxIdentity,
        policy: ValidatedPolicy,
        saved: SavedSandbox,
        writer: StateWriter,
    ) -> Result<Arc<Sandbox>> {
        Sandbox::restore(&self.context, identity, policy, saved, writer)
    }

    /// Makes `sandbox` known to the proxy, until it is ended or dropped.
    pub fn activate_sandbox(&self, sandbox: &Arc<Sandbox>) {
        self.sandboxes
            .lock()
            .insert(sandbox.key, Arc::downgrade(sandbox));
        sandbox.activate();
    }

    /// Ends the credentials, connections and sessions of `sandbox`. The future resolves when the
    /// proxy has done its part, after which no more logouts are queued.
    pub fn end_sandbox(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
    ) -> impl Future<Output = ()> + use<> {
        let (supervisor, key, removed) = (self.clone(), sandbox.key, sandbox.end());
        async move {
            removed.await;
            supervisor.sandboxes.lock().remove(&key);
        }
    }

    /// Returns a queue that continues the `logouts` of the ended sandbox `sandbox_id`.
    pub fn resume_logouts(
        &self,
        sandbox_id: &str,
        logouts: Vec<PendingLogout>,
    ) -> Arc<LogoutQueue> {
        LogoutQueue::resume(&self.context.logouts, sandbox_id, logouts)
    }

    /// Logs `event` for the sandbox `identity`.
    pub fn record_lifecycle(&self, identity: &SandboxIdentity, event: LifecycleEvent) {
        self.context.record_lifecycle(identity, event, None);
    }

    /// Makes the proxy open the audit log's path again, after a rotation.
    pub fn reopen_audit_log(&self) {
        self.context.proxy.send(&Command::ReopenLog, Vec::new());
    }

    /// Returns when all earlier changes are in effect: each proxy has applied them, or is dead.
    pub async fn synchronize(&self) {
        self.context
            .proxy
            .call_all::<()>(&Command::Synchronize)
            .await;
    }

    /// Updates the counters of `sandboxes`. Returns the engine's totals, and whether the audit log
    /// can be written.
    pub async fn fetch_status(&self, sandboxes: &[Arc<Sandbox>]) -> (EngineCounters, bool) {
        let keys = sandboxes.iter().map(|sandbox| sandbox.key).collect();
        let current_id = self.context.proxy.get_current().map(|proxy| proxy.id);
        let replies = self
            .context
            .proxy
            .call_all::<ProxyStatus>(&Command::GetStatus { keys });
        let (mut is_log_writable, mut usage) = (false, ResourceUsage::default());
        for (proxy_id, status) in replies.await {
            if Some(proxy_id) == current_id {
                (is_log_writable, usage) = (status.is_log_writable, status.usage);
            }
            self.totals.lock().insert(proxy_id, status.totals);
            for (key, counters) in status.sandboxes {
                if let Some(sandbox) = self.get_sandbox(key) {
                    sandbox.counters().set(proxy_id, counters);
                }
            }
        }
        *self.usage.lock() = usage;
        let mut sum = EngineCounters::default();
        self.totals
            .lock()
            .values()
            .for_each(|totals| sum.add(totals));
        (sum, is_log_writable)
    }

    /// Returns what the current proxy held at the last call of [`Self::fetch_status`].
    pub fn get_usage(&self) -> ResourceUsage {
        *self.usage.lock()
    }

    /// Waits until a proxy has reported audit events since the previous call returned. At most one
    /// task may wait.
    pub async fn wait_for_activity(&self) {
        self.activity.notified().await;
    }

    /// Fetches the counters of all sandboxes, so that they outlive a crash of the proxy.
    pub async fn save_counters(&self) {
        self.fetch_status(&self.list_sandboxes()).await;
    }

    /// Waits until the connections that are open now have finished their operations, or for
    /// `timeout`. New connections are still served.
    pub async fn close_connections(&self, timeout: Duration) {
        self.wait_for_replies(&Command::CloseConnections { timeout }, timeout)
            .await;
    }

    /// Stops accepting, lets operations finish within `timeout`, and ends the proxies.
    pub async fn stop(&self, timeout: Duration) {
        let close = Command::CloseConnections { timeout };
        self.context.proxy.send(&close, Vec::new());
        self.wait_for_replies(&Command::Drain { timeout }, timeout)
            .await;
        self.stopping.cancel();
        self.context.credentials.wait_for_refreshes().await;
        self.proxy_tasks.wait().await;
        if let Some(files) = &self.audit_files {
            files.remove_empty_journals();
        }
    }

    async fn wait_for_replies(&self, command: &Command, command_timeout: Duration) {
        let proxies = self.context.proxy.list_proxies();
        join_all(
            proxies
                .iter()
                .map(|it| Self::wait_for_reply(it, command, command_timeout)),
        )
        .await;
    }

    /// Sends `command`, which has its own `command_timeout`, and waits for the reply.
    pub(super) async fn wait_for_reply(
        proxy: &Proxy,
        command: &Command,
        command_timeout: Duration,
    ) {
        let reply = proxy.caller.call::<()>(command, Vec::new());
        _ = timeout(command_timeout.saturating_add(DRAIN_MARGIN), reply).await;
    }

    pub(super) fn list_sandboxes(&self) -> Vec<Arc<Sandbox>> {
        Vec::from_iter(self.sandboxes.lock().values().filter_map(Weak::upgrade))
    }

    pub(super) fn get_sandbox(&self, key: SandboxKey) -> Option<Arc<Sandbox>> {
        self.sandboxes.lock().get(&key)?.upgrade()
    }
}
