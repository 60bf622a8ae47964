//! The state that a sandbox's services have issued to it. This part runs in the supervisor, which
//! is the only writer. Each proxy process has a read-only replica.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::handle_epochs::HandleEpochs;
use super::http_service::{ReplicaUpdate, ServiceBinding};
use super::postgres::PostgresTargets;
use super::response::ServiceEvent;
use super::snowflake::{self, BrokerMetadata, LogoutQueue, PendingLogout};
use crate::dial::Dialer;
use crate::policy::{Account, Policy, Service, TokenKind};

/// The stored form of [`ServiceStore`]. Its session tokens are encrypted.
#[derive(Clone, Serialize, Deserialize)]
pub struct SavedServices {
    #[serde(flatten)]
    snowflake: snowflake::SavedStore,
    handle_epochs: Option<HandleEpochs>,
    #[serde(default, skip_serializing_if = "PostgresTargets::is_empty")]
    databases: PostgresTargets,
}

impl SavedServices {
    /// Returns the logouts that end every session. `policy` is the sandbox's stored policy.
    pub fn into_logouts(self, policy: &Policy) -> Vec<PendingLogout> {
        self.snowflake.into_logouts(policy)
    }
}

/// The issued state of one sandbox's services.
pub struct ServiceStore {
    snowflake: snowflake::Store,
    handle_epochs: HandleEpochs,
    /// The server, user and database of each PostgreSQL service.
    pub databases: PostgresTargets,
}

impl ServiceStore {
    /// Returns a store with the contents of `saved`, which was written under `policy`. Sessions
    /// that end go to `logouts`. Call [`Self::configure`] next.
    pub fn new(logouts: Arc<LogoutQueue>, saved: Option<SavedServices>, policy: &Policy) -> Self {
        let databases = saved.as_ref().map(|it| it.databases.clone());
        let (saved, epochs) = saved.map(|it| (it.snowflake, it.handle_epochs)).unzip();
        Self {
            handle_epochs: (epochs.flatten()).unwrap_or_else(|| HandleEpochs::from_policy(policy)),
            snowflake: snowflake::Store::new(logouts, saved, policy),
            databases: databases.unwrap_or_default(),
        }
    }

    /// Fails if `services` can't be used with the metadata of their credentials.
    pub fn check_metadata(services: &[(&Service, BrokerMetadata)]) -> anyhow::Result<()> {
        snowflake::check_metadata(services)
    }

    /// Sets the `metadata` of the service `name`, for a new policy. Call [`Self::configure`] next.
    pub fn reset_metadata(&mut self, name: &Arc<str>, metadata: BrokerMetadata) {
        self.snowflake.reset_metadata(name, metadata);
    }

    /// Applies the `metadata` of a refreshed credential of the service `name`. Returns whether
    /// that changed anything, in which case [`Self::configure`] must be called.
    pub fn update_metadata(&mut self, name: &str, metadata: &BrokerMetadata) -> bool {
        self.snowflake.update_metadata(name, metadata)
    }

    /// Returns whether a credential with `metadata` is for another account than the service's.
    pub fn is_account_mismatch(&self, name: &str, metadata: &BrokerMetadata) -> bool {
        self.snowflake.is_account_mismatch(name, metadata)
    }

    /// Applies `policy`, and ends the state that it doesn't keep. `is_revoked` takes the index of
    /// a service. `dialer` has the policy's `[upstream]` settings.
    pub fn configure(
        &mut self,
        policy: &Policy,
        dialer: &Arc<Dialer>,
        is_revoked: impl Fn(usize) -> bool,
    ) {
        self.databases.configure(policy);
        self.handle_epochs.configure(policy, &is_revoked);
        self.snowflake.configure(policy, dialer, is_revoked);
    }

    /// Ends all issued state. The replicas must then be replaced.
    pub fn end_sessions(&mut self) {
        self.handle_epochs.end_all();
        self.snowflake.end_sessions();
    }

    /// Stores the `event` of the service `name`. Returns the change for its replicas.
    pub fn apply_event(&mut self, name: &str, event: ServiceEvent) -> Option<ReplicaUpdate> {
        let ServiceEvent::Snowflake(event) = event;
        let update = self.snowflake.apply_event(name, event)?;
        Some(ReplicaUpdate::Snowflake(update))
    }

    /// Returns the changes for the replicas, by service name, after the logout queue has changed.
    pub fn take_queue_updates(&mut self) -> Vec<(Arc<str>, ReplicaUpdate)> {
        let updates = self.snowflake.take_queue_updates().into_iter();
        (updates.map(|(name, update)| (name, ReplicaUpdate::Snowflake(update)))).collect()
    }

    /// Returns the whole state for new replicas, by service name.
    pub fn export_bindings(&self) -> BTreeMap<Arc<str>, ServiceBinding> {
        let bindings = self.snowflake.export_bindings();
        let epochs = self.handle_epochs.list_epochs();
        let databases = self.databases.iter();
        (bindings.map(|(name, binding, state)| (name, ServiceBinding::Snowflake(binding, state))))
            .chain(epochs.map(|(name, handle_epoch)| (name, ServiceBinding::Api { handle_epoch })))
            .chain(databases.map(|(name, it)| (name.clone(), ServiceBinding::Postgres(it.clone()))))
            .collect()
    }

    /// Returns the accounts that the kit names, by service name.
    pub fn list_accounts(&self) -> BTreeMap<Arc<str>, (Account, TokenKind)> {
        self.snowflake.list_accounts()
    }

    /// Returns the stored form.
    pub fn save(&self) -> SavedServices {
        SavedServices {
            snowflake: self.snowflake.save(),
            handle_epochs: Some(self.handle_epochs.clone()),
            databases: self.databases.clone(),
        }
    }
}
