//! The proxy's copy of a credential. The supervisor owns its source, and pushes each change.

mod issued;

use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use arc_swap::ArcSwap;
use futures_util::FutureExt;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use zeroize::Zeroizing;

pub(crate) use self::issued::{IssuedSecrets, SecretList};
use crate::authz::{Permit, Secret, SecretRef};
use crate::base::aws_keys::list_secret_parts;
use crate::base::refusal::{Reason, Refusal};
use crate::base::scheduler;
use crate::scan::SecretMatcher;

/// A token in a message from the supervisor. It has no `Debug`, and is zeroed on drop.
pub struct TokenText(Zeroizing<String>);

impl From<&str> for TokenText {
    fn from(token: &str) -> Self {
        Self(token.to_owned().into())
    }
}

impl Serialize for TokenText {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.0)
    }
}

impl<'de> Deserialize<'de> for TokenText {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(String::deserialize(deserializer)?.into()))
    }
}

/// The state of a credential, as the supervisor reports it.
#[derive(Serialize, Deserialize)]
pub struct CredentialUpdate {
    pub status: CredentialStatus<TokenText>,
    /// The tokens that responses are scanned for.
    pub recent_tokens: Vec<TokenText>,
    /// The interval in which no refresh is due. `None` if the source never changes.
    pub fresh: Option<Range<SystemTime>>,
}

/// Whether a credential has a token, of type `T`.
#[derive(Serialize, Deserialize)]
pub enum CredentialStatus<T> {
    Available {
        token: T,
        expires_at: SystemTime,
    },
    /// No fetch has succeeded yet.
    Unavailable,
    /// The sandbox has no subject yet, so the source is not open.
    Unbound,
    Revoked,
    /// The source returned a token for another account than the sandbox's.
    AccountMismatch,
}

/// One service's token in one version of a sandbox's policy.
pub struct Credential {
    service_name: Arc<str>,
    reference: SecretRef,
    state: ArcSwap<State>,
    issued_secrets: Arc<IssuedSecrets>,
    /// Lets concurrent requests share a refresh. Indexed by whether they require the token,
    /// because the others must not wait for a source that hangs.
    refresh_locks: [Arc<tokio::sync::Mutex<()>>; 2],
}

struct State {
    status: CredentialStatus<Arc<Secret>>,
    recent_tokens: Arc<[Zeroizing<String>]>,
    /// Built on first use, because most sandboxes are idle.
    matcher: OnceLock<Arc<SecretMatcher>>,
    fresh: Option<Range<SystemTime>>,
}

impl State {
    fn new(reference: SecretRef, update: CredentialUpdate) -> Self {
        let status = match update.status {
            CredentialStatus::Available { token, expires_at } => CredentialStatus::Available {
                token: Arc::new(Secret::new(reference, token.0)),
                expires_at,
            },
            CredentialStatus::Unavailable => CredentialStatus::Unavailable,
            CredentialStatus::Unbound => CredentialStatus::Unbound,
            CredentialStatus::Revoked => CredentialStatus::Revoked,
            CredentialStatus::AccountMismatch => CredentialStatus::AccountMismatch,
        };
        Self {
            status,
            recent_tokens: (update.recent_tokens.iter())
                .flat_map(|token| list_secret_parts(&token.0))
                .map(|part| part.to_owned().into())
                .collect(),
            matcher: OnceLock::new(),
            fresh: update.fresh,
        }
    }

    fn is_fresh(&self, now: SystemTime) -> bool {
        self.fresh.as_ref().is_none_or(|fresh| fresh.contains(&now))
    }
}

impl Credential {
    /// Returns a credential whose secret is exposed only to permits with `reference`.
    pub(crate) fn new(
        service_name: Arc<str>,
        reference: SecretRef,
        update: CredentialUpdate,
        issued_secrets: Arc<IssuedSecrets>,
    ) -> Self {
        Self {
            service_name,
            reference,
            state: ArcSwap::from_pointee(State::new(reference, update)),
            issued_secrets,
            refresh_locks: Default::default(),
        }
    }

    /// Replaces the state with `update`.
    pub(crate) fn apply_update(&self, update: CredentialUpdate) {
        let (old, mut new) = (self.state.load(), State::new(self.reference, update));
        if old.recent_tokens == new.recent_tokens {
            new.matcher = old.matcher.clone();
            new.recent_tokens = old.recent_tokens.clone();
        }
        self.state.store(Arc::new(new));
    }

    /// Returns whether the source has revoked the credential.
    pub(crate) fn is_revoked(&self) -> bool {
        matches!(self.state.load().status, CredentialStatus::Revoked)
    }

    /// Returns the secrets that the service has recently issued.
    pub(crate) fn issued_secrets(&self) -> &Arc<IssuedSecrets> {
        &self.issued_secrets
    }

    /// Returns the matcher for the response to the request of `permit`: for the recent tokens and
    /// issued secrets. Returns `None` if there are none.
    pub(crate) fn get_matcher(&self, permit: &Permit) -> Option<Arc<SecretMatcher>> {
        let (state, sent) = (self.state.load(), permit.list_issued_secrets());
        if let Some(matcher) = self.issued_secrets.get_matcher(&state.recent_tokens, sent) {
            return Some(matcher);
        }
        let tokens = state.recent_tokens.iter().map(|token| token.as_bytes());
        let build_matcher = || Arc::new(SecretMatcher::new(tokens));
        (!state.recent_tokens.is_empty()).then(|| state.matcher.get_or_init(build_matcher).clone())
    }

    /// Returns the secret. If a refresh is due, it first calls `refresh`, which must apply an
    /// update and return whether the source has a valid token.
    ///
    /// Unless `is_required`, a failing source yields `None`. A revocation is always an error.
    pub(crate) async fn get_secret<F: Future<Output = bool> + Send + 'static>(
        &self,
        is_required: bool,
        refresh: impl FnOnce() -> F,
    ) -> Result<Option<Arc<Secret>>, Refusal> {
        let mut now = SystemTime::now();
        let mut is_confirmed = None;
        if !self.state.load().is_fresh(now) {
            // Boxed, to keep the future of an ordinary request small.
            let refresh_once = Box::pin(async {
                let lock = self.refresh_locks[usize::from(is_required)].clone();
                let guard = lock.lock_owned().await;
                now = SystemTime::now();
                let is_fresh = self.state.load().is_fresh(now);
                if is_fresh {
                    return None;
                }
                // The task owns the lock, so that cancelled requests can't pile up refreshes.
                let task = scheduler::spawn(refresh().inspect(move |_| drop(guard)));
                Some(task.await.unwrap_or(false))
            });
            is_confirmed = refresh_once.await;
        }
        let refuse = |cause: &str| {
            let message = format!("the {} credential {cause}", self.service_name);
            Reason::CredentialUnavailable.with_message(message)
        };
        match &self.state.load().status {
            CredentialStatus::Available { token, expires_at }
                if is_confirmed.unwrap_or(now < *expires_at) =>
            {
                Ok(Some(token.clone()))
            }
            CredentialStatus::Revoked => Err(refuse("was revoked").permanent()),
            CredentialStatus::AccountMismatch => {
                Err(refuse("is now for another account than this sandbox's").permanent())
            }
            CredentialStatus::Unbound if is_required => Err(refuse(
                "is unavailable until the sandbox is bound to a subject",
            )),
            _ if is_required => Err(refuse("is unavailable. The engine's log has the cause")),
            _ => Ok(None),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test]
    async fn cancelled_requests_share_one_refresh() {
        let update = CredentialUpdate {
            status: CredentialStatus::Unavailable,
            recent_tokens: Vec::new(),
            fresh: Some(SystemTime::UNIX_EPOCH..SystemTime::UNIX_EPOCH),
        };
        let credential =
            Credential::new("api".into(), SecretRef::allocate(), update, Arc::default());
        let refresh_count = Cell::new(0);
        for _ in 0..10 {
            let request = credential.get_secret(true, || {
                refresh_count.set(refresh_count.get() + 1);
                std::future::pending()
            });
            assert!(request.now_or_never().is_none());
        }
        assert_eq!(refresh_count.get(), 1);
    }
}
