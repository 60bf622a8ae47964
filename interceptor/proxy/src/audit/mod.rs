//! The audit log: one JSON line for each request, and for refused lookups, refused or relayed
//! connections, and lifecycle events.
//!
//! An [`AuditRecorder`] appends each line to a thread-local buffer. One writer thread drains the
//! buffers to the [`LogFile`], and is parked while they are empty.
//!
//! Invariants:
//! - An operation goes upstream only after [`AuditRecorder::begin`] has succeeded. That fails while
//!   the log is unwritable, or the sandbox exceeds its quota of log or journal space.
//! - With a [`Journal`], each such operation gets exactly one line, even if it is cancelled or the
//!   process is killed. That line is never aggregated or dropped.
//! - Other events are aggregated into lines with a `count` when they repeat, or exceed a rate
//!   limit, the quota or the buffer limit. Counters include every event.
//! - Recording an event performs no file I/O.
//! - Each batch is sorted by time, and no event is in an earlier batch than its cause.
//! - Text from a sandbox is escaped and truncated, and a path is logged without its query.

mod aggregate;
mod buffer;
mod counters;
mod event;
mod file;
mod health;
mod journal;
mod log;
mod quota;
mod record;
mod recorder;
mod sandbox_state;
mod shared;
#[cfg(test)]
mod tests;
mod writer;

pub use counters::{Counters, DURATION_BOUNDS, EngineCounters};
pub use event::{Decision, Event, EventKind, LifecycleEvent, SandboxIdentity};
pub use file::LogFile;
pub use journal::{Journal, UnloggedLine, read_unlogged_lines, shrink_journal};
pub use log::AuditLog;
pub use record::{Record, RecordKind, escape_for_terminal};
pub use recorder::{AuditEntry, AuditRecorder};
