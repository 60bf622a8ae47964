//! The sandboxes' heap accounts, and the eviction of the largest when their sum exceeds a limit.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::allocator::{GROWTH_BYTES, HeapOwner, MAX_OWNERS};

/// A worker has the limit checked each time it has allocated this much more than it has freed.
const CHECK_INTERVAL_BYTES: usize = 4 << 20;
/// An account of at most this size is never evicted.
const GUARANTEED_BYTES: usize = 1 << 20;
/// How long evicted sandboxes get to free their memory before the next check.
const EVICTION_DELAY: Duration = Duration::from_millis(10);

static ACCOUNTS: Mutex<AccountTable> = Mutex::new(AccountTable {
    evictions: Vec::new(),
    free_indexes: VecDeque::new(),
});
static GROWTH_REPORTED: Notify = Notify::const_new();

struct AccountTable {
    /// The entry at `index` is for `HeapOwner(index + 1)`, and is `None` if that has no account.
    evictions: Vec<Option<Arc<Notify>>>,
    /// Reused in FIFO order, so that the previous account's memory has usually been freed.
    free_indexes: VecDeque<usize>,
}

/// The heap memory that one sandbox's tasks have allocated and that has not been freed.
pub struct HeapAccount {
    index: usize,
    eviction: Arc<Notify>,
}

fn get_owner(index: usize) -> HeapOwner {
    HeapOwner(index as u32 + 1)
}

impl HeapAccount {
    /// Returns a new account, or `None` if the process has the maximum number.
    pub fn open() -> Option<Self> {
        let (mut table, eviction) = (ACCOUNTS.lock(), Arc::new(Notify::new()));
        let index = (table.free_indexes.pop_front()).unwrap_or(table.evictions.len());
        if index + 1 == MAX_OWNERS {
            return None;
        }
        if index == table.evictions.len() {
            table.evictions.push(None);
        }
        table.evictions[index] = Some(eviction.clone());
        Some(Self { index, eviction })
    }

    /// Returns the owner as which the sandbox's tasks allocate.
    pub fn owner(&self) -> HeapOwner {
        get_owner(self.index)
    }

    /// Returns when the sandbox must free its memory. Only one task may wait.
    pub async fn wait_for_eviction(&self) {
        self.eviction.notified().await;
    }
}

impl Drop for HeapAccount {
    fn drop(&mut self) {
        let mut table = ACCOUNTS.lock();
        table.evictions[self.index] = None;
        table.free_indexes.push_back(self.index);
    }
}

/// Wakes [`enforce_limit`] if this thread's allocations have grown enough since it last did.
pub fn report_growth() {
    if GROWTH_BYTES.get() >= CHECK_INTERVAL_BYTES {
        GROWTH_BYTES.set(0);
        GROWTH_REPORTED.notify_one();
    }
}

/// Returns the size of each account, by index.
fn list_sizes(table: &AccountTable) -> Vec<usize> {
    let get_size = |index| get_owner(index).get_bytes();
    (0..table.evictions.len()).map(get_size).collect()
}

/// Returns the sum of all accounts.
pub fn get_total_bytes() -> usize {
    list_sizes(&ACCOUNTS.lock()).iter().sum()
}

/// Evicts the largest accounts whenever the sum of all exceeds `max_bytes`. It never returns.
pub async fn enforce_limit(max_bytes: usize) {
    loop {
        GROWTH_REPORTED.notified().await;
        if evict_largest(max_bytes) {
            tokio::time::sleep(EVICTION_DELAY).await;
        }
    }
}

/// Returns whether it evicted any account.
fn evict_largest(max_bytes: usize) -> bool {
    let table = ACCOUNTS.lock();
    let indexes = select_evictions(&list_sizes(&table), max_bytes);
    let evictions = indexes.iter().flat_map(|index| &table.evictions[*index]);
    evictions.for_each(|eviction| eviction.notify_one());
    !indexes.is_empty()
}

/// Returns the indexes of the largest `sizes`, as many as must go for the rest to fit `max_bytes`.
fn select_evictions(sizes: &[usize], max_bytes: usize) -> Vec<usize> {
    let mut total_bytes: usize = sizes.iter().sum();
    let mut indexes = Vec::new();
    if total_bytes > max_bytes {
        indexes.extend((0..sizes.len()).filter(|index| sizes[*index] > GUARANTEED_BYTES));
        indexes.sort_by_key(|index| Reverse(sizes[*index]));
    }
    let mut selected = Vec::new();
    for index in indexes {
        if total_bytes <= max_bytes {
            break;
        }
        total_bytes -= sizes[index];
        selected.push(index);
    }
    selected
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn eviction_selects_largest_accounts_above_guarantee() {
        let sizes = [5, 1, 30, 20].map(|mebibytes| mebibytes << 20);
        for (max_mebibytes, expected) in [(56, &[][..]), (55, &[2]), (25, &[2, 3]), (0, &[2, 3, 0])]
        {
            assert_eq!(select_evictions(&sizes, max_mebibytes << 20), expected);
        }
    }
}
