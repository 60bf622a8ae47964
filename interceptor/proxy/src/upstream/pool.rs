//! The pool's shards, preconnects, and the eviction of idle connections.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use parking_lot::{Mutex, MutexGuard};

use super::connection::UpstreamConnection;
use super::key::PoolKey;
use super::shard::PoolShard;
use crate::base::quota::{ExceededLimit, NestedQuota, NestedReservation};
use crate::base::refusal::{Reason, Refusal};
use crate::base::scheduler;
use crate::dial::Dialer;

const EVICTION_INTERVAL: Duration = Duration::from_secs(10);

/// One sandbox's upstream connections. The module's documentation lists the invariants.
pub struct Pool {
    dialer: Arc<Dialer>,
    /// One for each worker, so that workers do not contend for a mutex.
    shards: Box<[PaddedShard]>,
    /// Counts connections from their dial until their last lease is dropped.
    socket_quota: NestedQuota,
}

/// Aligned so that two shards share no cache line.
#[derive(Default)]
#[repr(align(64))]
struct PaddedShard(Mutex<PoolShard>);

impl Pool {
    /// Returns an empty pool of `worker_count` shards, whose connections count in `socket_quota`.
    pub fn new(dialer: Arc<Dialer>, worker_count: usize, socket_quota: NestedQuota) -> Arc<Self> {
        let shards = (0..worker_count).map(|_| PaddedShard::default()).collect();
        Arc::new(Self {
            dialer,
            shards,
            socket_quota,
        })
    }

    /// Returns an empty pool with the same dialer and limits.
    pub fn clone_empty(&self) -> Arc<Self> {
        Self::new(
            self.dialer.clone(),
            self.shards.len(),
            self.socket_quota.clone(),
        )
    }

    /// Removes every connection. Each closes when its responses in progress have ended.
    pub fn close_all(&self) {
        (0..self.shards.len()).for_each(|worker_index| self.lock_shard(worker_index).clear());
    }

    /// Returns the dialer that opens this pool's connections.
    pub fn dialer(&self) -> &Dialer {
        &self.dialer
    }

    /// Returns the quota of this pool's connections.
    pub fn socket_quota(&self) -> &NestedQuota {
        &self.socket_quota
    }

    /// Reserves a slot for a new connection. If the quota is full, it closes idle connections,
    /// those of shard `worker_index` first.
    pub(super) fn reserve_socket(&self, worker_index: usize) -> Result<NestedReservation, Refusal> {
        let mut slot = self.socket_quota.clone().into_reservation();
        while let Err(exceeded) = slot.grow_to(1) {
            let mut indexes = (worker_index..self.shards.len()).chain(0..worker_index);
            if !indexes.any(|index| self.lock_shard(index).close_idle_connection()) {
                let (holder, limit) = match exceeded {
                    ExceededLimit::Own(limit) => ("sandbox", limit),
                    ExceededLimit::Global(limit) => ("engine", limit),
                };
                let message = format!("the {holder} has its limit of {limit} upstream connections");
                return Err(Reason::LimitExceeded.with_message(message));
            }
        }
        Ok(slot)
    }

    /// Returns a task for worker `worker_index` that opens a connection to `key`, for an expected
    /// request. Returns `None` if that shard has a ready connection or a dial in progress, if the
    /// quota is full, or if `acquire_permit` returns false.
    pub fn preconnect(
        self: &Arc<Self>,
        worker_index: usize,
        key: PoolKey,
        acquire_permit: impl FnOnce() -> bool,
    ) -> Option<BoxFuture<'static, ()>> {
        let mut shard = self.lock_shard(worker_index);
        if shard.has_ready_connection(&key, Instant::now())
            || shard.is_dialing(&key)
            || !acquire_permit()
        {
            return None;
        }
        let mut slot = self.socket_quota.clone().into_reservation();
        slot.grow_to(1).ok()?;
        let (pool, dial_guard) = (self.clone(), shard.register_dial(&key));
        Some(Box::pin(async move {
            // A request that waits for this dial reports its failure.
            if let Ok(connection) =
                UpstreamConnection::open(&pool.dialer, &key, slot, Some(dial_guard)).await
            {
                pool.insert_connection(worker_index, connection, |_| ());
            }
        }))
    }

    pub(super) fn lock_shard(&self, worker_index: usize) -> MutexGuard<'_, PoolShard> {
        self.shards[worker_index].0.lock()
    }

    /// Adds `connection` to shard `worker_index`. Returns the result of `use_connection`, which
    /// runs under the same lock.
    pub(super) fn insert_connection<T>(
        self: &Arc<Self>,
        worker_index: usize,
        connection: UpstreamConnection,
        use_connection: impl FnOnce(&mut UpstreamConnection) -> T,
    ) -> T {
        let mut shard = self.lock_shard(worker_index);
        if !std::mem::replace(&mut shard.has_eviction_task, true) {
            scheduler::spawn(run_eviction(Arc::downgrade(self), worker_index));
        }
        use_connection(shard.insert(connection, Instant::now()))
    }
}

/// Periodically evicts idle connections from shard `worker_index`, until it is empty.
async fn run_eviction(pool: Weak<Pool>, worker_index: usize) {
    loop {
        tokio::time::sleep(EVICTION_INTERVAL).await;
        if !pool
            .upgrade()
            .is_some_and(|pool| pool.lock_shard(worker_index).evict_idle())
        {
            return;
        }
    }
}
