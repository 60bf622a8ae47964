//! The times at which sandboxes' captures are checked. An empty schedule has no timer.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::id::SandboxId;

/// A workload controls how long its check takes. The pause after one is this many times as long.
const PAUSE_FACTOR: u32 = 20;
/// Bounds the delay of a check, also after one that a busy host has slowed.
const MAX_PAUSE: Duration = Duration::from_secs(4);

/// At most one pending check for each sandbox.
#[derive(Default)]
pub struct CheckSchedule {
    pending: Mutex<PendingChecks>,
    inserted: Notify,
}

#[derive(Default)]
struct PendingChecks {
    by_deadline: BTreeSet<(Instant, SandboxId)>,
    /// The deadline of each check, and the delay with which it was scheduled.
    by_sandbox: HashMap<SandboxId, (Instant, Duration)>,
    /// The end of the pause after each sandbox's last check.
    pause_ends: HashMap<SandboxId, Instant>,
}

impl PendingChecks {
    fn insert(&mut self, id: SandboxId, mut deadline: Instant, mut delay: Duration) {
        if let Some((old_deadline, old_delay)) = self.by_sandbox.remove(&id) {
            self.by_deadline.remove(&(old_deadline, id.clone()));
            (deadline, delay) = (deadline.min(old_deadline), delay.min(old_delay));
        }
        if let Some(pause_end) = self.pause_ends.get(&id) {
            deadline = deadline.max(*pause_end);
        }
        self.by_deadline.insert((deadline, id.clone()));
        self.by_sandbox.insert(id, (deadline, delay));
    }

    fn get_first_deadline(&self) -> Option<Instant> {
        self.by_deadline.first().map(|(deadline, _)| *deadline)
    }

    fn take_due(&mut self, now: Instant) -> HashMap<SandboxId, Duration> {
        let mut due = HashMap::new();
        if self.get_first_deadline().is_some_and(|it| it <= now) {
            self.pause_ends.retain(|_, pause_end| *pause_end > now);
        }
        while self.get_first_deadline().is_some_and(|it| it <= now)
            && let Some((_, id)) = self.by_deadline.pop_first()
            && let Some((_, delay)) = self.by_sandbox.remove(&id)
        {
            due.insert(id, delay);
        }
        due
    }
}

impl CheckSchedule {
    /// Schedules a check of the sandbox `id` after `delay`. It postpones a pending one only
    /// until the pause after the last check ends.
    pub fn insert(&self, id: SandboxId, delay: Duration) {
        let deadline = Instant::now() + delay;
        self.pending.lock().insert(id, deadline, delay);
        self.inserted.notify_one();
    }

    /// Starts the pause after a check of the sandbox `id` that took `duration`.
    pub fn record_duration(&self, id: &SandboxId, duration: Duration) {
        let pause_end = Instant::now() + MAX_PAUSE.min(duration * PAUSE_FACTOR);
        self.pending.lock().pause_ends.insert(id.clone(), pause_end);
    }

    /// Waits until checks are due, and removes them. Returns the shortest delay with which each was
    /// scheduled.
    pub async fn wait_for_due(&self) -> HashMap<SandboxId, Duration> {
        loop {
            let due = self.pending.lock().take_due(Instant::now());
            if !due.is_empty() {
                return due;
            }
            let deadline = self.pending.lock().get_first_deadline();
            match deadline {
                Some(deadline) => _ = timeout_at(deadline, self.inserted.notified()).await,
                None => self.inserted.notified().await,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeated_insertion_keeps_earliest_deadline_and_shortest_delay() {
        let (mut pending, start) = (PendingChecks::default(), Instant::now());
        let [first, second]: [SandboxId; 2] = ["a", "b"].map(|id| id.parse().unwrap());
        let seconds = Duration::from_secs;
        pending.insert(first.clone(), start + seconds(4), seconds(4));
        pending.insert(first.clone(), start + seconds(5), seconds(1));
        pending.insert(second.clone(), start + seconds(6), seconds(2));

        assert!(pending.take_due(start + seconds(3)).is_empty());
        assert!(pending.take_due(start + seconds(4)) == [(first, seconds(1))].into());
        assert!(pending.take_due(start + seconds(9)) == [(second, seconds(2))].into());
        assert_eq!(pending.get_first_deadline(), None);
    }

    #[test]
    fn slow_check_postpones_only_its_own_sandbox() {
        let schedule = CheckSchedule::default();
        let [slow, other]: [SandboxId; 2] = ["a", "b"].map(|id| id.parse().unwrap());
        let start = Instant::now();
        schedule.record_duration(&slow, Duration::from_secs(1));
        let mut pending = schedule.pending.lock();
        pending.insert(slow, start, Duration::ZERO);
        pending.insert(other.clone(), start, Duration::ZERO);

        assert!(pending.take_due(start) == [(other, Duration::ZERO)].into());
        assert!(pending.get_first_deadline() >= Some(start + MAX_PAUSE));
    }
}
