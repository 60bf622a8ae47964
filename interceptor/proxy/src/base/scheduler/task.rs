//! Tasks that are charged to an account, and their yield points.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::task::JoinHandle;

use super::account::{CpuAccount, Ticket, WorkerAccount};
use super::clock::read_thread_cpu_time;
use super::worker::{WORKER, Worker};
use crate::base::heap::{self, HeapOwner};

/// A few hundred microseconds of parsing.
const STEPS_PER_YIELD: u32 = 2048;

thread_local! {
    /// The calls of [`count_blocking_step`], on a thread of [`spawn_blocking`].
    static BLOCKING_STEP_COUNT: Cell<Option<u32>> = const { Cell::new(None) };
}

pin_project_lite::pin_project! {
    /// A future that runs when its account is due. It must be the outermost future of its task.
    pub struct Scheduled<F> {
        #[pin]
        future: F,
        // `None` for a task that belongs to no sandbox. The worker holds it during a poll.
        account: Option<Arc<WorkerAccount>>,
        ticket: Option<Ticket>,
    }
}

impl CpuAccount {
    /// Returns `future`, charged to this account. It must be spawned on the worker `worker_index`.
    pub fn schedule<F>(&self, worker_index: usize, future: F) -> Scheduled<F> {
        Scheduled {
            future,
            account: Some(self.0[worker_index].clone()),
            ticket: None,
        }
    }
}

impl<F: Future> Future for Scheduled<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        let Some(account) = this.account.take() else {
            return this.future.poll(context);
        };
        let queued_account = WORKER.with_borrow_mut(|worker| {
            if !worker.admit_task(&account, this.ticket, context.waker()) {
                return Some(account);
            }
            heap::set_owner(account.heap_owner);
            worker.begin_poll(account);
            None
        });
        if queued_account.is_some() {
            *this.account = queued_account;
            return Poll::Pending;
        }
        let _guard = PollGuard(this.account);
        this.future.poll(context)
    }
}

/// Ends a poll, even one that panics, and returns the account to its task.
struct PollGuard<'t>(&'t mut Option<Arc<WorkerAccount>>);

impl Drop for PollGuard<'_> {
    fn drop(&mut self) {
        heap::set_owner(HeapOwner::NONE);
        heap::report_growth();
        *self.0 = WORKER.with_borrow_mut(Worker::end_poll);
    }
}

fn get_running_account() -> Option<Arc<WorkerAccount>> {
    WORKER.with_borrow(|worker| worker.running.as_ref().map(|(account, _)| account.clone()))
}

/// Returns `future`, charged to the calling task's account, if any. It must be spawned on the
/// current runtime.
pub fn inherit_account<F>(future: F) -> Scheduled<F> {
    Scheduled {
        future,
        account: get_running_account(),
        ticket: None,
    }
}

/// Like `tokio::spawn`, but charges `future` to the calling task's account.
pub fn spawn<F: Future<Output: Send> + Send + 'static>(future: F) -> JoinHandle<F::Output> {
    tokio::spawn(inherit_account(future))
}

/// Like `tokio::task::spawn_blocking`, but adds the CPU time of `function` to the calling task's
/// account.
pub fn spawn_blocking<T: Send + 'static>(
    function: impl FnOnce() -> T + Send + 'static,
) -> JoinHandle<T> {
    let account = get_running_account();
    tokio::task::spawn_blocking(move || {
        let Some(account) = account else {
            return function();
        };
        BLOCKING_STEP_COUNT.set(Some(0));
        let started = read_thread_cpu_time();
        let output = heap::run_as_owner(account.heap_owner, function);
        account.add_cpu_time(read_thread_cpu_time().saturating_sub(started));
        output
    })
}

/// Under [`spawn_blocking`], periodically yields the core. A worker that shares it would otherwise
/// wait for the kernel's next tick, which takes up to 10 ms. Elsewhere it does nothing.
pub fn count_blocking_step() {
    let Some(step_count) = BLOCKING_STEP_COUNT.get() else {
        return;
    };
    BLOCKING_STEP_COUNT.set(Some((step_count + 1) % STEPS_PER_YIELD));
    if step_count + 1 == STEPS_PER_YIELD {
        std::thread::yield_now();
    }
}

/// Spawns hyper's tasks with [`spawn`].
#[derive(Clone, Copy)]
pub struct Executor;

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for Executor {
    fn execute(&self, future: F) {
        spawn(future);
    }
}

/// Returns `Pending`, and wakes the task, if the worker's time slice has ended. Call it after a
/// step of work, so that each poll makes progress.
pub fn poll_slice(context: &mut Context<'_>) -> Poll<()> {
    if !WORKER.with_borrow(Worker::must_yield) {
        return Poll::Ready(());
    }
    context.waker().wake_by_ref();
    Poll::Pending
}

/// Lets the tasks that are runnable go first. hyper polls a body again before its task returns, so
/// returning `Pending` once is not enough.
#[derive(Clone, Copy)]
pub struct TaskYield {
    poll_count: u64,
}

impl TaskYield {
    /// Wakes the calling task. The caller must return `Pending` until [`Self::has_ended`].
    pub fn begin(context: &mut Context<'_>) -> Self {
        context.waker().wake_by_ref();
        let poll_count = WORKER.with_borrow(|worker| worker.poll_count);
        Self { poll_count }
    }

    /// Returns whether the poll that began it is over.
    pub fn has_ended(self) -> bool {
        WORKER
            .with_borrow(|worker| worker.running.is_none() || worker.poll_count != self.poll_count)
    }
}

/// Yields once if the worker's time slice has ended.
pub fn yield_after_slice() -> impl Future<Output = ()> {
    let mut has_polled = false;
    poll_fn(
        move |context| match std::mem::replace(&mut has_polled, true) {
            true => Poll::Ready(()),
            false => poll_slice(context),
        },
    )
}
