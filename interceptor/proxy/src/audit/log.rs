//! The process-wide handle of the audit log.

use std::fs::File;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result};

use super::counters::EngineCounters;
use super::event::{Event, SandboxIdentity};
use super::file::LogFile;
use super::journal::Journal;
use super::recorder::AuditRecorder;
use super::shared::Shared;
use super::writer::{Command, WriterHandle};

/// The maximum time for which [`AuditLog::flush`] blocks.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

/// A handle of the audit log. The writer thread runs while a handle or a recorder exists.
#[derive(Clone)]
pub struct AuditLog {
    pub(super) writer: WriterHandle,
}

impl AuditLog {
    /// Appends to `file`, with a copy of each pending line in `journal`. With no file, events are
    /// only counted.
    pub fn new(file: Option<LogFile>, journal: Option<Journal>) -> Result<Self> {
        let shared = Arc::new(Shared {
            has_file: file.is_some(),
            journal: journal.filter(|_| file.is_some()),
            ..Shared::default()
        });
        let writer = WriterHandle::spawn(shared, file)
            .context("cannot start the writer thread of the audit log")?;
        Ok(Self { writer })
    }

    /// Returns the recorder of the sandbox `identity`. Refusals beyond `logged_refusals_per_second`
    /// are aggregated.
    pub fn create_recorder(
        &self,
        identity: &SandboxIdentity,
        logged_refusals_per_second: u32,
    ) -> AuditRecorder {
        AuditRecorder::new(self.writer.clone(), identity, logged_refusals_per_second)
    }

    /// Blocks until all recorded events are written, the write fails, or `FLUSH_TIMEOUT` elapses.
    pub fn flush(&self) {
        let (done_sender, done_receiver) = mpsc::channel();
        self.writer.send(Command::Flush(done_sender));
        if done_receiver.recv_timeout(FLUSH_TIMEOUT).is_err() {
            tracing::error!(
                "flushing the audit log timed out after {FLUSH_TIMEOUT:?}; its last events are not written"
            );
        }
    }

    /// Logs the entries of `journal_file`, whose owner has exited. The caller must have locked it.
    pub fn recover(&self, journal_file: File) {
        self.writer.send(Command::Recover(journal_file));
    }

    /// Calls [`Self::recover`] once the process that owns `journal_file` has ended.
    pub fn recover_after_exit(&self, journal_file: File) -> Result<()> {
        let log = self.clone();
        std::thread::Builder::new()
            .name("audit-recovery".into())
            .spawn(move || match journal_file.lock() {
                Ok(()) => log.recover(journal_file),
                Err(error) => tracing::error!("cannot lock an audit journal: {error}"),
            })
            .context("cannot start the thread that recovers an audit journal")?;
        Ok(())
    }

    /// Refuses new operations from now on. Returns whether the journal is empty.
    pub fn close(&self) -> bool {
        self.writer.shared.is_closed.store(true, Ordering::SeqCst);
        // `AuditRecorder::begin` holds its buffer's lock from checking `is_closed` until its entry
        // is in the journal.
        self.writer.shared.buffers.wait_for_lock_holders();
        self.writer
            .shared
            .journal
            .as_ref()
            .is_none_or(Journal::is_empty)
    }

    /// Reopens the log file, after it has been renamed for rotation.
    pub fn reopen(&self) {
        self.writer.send(Command::Reopen);
    }

    /// Calls `observer` for each refusal within the rate limit that is not aggregated. Only the
    /// first call sets an observer.
    pub fn set_refusal_observer(&self, observer: impl Fn(&Event<'_>) + Send + Sync + 'static) {
        self.writer
            .shared
            .refusal_observer
            .get_or_init(|| Box::new(observer));
    }

    /// Waits until the writer thread has handled events since the previous call returned.
    pub async fn wait_for_activity(&self) {
        self.writer.shared.activity.notified().await;
    }

    /// Returns false while writes fail or stall, or a buffer is backlogged.
    pub fn is_writable(&self) -> bool {
        self.writer.shared.health.is_writable()
    }

    /// Returns the counters of all sandboxes since the log was opened.
    pub fn sum_counters(&self) -> EngineCounters {
        self.writer.shared.buffers.sum_counters()
    }
}
