//! Reads an audit log while the engine writes it.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::wait::poll;

#[derive(Clone)]
pub struct AuditLog(PathBuf);

/// Prints the last events of the log when dropped during a panic.
pub(crate) struct DumpOnPanic(pub(crate) AuditLog);

impl Drop for DumpOnPanic {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let text = self.0.text();
            let lines: Vec<_> = text.lines().collect();
            eprintln!(
                "---- audit log\n{}",
                lines[lines.len().saturating_sub(20)..].join("\n")
            );
        }
    }
}

impl AuditLog {
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn text(&self) -> String {
        fs::read_to_string(&self.0).unwrap_or_default()
    }

    /// Returns the traffic events written so far. A running engine may still buffer the latest
    /// ones.
    pub fn events(&self) -> Vec<Value> {
        let mut events = self.parse_lines();
        events.retain(|event| event["kind"] != "lifecycle");
        events
    }

    /// Returns the lifecycle events written so far.
    pub fn lifecycle_events(&self) -> Vec<Value> {
        let mut events = self.parse_lines();
        events.retain(|event| event["kind"] == "lifecycle");
        events
    }

    fn parse_lines(&self) -> Vec<Value> {
        self.text()
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'))
            .map(|line| serde_json::from_str(line).expect(line))
            .collect()
    }

    /// Waits for an event that satisfies `predicate`, and returns the first.
    #[track_caller]
    pub fn wait_for(&self, predicate: impl Fn(&Value) -> bool) -> Value {
        self.wait_for_count(1, predicate).swap_remove(0)
    }

    /// Waits for at least `count` events that satisfy `predicate`, and returns all that do.
    #[track_caller]
    pub fn wait_for_count(&self, count: usize, predicate: impl Fn(&Value) -> bool) -> Vec<Value> {
        let matching = poll(|| {
            let matching: Vec<_> = self.events().into_iter().filter(&predicate).collect();
            (matching.len() >= count).then_some(matching)
        });
        let Some(matching) = matching else {
            panic!("fewer than {count} matching events in:\n{}", self.text());
        };
        matching
    }
}

/// Returns the number of events that `events` stands for, since an aggregated line has a `count`.
pub fn sum_event_counts(events: &[Value]) -> u64 {
    let get_count = |event: &Value| event["count"].as_u64().unwrap_or(1);
    events.iter().map(get_count).sum()
}
