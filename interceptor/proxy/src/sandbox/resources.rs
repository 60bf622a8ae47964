//! What all sandboxes of a proxy process share: worker threads, the audit log and global quotas.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, thread};

use anyhow::{Context, Result};
use rustix::process::{Resource, getrlimit};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::audit::AuditLog;
use crate::base::quota::{NestedLimits, NestedQuota, Quota};
use crate::base::rate_limiter::RateLimiter;
use crate::base::{heap, scheduler};
use crate::dial::Egress;
use crate::ipc::{Caller, ProxySettings, Request, ResourceUsage};
use crate::policy::Limits;

const DEFAULT_MAX_BUFFERED_BYTES: usize = 1 << 30;
/// Each sandbox is guaranteed an equal share of `max_buffered_bytes`, as if there were at most this
/// many sandboxes.
const MAX_SHARE_COUNT: usize = 256;
/// The limit on all sandboxes' heap memory is this plus twice `max_buffered_bytes`.
const BASE_HEAP_BYTES: usize = 128 << 20;
/// A sandbox gets this many upstream connections even when others have used up the global quota.
const GUARANTEED_UPSTREAM_SOCKETS: usize = 8;
const MAX_CONNECTIONS: usize = 16_384;
/// Keeps a burst of attachments from opening an upstream connection for each.
const PRECONNECTS_PER_SECOND: u32 = 16;

/// The threads, quotas and outputs of one proxy process.
pub(crate) struct Resources {
    /// A single-threaded runtime each. A connection never changes threads, so no task is stolen
    /// or woken across cores.
    pub workers: Vec<Handle>,
    next_worker_index: AtomicUsize,
    pub supervisor: Arc<Caller<Request>>,
    pub audit: AuditLog,
    pub egress: Arc<Egress>,
    pub connections: Quota,
    pub max_connections: usize,
    /// Pooled upstream connections. `max_connections` limits them too.
    upstream_sockets: Quota,
    /// Counts the sandboxes.
    pub(super) sandboxes: Quota,
    buffered_bytes: Quota,
    max_buffered_bytes: usize,
    /// One for each thread that may parse a large body at a time.
    pub(super) parser_permits: Arc<Semaphore>,
    pub preconnects: RateLimiter,
    /// Cancelled at a stop. The connections of that moment close as soon as they are idle.
    pub closing: CancellationToken,
    /// Has a token for each of those connections, and for each listener that hasn't marked its own.
    pub closing_connections: tokio_util::task::TaskTracker,
    /// Cancelled when the process stops accepting connections.
    pub draining: CancellationToken,
    /// Cancelled when the drain timeout has passed.
    pub aborting: CancellationToken,
    _stop_workers: DropGuard,
}

impl Resources {
    /// Starts the worker threads.
    pub fn start(
        settings: ProxySettings,
        audit: AuditLog,
        supervisor: Arc<Caller<Request>>,
    ) -> Result<Arc<Self>> {
        let stop = CancellationToken::new();
        let workers: Vec<_> = (0..settings.worker_count.max(1))
            .map(|_| start_worker(stop.child_token()))
            .collect::<io::Result<_>>()
            .context("can't start the proxy's threads")?;
        // A connection may need a second descriptor for its upstream, and sandboxes need listeners.
        let max_descriptors = getrlimit(Resource::Nofile).maximum;
        let max_descriptors = max_descriptors.and_then(|limit| usize::try_from(limit).ok());
        let max_buffered_bytes =
            (settings.max_buffered_bytes).unwrap_or(DEFAULT_MAX_BUFFERED_BYTES);
        let max_heap_bytes = max_buffered_bytes
            .saturating_mul(2)
            .saturating_add(BASE_HEAP_BYTES);
        tokio::spawn(
            stop.child_token()
                .run_until_cancelled_owned(heap::enforce_limit(max_heap_bytes)),
        );
        Ok(Arc::new(Self {
            parser_permits: Arc::new(Semaphore::new(workers.len())),
            workers,
            next_worker_index: AtomicUsize::new(0),
            supervisor,
            audit,
            egress: Egress::new(settings.http_proxy),
            connections: Quota::default(),
            max_connections: MAX_CONNECTIONS.min(max_descriptors.unwrap_or(usize::MAX) / 4),
            buffered_bytes: Quota::default(),
            max_buffered_bytes,
            upstream_sockets: Quota::default(),
            sandboxes: Quota::default(),
            preconnects: RateLimiter::new(PRECONNECTS_PER_SECOND),
            closing: CancellationToken::new(),
            closing_connections: Default::default(),
            draining: CancellationToken::new(),
            aborting: CancellationToken::new(),
            _stop_workers: stop.drop_guard(),
        }))
    }

    /// Returns the quota of buffered bytes of a sandbox with the counter `own` and `limits`.
    pub(super) fn create_memory_quota(&self, own: Quota, limits: &Limits) -> NestedQuota {
        let share_count = self.sandboxes.used().clamp(1, MAX_SHARE_COUNT);
        NestedQuota {
            own,
            global: self.buffered_bytes.clone(),
            limits: NestedLimits {
                own: limits.buffered_bytes,
                global: self.max_buffered_bytes,
                guaranteed: self.max_buffered_bytes / share_count,
            },
        }
    }

    /// Returns the quota of upstream connections of a sandbox with the counter `own` and `limits`.
    pub(super) fn create_socket_quota(&self, own: Quota, limits: &Limits) -> NestedQuota {
        NestedQuota {
            own,
            global: self.upstream_sockets.clone(),
            limits: NestedLimits {
                // Each request in flight needs at most one. The rest is for preconnects.
                own: limits.streams + GUARANTEED_UPSTREAM_SOCKETS,
                global: self.max_connections,
                guaranteed: GUARANTEED_UPSTREAM_SOCKETS,
            },
        }
    }

    /// Returns the current use of the global quotas.
    pub fn get_usage(&self) -> ResourceUsage {
        ResourceUsage {
            sandbox_connections: self.connections.used(),
            upstream_connections: self.upstream_sockets.used(),
            buffered_bytes: self.buffered_bytes.used(),
            heap_bytes: heap::get_total_bytes(),
        }
    }

    /// Returns the index of the worker for a new sandbox's listeners, in rotation.
    pub fn assign_worker(&self) -> usize {
        self.next_worker_index.fetch_add(1, Ordering::Relaxed) % self.workers.len()
    }
}

fn start_worker(stop: CancellationToken) -> io::Result<Handle> {
    let runtime = scheduler::build_runtime()?;
    let handle = runtime.handle().clone();
    thread::Builder::new()
        .name("worker".into())
        .spawn(move || runtime.block_on(stop.cancelled()))?;
    Ok(handle)
}
