//! One version of a sandbox's policy, with its open credentials.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use anyhow::{Context as _, Result};
use interceptor_proxy::audit::SandboxIdentity;
use interceptor_proxy::credential::{CredentialStatus, CredentialUpdate};
use interceptor_proxy::dial::Dialer;
use interceptor_proxy::policy::{Document, Policy, PolicyError, TokenSource};
use interceptor_proxy::service::postgres::PostgresTargets;
use interceptor_proxy::service::{CredentialMetadata, ServiceStore};
use serde_json::json;
use serde_json::value::RawValue;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::context::Context;
use crate::credential::{
    Credential, CredentialSnapshot, CredentialState, CredentialValue, LeaseHandover, Principal,
};

/// Snapshots by service name.
pub(super) type CredentialSnapshots = BTreeMap<Arc<str>, CredentialSnapshot>;

/// The tokens of one sandbox that pass to a replacement engine, by service name.
#[derive(Default, serde::Serialize, serde::Deserialize)]
pub struct CredentialHandover {
    /// The stored form of each token that was passed by value. A record on a disk lacks these.
    values: BTreeMap<Arc<str>, serde_json::Value>,
    leases: BTreeMap<Arc<str>, LeaseHandover>,
}

impl CredentialHandover {
    /// Moves the tokens that were passed by value into the stored `policy`.
    pub fn insert_values(&mut self, policy: &mut serde_json::Value) {
        for (name, value) in std::mem::take(&mut self.values) {
            if let Some(service) = policy["service"].get_mut(&*name) {
                service["token"] = value;
            }
        }
    }
}

/// A valid policy, and the form of it that the proxy gets.
#[derive(Clone)]
pub struct ValidatedPolicy {
    pub policy: Policy,
    pub(super) proxy_json: Arc<RawValue>,
    is_unbound: bool,
}

impl ValidatedPolicy {
    /// Validates a new `document`.
    pub fn new(document: &Document) -> Result<Self, PolicyError> {
        Ok(Self::with_proxy_json(Policy::new(document)?, document))
    }

    /// Validates a `document` that an earlier engine has accepted and stored.
    pub fn from_stored(document: &Document) -> Result<Self, PolicyError> {
        Ok(Self::with_proxy_json(
            Policy::from_stored(document)?,
            document,
        ))
    }

    /// If `is_unbound`, no token source of the policy is opened, so its services have no credential.
    #[must_use]
    pub fn with_unbound(self, is_unbound: bool) -> Self {
        Self { is_unbound, ..self }
    }

    /// Returns the value that [`Self::with_unbound`] has set.
    pub fn is_unbound(&self) -> bool {
        self.is_unbound
    }

    /// The proxy learns no token source and no path.
    fn with_proxy_json(policy: Policy, document: &Document) -> Self {
        let mut json = document.to_stored_json(false);
        for service in &policy.services {
            json["service"][&*service.name]["token"] = json!({ "lost": true });
        }
        if let Some(upstream) = json["upstream"].as_object_mut() {
            upstream.remove("ca_file");
        }
        if let Some(tables) = json.as_object_mut() {
            tables.remove("run");
        }
        let json = serde_json::value::to_raw_value(&json).expect("a `Value` is valid JSON");
        Self {
            policy,
            proxy_json: json.into(),
            is_unbound: false,
        }
    }
}

/// A policy whose credentials are open. Dropping it ends all work on their behalf.
pub struct ActivePolicy {
    pub(super) validated: ValidatedPolicy,
    /// The identity for which the credentials were opened.
    pub(super) identity: SandboxIdentity,
    /// Random, so that it also differs from the versions of an earlier supervisor.
    pub(super) version: u64,
    pub(super) dialer: Arc<Dialer>,
    /// In the order of the policy's services.
    pub(super) credentials: Vec<Arc<Credential>>,
    /// What the first tokens name. `None` if none was fetched, so that the stored ones apply.
    pub(super) databases: Option<PostgresTargets>,
    /// Ends the tasks that watch the credentials.
    pub(super) watchers: DropGuard,
}

pub(super) fn get_metadata(value: &CredentialValue) -> CredentialMetadata {
    CredentialMetadata {
        account: value.account.clone(),
        token_kind: value.token_kind,
        stages: value.stages.clone(),
    }
}

/// Returns the form of `state` that the proxy gets for the service `name`.
pub(super) fn create_credential_update(
    name: &str,
    state: &CredentialState,
    services: &ServiceStore,
) -> CredentialUpdate {
    let status = match &state.value {
        _ if state.is_revoked => CredentialStatus::Revoked,
        None => CredentialStatus::Unavailable,
        Some((value, _)) if services.is_account_mismatch(name, &get_metadata(value)) => {
            CredentialStatus::AccountMismatch
        }
        Some((value, expires_at)) => CredentialStatus::Available {
            token: value.token.expose().into(),
            expires_at: *expires_at,
        },
    };
    CredentialUpdate {
        status,
        recent_tokens: state
            .recent_tokens
            .iter()
            .map(|it| it.expose().into())
            .collect(),
        fresh: state.fresh.clone(),
    }
}

impl ActivePolicy {
    /// Opens the credentials of `validated`, and fetches none.
    pub(super) fn open(
        context: &Context,
        identity: &SandboxIdentity,
        validated: ValidatedPolicy,
    ) -> Result<Self> {
        let _runtime_guard = context.runtime.enter();
        let dialer = context.create_dialer(&validated.policy.upstream)?;
        let principal = Principal {
            sandbox: &identity.id,
            subject: identity.subject.as_deref(),
        };
        let credentials = (validated.policy.services.iter()).map(|service| {
            if validated.is_unbound {
                return Ok(Arc::new(Credential::unbound()));
            }
            context
                .credentials
                .open(service, principal, &dialer)
                .map(Arc::new)
        });
        Ok(Self {
            credentials: credentials.collect::<Result<_>>()?,
            validated,
            identity: identity.clone(),
            version: RandomState::new().hash_one(()),
            dialer,
            databases: None,
            watchers: CancellationToken::new().drop_guard(),
        })
    }

    /// Like [`Self::open`], and fetches each credential once, so that a missing token is an error.
    pub(super) async fn fetch(
        context: &Context,
        identity: &SandboxIdentity,
        validated: ValidatedPolicy,
    ) -> Result<Self> {
        let mut active = Self::open(context, identity, validated)?;
        if active.validated.is_unbound {
            return Ok(active);
        }
        let fetch_all = async move {
            let (mut services, mut values) = (Vec::new(), Vec::new());
            for (service, credential) in active.policy().services.iter().zip(&active.credentials) {
                let value = credential.fetch_initial().await;
                let value =
                    value.with_context(|| format!("no token for the service {}", service.name))?;
                services.push((service, get_metadata(&value)));
                values.push((service, value));
            }
            ServiceStore::check_metadata(&services)?;
            let tokens = values.iter().map(|(it, value)| (*it, value.token.expose()));
            active.databases = Some(PostgresTargets::from_tokens(tokens)?);
            Ok(active)
        };
        // The threads that a source starts inherit that runtime's capabilities, not the caller's.
        tokio_util::task::AbortOnDropHandle::new(context.runtime.spawn(fetch_all)).await?
    }

    /// Returns the policy, with the tokens that were passed by value.
    pub fn validated(&self) -> &ValidatedPolicy {
        &self.validated
    }

    pub(super) fn policy(&self) -> &Policy {
        &self.validated.policy
    }

    /// Returns the name and the credential of each service.
    pub(super) fn list_credentials(&self) -> impl Iterator<Item = (&Arc<str>, &Arc<Credential>)> {
        let names = self.policy().services.iter().map(|service| &service.name);
        names.zip(&self.credentials)
    }

    /// Returns what the credentials keep across a restart.
    pub(super) fn snapshot_credentials(&self) -> CredentialSnapshots {
        let credentials = self.list_credentials();
        credentials
            .map(|(name, credential)| (name.clone(), credential.create_snapshot()))
            .collect()
    }

    /// Restores the revocations and the recent tokens in `snapshots`.
    pub(super) fn restore_credentials(&self, snapshots: &CredentialSnapshots) {
        for (name, credential) in self.list_credentials() {
            if let Some(snapshot) = snapshots.get(name) {
                credential.restore(snapshot);
            }
        }
    }

    /// Returns the tokens that a replacement engine can't read from the record.
    pub fn export_credentials(&self) -> CredentialHandover {
        let mut handover = CredentialHandover::default();
        for (service, credential) in self.policy().services.iter().zip(&self.credentials) {
            let name = service.name.clone();
            if matches!(service.token, TokenSource::Value(_)) {
                handover
                    .values
                    .insert(name, service.token.to_stored_json(true));
            } else if let Some(lease) = credential.export_lease() {
                handover.leases.insert(name, lease);
            }
        }
        handover
    }

    /// Gives each credential the token that a replaced engine had fetched for it.
    pub fn import_credentials(&self, mut handover: CredentialHandover) {
        for (name, credential) in self.list_credentials() {
            if let Some(lease) = handover.leases.remove(name) {
                credential.import_lease(lease);
            }
        }
    }

    /// Adds to each credential the recent tokens that it replaces in `earlier`: those of the
    /// service with its name, then those of removed services, which may have been renamed.
    pub(super) fn inherit_tokens(&self, earlier: &Self) {
        let is_removed = |name| self.list_credentials().all(|(kept, _)| kept != name);
        for (name, credential) in self.list_credentials() {
            let same_name = earlier.list_credentials().filter(|(old, _)| *old == name);
            let removed = earlier
                .list_credentials()
                .filter(|(old, _)| is_removed(*old));
            for (_, old_credential) in same_name.chain(removed) {
                credential.inherit_secrets(old_credential);
            }
        }
    }
}
