use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::task::JoinHandle;

use super::clock::read_thread_cpu_time;
use super::*;
use crate::base::heap::HeapOwner;

/// Longer than any slice, so that each step is one poll.
const STEP: Duration = Duration::from_millis(2);

fn create_account() -> CpuAccount {
    CpuAccount::new(1, HeapOwner::NONE)
}

fn use_cpu(time: Duration) {
    let started = read_thread_cpu_time();
    while read_thread_cpu_time() - started < time {}
}

/// Spawns `task_count` tasks that never wait. Returns the counter of their steps.
fn spawn_busy_tasks(
    account: &CpuAccount,
    task_count: usize,
) -> (Arc<AtomicUsize>, Vec<JoinHandle<()>>) {
    let step_count = Arc::new(AtomicUsize::new(0));
    let spawn_task = |_| {
        let step_count = step_count.clone();
        tokio::spawn(account.schedule(0, async move {
            loop {
                use_cpu(STEP);
                step_count.fetch_add(1, Relaxed);
                yield_after_slice().await;
            }
        }))
    };
    let tasks = (0..task_count).map(spawn_task).collect();
    (step_count, tasks)
}

async fn wait_for_steps(step_count: &AtomicUsize, min_count: usize) {
    while step_count.load(Relaxed) < min_count {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

#[test]
fn io_of_idle_account_precedes_queued_tasks_of_busy_account() {
    const ROUND_COUNT: usize = 20;
    const BUSY_TASK_COUNT: usize = 200;
    build_runtime().unwrap().block_on(async {
        let (step_count, _) = spawn_busy_tasks(&create_account(), BUSY_TASK_COUNT);
        let exchange_bytes = async {
            let (mut reader, mut writer) = UnixStream::pair().unwrap();
            for _ in 0..ROUND_COUNT {
                let read = spawn(async move { (reader.read(&mut [0; 2]).await.unwrap(), reader) });
                writer.write_u8(0).await.unwrap();
                (_, reader) = read.await.unwrap();
            }
        };
        let neighbor = create_account().schedule(0, exchange_bytes);
        tokio::spawn(neighbor).await.unwrap();
        // In FIFO order, each round would wait for every busy task.
        let step_count = step_count.load(Relaxed);
        assert!((1..BUSY_TASK_COUNT).contains(&step_count), "{step_count}");
    });
}

#[test]
fn share_depends_on_neither_task_count_nor_earlier_use() {
    build_runtime().unwrap().block_on(async {
        let accounts = [create_account(), create_account()];
        let (first_count, _) = spawn_busy_tasks(&accounts[0], 1);
        wait_for_steps(&first_count, 100).await;
        first_count.store(0, Relaxed);
        let (second_count, _) = spawn_busy_tasks(&accounts[1], 50);
        wait_for_steps(&second_count, 100).await;
        let first_count = first_count.load(Relaxed);
        assert!((50..200).contains(&first_count), "{first_count}");
    });
}

#[test]
fn aborted_and_panicking_tasks_do_not_block_queue() {
    build_runtime().unwrap().block_on(async {
        let account = create_account();
        let (aborted_count, tasks) = spawn_busy_tasks(&account, 20);
        let (step_count, _) = spawn_busy_tasks(&account, 1);
        wait_for_steps(&aborted_count, 2).await;
        tasks.iter().for_each(JoinHandle::abort);
        let panicking = tokio::spawn(account.schedule(0, async { panic!("expected") }));
        assert!(panicking.await.unwrap_err().is_panic());
        wait_for_steps(&step_count, 5).await;
    });
}

#[test]
fn account_is_charged_for_child_tasks_and_not_for_time_off_cpu() {
    const SLEEP_TIME: Duration = Duration::from_millis(300);
    let account = create_account();
    let parent = account.schedule(0, async {
        spawn(async { use_cpu(5 * STEP) }).await.unwrap();
        spawn_blocking(|| use_cpu(5 * STEP)).await.unwrap();
        std::thread::sleep(SLEEP_TIME);
    });
    let runtime = build_runtime().unwrap();
    runtime.block_on(runtime.spawn(parent)).unwrap();
    let cpu_time = account.get_cpu_time();
    assert!((9 * STEP..SLEEP_TIME).contains(&cpu_time), "{cpu_time:?}");
}
