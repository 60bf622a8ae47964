//! Aggregates similar events into one line with a `count`.

use std::time::SystemTime;

use parking_lot::Mutex;

use super::record::Record;

/// The number of aggregates after which a sandbox's new hosts are counted under [`OTHER_HOSTS`].
const MAX_HOSTS: usize = 32;
const OTHER_HOSTS: &str = "*";

/// One sandbox's aggregates: a record for each combination of kind, decision, reason and host.
#[derive(Default)]
pub(super) struct EventAggregator(Mutex<Vec<Record<'static>>>);

/// True if the aggregator was empty, so that the caller must schedule a flush.
#[must_use]
pub(super) struct NeedsFlush(pub bool);

impl EventAggregator {
    /// Adds `record` to a matching aggregate. Returns false if there is none.
    pub fn try_merge(&self, record: &Record<'_>) -> bool {
        try_merge_into(&mut self.0.lock(), record)
    }

    /// Creates an empty aggregate for the repeats of `record`, which has been logged separately.
    pub fn track(&self, record: Record<'_>) -> NeedsFlush {
        let mut aggregates = self.0.lock();
        let was_empty = aggregates.is_empty();
        if aggregates.len() < MAX_HOSTS {
            aggregates.push(record.into_owned());
        }
        NeedsFlush(was_empty)
    }

    /// Counts `record`, which has no separate line. Beyond `MAX_HOSTS`, its host is omitted and its
    /// reason is retained.
    pub fn add(&self, mut record: Record<'_>) -> NeedsFlush {
        let mut aggregates = self.0.lock();
        let was_empty = aggregates.is_empty();
        if try_merge_into(&mut aggregates, &record) {
            return NeedsFlush(was_empty);
        }
        if aggregates.len() >= MAX_HOSTS {
            remove_host(&mut record);
        }
        if !try_merge_into(&mut aggregates, &record) {
            record.count = Some(1);
            aggregates.push(record.into_owned());
        }
        NeedsFlush(was_empty)
    }

    /// Removes all aggregates, and returns those that counted at least one event.
    pub fn take_records(&self) -> Vec<Record<'static>> {
        let mut aggregates = std::mem::take(&mut *self.0.lock());
        aggregates.retain(|aggregate| aggregate.count.is_some());
        let now = SystemTime::now();
        for aggregate in &mut aggregates {
            aggregate.time = now;
        }
        aggregates
    }
}

/// Replaces the host of `record` with [`OTHER_HOSTS`], and clears the fields that depend on it.
pub(super) fn remove_host(record: &mut Record<'_>) {
    record.host = OTHER_HOSTS.into();
    record.service = None;
    record.remedy = None;
}

/// Adds `record` to the matching element of `aggregates`. Returns false if there is none.
fn try_merge_into(aggregates: &mut [Record<'static>], record: &Record<'_>) -> bool {
    let Some(aggregate) = aggregates.iter_mut().find(|aggregate| {
        (aggregate.kind, aggregate.decision, aggregate.reason)
            == (record.kind, record.decision, record.reason)
            && aggregate.host == record.host
            && aggregate.subject == record.subject
    }) else {
        return false;
    };
    match &mut aggregate.count {
        Some(count) => {
            *count += 1;
            aggregate.request_bytes += record.request_bytes;
            aggregate.response_bytes += record.response_bytes;
        }
        None => {
            *aggregate = record.clone().into_owned();
            aggregate.count = Some(1);
        }
    }
    true
}
