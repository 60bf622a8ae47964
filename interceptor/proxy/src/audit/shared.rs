//! The state that recording threads share with the writer thread.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::buffer::ThreadBuffers;
use super::event::Event;
use super::health::Health;
use super::journal::Journal;
use super::quota::LogSpace;
use super::sandbox_state::SandboxState;

type RefusalObserver = Box<dyn Fn(&Event<'_>) + Send + Sync>;

#[derive(Default)]
pub(super) struct Shared {
    /// If false, events are only counted.
    pub has_file: bool,
    pub journal: Option<Journal>,
    pub space: LogSpace,
    /// If true, no new journal entry may be opened.
    pub is_closed: AtomicBool,
    pub buffers: ThreadBuffers,
    /// The sandboxes that have aggregated events to flush.
    pub pending_aggregates: Mutex<Vec<Arc<SandboxState>>>,
    pub health: Health,
    /// False while the writer thread is parked.
    pub is_writer_awake: AtomicBool,
    /// Notified by the writer thread after each batch.
    pub activity: tokio::sync::Notify,
    pub refusal_observer: OnceLock<RefusalObserver>,
}
