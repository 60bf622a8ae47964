//! Event counters. They include the events that are aggregated in the log.

use std::iter::zip;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::event::{Decision, Event, EventKind};
use crate::base::refusal::Reason;

/// The inclusive upper bounds, in seconds, of the request duration histogram's buckets.
pub const DURATION_BOUNDS: [f64; 10] = [
    0.001,
    0.005,
    0.025,
    0.1,
    0.25,
    1.0,
    2.5,
    10.0,
    60.0,
    f64::INFINITY,
];

/// One sandbox's events since the engine started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Counters {
    pub injected: u64,
    pub forwarded: u64,
    /// Requests, lookups and connections.
    pub rejected: u64,
    pub request_bytes: u64,
    pub response_bytes: u64,
    /// The proxy's CPU time for this sandbox.
    #[serde(default)]
    pub cpu_seconds: f64,
}

impl Counters {
    /// Adds each counter of `other` to `self`, saturating at the maximum.
    pub fn add(&mut self, other: &Self) {
        self.injected = self.injected.saturating_add(other.injected);
        self.forwarded = self.forwarded.saturating_add(other.forwarded);
        self.rejected = self.rejected.saturating_add(other.rejected);
        self.request_bytes = self.request_bytes.saturating_add(other.request_bytes);
        self.response_bytes = self.response_bytes.saturating_add(other.response_bytes);
        self.cpu_seconds += other.cpu_seconds;
    }
}

/// All sandboxes' events since the engine started.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EngineCounters {
    events: [[u64; Decision::ALL.len()]; EventKind::ALL.len()],
    refusals: [u64; Reason::ALL.len()],
    pub request_bytes: u64,
    pub response_bytes: u64,
    /// The request count of each bucket of [`DURATION_BOUNDS`]. The counts are not cumulative.
    pub requests_by_duration: [u64; DURATION_BOUNDS.len()],
    /// The sum of the durations of all requests.
    pub request_time: Duration,
}

impl EngineCounters {
    /// Returns the number of events of `kind` with `decision`.
    pub fn events(&self, kind: EventKind, decision: Decision) -> u64 {
        self.events[kind as usize][decision as usize]
    }

    /// Returns the number of refusals with `reason`.
    pub fn refusals(&self, reason: Reason) -> u64 {
        self.refusals[reason as usize]
    }

    pub(super) fn record_event(&mut self, event: &Event<'_>) {
        self.events[event.kind as usize][event.decision as usize] += 1;
        if let Some(refusal) = event.refusal {
            self.refusals[refusal.reason as usize] += 1;
        }
        self.request_bytes += event.request_bytes;
        self.response_bytes += event.response_bytes;
        if event.kind == EventKind::Request {
            let seconds = event.duration.as_secs_f64();
            let bucket = DURATION_BOUNDS.partition_point(|&bound| bound < seconds);
            self.requests_by_duration[bucket] += 1;
            self.request_time += event.duration;
        }
    }

    /// Adds each counter of `other` to `self`, saturating at the maximum.
    pub fn add(&mut self, other: &Self) {
        add_elements(self.events.as_flattened_mut(), other.events.as_flattened());
        add_elements(&mut self.refusals, &other.refusals);
        add_elements(&mut self.requests_by_duration, &other.requests_by_duration);
        self.request_bytes = self.request_bytes.saturating_add(other.request_bytes);
        self.response_bytes = self.response_bytes.saturating_add(other.response_bytes);
        self.request_time = self.request_time.saturating_add(other.request_time);
    }
}

fn add_elements(sums: &mut [u64], addends: &[u64]) {
    for (sum, addend) in zip(sums, addends) {
        *sum = sum.saturating_add(*addend);
    }
}
