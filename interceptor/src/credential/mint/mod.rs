//! The sources that mint short-lived tokens from a private key or a client secret.
//!
//! Invariants:
//! - The key is read for each fetch, and only its digest is kept.
//! - Credentials with equal settings share one token, and one request for it.
//! - A request that has started completes even if its sandbox is detached, so every token that a
//!   server issued is recorded for revocation.

mod client_credentials;
mod clock;
mod encrypted_key;
mod github_app;
mod google;
mod issuer;
mod key_pair;
mod signing_key;

use std::sync::{Arc, Weak};
use std::time::{Instant, SystemTime};

use anyhow::Context;
use aws_lc_rs::digest::{SHA256, digest};
use tokio::runtime::Handle;
use tokio::sync::Mutex;
use tokio_util::task::TaskTracker;

use self::github_app::IssuedToken;
use self::issuer::Issuer;
use super::CredentialError;
use super::file::TokenFile;
use super::lease::Lease;
use interceptor_proxy::dial::Dialer;
use interceptor_proxy::policy::{MintingSource, Service};

/// Shares tokens among the credentials that have equal settings.
#[derive(Default)]
pub struct MintCoordinator {
    shared_tokens: parking_lot::Mutex<Vec<Weak<SharedToken>>>,
    tasks: TaskTracker,
}

impl MintCoordinator {
    /// Returns the source for `config`, without reading its key.
    pub fn create_minter(
        &self,
        config: &MintingSource,
        service: &Service,
        dialer: &Dialer,
    ) -> anyhow::Result<Minter> {
        let issuer = Issuer::new(config, service)?;
        let mut shared_tokens = self.shared_tokens.lock();
        shared_tokens.retain(|shared| shared.strong_count() > 0);
        let mut live_tokens = shared_tokens.iter().filter_map(Weak::upgrade);
        let shared = match live_tokens.find(|shared| shared.issuer == issuer) {
            Some(shared) => shared,
            None => {
                let shared = Arc::new(SharedToken {
                    issuer,
                    state: Mutex::default(),
                    tasks: self.tasks.clone(),
                    runtime: Handle::current(),
                });
                shared_tokens.push(Arc::downgrade(&shared));
                shared
            }
        };
        Ok(Minter {
            shared,
            key_file: TokenFile::new(config.key_file()),
            dialer: Arc::new(dialer.with_new_resolver()),
        })
    }

    /// Returns whether a credential uses an issuer whose tokens [`Self::revoke_tokens`] revokes.
    pub fn has_revocable_tokens(&self) -> bool {
        let shared_tokens = self.shared_tokens.lock().clone();
        let mut live_tokens = shared_tokens.iter().filter_map(Weak::upgrade);
        live_tokens.any(|shared| matches!(shared.issuer, Issuer::GitHubApp(_)))
    }

    /// Revokes every token that can be revoked, and waits for the requests. The next engine mints
    /// its own.
    pub async fn revoke_tokens(&self) {
        let shared_tokens = self.shared_tokens.lock().clone();
        for shared in shared_tokens.iter().filter_map(Weak::upgrade) {
            let issued_tokens = std::mem::take(&mut shared.state.lock().await.issued_tokens);
            shared.spawn_revocations(issued_tokens);
        }
        self.tasks.close();
        self.tasks.wait().await;
    }
}

/// Fetches the tokens of one credential.
pub struct Minter {
    shared: Arc<SharedToken>,
    key_file: Arc<TokenFile>,
    dialer: Arc<Dialer>,
}

impl Minter {
    /// Returns the shared token, or mints one if it is due or the key has changed. Callers that
    /// waited for a request that failed get its error.
    pub async fn fetch(&self) -> Result<Lease, CredentialError> {
        let requested_at = Instant::now();
        let key = self.key_file.read_bytes().await?;
        let (shared, dialer) = (self.shared.clone(), self.dialer.clone());
        let fetch = async move { shared.fetch(&key, &dialer, requested_at).await };
        let result = self.shared.tasks.spawn(fetch).await;
        result.context("the token request was cancelled or panicked")?
    }

    /// Returns whether a fetch contacts a server, which may report a revocation.
    pub fn can_detect_revocation(&self) -> bool {
        !matches!(self.shared.issuer, Issuer::KeyPair(_))
    }

    /// Resolves when the key file may have changed.
    pub async fn wait_for_change(&self) {
        self.key_file.wait_for_change().await;
    }
}

/// The token of one issuer. Dropping it revokes the tokens that can be revoked.
struct SharedToken {
    issuer: Issuer,
    state: Mutex<SharedState>,
    tasks: TaskTracker,
    runtime: Handle,
}

#[derive(Default)]
struct SharedState {
    latest: Option<Attempt>,
    /// Includes replaced tokens, which stay valid until they expire.
    issued_tokens: Vec<IssuedToken>,
}

/// The outcome of one request for a token.
struct Attempt {
    key_digest: Vec<u8>,
    started_at: SystemTime,
    completed_at: Instant,
    result: Result<Lease, CredentialError>,
}

impl SharedToken {
    async fn fetch(
        &self,
        key: &[u8],
        dialer: &Arc<Dialer>,
        requested_at: Instant,
    ) -> Result<Lease, CredentialError> {
        let key_digest = digest(&SHA256, key).as_ref().to_vec();
        let mut state = self.state.lock().await;
        let now = SystemTime::now();
        if let Some(latest) = &state.latest
            && latest.key_digest == key_digest
            && match &latest.result {
                Ok(lease) => (latest.started_at..lease.validity.refresh_at).contains(&now),
                Err(_) => latest.completed_at > requested_at,
            }
        {
            return latest.result.clone();
        }
        let result = self.issuer.mint_token(key, dialer).await;
        if let (Issuer::GitHubApp(app), Ok(lease)) = (&self.issuer, &result) {
            state.issued_tokens.retain(|token| !token.is_expired());
            state
                .issued_tokens
                .push(IssuedToken::new(app, lease, dialer));
        }
        state.latest = Some(Attempt {
            key_digest,
            started_at: now,
            completed_at: Instant::now(),
            result: result.clone(),
        });
        result
    }

    fn spawn_revocations(&self, issued_tokens: Vec<IssuedToken>) {
        for token in issued_tokens {
            self.tasks.spawn_on(token.revoke(), &self.runtime);
        }
    }
}

impl Drop for SharedToken {
    fn drop(&mut self) {
        let issued_tokens = std::mem::take(&mut self.state.get_mut().issued_tokens);
        self.spawn_revocations(issued_tokens);
    }
}
