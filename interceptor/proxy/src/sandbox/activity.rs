//! Tracks what is in flight on one connection, and since when it has been idle.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;

use crate::policy::Limits;

/// The operations, of type `T`, in flight on one connection.
pub(crate) struct Activity<T> {
    state: Mutex<State<T>>,
    /// Whether part of a request head has arrived. A new connection starts with it set, so that
    /// its first request is subject to `header_timeout`.
    has_partial_head: AtomicBool,
}

struct State<T> {
    in_flight: Vec<Weak<T>>,
    idle_since: Instant,
    /// When a partial head was first observed.
    head_started: Option<Instant>,
}

impl<T> Default for Activity<T> {
    fn default() -> Self {
        let now = Instant::now();
        Self {
            state: Mutex::new(State {
                in_flight: Vec::new(),
                idle_since: now,
                head_started: Some(now),
            }),
            has_partial_head: AtomicBool::new(true),
        }
    }
}

impl<T> Activity<T> {
    pub(super) fn insert(&self, operation: &Arc<T>) {
        let mut state = self.state.lock();
        state.in_flight.push(Arc::downgrade(operation));
        state.head_started = None;
    }

    pub(super) fn remove(&self, operation: &T, now: Instant) {
        let mut state = self.state.lock();
        (state.in_flight).retain(|other| !std::ptr::eq(other.as_ptr(), operation));
        state.idle_since = now;
        self.has_partial_head.store(false, Ordering::Relaxed);
    }

    /// Records that the client has sent bytes.
    pub fn record_read(&self) {
        self.has_partial_head.store(true, Ordering::Relaxed);
    }

    /// Returns whether no operation is in flight.
    pub fn is_idle(&self) -> bool {
        self.state.lock().in_flight.is_empty()
    }

    /// Returns the operations in flight. The lock is released first, because dropping one takes it.
    pub fn list_operations(&self) -> Vec<Arc<T>> {
        let state = self.state.lock();
        state.in_flight.iter().filter_map(Weak::upgrade).collect()
    }

    /// Returns whether nothing is in flight, and `header_timeout` or `idle_timeout` has passed.
    pub fn has_timed_out(&self, limits: &Limits, now: Instant) -> bool {
        let mut state = self.state.lock();
        if !state.in_flight.is_empty() {
            return false;
        }
        if self.has_partial_head.load(Ordering::Relaxed) {
            return now - *state.head_started.get_or_insert(now) > limits.header_timeout;
        }
        now - state.idle_since > limits.idle_timeout
    }
}
