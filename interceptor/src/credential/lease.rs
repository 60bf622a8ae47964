//! A fetched value and its validity.
//!
//! Times are wall-clock times, because tokens also expire while the machine is suspended.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use interceptor_proxy::service::CredentialMetadata;

use super::{CredentialValue, Token};

/// Limits the fetch rate when a source keeps returning a token that is about to expire.
const MIN_REFRESH_INTERVAL: Duration = Duration::from_secs(1);

/// The result of a successful fetch.
#[derive(Clone)]
pub struct Lease {
    pub value: Arc<CredentialValue>,
    pub validity: Validity,
}

/// The form of a [`Lease`] that passes to a replacement engine. It holds the token in plain text.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct LeaseHandover {
    token: String,
    metadata: CredentialMetadata,
    validity: Validity,
}

impl LeaseHandover {
    pub(super) fn new(Lease { value, validity }: &Lease) -> Self {
        Self {
            token: value.token.expose().into(),
            metadata: CredentialMetadata {
                account: value.account.clone(),
                token_kind: value.token_kind,
                stages: value.stages.clone(),
            },
            validity: *validity,
        }
    }

    /// Returns `None` if the token is invalid.
    pub(super) fn to_lease(&self) -> Option<Lease> {
        let value = CredentialValue {
            token: Token::parse(self.token.as_bytes()).ok()?,
            account: self.metadata.account.clone(),
            token_kind: self.metadata.token_kind,
            stages: self.metadata.stages.clone(),
        };
        Some(Lease {
            value: Arc::new(value),
            validity: self.validity,
        })
    }
}

impl Drop for LeaseHandover {
    fn drop(&mut self) {
        zeroize::Zeroize::zeroize(&mut self.token);
    }
}

/// When a token must be refreshed, and when it expires. Stored in OAuth lock files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Validity {
    pub refresh_at: SystemTime,
    pub expires_at: SystemTime,
}

impl Validity {
    /// Sets `refresh_at` to `interval` or three quarters of `lifetime` after `issued_at`, whichever
    /// is earlier.
    pub fn new(issued_at: SystemTime, lifetime: Duration, interval: Duration) -> Self {
        let refresh_delay = (lifetime - lifetime / 4).max(MIN_REFRESH_INTERVAL);
        Self {
            refresh_at: issued_at + refresh_delay.min(lifetime).min(interval),
            expires_at: issued_at + lifetime,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refresh_is_due_before_expiry_and_within_interval() {
        let start = SystemTime::UNIX_EPOCH;
        let milliseconds = Duration::from_millis;
        for (lifetime, interval, expected_delay) in [
            (600_000, 3_600_000, 450_000),
            (600_000, 60_000, 60_000),
            (1_200, 60_000, 1_000),
            (300, 60_000, 300),
        ] {
            let validity = Validity::new(start, milliseconds(lifetime), milliseconds(interval));
            assert_eq!(validity.refresh_at, start + milliseconds(expected_delay));
            assert_eq!(validity.expires_at, start + milliseconds(lifetime));
        }
    }
}
