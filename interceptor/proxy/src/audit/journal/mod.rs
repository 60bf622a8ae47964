//! A memory-mapped copy of each line that is not yet in the log. It survives `kill -9`.
//!
//! Invariants:
//! - One process owns a journal, and holds an exclusive `flock` on it for as long as it lives.
//! - An operation has an entry from before it goes upstream until its line is in the log.
//! - An entry costs no system call. The file's space is allocated at creation, so a full file system
//!   cannot make a store raise SIGBUS.
//! - A quarter of the blocks is reserved for the final lines of operations that have begun.

mod format;
mod recovery;
mod store;
#[cfg(test)]
mod tests;

pub(super) use format::{Slot, State, count_blocks};
pub(super) use recovery::recover;
pub use recovery::shrink_journal;
pub use recovery::{UnloggedLine, read_unlogged_lines};
pub(super) use store::BlockCache;
pub use store::Journal;
