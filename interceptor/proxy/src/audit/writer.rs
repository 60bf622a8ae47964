//! The thread that moves lines from the thread buffers to the log file.

use std::fs::File;
use std::io;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use super::buffer::Batch;
use super::file::{LogFile, Position};
use super::journal;
use super::shared::Shared;

/// The maximum time between writes while the writer is awake. A parked writer writes immediately.
const BATCH_INTERVAL: Duration = Duration::from_millis(100);
/// With a batch interval before and after it, an aggregated event is written within 1 second.
const AGGREGATION_INTERVAL: Duration = Duration::from_millis(750);

pub(super) enum Command {
    /// Write the buffered lines now.
    Drain,
    /// Reopen the log file.
    Reopen,
    /// Log the entries of this locked journal, whose owner has exited.
    Recover(File),
    /// Write all lines and aggregates, and then reply.
    Flush(Sender<()>),
}

/// Sends commands to the writer thread, which flushes and exits when the last handle is dropped.
#[derive(Clone)]
pub(super) struct WriterHandle {
    pub shared: Arc<Shared>,
    commands: Sender<Command>,
}

impl WriterHandle {
    /// Starts the thread that writes the buffers of `shared` to `file`.
    pub fn spawn(shared: Arc<Shared>, file: Option<LogFile>) -> io::Result<Self> {
        let (commands, receiver) = mpsc::channel();
        let writer = Writer::new(Arc::clone(&shared), file);
        std::thread::Builder::new()
            .name("audit".into())
            .spawn(move || writer.run(&receiver))?;
        Ok(Self { shared, commands })
    }

    /// Wakes the writer thread if it is parked.
    pub fn wake(&self) {
        let is_awake = &self.shared.is_writer_awake;
        // The load avoids a write to a cache line that all recording threads share.
        if !is_awake.load(SeqCst) && !is_awake.swap(true, SeqCst) {
            self.send(Command::Drain);
        }
    }

    /// Sends `command`. If the writer thread has exited, the log becomes unwritable.
    pub fn send(&self, command: Command) {
        if self.commands.send(command).is_err() {
            self.shared.health.set_failing(true);
        }
    }
}

struct Writer {
    shared: Arc<Shared>,
    file: Option<LogFile>,
    /// Drained and not yet written. No further lines are drained until it is written.
    pending_batch: Batch,
    /// The file that the journal names as the destination of `pending_batch`.
    batch_file_id: Option<(u64, u64)>,
    /// The end of the log before the previous write, for detecting rotation.
    last_end: Position,
    dead_journals: Vec<File>,
    aggregation_deadline: Option<Instant>,
}

impl Writer {
    fn new(shared: Arc<Shared>, file: Option<LogFile>) -> Self {
        if let Some(file) = &file {
            shared.space.set_free_bytes(file.get_free_bytes());
        }
        Self {
            shared,
            file,
            pending_batch: Batch::default(),
            batch_file_id: None,
            last_end: Position::default(),
            dead_journals: Vec::new(),
            aggregation_deadline: None,
        }
    }

    fn run(mut self, commands: &Receiver<Command>) {
        let mut timeout = Duration::MAX;
        loop {
            let command = commands.recv_timeout(timeout);
            timeout = BATCH_INTERVAL;
            match command {
                Ok(Command::Drain) => self.write_batch(false),
                Err(RecvTimeoutError::Timeout) if self.try_park() => timeout = Duration::MAX,
                Err(RecvTimeoutError::Timeout) => self.write_batch(false),
                Ok(Command::Reopen) => {
                    if let Some(file) = &mut self.file {
                        file.close();
                    }
                    self.write_batch(false);
                }
                Ok(Command::Recover(journal_file)) => {
                    self.dead_journals.push(journal_file);
                    self.write_batch(false);
                }
                Ok(Command::Flush(done_sender)) => {
                    self.write_batch(true);
                    done_sender.send(()).ok();
                }
                Err(RecvTimeoutError::Disconnected) => return self.write_batch(true),
            }
            self.shared.activity.notify_one();
        }
    }

    /// Returns true, and marks the writer as parked, if it has no work. The next recorded event
    /// then sends a command.
    fn try_park(&self) -> bool {
        let shared = &self.shared;
        shared.is_writer_awake.store(false, SeqCst);
        let is_idle = shared.health.is_writable()
            && !shared.space.has_blocked_sandbox()
            && shared.buffers.is_empty()
            && shared.pending_aggregates.lock().is_empty();
        if !is_idle {
            shared.is_writer_awake.store(true, SeqCst);
        }
        is_idle
    }

    fn write_batch(&mut self, flushes_all_aggregates: bool) {
        let shared = Arc::clone(&self.shared);
        let result: io::Result<()> = shared.health.run_with_stall_detection(|| {
            if !self.pending_batch.text.is_empty() {
                self.write_pending_batch()?;
            }
            self.recover_dead_journals()?;
            self.flush_aggregates(flushes_all_aggregates);
            self.pending_batch = shared.buffers.drain();
            self.batch_file_id = None;
            shared.health.set_backlogged(false);
            self.write_pending_batch()
        });
        match (self.shared.health.set_failing(result.is_err()), result) {
            (false, Err(error)) => {
                tracing::error!("requests are refused until the audit log is writable: {error}");
            }
            (true, Ok(())) => tracing::info!("the audit log is writable again"),
            _ => {}
        }
    }

    fn write_pending_batch(&mut self) -> io::Result<()> {
        let (shared, batch) = (&self.shared, &mut self.pending_batch);
        if let Some(file) = &mut self.file {
            let end = file.get_end()?;
            let last_end = mem::replace(&mut self.last_end, end);
            let is_rotated = end.file_id != last_end.file_id || end.offset < last_end.offset;
            if is_rotated && last_end != Position::default() {
                shared.space.reset_usage();
            }
            // A retry keeps the first attempt's position, since that may have written some lines.
            if let Some(journal) = &shared.journal
                && self.batch_file_id.replace(end.file_id) != Some(end.file_id)
            {
                journal.begin_write(end, &batch.slots);
            }
            file.append(&mut batch.text)?;
            if let Some(journal) = &shared.journal {
                journal.end_write(&batch.slots);
            }
            shared.space.set_free_bytes(file.get_free_bytes());
        }
        *batch = Batch::default();
        Ok(())
    }

    fn recover_dead_journals(&mut self) -> io::Result<()> {
        while let (Some(journal_file), Some(file)) = (self.dead_journals.last(), &mut self.file) {
            journal::recover(journal_file, file)?;
            // The file is deleted only at a start, so its space is freed here.
            journal::shrink_journal(journal_file).ok();
            self.dead_journals.pop();
        }
        Ok(())
    }

    /// Buffers a line for each aggregate that is due, or for all of them if `flushes_all`.
    fn flush_aggregates(&mut self, flushes_all: bool) {
        let (shared, now) = (&self.shared, Instant::now());
        let mut pending = shared.pending_aggregates.lock();
        if pending.is_empty() {
            self.aggregation_deadline = None;
            return;
        }
        let deadline = *self
            .aggregation_deadline
            .get_or_insert(now + AGGREGATION_INTERVAL);
        if !flushes_all && now < deadline {
            return;
        }
        self.aggregation_deadline = None;
        let due_sandboxes: Vec<_> = pending
            .extract_if(.., |sandbox| {
                flushes_all || sandbox.try_begin_flush(&shared.space, now)
            })
            .collect();
        drop(pending);
        let mut buffer = shared.buffers.lock_local();
        for sandbox in due_sandboxes {
            for record in sandbox.aggregator.take_records() {
                let length = buffer.push(&record, shared.journal.as_ref(), None);
                shared.space.charge(&sandbox.usage, length);
            }
        }
    }
}
