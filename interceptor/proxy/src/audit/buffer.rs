//! Thread-local buffers of serialized lines, and their merge into one batch.

use std::mem;
use std::ops::Range;
use std::time::SystemTime;

use parking_lot::{Mutex, MutexGuard};
use thread_local::ThreadLocal;

use super::counters::EngineCounters;
use super::journal::{BlockCache, Journal, Slot, State};
use super::record::Record;

/// The next buffer is not preallocated if the previous batch exceeded this size.
const MAX_RETAINED_CAPACITY: usize = 512 << 10;

#[derive(Default)]
pub(super) struct ThreadBuffers(ThreadLocal<Mutex<ThreadBuffer>>);

/// One thread's lines and counters. Aligned so that two buffers share no cache line.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct ThreadBuffer {
    pub lines: Lines,
    pub counters: EngineCounters,
    blocks: BlockCache,
}

impl ThreadBuffer {
    /// Queues the line of `record` and copies it to `journal`, where it replaces the entry at
    /// `open_slot` if there is one. Returns the line's length.
    pub fn push(
        &mut self,
        record: &Record<'_>,
        journal: Option<&Journal>,
        open_slot: Option<Slot>,
    ) -> usize {
        let Lines { text, spans, slots } = &mut self.lines;
        let start = text.len();
        record.write(text).expect("writing to memory cannot fail");
        spans.push((record.time, start..text.len()));
        let line = &text[start..];
        match (journal, open_slot) {
            (Some(journal), Some(slot)) => {
                journal.finish(&mut self.blocks, slot, line);
                slots.push(slot);
            }
            (Some(journal), None) => {
                slots.extend(journal.insert(&mut self.blocks, State::Finished, line));
            }
            (None, _) => {}
        }
        line.len()
    }

    /// Adds `record` to `journal` as an open entry. Returns its slot and its line's length.
    pub fn open_entry(&mut self, record: &Record<'_>, journal: &Journal) -> Option<(Slot, usize)> {
        // Serialize after the queued lines and truncate afterwards, to avoid an allocation.
        let text = &mut self.lines.text;
        let start = text.len();
        record.write(text).expect("writing to memory cannot fail");
        let length = text.len() - start;
        let slot = journal.insert(&mut self.blocks, State::Open, &text[start..]);
        text.truncate(start);
        Some((slot?, length))
    }

    /// Queues the line that the open entry at `slot` already has in `journal`.
    pub fn push_open_entry(&mut self, journal: &Journal, slot: Slot) {
        let Lines { text, spans, slots } = &mut self.lines;
        let start = text.len();
        text.extend(journal.read_line(slot));
        spans.push((SystemTime::now(), start..text.len()));
        slots.push(slot);
    }
}

/// Lines sorted by time, and the slots of their journal entries.
#[derive(Default)]
pub(super) struct Batch {
    pub text: Vec<u8>,
    pub slots: Vec<Slot>,
}

#[derive(Default)]
pub(super) struct Lines {
    text: Vec<u8>,
    /// Each line's time and range in `text`.
    spans: Vec<(SystemTime, Range<usize>)>,
    slots: Vec<Slot>,
}

impl Lines {
    /// Removes the lines, and preallocates a quarter more than their size for the next batch.
    fn take(&mut self) -> Self {
        if self.byte_count() > MAX_RETAINED_CAPACITY {
            return mem::take(self);
        }
        let add_headroom = |used: usize| used + used / 4;
        let next = Self {
            text: Vec::with_capacity(add_headroom(self.text.len())),
            spans: Vec::with_capacity(add_headroom(self.spans.len())),
            slots: Vec::with_capacity(add_headroom(self.slots.len())),
        };
        mem::replace(self, next)
    }

    pub fn byte_count(&self) -> usize {
        self.text.len()
    }
}

impl ThreadBuffers {
    /// Locks the calling thread's buffer. Only draining, closing and summing counters contend for
    /// it.
    pub fn lock_local(&self) -> MutexGuard<'_, ThreadBuffer> {
        self.0.get_or_default().lock()
    }

    pub fn sum_counters(&self) -> EngineCounters {
        let mut sum = EngineCounters::default();
        for buffer in self.0.iter() {
            sum.add(&buffer.lock().counters);
        }
        sum
    }

    /// Blocks until each lock on a buffer that was held at the call has been released.
    pub fn wait_for_lock_holders(&self) {
        self.0.iter().for_each(|buffer| drop(buffer.lock()));
    }

    pub fn is_empty(&self) -> bool {
        self.0
            .iter()
            .all(|buffer| buffer.lock().lines.byte_count() == 0)
    }

    /// Empties all buffers, and returns their lines sorted by time.
    pub fn drain(&self) -> Batch {
        // Lock all buffers at once, so that no event is in an earlier batch than its cause.
        let buffers: Vec<_> = self.0.iter().map(Mutex::lock).collect();
        let mut drained: Vec<Lines> = buffers
            .into_iter()
            .map(|mut buffer| buffer.lines.take())
            .filter(|lines| lines.byte_count() > 0)
            .collect();
        let slots = drained
            .iter()
            .flat_map(|lines| &lines.slots)
            .copied()
            .collect();
        if let [only_lines] = &mut drained[..] {
            let text = mem::take(&mut only_lines.text);
            return Batch { text, slots };
        }
        let mut merged = Vec::new();
        for Lines { text, spans, .. } in &drained {
            merged.extend(spans.iter().map(|(time, span)| (time, &text[span.clone()])));
        }
        merged.sort_by_key(|&(time, _)| time);
        let lines: Vec<&[u8]> = merged.into_iter().map(|(_, line)| line).collect();
        let text = lines.concat();
        Batch { text, slots }
    }
}
