//! Computes a credential's result at a given time, and when its next fetch is due. No I/O.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::history::SecretHistory;
use super::lease::Lease;
use super::{CredentialError, CredentialState, CredentialValue};

const INITIAL_BACKOFF: Duration = Duration::from_millis(500);
/// The upper bound of the delay between failed fetches.
pub const MAX_BACKOFF: Duration = Duration::from_secs(30);

/// The immutable state of a credential after its latest fetch.
#[derive(Clone)]
pub struct CacheState {
    pub latest: Option<Lease>,
    pub history: SecretHistory,
    pub failure: Option<CredentialError>,
    consecutive_failures: u32,
    fetched_at: SystemTime,
    pub refresh_at: SystemTime,
}

impl CacheState {
    /// Returns the initial state, in which a fetch is due.
    pub fn unfetched() -> Self {
        Self {
            latest: None,
            history: SecretHistory::default(),
            failure: None,
            consecutive_failures: 0,
            fetched_at: SystemTime::UNIX_EPOCH,
            refresh_at: SystemTime::UNIX_EPOCH,
        }
    }

    /// Returns whether a fetch is due at `now`. It is also due if the clock moved backwards.
    pub fn is_due(&self, now: SystemTime) -> bool {
        !(self.fetched_at..self.refresh_at).contains(&now)
    }

    /// Returns whether the source has revoked the credential.
    pub fn is_revoked(&self) -> bool {
        self.failure
            .as_ref()
            .is_some_and(CredentialError::is_revoked)
    }

    /// Returns the public view of this state.
    pub fn get_status(&self) -> CredentialState {
        let lease = self.latest.as_ref().filter(|_| !self.is_revoked());
        CredentialState {
            value: lease.map(|lease| (lease.value.clone(), lease.validity.expires_at)),
            recent_tokens: self.history.secrets().to_vec(),
            is_revoked: self.is_revoked(),
            fresh: Some(self.fetched_at..self.refresh_at),
        }
    }

    /// Returns the latest value, unless it is revoked or has expired at `now`.
    pub fn get_valid_value(&self, now: SystemTime) -> Option<&Arc<CredentialValue>> {
        let lease = self.latest.as_ref().filter(|_| !self.is_revoked())?;
        (now < lease.validity.expires_at).then_some(&lease.value)
    }

    /// Returns the value that is valid at `now`, or else the latest error.
    pub fn resolve(&self, now: SystemTime) -> Result<Arc<CredentialValue>, CredentialError> {
        let expired = || CredentialError::Failed("the fetched token was already expired".into());
        let value = self.get_valid_value(now).cloned();
        value.ok_or_else(|| self.failure.clone().unwrap_or_else(expired))
    }

    /// Returns the state after a fetch that returned `lease` at `now`.
    pub fn with_success(&self, lease: Lease, now: SystemTime) -> Self {
        Self {
            history: self.history.with_newest(&lease.value.token),
            failure: None,
            consecutive_failures: 0,
            fetched_at: now,
            refresh_at: lease.validity.refresh_at,
            latest: Some(lease),
        }
    }

    /// Returns the state after a fetch that failed at `now`, with exponential backoff.
    pub fn with_failure(
        &self,
        failure: CredentialError,
        max_backoff: Duration,
        now: SystemTime,
    ) -> Self {
        let backoff =
            INITIAL_BACKOFF.saturating_mul(2u32.saturating_pow(self.consecutive_failures));
        Self {
            // Only a successful fetch ends a revocation. A broker outage must not.
            failure: if self.is_revoked() && !failure.is_revoked() {
                self.failure.clone()
            } else {
                Some(failure)
            },
            consecutive_failures: self.consecutive_failures.saturating_add(1),
            fetched_at: now,
            refresh_at: now + apply_jitter(backoff.min(max_backoff)),
            ..self.clone()
        }
    }

    /// Returns the same state with a fetch due.
    pub fn with_refresh_due(&self) -> Self {
        Self {
            refresh_at: self.fetched_at,
            ..self.clone()
        }
    }

    /// Marks the latest token as expired.
    pub fn expire_token(&mut self) {
        if let Some(lease) = &mut self.latest {
            lease.validity.expires_at = SystemTime::UNIX_EPOCH;
        }
    }

    /// Returns whether the secrets, `account`, `token_kind`, `stages`, the revocation or the failure
    /// differ in `next`.
    pub fn has_access_changed(&self, next: &Self) -> bool {
        // The first value is always a change: a restored sandbox may have other metadata.
        let [old, new] = [self, next].map(|state| {
            let Lease { value, .. } = state.latest.as_ref()?;
            Some((&value.account, value.token_kind, &value.stages))
        });
        old != new
            || !self.history.has_same_secrets(&next.history)
            || next.is_revoked() != self.is_revoked()
            // A failure can end the validity of the last token.
            || next.failure.is_some() != self.failure.is_some()
    }
}

/// Returns a random duration between half of `period` and `period`, so that sandboxes don't fetch
/// simultaneously.
pub fn apply_jitter(period: Duration) -> Duration {
    let thousandths = (RandomState::new().hash_one(()) % 500) as u32;
    period - period / 1000 * thousandths
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::credential::Token;
    use crate::credential::lease::Validity;

    fn time_at(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000 + seconds)
    }

    fn fetch_token(state: &CacheState, token: &str, now: SystemTime) -> CacheState {
        let lease = Lease {
            value: Arc::new(Token::parse(token.as_bytes()).unwrap().into()),
            validity: Validity::new(now, Duration::from_secs(600), Duration::from_secs(60)),
        };
        state.with_success(lease, now)
    }

    fn outage_error() -> CredentialError {
        CredentialError::Failed("down".into())
    }

    #[test]
    fn token_survives_fetch_failure_until_expiry() {
        let state = fetch_token(&CacheState::unfetched(), "first", time_at(0));
        assert!(!state.is_due(time_at(59)) && state.is_due(time_at(60)));
        let state = state.with_failure(outage_error(), MAX_BACKOFF, time_at(60));
        assert!(state.resolve(time_at(599)).is_ok());
        assert_eq!(state.resolve(time_at(600)).unwrap_err(), outage_error());
        assert!(
            fetch_token(&state, "second", time_at(601))
                .resolve(time_at(601))
                .is_ok()
        );
    }

    #[test]
    fn first_failure_and_recovery_are_access_changes() {
        let valid = fetch_token(&CacheState::unfetched(), "first", time_at(0));
        let failed = valid.with_failure(outage_error(), MAX_BACKOFF, time_at(60));
        assert!(valid.has_access_changed(&failed) && failed.has_access_changed(&valid));
        assert!(!failed.has_access_changed(&failed) && !valid.has_access_changed(&valid));
    }

    #[test]
    fn backoff_doubles_to_maximum_and_resets_on_success() {
        let mut state = CacheState::unfetched();
        for attempt in 0..100 {
            state = state.with_failure(outage_error(), MAX_BACKOFF, time_at(0));
            let delay = state.refresh_at.duration_since(time_at(0)).unwrap();
            let max_delay = (INITIAL_BACKOFF * (1 << attempt.min(10))).min(MAX_BACKOFF);
            assert!(
                (max_delay / 2..=max_delay).contains(&delay),
                "{attempt}: {delay:?}"
            );
        }
        let state = fetch_token(&state, "first", time_at(0)).with_failure(
            outage_error(),
            MAX_BACKOFF,
            time_at(0),
        );
        assert!(state.is_due(time_at(1)));
    }

    #[test]
    fn revocation_persists_until_successful_fetch() {
        let fetched = fetch_token(&CacheState::unfetched(), "first", time_at(0));
        let revoked = fetched.with_failure(
            CredentialError::revoked_by_source(),
            MAX_BACKOFF,
            time_at(1),
        );
        assert!(fetched.has_access_changed(&revoked));
        let status = fetched.get_status();
        assert_eq!(status.value.unwrap().1, time_at(600));
        assert_eq!(status.fresh, Some(time_at(0)..time_at(60)));
        let status = revoked.get_status();
        assert!(status.is_revoked && status.value.is_none());
        assert_eq!(status.recent_tokens[0].expose(), "first");
        let revoked_during_outage = revoked.with_failure(outage_error(), MAX_BACKOFF, time_at(2));
        assert!(!revoked.has_access_changed(&revoked_during_outage));
        assert!(
            revoked_during_outage
                .resolve(time_at(2))
                .unwrap_err()
                .is_revoked()
        );
        let restored = fetch_token(&revoked_during_outage, "second", time_at(3));
        assert!(
            restored.resolve(time_at(3)).is_ok()
                && revoked_during_outage.has_access_changed(&restored)
        );
    }

    #[test]
    fn fetch_is_due_when_clock_moves_backwards() {
        assert!(fetch_token(&CacheState::unfetched(), "first", time_at(100)).is_due(time_at(99)));
    }

    #[test]
    fn history_retains_last_four_distinct_secrets() {
        let mut state = CacheState::unfetched();
        for token in [
            "token-number-one",
            "token-number-two",
            "token-number-3rd",
            "token-number-4th",
            "token-number-5th",
            "token-number-5th",
        ] {
            state = fetch_token(&state, token, time_at(0));
        }
        let tokens = state.get_status().recent_tokens;
        let suffixes = Vec::from_iter(tokens.iter().map(|token| &token.expose()[13..]));
        assert_eq!(suffixes, ["5th", "4th", "3rd", "two"]);
    }
}
