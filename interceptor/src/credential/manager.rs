//! The module's entry points: [`CredentialManager`] and the [`Credential`] handles that it opens.

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;

use super::cache::{Cache, Requirement};
use super::error::CredentialError;
use super::lease::LeaseHandover;
use super::mint::MintCoordinator;
use super::oauth::RefreshCoordinator;
use super::snapshot::{CredentialSnapshot, SnapshotKey};
use super::source::Source;
use super::value::{CredentialState, CredentialValue, Principal};
use interceptor_proxy::base::cipher::Key;
use interceptor_proxy::dial::Dialer;
use interceptor_proxy::policy::Service;

/// The configuration of a [`CredentialManager`].
#[derive(Clone, Copy, Debug, Default)]
pub struct CredentialOptions {
    /// The uid and gid that `command` sources run as. `None` means the engine's.
    pub run_commands_as: Option<(u32, u32)>,
}

/// Opens credentials, and owns the state that they share.
#[derive(Default)]
pub struct CredentialManager {
    options: CredentialOptions,
    refresh_coordinator: RefreshCoordinator,
    mint_coordinator: MintCoordinator,
    snapshot_key: Option<Arc<SnapshotKey>>,
}

impl CredentialManager {
    /// Creates a manager whose snapshots contain no secrets.
    pub fn new(options: CredentialOptions) -> Self {
        Self {
            options,
            ..Self::default()
        }
    }

    /// Makes snapshots contain encrypted secrets, which the next engine with the same
    /// `state_directory` can decrypt.
    #[must_use]
    pub fn with_snapshot_key(mut self, state_directory: &Path) -> Self {
        match SnapshotKey::load_or_create(state_directory) {
            Ok(key) => self.snapshot_key = Some(Arc::new(key)),
            Err(error) => tracing::warn!(
                "a restart will end all sessions and handles, and responses won't be scanned for \
                 earlier tokens: {error:#}"
            ),
        }
        self
    }

    /// Returns the key that is stored only in memory, or a new one if snapshots have no key.
    pub fn get_engine_key(&self) -> Key {
        (self.snapshot_key.as_ref()).map_or_else(Key::random, |key| key.engine_key.clone())
    }

    /// Returns the credential of `service` for `principal`, without fetching it. Spawns a task on
    /// the current runtime that detects revocations.
    pub fn open(
        &self,
        service: &Service,
        principal: Principal<'_>,
        dialer: &Arc<Dialer>,
    ) -> anyhow::Result<Credential> {
        let source = Source::new(
            service,
            principal,
            dialer,
            &self.refresh_coordinator,
            &self.mint_coordinator,
            self.options.run_commands_as,
        )
        .with_context(|| format!("no token for the service {}", service.name))?;
        let label = format!("{} in the sandbox {}", service.name, principal.sandbox);
        Ok(Credential {
            cache: Cache::start(source, label),
            snapshot_key: self.snapshot_key.clone(),
        })
    }

    /// Returns whether a rotated refresh token exists only in this process's memory.
    pub fn has_unsaved_rotation(&self) -> bool {
        self.refresh_coordinator.has_unsaved_rotation()
    }

    /// Returns whether [`Self::wait_for_refreshes`] may revoke a token.
    pub fn has_revocable_tokens(&self) -> bool {
        self.mint_coordinator.has_revocable_tokens()
    }

    /// Waits for the OAuth refreshes in progress. Exiting during one would lose its rotated token.
    /// Then revokes the minted tokens, so no request may be in progress.
    pub async fn wait_for_refreshes(&self) {
        self.refresh_coordinator.wait_for_refreshes().await;
        self.mint_coordinator.revoke_tokens().await;
    }
}

/// One service's token in one sandbox. Dropping it cancels its background tasks.
pub struct Credential {
    cache: Arc<Cache>,
    snapshot_key: Option<Arc<SnapshotKey>>,
}

impl Credential {
    /// Returns the credential of a sandbox that has no subject yet. It never has a token.
    pub fn unbound() -> Self {
        let error = anyhow::anyhow!("the sandbox is not bound to a subject");
        Self {
            cache: Cache::start(Source::Fixed(Err(error.into())), String::new()),
            snapshot_key: None,
        }
    }

    /// Returns the current value, after a refresh if one is due. Otherwise it takes no lock and
    /// makes no system call.
    pub async fn fetch(&self) -> Result<Arc<CredentialValue>, CredentialError> {
        self.cache.fetch(Requirement::Required).await
    }

    /// Like [`Self::fetch`], but waits at most 2 seconds. For requests that need no token.
    pub async fn fetch_optional(&self) -> Result<Arc<CredentialValue>, CredentialError> {
        self.cache.fetch(Requirement::Optional).await
    }

    /// Like [`Self::fetch`], but does not log a failure, because the caller reports it.
    pub async fn fetch_initial(&self) -> Result<Arc<CredentialValue>, CredentialError> {
        self.cache.fetch_initial().await
    }

    /// Returns the cached state. Never fetches.
    pub fn get_status(&self) -> CredentialState {
        self.cache.get_status()
    }

    /// Returns whether the source has revoked the credential. Never fetches.
    pub fn is_revoked(&self) -> bool {
        self.cache.load_state().is_revoked()
    }

    /// Adds the recent secrets of `previous`, which this credential replaces, to its history.
    pub fn inherit_secrets(&self, previous: &Self) {
        let previous = previous.cache.load_state();
        self.cache
            .inherit_secrets(previous.history.secrets(), false);
    }

    /// Returns the state that [`Self::restore`] needs after a restart. It has no plaintext secret.
    pub fn create_snapshot(&self) -> CredentialSnapshot {
        let state = self.cache.load_state();
        let secrets = state.history.secrets().iter();
        CredentialSnapshot {
            revoked: state.is_revoked(),
            encrypted_secrets: secrets
                .filter_map(|secret| self.snapshot_key.as_ref()?.encrypt(secret))
                .collect(),
        }
    }

    /// Adds the secrets in `snapshot` to the history. A revocation in `snapshot` applies until the
    /// next successful fetch.
    pub fn restore(&self, snapshot: &CredentialSnapshot) {
        let secrets: Vec<_> = (snapshot.encrypted_secrets.iter())
            .filter_map(|encrypted| self.snapshot_key.as_ref()?.decrypt(encrypted))
            .collect();
        self.cache.inherit_secrets(&secrets, snapshot.revoked);
    }

    /// Returns the cached token, if a replacement engine could lack it while the source is down.
    pub fn export_lease(&self) -> Option<LeaseHandover> {
        (self.cache.get_transferable_lease().as_ref()).map(LeaseHandover::new)
    }

    /// Uses `lease`, from [`Self::export_lease`], until it expires or a fetch succeeds.
    pub fn import_lease(&self, lease: LeaseHandover) {
        if let Some(lease) = lease.to_lease() {
            self.cache.inherit_lease(&lease);
        }
    }

    /// Resolves when the revocation state, the secret, `account`, `token_kind` or `stages` changes.
    ///
    /// A change with no waiter is stored for the next call, so only one task may wait.
    pub async fn wait_for_change(&self) {
        self.cache.wait_for_change().await;
    }
}

impl Drop for Credential {
    fn drop(&mut self) {
        self.cache.close();
    }
}
