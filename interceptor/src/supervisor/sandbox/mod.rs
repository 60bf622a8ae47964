//! The authoritative state of one sandbox. Each change is stored, and sent to the proxy.

mod export;
mod keys;
mod persistence;
mod policy;
mod proxy_updates;
mod saved;
mod sessions;
mod sockets;

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock, Weak};

use anyhow::Result;
use interceptor_proxy::audit::{Counters, SandboxIdentity};
use interceptor_proxy::ipc::{Command, SandboxKey};
use interceptor_proxy::service::{LogoutQueue, SavedServices, ServiceStore};
use parking_lot::Mutex;

use super::active_policy::{ActivePolicy, ValidatedPolicy};
use super::context::Context;
use super::counters::SharedCounters;
pub use keys::{KeySource, SandboxTemplate};
use keys::{Placeholders, SandboxKeys};
pub use saved::{SavedSandbox, StateWriter};

/// A sandbox in the supervisor.
pub struct Sandbox {
    context: Arc<Context>,
    pub(super) key: SandboxKey,
    id: String,
    keys: SandboxKeys,
    state: Mutex<State>,
    host_port_listeners: OnceLock<Vec<Arc<OwnedFd>>>,
    logouts: Arc<LogoutQueue>,
    counters: SharedCounters,
    /// `None` once the sandbox has ended. Locked before `state`.
    writer: Mutex<Option<StateWriter>>,
    change_count: AtomicU64,
    /// The `change_count` that the record has. Holding the lock is the right to write it.
    saved_count: Arc<tokio::sync::Mutex<u64>>,
}

struct State {
    /// `None` once the sandbox has ended.
    policy: Option<Arc<ActivePolicy>>,
    /// Includes those of services that an update removed: the workload still has them.
    placeholders: Placeholders,
    services: ServiceStore,
    /// For each service, whether its revocation has been applied.
    revocations: Vec<bool>,
    /// Kept here, so that connections queue in the kernel while the proxy restarts.
    capture: Option<SharedSockets>,
    /// Whether `capture` is in the network namespace of a container.
    is_container: bool,
    /// Whether the proxy is told about the sandbox.
    is_active: bool,
}

/// A sandbox's `CaptureSockets`, which messages can hold without duplicating a descriptor.
#[derive(Clone)]
pub struct SharedSockets {
    pub tcp: Arc<OwnedFd>,
    pub dns: Arc<OwnedFd>,
    pub tag: u64,
}

impl Sandbox {
    /// Returns a new sandbox with the CA and the placeholders of `key_source`.
    pub(super) async fn create(
        context: &Arc<Context>,
        identity: SandboxIdentity,
        policy: ValidatedPolicy,
        key_source: KeySource,
        writer: StateWriter,
    ) -> Result<Arc<Self>> {
        let (keys, placeholders) = key_source.create_keys(&identity.id)?;
        let policy = ActivePolicy::fetch(context, &identity, policy).await?;
        Ok(Self::new(context, keys, placeholders, policy, None, writer))
    }

    /// Returns the sandbox that `saved` holds. It fetches nothing, so that a source that is down
    /// doesn't delay the other sandboxes.
    pub(super) fn restore(
        context: &Arc<Context>,
        identity: SandboxIdentity,
        policy: ValidatedPolicy,
        saved: SavedSandbox,
        writer: StateWriter,
    ) -> Result<Arc<Self>> {
        interceptor_proxy::sandbox::authority::check_authority(&saved.keys.authority)?;
        let policy = ActivePolicy::open(context, &identity, policy)?;
        policy.restore_credentials(&saved.credentials);
        let (placeholders, services) = (saved.placeholders, Some(saved.services));
        Ok(Self::new(
            context,
            saved.keys,
            placeholders,
            policy,
            services,
            writer,
        ))
    }

    fn new(
        context: &Arc<Context>,
        keys: SandboxKeys,
        placeholders: Placeholders,
        policy: ActivePolicy,
        services: Option<SavedServices>,
        writer: StateWriter,
    ) -> Arc<Self> {
        let id = policy.identity.id.clone();
        let sandbox = Arc::new_cyclic(|sandbox: &Weak<Self>| {
            let sandbox = sandbox.clone();
            let logouts = LogoutQueue::new(&context.logouts, &id, move || {
                if let Some(sandbox) = sandbox.upgrade() {
                    sandbox.send_queue_updates(&mut sandbox.state.lock());
                    sandbox.schedule_save();
                }
            });
            Self {
                context: context.clone(),
                key: SandboxKey::derive_from(&keys.to_seed()),
                id,
                keys,
                host_port_listeners: OnceLock::new(),
                state: Mutex::new(State {
                    policy: None,
                    placeholders,
                    services: ServiceStore::new(logouts.clone(), services, policy.policy()),
                    revocations: Vec::new(),
                    capture: None,
                    is_container: false,
                    is_active: false,
                }),
                logouts,
                counters: SharedCounters::default(),
                writer: Mutex::new(Some(writer)),
                change_count: AtomicU64::new(0),
                saved_count: Arc::default(),
            }
        });
        sandbox.install_policy(&mut sandbox.state.lock(), policy);
        sandbox
    }

    /// Returns the counters, which [`super::Supervisor::fetch_status`] updates.
    pub fn counters(&self) -> &SharedCounters {
        &self.counters
    }

    /// Returns the queue of the sessions that have ended here and may still be open upstream.
    pub fn logouts(&self) -> &Arc<LogoutQueue> {
        &self.logouts
    }

    /// Logs traffic to `destination` that the kernel has denied.
    pub fn record_denial(&self, destination: String) {
        let key = self.key;
        self.context
            .proxy
            .send(&Command::RecordDenial { key, destination }, Vec::new());
    }

    /// Drops the credentials and sockets, and queues each session in [`Self::logouts`]. The future
    /// resolves when the proxy has ended the sandbox's connections.
    pub(super) fn end(self: &Arc<Self>) -> impl Future<Output = ()> + use<> {
        *self.writer.lock() = None;
        let mut state = self.state.lock();
        (state.policy, state.capture, state.is_active) = (None, None, false);
        state.services.end_sessions();
        let reply = self
            .context
            .proxy
            .call_all::<Option<Counters>>(&Command::Remove(self.key));
        let sandbox = self.clone();
        async move {
            for (proxy_id, counters) in reply.await {
                if let Some(counters) = counters {
                    sandbox.counters.set(proxy_id, counters);
                }
            }
        }
    }

    /// Sends the whole state to the proxy, now and after each change.
    pub(super) fn activate(&self) {
        let mut state = self.state.lock();
        state.is_active = state.policy.is_some();
        self.send_config(&mut state);
        drop(state);
        self.send_capture();
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if self.state.get_mut().is_active {
            self.context
                .proxy
                .send(&Command::Remove(self.key), Vec::new());
        }
    }
}
