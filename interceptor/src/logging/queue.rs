//! A bounded message queue with many producers and one consumer, the writer thread.

use std::io::Write;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

const DEFERRAL_POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_QUEUED_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    messages: Vec<Box<[u8]>>,
    queued_bytes: usize,
    dropped_count: u64,
    is_writing: bool,
}

impl State {
    fn is_empty(&self) -> bool {
        self.messages.is_empty() && self.dropped_count == 0
    }
}

impl Queue {
    /// Queues `message`, or only counts it if the queue is full. Never waits for the writer.
    pub fn push(&self, message: &[u8]) {
        let mut state = self.state.lock();
        if state.queued_bytes < MAX_QUEUED_BYTES {
            state.queued_bytes += message.len();
            state.messages.push(message.into());
        } else {
            state.dropped_count += 1;
        }
        self.changed.notify_all();
    }

    /// Waits for messages, and writes those that are queued to `output` once `is_deferred` is false.
    pub fn write_batch(&self, output: &mut impl Write, is_deferred: impl Fn() -> bool) {
        let mut state = self.state.lock();
        self.changed
            .wait_while(&mut state, |state| state.is_empty());
        while is_deferred() {
            self.changed.wait_for(&mut state, DEFERRAL_POLL_INTERVAL);
        }
        let batch = std::mem::take(&mut *state);
        state.is_writing = true;
        drop(state);
        // One write each, so that the output of another process can't split a line.
        for message in batch.messages {
            output.write_all(&message).ok();
        }
        if batch.dropped_count > 0 {
            let summary = format!(
                "interceptor: dropped {} messages, because stderr was not read\n",
                batch.dropped_count
            );
            output.write_all(summary.as_bytes()).ok();
        }
        self.state.lock().is_writing = false;
        self.changed.notify_all();
    }

    /// Waits until the queue is empty and the last batch is written.
    pub fn wait_until_written(&self) {
        let is_busy = |state: &mut State| state.is_writing || !state.is_empty();
        self.changed.wait_while(&mut self.state.lock(), is_busy);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_queue_counts_dropped_messages() {
        let (queue, mut output) = (Queue::default(), Vec::new());
        (0..1030).for_each(|_| queue.push(&[b'x'; 1024]));
        queue.write_batch(&mut output, || false);
        queue.wait_until_written();
        let summary = str::from_utf8(&output[MAX_QUEUED_BYTES..]).unwrap();
        assert!(summary.starts_with("interceptor: dropped 6 messages"));
    }
}
