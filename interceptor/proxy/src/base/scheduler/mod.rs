//! Shares each worker thread among sandboxes by CPU time, with start-time fair queuing.
//!
//! tokio runs tasks in FIFO order, so a sandbox with 500 runnable tasks would get 500 shares. Each
//! task of a sandbox is therefore wrapped in [`Scheduled`], which charges its polls to the
//! sandbox's [`CpuAccount`].
//!
//! Invariants:
//! - Until a worker has been busy for one time slice, tasks run in tokio's order. That costs two
//!   reads of the monotonic clock for each poll, and no lock, allocation or system call.
//! - After that, a runnable task waits in its account's queue. The dispatcher polls for I/O after
//!   each slice, and runs the first task of the account with the least virtual time.
//! - A worker never sleeps while a task is queued, so one sandbox can use all of an idle host.
//! - Scheduling is cooperative. A loop over a sandbox's input calls [`poll_slice`] between steps,
//!   and work that cannot be divided runs in [`spawn_blocking`].

mod account;
mod clock;
mod task;
#[cfg(test)]
mod tests;
mod worker;

pub use account::CpuAccount;
pub use task::{
    Executor, Scheduled, TaskYield, count_blocking_step, inherit_account, poll_slice, spawn,
    spawn_blocking, yield_after_slice,
};
pub use worker::build_runtime;
