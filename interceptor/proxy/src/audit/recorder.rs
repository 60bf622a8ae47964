//! Records the events of one sandbox, within its rate limits and quotas.

use std::sync::atomic::{
    AtomicU64,
    Ordering::{Relaxed, SeqCst},
};
use std::sync::{Arc, OnceLock};

use super::aggregate::{self, NeedsFlush};
use super::counters::Counters;
use super::event::{Decision, Event, EventKind, LifecycleEvent, SandboxIdentity};
use super::journal::{Slot, count_blocks};
use super::record::Record;
use super::sandbox_state::SandboxState;
use super::writer::{Command, WriterHandle};
use crate::base::rate_limiter::RateLimiter;
use crate::base::refusal::{Reason, Refusal};

/// A thread buffer of this size is drained without waiting for the batch interval.
const FLUSH_THRESHOLD_BYTES: usize = 256 << 10;
/// The lower bound of that threshold when the file system is almost full.
const MIN_FLUSH_THRESHOLD_BYTES: u64 = 4096;
/// A thread buffer of this size means that writes are too slow, so new requests are refused.
const BACKLOG_BYTES: usize = 8 << 20;
/// Beyond this size, traffic events without an [`AuditEntry`] are aggregated.
pub(super) const MAX_BUFFER_BYTES: usize = 16 << 20;

/// One sandbox's interface to the audit log.
pub struct AuditRecorder {
    /// In a separate `Arc`, so that sandboxes do not contend for one reference count.
    writer: Arc<WriterHandle>,
    initial_identity: SandboxIdentity,
    /// Set when an unbound sandbox gets its subject, which happens once.
    bound_identity: OnceLock<SandboxIdentity>,
    sandbox: Arc<SandboxState>,
    /// `PlaceholderMisuse` and `SecretReflected` have separate limiters, so that a flood of other
    /// refusals cannot suppress their lines.
    misuse_limiter: RateLimiter,
    reflection_limiter: RateLimiter,
    other_refusal_limiter: RateLimiter,
    decision_counts: [AtomicU64; Decision::ALL.len()],
    request_bytes: AtomicU64,
    response_bytes: AtomicU64,
}

/// An operation in progress, which gets exactly one line. If it is dropped without
/// [`AuditRecorder::finish`], or the process dies, the line is the event that was passed to
/// [`AuditRecorder::begin`].
#[must_use]
pub struct AuditEntry(Option<OpenEntry>);

struct OpenEntry {
    writer: Arc<WriterHandle>,
    sandbox: Arc<SandboxState>,
    slot: Slot,
    block_count: usize,
}

impl OpenEntry {
    /// Releases the entry's blocks from the sandbox's quota, and returns its slot.
    fn close(&self) -> Slot {
        (self.sandbox.open_block_count).fetch_sub(self.block_count, Relaxed);
        self.slot
    }
}

impl Drop for AuditEntry {
    fn drop(&mut self) {
        if let Some(entry) = self.0.take()
            && let Some(journal) = &entry.writer.shared.journal
        {
            (entry.writer.shared.buffers.lock_local()).push_open_entry(journal, entry.close());
            entry.writer.wake();
        }
    }
}

impl AuditRecorder {
    pub(super) fn new(
        writer: WriterHandle,
        identity: &SandboxIdentity,
        refusals_per_second: u32,
    ) -> Self {
        Self {
            writer: Arc::new(writer),
            initial_identity: identity.clone(),
            bound_identity: OnceLock::new(),
            sandbox: Arc::default(),
            misuse_limiter: RateLimiter::new(refusals_per_second),
            reflection_limiter: RateLimiter::new(refusals_per_second),
            other_refusal_limiter: RateLimiter::new(refusals_per_second),
            decision_counts: Default::default(),
            request_bytes: AtomicU64::new(0),
            response_bytes: AtomicU64::new(0),
        }
    }

    fn identity(&self) -> &SandboxIdentity {
        self.bound_identity.get().unwrap_or(&self.initial_identity)
    }

    /// Uses `identity` for all later events, if it gives the sandbox its first subject.
    pub fn bind_identity(&self, identity: &SandboxIdentity) {
        if self.initial_identity.subject.is_none() && identity.subject.is_some() {
            self.bound_identity.get_or_init(|| identity.clone());
        }
    }

    /// Journals `event` for an operation that is about to go upstream. On an error, the caller must
    /// refuse the operation.
    pub fn begin(&self, event: &Event<'_>) -> Result<AuditEntry, Refusal> {
        self.check_writable()?;
        let shared = &self.writer.shared;
        let Some(journal) = &shared.journal else {
            return Ok(AuditEntry(None));
        };
        let open_block_count = &self.sandbox.open_block_count;
        // As with log space, refuse the largest consumer while blocks remain for other sandboxes.
        let used_block_count = open_block_count.load(Relaxed);
        if used_block_count > journal.count_available_blocks() {
            return Err(Reason::LimitExceeded.with_message(format!(
                "the sandbox's requests in flight use {used_block_count} blocks of the audit \
                 journal, which is more than remain available"
            )));
        }
        let record = Record {
            incomplete: true,
            ..Record::new(self.identity(), event)
        };
        let mut buffer = shared.buffers.lock_local();
        if shared.is_closed.load(SeqCst) {
            return Err(create_unwritable_refusal());
        }
        let (slot, length) = buffer
            .open_entry(&record, journal)
            .ok_or_else(create_unwritable_refusal)?;
        let block_count = count_blocks(length);
        open_block_count.fetch_add(block_count, Relaxed);
        Ok(AuditEntry(Some(OpenEntry {
            writer: Arc::clone(&self.writer),
            sandbox: Arc::clone(&self.sandbox),
            slot,
            block_count,
        })))
    }

    /// Logs `event` as the outcome of `entry`. It is never aggregated or dropped.
    pub fn finish(&self, mut entry: AuditEntry, event: &Event<'_>) {
        self.update_counters(event);
        let open_slot = entry.0.take().map(|entry| entry.close());
        self.push_line(&Record::new(self.identity(), event), open_slot, usize::MAX);
        if let (Some(refusal), Some(observer)) =
            (event.refusal, self.writer.shared.refusal_observer.get())
            && self.get_rate_limiter(refusal.reason).try_acquire()
        {
            observer(event);
        }
    }

    /// Logs `event`, which has no [`AuditEntry`]. It may be aggregated, so it must not have used a
    /// credential.
    pub fn record(&self, event: &Event<'_>) {
        self.update_counters(event);
        let record = Record::new(self.identity(), event);
        match event.refusal {
            Some(refusal) => self.record_refusal(event, record, refusal.reason),
            None => {
                if !self.try_push_line(&record) {
                    self.schedule_flush(self.sandbox.aggregator.add(record));
                }
            }
        }
    }

    /// Logs `event`, for `service` if it concerns only one. No counter or metric includes it.
    pub fn record_lifecycle(&self, event: LifecycleEvent, service: Option<&str>) {
        let record = Record::from_lifecycle(self.identity(), event, service);
        self.push_line(&record, None, usize::MAX);
    }

    /// Sets the `rate` above which refusals are aggregated.
    pub fn set_refusals_per_second(&self, rate: u32) {
        for limiter in [
            &self.misuse_limiter,
            &self.reflection_limiter,
            &self.other_refusal_limiter,
        ] {
            limiter.set_rate(rate);
        }
    }

    /// Returns whether the log is writable. While it is not, no request may go upstream.
    pub fn is_writable(&self) -> bool {
        self.writer.shared.health.is_writable()
    }

    /// Fails if the log is not writable, or if this sandbox exceeds its quota of log space.
    pub fn check_writable(&self) -> Result<(), Refusal> {
        if !self.is_writable() {
            return Err(create_unwritable_refusal());
        }
        match self.writer.shared.space.find_excess(&self.sandbox.usage) {
            None => Ok(()),
            Some(bytes) => Err(Reason::LimitExceeded.with_message(format!(
                "the sandbox's events take {bytes} bytes of the audit log, which is more than its \
                 file system has free; the operator must rotate the log or free space"
            ))),
        }
    }

    /// Returns this sandbox's counters.
    pub fn counters(&self) -> Counters {
        let count = |decision: Decision| self.decision_counts[decision as usize].load(Relaxed);
        Counters {
            injected: count(Decision::Injected),
            forwarded: count(Decision::Forwarded),
            rejected: count(Decision::Rejected),
            request_bytes: self.request_bytes.load(Relaxed),
            response_bytes: self.response_bytes.load(Relaxed),
            ..Counters::default()
        }
    }

    fn update_counters(&self, event: &Event<'_>) {
        self.decision_counts[event.decision as usize].fetch_add(1, Relaxed);
        self.request_bytes.fetch_add(event.request_bytes, Relaxed);
        self.response_bytes.fetch_add(event.response_bytes, Relaxed);
        self.writer
            .shared
            .buffers
            .lock_local()
            .counters
            .record_event(event);
    }

    fn get_rate_limiter(&self, reason: Reason) -> &RateLimiter {
        match reason {
            Reason::PlaceholderMisuse => &self.misuse_limiter,
            Reason::SecretReflected => &self.reflection_limiter,
            _ => &self.other_refusal_limiter,
        }
    }

    fn record_refusal(&self, event: &Event<'_>, mut record: Record<'_>, reason: Reason) {
        let SandboxState {
            aggregator, usage, ..
        } = &*self.sandbox;
        if self.writer.shared.space.find_excess(usage).is_some() {
            aggregate::remove_host(&mut record);
            record.path = "".into();
            return self.schedule_flush(aggregator.add(record));
        }
        let aggregates_repeats =
            event.kind != EventKind::Request && event.decision == Decision::Rejected;
        if aggregates_repeats && aggregator.try_merge(&record) {
            return;
        }
        // While the log is unwritable, buffer space is reserved for requests that went upstream.
        let is_allowed_line = self.is_writable() && self.get_rate_limiter(reason).try_acquire();
        if !is_allowed_line || !self.try_push_line(&record) {
            return self.schedule_flush(aggregator.add(record));
        }
        if aggregates_repeats {
            self.schedule_flush(aggregator.track(record));
        }
        if let Some(observer) = self.writer.shared.refusal_observer.get() {
            observer(event);
        }
    }

    /// Queues the line of `record`. Returns false if the buffer has reached `MAX_BUFFER_BYTES`.
    fn try_push_line(&self, record: &Record<'_>) -> bool {
        self.push_line(record, None, MAX_BUFFER_BYTES)
    }

    /// Queues the line of `record`, which replaces the journal entry at `open_slot`. Returns false
    /// if this thread's buffer already holds `max_buffer_bytes`.
    fn push_line(
        &self,
        record: &Record<'_>,
        open_slot: Option<Slot>,
        max_buffer_bytes: usize,
    ) -> bool {
        let shared = &self.writer.shared;
        if !shared.has_file {
            return true;
        }
        let mut buffer = shared.buffers.lock_local();
        let buffered_bytes = buffer.lines.byte_count();
        if buffered_bytes >= BACKLOG_BYTES {
            shared.health.set_backlogged(true);
        }
        if buffered_bytes >= max_buffer_bytes {
            return false;
        }
        let journal = shared.journal.as_ref();
        let length = buffer.push(record, journal, open_slot);
        drop(buffer);
        shared.space.charge(&self.sandbox.usage, length);
        // Smaller batches keep a small journal from filling, and keep a low `free_bytes` current.
        let batch_bytes = (shared.space.free_bytes() / 32)
            .clamp(MIN_FLUSH_THRESHOLD_BYTES, FLUSH_THRESHOLD_BYTES as u64)
            as usize;
        let batch_bytes = journal.map_or(batch_bytes, |journal| {
            journal.max_batch_bytes().min(batch_bytes)
        });
        if (buffered_bytes + 1..=buffered_bytes + length).contains(&batch_bytes) {
            self.writer.send(Command::Drain);
        }
        self.writer.wake();
        true
    }

    /// Registers this sandbox's aggregator with the writer, if `needs_flush`.
    fn schedule_flush(&self, NeedsFlush(needs_flush): NeedsFlush) {
        if needs_flush {
            self.writer
                .shared
                .pending_aggregates
                .lock()
                .push(Arc::clone(&self.sandbox));
            self.writer.wake();
        }
    }
}

fn create_unwritable_refusal() -> Refusal {
    Reason::CredentialUnavailable
        .with_message("the audit log is not writable; requests are refused until it is")
}
