//! A sandbox that the supervisor has configured.

use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use arc_swap::ArcSwap;
use rustls::server::ServerSessionMemoryCache;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::authority::CertificateAuthority;
use super::cancel_keys::CancelKeys;
use super::ip_map::SyntheticIpMap;
use super::resources::Resources;
use super::search_path::SearchHistory;
use super::snapshot::PolicySnapshot;
use crate::audit::{AuditRecorder, Counters, Event, EventKind};
use crate::authz::{Permit, Secret, Secrets};
use crate::base::buffer_sizes::{
    NARROW_UPSTREAM_WINDOW, STREAM_SEND_BUFFER_BYTES, UNACCOUNTED_STREAMS, WIDE_UPSTREAM_WINDOW,
};
use crate::base::heap::HeapAccount;
use crate::base::host::Host;
use crate::base::quota::{MemoryReservation, Quota, Reservation};
use crate::base::rate_limiter::RateLimiter;
use crate::base::refusal::{Reason, Refusal};
use crate::base::scheduler::{self, CpuAccount};
use crate::dial::RecordCache;
use crate::ipc::{Request, SandboxConfig, SandboxKey};
use crate::service::ServiceEvent;
use crate::upstream::PoolKey;

const SUPERVISOR_CALLS_PER_SECOND: u32 = 1000;

/// The state that all connections of one sandbox share.
pub(crate) struct Sandbox {
    key: SandboxKey,
    pub id: String,
    pub resources: Arc<Resources>,
    /// The worker that runs the sandbox's listeners.
    pub worker_index: usize,
    pub authority: CertificateAuthority,
    snapshot: ArcSwap<PolicySnapshot>,
    /// Notified after `snapshot` is replaced, so that operations in flight are authorized again.
    changes: watch::Sender<()>,
    pub addresses: SyntheticIpMap,
    pub(super) search_history: parking_lot::Mutex<SearchHistory>,
    /// The last name that got the address of refused names.
    pub(super) latest_refused_host: parking_lot::Mutex<Option<Host>>,
    pub dns_records: RecordCache,
    pub audit: AuditRecorder,
    /// Counts the requests in flight.
    pub(super) streams: Quota,
    /// Counts the events that the supervisor has yet to store. `limits.streams` bounds it too.
    pub(super) pending_events: Quota,
    /// Paces the refreshes and events that the sandbox's requests cause.
    supervisor_limiter: RateLimiter,
    buffered_bytes: Quota,
    pub handshake_limiter: RateLimiter,
    pub lookup_limiter: RateLimiter,
    pub cpu: CpuAccount,
    pub heap: HeapAccount,
    /// Held while a large body is parsed, so that a sandbox waits for one parser thread at most.
    parse_lock: Arc<tokio::sync::Mutex<()>>,
    /// Counts the sandbox in `Resources::sandboxes`.
    _slot: Option<Reservation>,
    pub tls_sessions: OnceLock<Arc<ServerSessionMemoryCache>>,
    pub cancel_keys: CancelKeys,
}

impl Sandbox {
    /// Returns a sandbox with `config` and no listener.
    pub fn new(resources: &Arc<Resources>, config: SandboxConfig) -> Result<Arc<Self>> {
        let (key, identity) = (config.key, config.identity.clone());
        let authority = CertificateAuthority::from_stored(&config.authority);
        let snapshot = PolicySnapshot::new(resources, config, None)?;
        let limits = *snapshot.limits();
        let heap = HeapAccount::open().context("the proxy has its maximum number of sandboxes")?;
        let sandbox = Self {
            key,
            audit: (resources.audit).create_recorder(&identity, limits.logged_refusals_per_second),
            id: identity.id,
            resources: resources.clone(),
            worker_index: resources.assign_worker(),
            authority,
            snapshot: ArcSwap::from_pointee(snapshot),
            changes: watch::Sender::new(()),
            addresses: SyntheticIpMap::default(),
            search_history: Default::default(),
            latest_refused_host: Default::default(),
            dns_records: RecordCache::default(),
            streams: Quota::default(),
            pending_events: Quota::default(),
            supervisor_limiter: RateLimiter::new(SUPERVISOR_CALLS_PER_SECOND),
            buffered_bytes: Quota::default(),
            handshake_limiter: RateLimiter::new(limits.handshakes_per_second),
            lookup_limiter: RateLimiter::new(limits.lookups_per_second),
            cpu: CpuAccount::new(resources.workers.len(), heap.owner()),
            heap,
            _slot: resources.sandboxes.try_reserve(1, usize::MAX),
            parse_lock: Default::default(),
            tls_sessions: OnceLock::new(),
            cancel_keys: CancelKeys::default(),
        };
        sandbox.apply_settings(&sandbox.load_snapshot());
        Ok(Arc::new(sandbox))
    }

    /// Replaces the policy, the credentials and the services' state with `config`.
    pub fn reconfigure(&self, config: SandboxConfig) -> Result<()> {
        // First, so that each use of a credential is logged with its subject.
        self.audit.bind_identity(&config.identity);
        let earlier = self.load_snapshot();
        let snapshot = PolicySnapshot::new(&self.resources, config, Some(&earlier))?;
        if !Arc::ptr_eq(&earlier.pool, &snapshot.pool) {
            // Its idle connections would count against the new pool's quota.
            earlier.pool.close_all();
        }
        self.apply_settings(&snapshot);
        self.replace_snapshot(snapshot);
        Ok(())
    }

    /// Drops the credentials, and makes the sandbox refuse everything.
    pub fn close(&self) {
        let earlier = self.load_snapshot();
        self.replace_snapshot(earlier.to_empty());
        earlier.pool.close_all();
    }

    fn replace_snapshot(&self, snapshot: PolicySnapshot) {
        self.snapshot.store(Arc::new(snapshot));
        self.changes.send_replace(());
    }

    fn apply_settings(&self, snapshot: &PolicySnapshot) {
        let limits = snapshot.limits();
        self.authority.set_max_leaves(limits.leaves);
        (self.audit).set_refusals_per_second(limits.logged_refusals_per_second);
        self.handshake_limiter
            .set_rate(limits.handshakes_per_second);
        self.lookup_limiter.set_rate(limits.lookups_per_second);
        // A client may have cached an address from an earlier proxy process.
        for host in snapshot.authorizer.list_hosts() {
            self.addresses.get_or_assign(&host);
        }
    }

    /// Returns the current snapshot.
    pub fn load_snapshot(&self) -> Arc<PolicySnapshot> {
        self.snapshot.load_full()
    }

    /// Returns whether `snapshot` is the current one.
    pub fn is_current(&self, snapshot: &Arc<PolicySnapshot>) -> bool {
        Arc::ptr_eq(&self.snapshot.load(), snapshot)
    }

    /// Returns a receiver that is notified after the snapshot is replaced.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Returns the secrets of the services that `permit` uses. Fails if one is revoked, or if
    /// `permit` injects one whose source has no valid token.
    pub async fn get_secrets(
        self: &Arc<Self>,
        snapshot: &PolicySnapshot,
        permit: &Permit,
    ) -> Result<Secrets, Refusal> {
        let mut secrets = Secrets::new();
        for index in permit.list_services() {
            let is_required = (permit.injections.iter())
                .any(|it| it.service_index == index && it.issued.is_none());
            secrets.extend(self.get_secret(snapshot, index, is_required).await?);
        }
        Ok(secrets)
    }

    /// Returns the secret of the service at `index`.
    async fn get_secret(
        self: &Arc<Self>,
        snapshot: &PolicySnapshot,
        index: usize,
        is_required: bool,
    ) -> Result<Option<Arc<Secret>>, Refusal> {
        let refresh = || {
            let request = Request::RefreshCredential {
                key: self.key,
                service: snapshot.authorizer.services()[index].context().name.clone(),
                is_required,
            };
            let sandbox = self.clone();
            async move {
                sandbox.supervisor_limiter.acquire().await;
                let reply = sandbox.resources.supervisor.call(&request, Vec::new());
                reply.await.is_ok_and(|(has_token, _)| has_token)
            }
        };
        snapshot.credentials[index]
            .get_secret(is_required, refresh)
            .await
    }

    /// Has the supervisor store the `event` of `service`. The event is sent at once, so it is
    /// stored even if the future is dropped.
    pub fn store_event(
        self: &Arc<Self>,
        service: Arc<str>,
        event: ServiceEvent,
    ) -> impl Future<Output = Result<(), Refusal>> + use<> {
        let key = self.key;
        let request = Request::StoreEvent {
            key,
            service,
            event,
        };
        let reply = self.resources.supervisor.call::<()>(&request, Vec::new());
        let (sandbox, slot) = (self.clone(), self.pending_events.try_reserve(1, usize::MAX));
        // The task owns the slot, so that cancelled requests can't pile up events.
        let task = scheduler::spawn(async move {
            let _slot = slot;
            sandbox.supervisor_limiter.acquire().await;
            reply.await.is_ok()
        });
        async move {
            match task.await {
                Ok(true) => Ok(()),
                _ => Err(Reason::UpstreamUnreachable.with_message("the engine is stopping")),
            }
        }
    }

    /// Connects to the service at `service_index` while its client is still starting, if the
    /// service benefits from that. The connection carries no request.
    pub fn preconnect(&self, snapshot: &PolicySnapshot, service_index: usize) {
        let service = &snapshot.authorizer.services()[service_index];
        if let Some(endpoint) = service.get_preconnect_target() {
            let is_permitted = || self.resources.preconnects.try_acquire();
            let key = PoolKey::for_http1(endpoint);
            if let Some(dial) = (snapshot.pool).preconnect(self.worker_index, key, is_permitted) {
                self.spawn(dial);
            }
        }
    }

    /// Returns an empty reservation of buffered bytes, in the sandbox's and the global quota.
    pub fn reserve_memory(&self) -> MemoryReservation {
        let own = self.buffered_bytes.clone();
        let quota = (self.resources).create_memory_quota(own, self.snapshot.load().limits());
        MemoryReservation(quota.into_reservation())
    }

    /// Returns the window for a stream from an HTTP/2 upstream, and the reservation of the bytes
    /// that it buffers if its client stops reading.
    pub fn reserve_http2_window(&self) -> Result<(u32, MemoryReservation), Refusal> {
        let mut memory = self.reserve_memory();
        if memory.try_grow_optional(WIDE_UPSTREAM_WINDOW as usize) {
            return Ok((WIDE_UPSTREAM_WINDOW, memory));
        }
        match memory.grow_to(NARROW_UPSTREAM_WINDOW as usize + STREAM_SEND_BUFFER_BYTES) {
            Err(refusal) if self.streams.used() > UNACCOUNTED_STREAMS => Err(refusal),
            _ => Ok((NARROW_UPSTREAM_WINDOW, memory)),
        }
    }

    /// Runs `future` on the worker of the sandbox's listeners, charged to the sandbox.
    pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
        let task = self.cpu.schedule(self.worker_index, future);
        self.resources.workers[self.worker_index].spawn(task)
    }

    /// Returns the result of `parse`, which runs off the workers. Sandboxes take turns.
    pub async fn run_parser<T: Send + 'static>(
        &self,
        parse: impl FnOnce() -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let lock = self.parse_lock.clone().lock_owned().await;
        let permit = self.resources.parser_permits.clone().acquire_owned().await;
        // The thread owns both, so that cancelling the request releases neither.
        let parsing = scheduler::spawn_blocking(move || {
            let _guards = (lock, permit);
            parse()
        });
        let refuse = |_| Reason::MalformedRequest.with_message("the body could not be parsed");
        parsing.await.map_err(refuse)?
    }

    /// Returns the sandbox's counters in this process.
    pub fn get_counters(&self) -> Counters {
        Counters {
            cpu_seconds: self.cpu.get_cpu_time().as_secs_f64(),
            ..self.audit.counters()
        }
    }

    /// Logs the `refusal` of a lookup or a connection to `host`, which has no operation.
    pub fn record_refusal(&self, kind: EventKind, host: &str, refusal: &Refusal) {
        self.audit.record(&Event {
            kind,
            host,
            refusal: Some(refusal),
            ..Event::default()
        });
    }
}
