//! A sandbox's CPU time, and its queue of runnable tasks on each worker.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::Waker;
use std::time::Duration;

use parking_lot::Mutex;

use crate::base::heap::HeapOwner;

/// The CPU time of one sandbox.
pub struct CpuAccount(pub(super) Box<[Arc<WorkerAccount>]>);

impl CpuAccount {
    /// Returns an account for `worker_count` workers. Its tasks allocate as `heap_owner`.
    pub fn new(worker_count: usize, heap_owner: HeapOwner) -> Self {
        let create_account = |_| {
            Arc::new(WorkerAccount {
                heap_owner,
                cpu_nanos: AtomicU64::new(0),
                virtual_nanos: AtomicU64::new(0),
                queue: Mutex::default(),
            })
        };
        Self((0..worker_count).map(create_account).collect())
    }

    /// Returns the CPU time of all its tasks so far.
    pub fn get_cpu_time(&self) -> Duration {
        Duration::from_nanos(self.0.iter().map(|it| it.cpu_nanos.load(Relaxed)).sum())
    }
}

/// One worker's part of a [`CpuAccount`]. It is aligned so that two workers share no cache line.
#[repr(align(64))]
pub(super) struct WorkerAccount {
    pub heap_owner: HeapOwner,
    cpu_nanos: AtomicU64,
    /// Orders the accounts of a worker. Only that worker uses it.
    pub virtual_nanos: AtomicU64,
    pub queue: Mutex<TaskQueue>,
}

impl WorkerAccount {
    pub fn add_cpu_time(&self, time: Duration) {
        self.cpu_nanos.fetch_add(time.as_nanos() as u64, Relaxed);
    }
}

/// The position of a task in the sequence of all tasks that a [`TaskQueue`] has held.
#[derive(Clone, Copy)]
pub(super) struct Ticket(u64);

/// Runnable tasks in FIFO order.
#[derive(Default)]
pub(super) struct TaskQueue {
    wakers: VecDeque<Waker>,
    released_count: u64,
    /// Whether the dispatcher has the account, in its backlog or as the one that it is serving.
    pub is_in_backlog: bool,
}

impl TaskQueue {
    pub fn push(&mut self, waker: &Waker) -> Ticket {
        let ticket = Ticket(self.released_count + self.wakers.len() as u64);
        self.wakers.push_back(waker.clone());
        ticket
    }

    /// Wakes the first `max_count` tasks.
    pub fn release(&mut self, max_count: usize) {
        let count = max_count.min(self.wakers.len());
        self.released_count += count as u64;
        self.wakers.drain(..count).for_each(Waker::wake);
    }

    pub fn is_released(&self, ticket: Ticket) -> bool {
        ticket.0 < self.released_count
    }

    pub fn is_empty(&self) -> bool {
        self.wakers.is_empty()
    }
}
