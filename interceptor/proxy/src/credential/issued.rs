//! The secrets that a service has issued recently, so that its responses are scanned for them.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use zeroize::Zeroizing;

use crate::authz::Secret;
use crate::base::rate_limiter::RateLimiter;
use crate::scan::SecretMatcher;

const MAX_SECRET_COUNT: usize = 32;
/// A matcher holds about 15 times as many bytes as its secrets.
const MAX_TOTAL_BYTES: usize = 16 * 1024;
/// Each eviction rebuilds the matcher, and a sandbox may use more secrets than fit.
const EVICTIONS_PER_SECOND: u32 = 4;

/// A service's own recent tokens.
type Tokens = [Zeroizing<String>];

/// The most recent secrets, oldest first, within a bounded count and size.
#[derive(Default)]
pub(crate) struct SecretList(VecDeque<Arc<Secret>>);

impl SecretList {
    /// Adds `secret` unless it is present or too short to scan for. Returns whether it did.
    pub fn insert(&mut self, secret: &Arc<Secret>) -> bool {
        if !self.is_missing(secret) {
            return false;
        }
        while !self.has_capacity_for(secret) {
            self.0.pop_front();
        }
        self.0.push_back(secret.clone());
        true
    }

    /// Returns a matcher for the secrets.
    pub fn build_matcher(&self) -> SecretMatcher {
        Secret::build_matcher([], &self.0)
    }

    fn is_missing(&self, secret: &Secret) -> bool {
        secret.byte_count() >= Secret::MIN_SCANNED_BYTES
            && !self.0.iter().rev().any(|it| it.has_same_text(secret))
    }

    fn has_capacity_for(&self, secret: &Secret) -> bool {
        let total_bytes: usize = self.0.iter().map(|it| it.byte_count()).sum();
        self.0.is_empty()
            || (self.0.len() < MAX_SECRET_COUNT
                && total_bytes + secret.byte_count() <= MAX_TOTAL_BYTES)
    }
}

/// The secrets that one service has recently issued or been sent. It outlives policy updates.
pub(crate) struct IssuedSecrets {
    /// Spares the lock for a service that issues nothing.
    has_secrets: AtomicBool,
    state: Mutex<State>,
    evictions: RateLimiter,
}

#[derive(Default)]
struct State {
    secrets: SecretList,
    /// The matcher for `secrets`, and the service's tokens that it also has.
    matcher: Option<(Arc<SecretMatcher>, Weak<Tokens>)>,
}

impl Default for IssuedSecrets {
    fn default() -> Self {
        Self {
            has_secrets: AtomicBool::new(false),
            state: Mutex::default(),
            evictions: RateLimiter::new(EVICTIONS_PER_SECOND),
        }
    }
}

impl IssuedSecrets {
    /// Adds a `secret` that the service has just issued.
    pub fn insert(&self, secret: &Arc<Secret>) {
        self.insert_locked(&mut self.state.lock(), secret);
    }

    fn insert_locked(&self, state: &mut State, secret: &Arc<Secret>) {
        if state.secrets.insert(secret) {
            state.matcher = None;
            self.has_secrets.store(true, Relaxed);
        }
    }

    /// Returns the matcher for the response to a request that carries the secrets `sent`. It has
    /// those, the service's `tokens`, and if possible the recent secrets. Returns `None` if
    /// `tokens` is all that it would have.
    pub(super) fn get_matcher<'s>(
        &self,
        tokens: &Arc<Tokens>,
        sent: impl Iterator<Item = &'s Arc<Secret>> + Clone,
    ) -> Option<Arc<SecretMatcher>> {
        let sent = sent.filter(|secret| secret.byte_count() >= Secret::MIN_SCANNED_BYTES);
        if !self.has_secrets.load(Relaxed) && sent.clone().next().is_none() {
            return None;
        }
        let token_bytes = tokens.iter().map(|token| token.as_bytes());
        let mut state = self.state.lock();
        for secret in sent.clone() {
            if state.secrets.is_missing(secret)
                && (state.secrets.has_capacity_for(secret) || self.evictions.try_acquire())
            {
                self.insert_locked(&mut state, secret);
            }
        }
        if sent.clone().any(|secret| state.secrets.is_missing(secret)) {
            drop(state);
            return Some(Arc::new(Secret::build_matcher(token_bytes, sent)));
        }
        if let Some((matcher, matcher_tokens)) = &state.matcher
            && std::ptr::addr_eq(matcher_tokens.as_ptr(), Arc::as_ptr(tokens))
        {
            return Some(matcher.clone());
        }
        let matcher = Arc::new(Secret::build_matcher(token_bytes, &state.secrets.0));
        state.matcher = Some((matcher.clone(), Arc::downgrade(tokens)));
        Some(matcher)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::authz::SecretRef;

    const TOKEN: &str = "the-long-lived-token-0123456789";

    fn format_secret(index: usize) -> String {
        format!("issued-secret-{index:08}-suffix")
    }

    fn create_secret(text: String) -> Arc<Secret> {
        Arc::new(Secret::new(SecretRef::allocate(), text.into()))
    }

    #[test]
    fn matcher_has_sent_secret_beyond_capacity() {
        let (issued, tokens) = (
            IssuedSecrets::default(),
            Arc::from([TOKEN.to_owned().into()]),
        );
        for index in 0..3 * MAX_SECRET_COUNT {
            let sent = [create_secret(format_secret(index))];
            let matcher = issued.get_matcher(&tokens, sent.iter()).unwrap();
            assert!(matcher.matches_bytes(format_secret(index).as_bytes()));
            assert!(matcher.matches_bytes(TOKEN.as_bytes()));
        }
        assert_eq!(issued.state.lock().secrets.0.len(), MAX_SECRET_COUNT);
    }

    #[test]
    fn matcher_is_reused_until_a_token_or_secret_changes() {
        let (issued, tokens) = (
            IssuedSecrets::default(),
            Arc::from([TOKEN.to_owned().into()]),
        );
        issued.insert(&create_secret("true".into()));
        assert!(issued.get_matcher(&tokens, [].iter()).is_none());

        issued.insert(&create_secret(format_secret(0)));
        let first = issued.get_matcher(&tokens, [].iter()).unwrap();
        assert!(first.matches_bytes(format_secret(0).as_bytes()));
        let sent = [create_secret(format_secret(0))];
        let second = issued.get_matcher(&tokens, sent.iter()).unwrap();
        assert!(Arc::ptr_eq(&first, &second));

        let rotated = Arc::from(["the-rotated-token-9876543210".to_owned().into()]);
        let third = issued.get_matcher(&rotated, sent.iter()).unwrap();
        assert!(third.matches_bytes(b"the-rotated-token-9876543210"));
    }
}
