//! A real token in the proxy's memory.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use aws_lc_rs::constant_time::verify_slices_are_equal;
use smallvec::SmallVec;
use zeroize::Zeroizing;

use crate::base::aws_keys::list_secret_parts;
use crate::scan::SecretMatcher;

/// Identifies one credential of one version of one sandbox's policy. It holds no secret bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SecretRef(u64);

impl SecretRef {
    /// Returns a reference that is unique in this process.
    pub fn allocate() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self(NEXT_ID.fetch_add(1, Ordering::Relaxed))
    }
}

/// The secrets of one request. A single one needs no allocation.
pub type Secrets = SmallVec<[Arc<Secret>; 1]>;

/// A token that can't be printed, cloned or serialized. It is zeroed on drop.
pub struct Secret {
    reference: SecretRef,
    text: Zeroizing<String>,
}

impl Secret {
    /// A shorter issued value, such as a cookie of `true`, occurs in ordinary responses.
    pub(crate) const MIN_SCANNED_BYTES: usize = 16;

    /// Returns a secret that only a permit with `reference` can expose.
    pub fn new(reference: SecretRef, text: Zeroizing<String>) -> Self {
        Self { reference, text }
    }

    /// Returns the token if `reference`, which is an injection's, names this secret.
    pub(super) fn expose_to(&self, reference: SecretRef) -> Option<&str> {
        (reference == self.reference).then_some(&self.text)
    }

    /// Returns a session's token, to find the session in its store. Never write it to a request.
    pub(crate) fn expose_session_token(&self) -> &str {
        &self.text
    }

    pub(super) fn reference(&self) -> SecretRef {
        self.reference
    }

    /// Returns the length of the token.
    pub(crate) fn byte_count(&self) -> usize {
        self.text.len()
    }

    /// Returns whether `other` is the same token. SQL can choose a stage's credential, so the time
    /// must not depend on the length of a common prefix.
    pub(crate) fn has_same_text(&self, other: &Self) -> bool {
        const TAIL_BYTES: usize = 32;
        let (own, other) = (self.text.as_bytes(), other.text.as_bytes());
        // The comparison is bytewise, so the tails are compared first.
        let is_equal_from = |start| verify_slices_are_equal(&own[start..], &other[start..]).is_ok();
        own.len() == other.len()
            && is_equal_from(own.len().saturating_sub(TAIL_BYTES))
            && is_equal_from(0)
    }

    /// Returns a matcher for `tokens` and `secrets`.
    pub(crate) fn build_matcher<'t, 's>(
        tokens: impl IntoIterator<Item = &'t [u8]>,
        secrets: impl IntoIterator<Item = &'s Arc<Self>>,
    ) -> SecretMatcher {
        let mut texts = Vec::from_iter(tokens);
        for secret in secrets {
            let parts = list_secret_parts(&secret.text);
            texts.extend(
                parts
                    .filter(|it| it.len() >= Self::MIN_SCANNED_BYTES)
                    .map(str::as_bytes),
            );
        }
        SecretMatcher::new(texts)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Secret").finish_non_exhaustive()
    }
}
