//! Reference counting of a connection's tasks. The pool and each response in progress hold a lease.
//!
//! The tasks are aborted with the last lease. Otherwise a task whose upstream has stopped reading
//! would block in a flush indefinitely.

use std::sync::{Arc, Weak};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::task::JoinSet;

use super::status::ConnectionStatus;
use crate::base::quota::NestedReservation;
use crate::base::scheduler;

/// An HTTP/2 frame header, or the length and line breaks of an HTTP/1 chunk.
const MAX_CHUNK_FRAMING_BYTES: usize = 12;

/// Keeps an upstream connection open and counts as one of its streams. Hold it until the response
/// body has ended.
#[derive(Clone)]
pub struct ConnectionLease(Arc<Shared>);

struct Shared {
    tasks: Mutex<JoinSet<()>>,
    status: Arc<ConnectionStatus>,
    _socket_slot: NestedReservation,
}

impl ConnectionLease {
    /// Returns the first lease of a connection that has `socket_slot` in its sandbox's quota.
    pub(super) fn new(socket_slot: NestedReservation) -> Self {
        Self(Arc::new(Shared {
            tasks: Mutex::default(),
            status: Arc::default(),
            _socket_slot: socket_slot,
        }))
    }

    /// Returns whether the connection's peer is the HTTP proxy, which gets its login with each
    /// request.
    pub fn is_forwarded(&self) -> bool {
        self.0.status.is_forwarded()
    }

    /// Returns whether the connection's last read was longer than one chunk of `chunk_bytes`.
    pub fn has_read_more_than(&self, chunk_bytes: usize) -> bool {
        self.0.status.last_read_bytes() > chunk_bytes + MAX_CHUNK_FRAMING_BYTES
    }

    /// Returns whether this is the only lease.
    pub(super) fn is_idle(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    /// Returns whether another stream fits in the limit. One of the references is the pool's.
    pub(super) fn has_capacity(&self) -> bool {
        Arc::strong_count(&self.0) <= self.0.status.max_streams()
    }

    pub(super) fn status(&self) -> &Arc<ConnectionStatus> {
        &self.0.status
    }

    pub(super) fn executor(&self) -> ConnectionExecutor {
        ConnectionExecutor(Arc::downgrade(&self.0))
    }
}

/// Spawns a connection's tasks, which run until its last lease is dropped.
#[derive(Clone)]
pub(super) struct ConnectionExecutor(Weak<Shared>);

impl ConnectionExecutor {
    pub fn spawn(&self, task: impl Future + Send + 'static) {
        if let Some(shared) = self.0.upgrade() {
            let mut tasks = shared.tasks.lock();
            while tasks.try_join_next().is_some() {}
            tasks.spawn(scheduler::inherit_account(task.map(drop)));
        }
    }
}

impl<F: Future + Send + 'static> hyper::rt::Executor<F> for ConnectionExecutor {
    fn execute(&self, task: F) {
        self.spawn(task);
    }
}
