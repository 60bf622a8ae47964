//! Allocates blocks and stores entries in this process's journal.

use std::fs::File;
use std::io::{self, Read};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use super::format::{
    BLOCK_BYTES, JournalFile, MAX_FILE_BYTES, MAX_LINE_BYTES, Slot, State, count_blocks,
};
use crate::audit::file::Position;

const MIN_FILE_BYTES: u64 = 256 << 10;
/// How many blocks a thread takes from the shared pool beyond its immediate need.
const REFILL_BLOCK_COUNT: usize = 32;

/// The journal that this process owns and writes.
pub struct Journal {
    pub(super) file: JournalFile,
    /// Blocks that were used and then released. Reusing them first keeps few pages resident.
    released_blocks: Mutex<Vec<u32>>,
    /// Excludes the blocks in each thread's [`BlockCache`].
    pub(super) free_block_count: AtomicUsize,
    _lock: File,
}

/// One thread's free blocks.
#[derive(Default)]
pub(crate) struct BlockCache(pub(super) Vec<u32>);

impl Journal {
    /// Initializes the empty `file` as a journal, and locks it. Its size is `max_bytes`, or an
    /// eighth of the free space of its file system if that is less.
    pub fn create(file: File, max_bytes: u64) -> io::Result<Self> {
        file.lock()?;
        let free_bytes = crate::audit::file::get_free_bytes(&file);
        let size = (max_bytes.min(free_bytes / 8)).clamp(MIN_FILE_BYTES, MAX_FILE_BYTES);
        match rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, size) {
            Err(Errno::OPNOTSUPP) => _ = io::copy(&mut io::repeat(0).take(size), &mut &file)?,
            result => result?,
        }
        Ok(Self {
            file: JournalFile::initialize(&file)?,
            released_blocks: Mutex::default(),
            free_block_count: AtomicUsize::new(size as usize / BLOCK_BYTES - 1),
            _lock: file,
        })
    }

    /// Returns how many blocks new entries may take.
    pub(crate) fn count_available_blocks(&self) -> usize {
        let reserved = self.file.block_count() / 4;
        self.free_block_count.load(Relaxed).saturating_sub(reserved)
    }

    /// Returns the size at which a thread buffer must be drained so that the journal does not fill.
    pub(crate) fn max_batch_bytes(&self) -> usize {
        self.file.block_count() * BLOCK_BYTES / 64
    }

    /// Adds an entry for `line`. Returns `None` if the journal is full.
    pub(crate) fn insert(&self, cache: &mut BlockCache, state: State, line: &[u8]) -> Option<Slot> {
        if count_blocks(line.len()) > self.count_available_blocks() {
            return None;
        }
        let start = self.fill_cache(cache, line)?;
        let slot = Slot(cache.0[start]);
        self.file.store(slot, state, line, &cache.0[start..]);
        cache.0.truncate(start);
        Some(slot)
    }

    /// Replaces the line of the open entry at `slot` with its final `line`. If even the reserve is
    /// exhausted, the entry keeps its first line.
    pub(crate) fn finish(&self, cache: &mut BlockCache, slot: Slot, line: &[u8]) {
        let Some(start) = self.fill_cache(cache, line) else {
            return;
        };
        let old_chain = self.file.get_chain(slot);
        (self.file).store(slot, State::Finished, line, &cache.0[start..]);
        cache.0.truncate(start);
        // The first block holds the descriptor, so it stays allocated.
        cache.0.extend(self.file.list_blocks(old_chain).skip(1));
    }

    /// Records that the lines of `slots` are about to be appended to the log at `position`.
    pub(crate) fn begin_write(&self, position: Position, slots: &[Slot]) {
        self.file.begin_write(position, slots.iter().copied());
    }

    /// Removes the entries at `slots`, whose lines are now in the log.
    pub(crate) fn end_write(&self, slots: &[Slot]) {
        self.file.end_write();
        let mut blocks = Vec::new();
        for &slot in slots {
            let chain = self.file.list_blocks(self.file.get_chain(slot));
            blocks.extend(chain.filter(|&index| index != slot.0));
            blocks.push(slot.0);
            self.file.clear(slot);
        }
        let mut released_blocks = self.released_blocks.lock();
        released_blocks.extend(&blocks);
        self.free_block_count.fetch_add(blocks.len(), Relaxed);
    }

    /// Returns the line of the entry at `slot`.
    pub(crate) fn read_line(&self, slot: Slot) -> Vec<u8> {
        self.file
            .read_entry(slot)
            .map_or_else(Vec::new, |entry| entry.line)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.file.read_entries().is_empty()
    }

    /// Makes `cache` end with the blocks for `line`, and returns the index of the first of them.
    fn fill_cache(&self, cache: &mut BlockCache, line: &[u8]) -> Option<usize> {
        if line.len() > MAX_LINE_BYTES {
            return None;
        }
        let block_count = count_blocks(line.len());
        if cache.0.len() < block_count {
            let mut released_blocks = self.released_blocks.lock();
            let count = (block_count + REFILL_BLOCK_COUNT).min(self.free_block_count.load(Relaxed));
            let reused_count = count.min(released_blocks.len());
            let start = released_blocks.len() - reused_count;
            cache.0.extend(released_blocks.drain(start..));
            if reused_count < count {
                let first_unused = self.file.used_block_count();
                let end = first_unused + count - reused_count;
                self.file.set_used_block_count(end);
                cache.0.extend(first_unused as u32..end as u32);
            }
            self.free_block_count.fetch_sub(count, Relaxed);
        }
        cache.0.len().checked_sub(block_count)
    }
}
