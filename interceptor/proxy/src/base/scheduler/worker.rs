//! The scheduling state of one worker thread, and its dispatcher.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use tokio::runtime::{Builder, Runtime};

use super::account::{Ticket, WorkerAccount};
use super::clock::read_thread_cpu_time;

/// How long tasks run between two polls for I/O, on a worker that serves several sandboxes.
const SHARED_SLICE: Duration = Duration::from_micros(200);
/// The same, on a worker that has served only one sandbox for [`SHARING_TIMEOUT`].
const EXCLUSIVE_SLICE: Duration = Duration::from_millis(1);
const SHARING_TIMEOUT: Duration = Duration::from_secs(10);
/// How much virtual time an idle account can save up. It covers a TLS handshake.
const MAX_CREDIT_NANOS: u64 = 500_000;
/// A longer poll may have been preempted, so it is checked against the thread's CPU time.
const MAX_UNCHECKED_POLL: Duration = Duration::from_millis(2);
/// Bounds the error of that check, which includes the runtime's own time since the last one.
const MAX_UNCHECKED_TIME: Duration = Duration::from_millis(10);
/// tokio polls for I/O after this many tasks. It is high because the slices do that already.
const EVENT_INTERVAL: u32 = 255;

thread_local! {
    pub(super) static WORKER: RefCell<Worker> = RefCell::default();
}

#[derive(Default)]
pub(super) struct Worker {
    /// The account whose task is being polled, and when that poll began.
    pub running: Option<(Arc<WorkerAccount>, Instant)>,
    /// The number of polls that have begun.
    pub poll_count: u64,
    /// The duration of all polls since the last poll for I/O.
    slice_used: Duration,
    /// The address of the last account that ran, and when it replaced another.
    last_switch: Option<(usize, Instant)>,
    is_exclusive: bool,
    /// The highest virtual time at which a poll has begun.
    virtual_nanos: u64,
    /// Whether a task must be released by the dispatcher in order to run.
    is_dispatching: bool,
    /// The accounts with queued tasks, by virtual time and address.
    backlog: BTreeMap<(u64, usize), Arc<WorkerAccount>>,
    dispatcher: Option<Waker>,
    /// The thread's CPU time at the last check, and the duration of all polls since.
    checked_cpu_time: Duration,
    unchecked_time: Duration,
}

impl Worker {
    fn get_slice(&self) -> Duration {
        match self.is_exclusive {
            true => EXCLUSIVE_SLICE,
            false => SHARED_SLICE,
        }
    }

    /// Returns whether the poll in progress, if any, has used up the slice.
    pub fn must_yield(&self) -> bool {
        (self.running.as_ref())
            .is_some_and(|(_, started)| self.slice_used + started.elapsed() >= self.get_slice())
    }

    /// Returns whether a task of `account` may run now. If not, it is queued with `waker`, and
    /// `ticket` is its position.
    pub fn admit_task(
        &mut self,
        account: &Arc<WorkerAccount>,
        ticket: &mut Option<Ticket>,
        waker: &Waker,
    ) -> bool {
        if ticket.is_some_and(|ticket| !account.queue.lock().is_released(ticket)) {
            return false;
        }
        let is_released = ticket.take().is_some();
        if (is_released || !self.is_dispatching) && self.slice_used < self.get_slice() {
            return true;
        }
        let mut queue = account.queue.lock();
        *ticket = Some(queue.push(waker));
        if !std::mem::replace(&mut queue.is_in_backlog, true) {
            self.insert_into_backlog(account.clone());
        }
        self.is_dispatching = true;
        if let Some(dispatcher) = self.dispatcher.take() {
            dispatcher.wake();
        }
        false
    }

    pub fn begin_poll(&mut self, account: Arc<WorkerAccount>) {
        let (now, address) = (Instant::now(), Arc::as_ptr(&account).addr());
        match self.last_switch {
            Some((last_address, switched_at)) if last_address == address => {
                self.is_exclusive = self.is_exclusive || now - switched_at > SHARING_TIMEOUT;
            }
            earlier => {
                self.is_exclusive = earlier.is_none();
                self.last_switch = Some((address, now));
            }
        }
        self.virtual_nanos = self.virtual_nanos.max(self.limit_credit(&account));
        self.running = Some((account, now));
        self.poll_count += 1;
    }

    /// Charges the poll in progress to its account, and returns that.
    pub fn end_poll(&mut self) -> Option<Arc<WorkerAccount>> {
        let (account, started) = self.running.take()?;
        let elapsed = started.elapsed();
        self.slice_used += elapsed;
        let cpu_time = self.subtract_preemption(elapsed);
        account.add_cpu_time(cpu_time);
        let virtual_nanos = account.virtual_nanos.load(Relaxed) + cpu_time.as_nanos() as u64;
        account.virtual_nanos.store(virtual_nanos, Relaxed);
        Some(account)
    }

    /// Returns the part of `elapsed`, the duration of a poll, for which the thread had a CPU.
    fn subtract_preemption(&mut self, elapsed: Duration) -> Duration {
        self.unchecked_time += elapsed;
        if elapsed < MAX_UNCHECKED_POLL && self.unchecked_time < MAX_UNCHECKED_TIME {
            return elapsed;
        }
        let earlier = std::mem::replace(&mut self.checked_cpu_time, read_thread_cpu_time());
        let cpu_time = self.checked_cpu_time.saturating_sub(earlier);
        let preempted_time = std::mem::take(&mut self.unchecked_time).saturating_sub(cpu_time);
        elapsed.saturating_sub(preempted_time)
    }

    /// Advances the virtual time of `account` past the time that it spent idle, and returns it.
    fn limit_credit(&self, account: &WorkerAccount) -> u64 {
        let min_nanos = self.virtual_nanos.saturating_sub(MAX_CREDIT_NANOS);
        let virtual_nanos = account.virtual_nanos.load(Relaxed).max(min_nanos);
        account.virtual_nanos.store(virtual_nanos, Relaxed);
        virtual_nanos
    }

    fn insert_into_backlog(&mut self, account: Arc<WorkerAccount>) {
        let key = (self.limit_credit(&account), Arc::as_ptr(&account).addr());
        self.backlog.insert(key, account);
    }

    /// Wakes the first task of the account with the least virtual time. Returns that account, or
    /// `None` if no task remains queued.
    fn release_next_task(&mut self) -> Option<Arc<WorkerAccount>> {
        if let Some((_, account)) = self.backlog.pop_first() {
            let mut queue = account.queue.lock();
            if !(self.is_exclusive && self.backlog.is_empty()) {
                queue.release(1);
                drop(queue);
                return Some(account);
            }
            queue.release(usize::MAX);
            queue.is_in_backlog = false;
        }
        self.is_dispatching = false;
        None
    }

    /// Returns `account` to the backlog if it has queued tasks.
    fn requeue_account(&mut self, account: Arc<WorkerAccount>) {
        let mut queue = account.queue.lock();
        queue.is_in_backlog = !queue.is_empty();
        if queue.is_in_backlog {
            self.insert_into_backlog(account.clone());
        }
    }
}

/// Returns a single-threaded runtime for scheduled tasks. One thread must run it for its lifetime.
pub fn build_runtime() -> io::Result<Runtime> {
    let runtime = Builder::new_current_thread()
        .enable_all()
        .event_interval(EVENT_INTERVAL)
        .on_thread_unpark(start_slice)
        .build()?;
    runtime.spawn(run_dispatcher());
    Ok(runtime)
}

fn start_slice() {
    WORKER.with_borrow_mut(|worker| worker.slice_used = Duration::ZERO);
}

async fn run_dispatcher() {
    loop {
        wait_for_backlog().await;
        if WORKER.with_borrow(|worker| worker.slice_used >= worker.get_slice()) {
            // tokio polls for I/O before it resumes a task that has yielded.
            tokio::task::yield_now().await;
            wait_for_runnable_tasks().await;
            start_slice();
        }
        if let Some(account) = WORKER.with_borrow_mut(Worker::release_next_task) {
            // The released task runs, and then the tasks that it has woken join their queues.
            wait_for_runnable_tasks().await;
            wait_for_runnable_tasks().await;
            WORKER.with_borrow_mut(|worker| worker.requeue_account(account));
        }
    }
}

async fn wait_for_backlog() {
    poll_fn(|context| {
        WORKER.with_borrow_mut(|worker| {
            if worker.is_dispatching {
                return Poll::Ready(());
            }
            worker.dispatcher = Some(context.waker().clone());
            Poll::Pending
        })
    })
    .await;
}

/// Returns when tokio has polled each task that is runnable now.
async fn wait_for_runnable_tasks() {
    let mut has_yielded = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
