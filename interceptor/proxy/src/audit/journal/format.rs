//! The layout of a journal file.
//!
//! The file is an array of blocks, and block 0 is the header. Every other block has a descriptor
//! word, the index of the next block of its chain, and data. An entry is a non-zero descriptor,
//! which points to the chain that holds its line. Each change of an entry is one store to its
//! descriptor, so a process that is killed at any instruction leaves a consistent file.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, compiler_fence};

use crate::audit::file::Position;
use crate::base::mapping::Mapping;

pub const BLOCK_BYTES: usize = 256;
const BLOCK_WORDS: usize = BLOCK_BYTES / 8;
const DESCRIPTOR: usize = 0;
const NEXT_BLOCK: usize = 1;
const DATA: usize = 2;
const DATA_BYTES: usize = (BLOCK_WORDS - DATA) * 8;

/// The words of the header.
const MAGIC: usize = 0;
const USED_BLOCK_COUNT: usize = 1;
const IS_WRITING: usize = 2;
const LOG_DEVICE: usize = 3;
const LOG_INODE: usize = 4;
const LOG_OFFSET: usize = 5;
const VERSION_1: u64 = u64::from_le_bytes(*b"ICJRNL01");

/// The fields of a descriptor, from its lowest bit. The other 24 bits are the line's checksum.
const STATE_BITS: u32 = 2;
const INDEX_BITS: u32 = 20;
const LENGTH_BITS: u32 = 18;
const CHECKSUM_SHIFT: u32 = STATE_BITS + INDEX_BITS + LENGTH_BITS;
pub const MAX_LINE_BYTES: usize = (1 << LENGTH_BITS) - 1;
pub const MAX_FILE_BYTES: u64 = (BLOCK_BYTES as u64) << INDEX_BITS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The operation is in progress. The line is logged only if the operation never finishes.
    Open = 1,
    /// The line is final, and is not in the log.
    Finished = 2,
    /// The line is in the batch that the header describes.
    Writing = 3,
}

/// The index of the block that holds an entry's descriptor.
#[derive(Clone, Copy, Debug)]
pub struct Slot(pub(super) u32);

/// An entry, as read from a journal.
pub struct StoredEntry {
    pub slot: Slot,
    pub state: State,
    pub line: Vec<u8>,
}

/// The location of a line.
#[derive(Clone, Copy)]
pub struct Chain {
    first_block: u32,
    length: usize,
}

pub struct JournalFile(Mapping);

/// Returns the number of blocks that a line of `length` bytes needs.
pub fn count_blocks(length: usize) -> usize {
    length.div_ceil(DATA_BYTES)
}

/// Returns the used length of the journal `file`, or `None` if it has no entry. It doesn't map
/// `file`, so another process that truncates it can't raise SIGBUS in this one.
pub fn measure_used_bytes(file: &File) -> io::Result<Option<u64>> {
    let read_word = |block_index: u64, word_index: usize| {
        let mut word = [0; 8];
        let offset = block_index * BLOCK_BYTES as u64 + word_index as u64 * 8;
        file.read_at(&mut word, offset)
            .map(|_| u64::from_le_bytes(word))
    };
    if ![0, VERSION_1].contains(&read_word(0, MAGIC)?) {
        return Err(io::Error::other("the journal has an unknown format"));
    }
    let max_block_count = file.metadata()?.len().min(MAX_FILE_BYTES) / BLOCK_BYTES as u64;
    let block_count = read_word(0, USED_BLOCK_COUNT)?.min(max_block_count);
    for block_index in 1..block_count {
        if read_word(block_index, DESCRIPTOR)? != 0 {
            return Ok(Some(block_count * BLOCK_BYTES as u64));
        }
    }
    Ok(None)
}

impl JournalFile {
    /// Maps `file`, which must be filled with zeros, and writes the header.
    pub fn initialize(file: &File) -> io::Result<Self> {
        let journal = Self(Mapping::new(file)?);
        publish(&journal.0[MAGIC], VERSION_1);
        Ok(journal)
    }

    /// Maps an existing journal. Returns `None` if `file` has no header.
    pub fn open(file: &File) -> io::Result<Option<Self>> {
        if file.metadata()?.len() < BLOCK_BYTES as u64 {
            return Ok(None);
        }
        let journal = Self(Mapping::new(file)?);
        match journal.0[MAGIC].load(Acquire) {
            0 => Ok(None),
            VERSION_1 => Ok(Some(journal)),
            _ => Err(io::Error::other("the journal has an unknown format")),
        }
    }

    pub fn block_count(&self) -> usize {
        self.0.len() / BLOCK_WORDS
    }

    /// Returns the index from which no block has ever been used.
    pub fn used_block_count(&self) -> usize {
        (self.0[USED_BLOCK_COUNT].load(Acquire) as usize).clamp(1, self.block_count())
    }

    pub fn set_used_block_count(&self, count: usize) {
        publish(&self.0[USED_BLOCK_COUNT], count as u64);
    }

    /// Copies `line` to `blocks`, and then points `slot` to them.
    pub fn store(&self, slot: Slot, state: State, line: &[u8], blocks: &[u32]) {
        let mut checksum = 0;
        for (index, data) in line.chunks(DATA_BYTES).enumerate() {
            let block = self.get_block(blocks[index]);
            let next_block = blocks.get(index + 1).copied().unwrap_or(0);
            block[NEXT_BLOCK].store(next_block.into(), Relaxed);
            let (words, remainder) = data.as_chunks::<8>();
            let mut store_word = |target: &AtomicU64, bytes| {
                let word = u64::from_le_bytes(bytes);
                checksum = update_checksum(checksum, word);
                target.store(word, Relaxed);
            };
            for (target, bytes) in block[DATA..].iter().zip(words) {
                store_word(target, *bytes);
            }
            if !remainder.is_empty() {
                let mut padded = [0; 8];
                padded[..remainder.len()].copy_from_slice(remainder);
                store_word(&block[DATA + words.len()], padded);
            }
        }
        let descriptor = state as u64
            | u64::from(blocks[0]) << STATE_BITS
            | (line.len() as u64) << (STATE_BITS + INDEX_BITS)
            | checksum >> CHECKSUM_SHIFT << CHECKSUM_SHIFT;
        publish(self.get_descriptor(slot), descriptor);
    }

    /// Removes the entry at `slot`.
    pub fn clear(&self, slot: Slot) {
        publish(self.get_descriptor(slot), 0);
    }

    pub fn get_chain(&self, slot: Slot) -> Chain {
        Chain::decode(self.get_descriptor(slot).load(Acquire))
    }

    /// Returns the blocks of `chain`. It ends early at an index that is out of range.
    pub fn list_blocks(&self, chain: Chain) -> impl Iterator<Item = u32> {
        let valid_indices = 1..self.used_block_count();
        let mut next_block = chain.first_block;
        (0..count_blocks(chain.length)).map_while(move |_| {
            let index = next_block;
            valid_indices.contains(&(index as usize)).then(|| {
                next_block = self.get_block(index)[NEXT_BLOCK].load(Relaxed) as u32;
                index
            })
        })
    }

    /// Records that the lines of `slots` are about to be appended to the log, at or after `position`.
    pub fn begin_write(&self, position: Position, slots: impl IntoIterator<Item = Slot>) {
        publish(&self.0[LOG_DEVICE], position.file_id.0);
        publish(&self.0[LOG_INODE], position.file_id.1);
        publish(&self.0[LOG_OFFSET], position.offset);
        publish(&self.0[IS_WRITING], 1);
        for descriptor in slots.into_iter().map(|slot| self.get_descriptor(slot)) {
            publish(descriptor, descriptor.load(Relaxed) | State::Writing as u64);
        }
    }

    /// Records that every line in the state [`State::Writing`] is in the log.
    pub fn end_write(&self) {
        publish(&self.0[IS_WRITING], 0);
    }

    /// Returns the `position` of a write that has begun and not ended.
    pub fn get_unfinished_write(&self) -> Option<Position> {
        let load = |index: usize| self.0[index].load(Acquire);
        (load(IS_WRITING) != 0).then(|| Position {
            file_id: (load(LOG_DEVICE), load(LOG_INODE)),
            offset: load(LOG_OFFSET),
        })
    }

    /// Returns the entries in the order of their lines' `time`. One that fails its checksum,
    /// because its owner is changing it or because of a power failure, is omitted.
    pub fn read_entries(&self) -> Vec<StoredEntry> {
        let slots = (1..self.used_block_count() as u32).map(Slot);
        // A compromised owner could point every descriptor at one long chain.
        let mut remaining_blocks = self.block_count();
        let slots = slots.take_while(|slot| {
            let block_count = count_blocks(self.get_chain(*slot).length);
            let remainder = remaining_blocks.checked_sub(block_count);
            remainder
                .inspect(|count| remaining_blocks = *count)
                .is_some()
        });
        let mut entries: Vec<_> = slots.filter_map(|slot| self.read_entry(slot)).collect();
        entries.sort_by(|left, right| left.line.cmp(&right.line));
        entries
    }

    /// Returns the entry at `slot`, if there is one and it is intact.
    pub fn read_entry(&self, slot: Slot) -> Option<StoredEntry> {
        let descriptor = self.get_descriptor(slot).load(Acquire);
        let state = match descriptor % (1 << STATE_BITS) {
            0 => return None,
            1 => State::Open,
            2 => State::Finished,
            _ => State::Writing,
        };
        let chain = Chain::decode(descriptor);
        let blocks = self.list_blocks(chain);
        let words = blocks.flat_map(|index| &self.get_block(index)[DATA..]);
        let (mut line, mut checksum) = (Vec::new(), 0);
        for word in words.take(chain.length.div_ceil(8)) {
            let word = word.load(Relaxed);
            checksum = update_checksum(checksum, word);
            line.extend(word.to_le_bytes());
        }
        line.truncate(chain.length);
        let is_intact = (checksum ^ descriptor) >> CHECKSUM_SHIFT == 0 && line.ends_with(b"\n");
        is_intact.then_some(StoredEntry { slot, state, line })
    }

    fn get_block(&self, index: u32) -> &[AtomicU64] {
        &self.0[index as usize * BLOCK_WORDS..][..BLOCK_WORDS]
    }

    fn get_descriptor(&self, slot: Slot) -> &AtomicU64 {
        &self.get_block(slot.0)[DESCRIPTOR]
    }
}

impl Chain {
    fn decode(descriptor: u64) -> Self {
        Self {
            first_block: (descriptor >> STATE_BITS) as u32 % (1 << INDEX_BITS),
            length: (descriptor >> (STATE_BITS + INDEX_BITS)) as usize & MAX_LINE_BYTES,
        }
    }
}

/// Stores `value` after all earlier stores of this thread, and before all later ones.
fn publish(word: &AtomicU64, value: u64) {
    word.store(value, Release);
    compiler_fence(SeqCst);
}

fn update_checksum(checksum: u64, word: u64) -> u64 {
    (checksum.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
