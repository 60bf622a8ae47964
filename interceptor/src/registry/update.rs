//! Changes a live sandbox: its policy, its subject and its time to live.
//!
//! Tokens are fetched without the table's lock. If a concurrent call changes what they were fetched
//! for, the call starts again, so an update can't undo a binding, nor a binding an update.

use std::sync::{Arc, Weak};

use interceptor_proxy::audit::{LifecycleEvent, SandboxIdentity};

use super::active::ActiveSandbox;
use super::error::{ApiError, ErrorCode, WithCode};
use super::id::SandboxId;
use super::spec::{Expiry, SandboxSpec};
use super::stored_policy::{StoredPolicy, read_policy};
use super::types::{Binding, PolicyUpdate, Renewal, Setup, Status};
use super::{Registry, warn_on_error};
use crate::supervisor::{ActivePolicy, Sandbox, ValidatedPolicy};

/// A live sandbox, with the spec and the policy that it had at one instant.
pub(super) struct LiveState {
    pub sandbox: Arc<Sandbox>,
    pub spec: Arc<SandboxSpec>,
    /// Weak, so that an update or a detach still closes its credentials.
    policy: Weak<ActivePolicy>,
}

/// A policy whose tokens have been fetched for `identity`, and which is not in effect yet.
pub(super) struct StagedPolicy {
    sandbox: Arc<Sandbox>,
    identity: SandboxIdentity,
    active: ActivePolicy,
    stored: StoredPolicy,
}

/// Fetches the tokens of `policy`, whose stored form is `stored`.
pub(super) async fn stage_policy(
    sandbox: &Arc<Sandbox>,
    identity: SandboxIdentity,
    policy: ValidatedPolicy,
    stored: StoredPolicy,
) -> Result<StagedPolicy, ApiError> {
    let active = sandbox.stage_policy(&identity, policy).await;
    Ok(StagedPolicy {
        active: active.with_code(ErrorCode::CredentialUnavailable)?,
        sandbox: Arc::clone(sandbox),
        identity,
        stored,
    })
}

impl Registry {
    /// Replaces the policy of the sandbox `id`. An unbound sandbox stays unbound.
    pub async fn update(&self, id: &SandboxId, update: PolicyUpdate) -> Result<Setup, ApiError> {
        let (policy, stored) = read_policy(&update.policy, &self.state_directory)?;
        loop {
            let LiveState { sandbox, spec, .. } = self.get_live(id)?;
            let policy = policy.clone().with_unbound(spec.unbound);
            let staged = stage_policy(&sandbox, spec.identity.clone(), policy, stored.clone());
            let is_current = |live: &ActiveSandbox| live.spec.unbound == spec.unbound;
            if let Some(setup) = self.commit_policy(id, staged.await?, is_current)? {
                tracing::info!(sandbox = %id, "policy replaced");
                return Ok(setup);
            }
        }
    }

    /// Gives the unbound sandbox `id` its subject and its credentials. Repeating the call with the
    /// same `binding` replaces its tokens.
    pub async fn bind(&self, id: &SandboxId, binding: Binding) -> Result<Setup, ApiError> {
        let new_policy = (binding.policy.as_ref())
            .map(|policy| read_policy(policy, &self.state_directory))
            .transpose()?;
        loop {
            let LiveState {
                sandbox,
                spec,
                policy: current,
            } = self.get_live(id)?;
            let identity = (spec.bind_identity(&binding)).with_code(ErrorCode::InvalidRequest)?;
            let (policy, stored) = match (&new_policy, current.upgrade()) {
                (Some(new_policy), _) => new_policy.clone(),
                (None, Some(active)) => (active.validated().clone(), spec.policy.clone()),
                (None, None) => continue,
            };
            if !spec.unbound {
                check_repeated_binding(&spec, &identity, &stored)?;
            }
            let staged = stage_policy(&sandbox, identity, policy.with_unbound(false), stored);
            let is_current = |live: &ActiveSandbox| {
                (live.sandbox.get_policy()).is_some_and(|it| Arc::as_ptr(&it) == current.as_ptr())
            };
            if let Some(setup) = self.commit_policy(id, staged.await?, is_current)? {
                tracing::info!(sandbox = %id, "bound");
                return Ok(setup);
            }
        }
    }

    /// Sets the time to live of the sandbox `id`, counted from now.
    pub async fn renew(
        self: &Arc<Self>,
        id: &SandboxId,
        renewal: Renewal,
    ) -> Result<Status, ApiError> {
        self.check_captures(vec![id.clone()]).await;
        let mut table = self.table.lock();
        // An expired sandbox must not resume because its timer is late.
        self.reconcile(&mut table, id);
        table.modify(id, |_, live| {
            let expiry = Expiry::from_now(renewal.ttl_seconds);
            live.update_spec(|spec| spec.expiry = Some(spec.renew_expiry(expiry)))
                .with_code(ErrorCode::Internal)?;
            self.expiry_changed.notify_one();
            (self.supervisor).record_lifecycle(&live.spec.identity, LifecycleEvent::Renewed);
            Ok(())
        })?;
        Ok(table.require(id)?.to_status(id))
    }

    /// Returns the current state of the live sandbox `id`.
    pub(super) fn get_live(&self, id: &SandboxId) -> Result<LiveState, ApiError> {
        let table = self.table.lock();
        let live = table.require_live(id)?;
        let policy = live.sandbox.get_policy();
        Ok(LiveState {
            sandbox: Arc::clone(&live.sandbox),
            spec: Arc::clone(&live.spec),
            policy: Arc::downgrade(&policy.expect("a live sandbox has a policy")),
        })
    }

    /// Puts `staged` into effect. Returns `None`, and changes nothing, unless `is_current` accepts
    /// the sandbox `id`.
    pub(super) fn commit_policy(
        &self,
        id: &SandboxId,
        staged: StagedPolicy,
        is_current: impl FnOnce(&ActiveSandbox) -> bool,
    ) -> Result<Option<Setup>, ApiError> {
        self.table.lock().modify(id, |_, live| {
            if !Arc::ptr_eq(&live.sandbox, &staged.sandbox) {
                return Err(ErrorCode::Conflict
                    .with_message(format!("sandbox {id} was replaced during the call")));
            }
            if !is_current(live) {
                return Ok(None);
            }
            // Verifies that the kit is writable before anything changes.
            self.write_kit_and_cdi_spec(id, live)?;
            let served = live.is_attached();
            let open_ports = |ports: &[u16]| match served {
                true => self.kernel.set_inbound(id.as_str(), ports),
                false => Ok(()),
            };
            let inbound = staged.active.validated().policy.allow.inbound.clone();
            open_ports(&inbound).with_code(ErrorCode::CannotEnforce)?;
            let saved = live.update_spec(|spec| {
                spec.policy = staged.stored;
                spec.identity = staged.identity;
                spec.unbound = staged.active.validated().is_unbound();
            });
            if let Err(error) = saved {
                warn_on_error(id, "restore the inbound ports", open_ports(&live.inbound));
                return Err(ErrorCode::Internal.with_message(error));
            }
            live.inbound = inbound;
            live.sandbox.commit_policy(staged.active);
            let setup = self.write_kit_and_cdi_spec(id, live).map_err(|error| {
                let cause = format!("the new policy is in effect, but its kit is not: {error}");
                error.code.with_message(cause)
            });
            setup.map(Some)
        })
    }
}

/// Fails unless the bound sandbox of `spec` already has `identity` and the stored `policy`.
fn check_repeated_binding(
    spec: &SandboxSpec,
    identity: &SandboxIdentity,
    policy: &StoredPolicy,
) -> Result<(), ApiError> {
    let cause = if spec.identity.subject.is_none() {
        "was not created with --unbound, so it cannot be bound"
    } else if spec.identity.subject != identity.subject {
        "is bound to another subject, and a sandbox is bound only once"
    } else if spec.identity.labels != identity.labels {
        "is already bound, with a different set of labels"
    } else if !spec.policy.is_equivalent(policy) {
        "is already bound, with a different policy; change that with `interceptor update`"
    } else {
        return Ok(());
    };
    Err(ErrorCode::Conflict.with_message(format!("sandbox {} {cause}", identity.id)))
}
