//! A rate limiter that uses the generic cell rate algorithm (GCRA).

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A token bucket with a capacity of one period of tokens. It uses a timer only while a task waits.
#[derive(Debug)]
pub struct RateLimiter {
    epoch: Instant,
    period_nanos: u64,
    nanos_per_token: AtomicU64,
    /// When the bucket will be full again, in nanoseconds since `epoch`.
    full_at: AtomicU64,
    /// Queues the waiting tasks, so that each new token wakes only one.
    queue: tokio::sync::Mutex<()>,
}

impl RateLimiter {
    /// Returns a full bucket that refills at `per_second` tokens per second.
    pub fn new(per_second: u32) -> Self {
        Self::with_period(per_second, Duration::from_secs(1))
    }

    /// Returns a full bucket that refills at `token_count` tokens per `period`.
    pub fn with_period(token_count: u32, period: Duration) -> Self {
        let period_nanos = period.as_nanos() as u64;
        Self {
            epoch: Instant::now(),
            period_nanos,
            nanos_per_token: divide_period(period_nanos, token_count).into(),
            full_at: AtomicU64::new(0),
            queue: tokio::sync::Mutex::new(()),
        }
    }

    /// Changes the refill rate to `token_count` per period. The bucket stays as full as it is.
    pub fn set_rate(&self, token_count: u32) {
        self.nanos_per_token
            .store(divide_period(self.period_nanos, token_count), Relaxed);
    }

    /// Consumes a token if one is available, and returns whether it did.
    pub fn try_acquire(&self) -> bool {
        self.acquire_or_get_delay().is_ok()
    }

    /// Consumes a token, or returns the delay until one is available.
    pub fn acquire_or_get_delay(&self) -> Result<(), Duration> {
        self.try_acquire_at(self.epoch.elapsed())
    }

    /// Waits until a token is available, and consumes it.
    pub async fn acquire(&self) {
        if self.try_acquire() {
            return;
        }
        let _guard = self.queue.lock().await;
        while let Err(delay) = self.acquire_or_get_delay() {
            tokio::time::sleep(delay).await;
        }
    }

    /// Consumes a token at the time `now`, or returns the delay until one is available.
    fn try_acquire_at(&self, now: Duration) -> Result<(), Duration> {
        let now = now.as_nanos() as u64;
        let cost = self.nanos_per_token.load(Relaxed);
        let compute_next_full_at = |full_at: u64| full_at.max(now) + cost;
        self.full_at
            .fetch_update(Relaxed, Relaxed, |full_at| {
                Some(compute_next_full_at(full_at))
                    .filter(|&next_full_at| next_full_at <= now + self.period_nanos)
            })
            .map(drop)
            .map_err(|full_at| {
                Duration::from_nanos(compute_next_full_at(full_at) - now - self.period_nanos)
            })
    }
}

fn divide_period(period_nanos: u64, token_count: u32) -> u64 {
    period_nanos / u64::from(token_count.max(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drain_tokens(limiter: &RateLimiter, at_millis: u64) -> usize {
        let now = Duration::from_millis(at_millis);
        (0..1000)
            .take_while(|_| limiter.try_acquire_at(now).is_ok())
            .count()
    }

    #[test]
    fn bucket_refills_at_rate_up_to_capacity() {
        let limiter = RateLimiter::new(10);
        assert_eq!(drain_tokens(&limiter, 0), 10);
        assert_eq!(
            limiter.try_acquire_at(Duration::from_millis(40)),
            Err(Duration::from_millis(60))
        );
        assert_eq!(drain_tokens(&limiter, 350), 3);
        assert_eq!(drain_tokens(&limiter, 60_000), 10);
        limiter.set_rate(50);
        assert_eq!(drain_tokens(&limiter, 61_000), 50);
    }

    #[tokio::test]
    async fn acquire_waits_for_next_token() {
        let limiter = RateLimiter::new(100);
        for _ in 0..110 {
            limiter.acquire().await;
        }
        assert!(limiter.epoch.elapsed() >= Duration::from_millis(100));
    }
}
