//! Replaces a sandbox's policy, and applies the changes of its credentials.

use std::sync::{Arc, Weak};

use anyhow::Result;
use interceptor_proxy::audit::{LifecycleEvent, SandboxIdentity};
use interceptor_proxy::ipc::Command;

use super::{Sandbox, State, keys};
use crate::credential::{Credential, CredentialState};
use crate::supervisor::active_policy::{
    ActivePolicy, ValidatedPolicy, create_credential_update, get_metadata,
};

impl Sandbox {
    /// Returns the current policy, unless the sandbox has ended.
    pub fn get_policy(&self) -> Option<Arc<ActivePolicy>> {
        self.state.lock().policy.clone()
    }

    /// Fetches the credentials of `policy` for `identity`, which the sandbox has after the commit.
    /// Nothing changes until [`Self::commit_policy`].
    pub async fn stage_policy(
        &self,
        identity: &SandboxIdentity,
        policy: ValidatedPolicy,
    ) -> Result<ActivePolicy> {
        keys::check_placeholders(&self.state.lock().placeholders, &policy.policy)?;
        ActivePolicy::fetch(&self.context, identity, policy).await
    }

    /// Replaces the policy, unless the sandbox has ended.
    pub fn commit_policy(self: &Arc<Self>, policy: ActivePolicy) {
        let mut state = self.state.lock();
        let Some(earlier) = &state.policy else { return };
        policy.inherit_tokens(earlier);
        let event = match earlier.validated.is_unbound() && !policy.validated.is_unbound() {
            true => LifecycleEvent::Bound,
            false => LifecycleEvent::Updated,
        };
        let identity = policy.identity.clone();
        self.install_policy(&mut state, policy);
        self.context.record_lifecycle(&identity, event, None);
        drop(state);
        self.save_state();
    }

    /// Fetches the credential of `service` if that is due, and sends its state to the proxy.
    /// Returns whether it has a valid token.
    pub(in crate::supervisor) async fn refresh_credential(
        self: &Arc<Self>,
        service: &str,
        is_required: bool,
    ) -> bool {
        let credential = self.state.lock().policy.as_ref().and_then(|policy| {
            let (_, credential) = policy
                .list_credentials()
                .find(|(name, _)| ***name == *service)?;
            Some(credential.clone())
        });
        let Some(credential) = credential else {
            return false;
        };
        let result = match is_required {
            true => credential.fetch().await,
            false => credential.fetch_optional().await,
        };
        self.apply_credential(&credential);
        result.is_ok()
    }

    pub(super) fn install_policy(self: &Arc<Self>, state: &mut State, policy: ActivePolicy) {
        policy
            .policy()
            .add_missing_placeholders(&mut state.placeholders);
        if let Some(databases) = &policy.databases {
            state.services.databases = databases.clone();
        }
        state.revocations.clear();
        for (name, credential) in policy.list_credentials() {
            let CredentialState {
                value, is_revoked, ..
            } = credential.get_status();
            if let Some((value, _)) = value {
                state.services.reset_metadata(name, get_metadata(&value));
            }
            state.revocations.push(is_revoked);
            let watch = watch_credential(Arc::downgrade(self), credential.clone());
            let dropped = policy.watchers.token().clone();
            self.context
                .runtime
                .spawn(dropped.run_until_cancelled_owned(watch));
        }
        state.policy = Some(Arc::new(policy));
        self.reconfigure(state);
    }

    /// Sends the state of `credential` to the proxy. A revocation, or new metadata from its broker,
    /// reconfigures the sandbox. A credential that an update has replaced is ignored.
    fn apply_credential(&self, credential: &Arc<Credential>) {
        let state = &mut *self.state.lock();
        let Some(policy) = state.policy.clone() else {
            return;
        };
        let Some(index) = policy
            .credentials
            .iter()
            .position(|it| Arc::ptr_eq(it, credential))
        else {
            return;
        };
        let (name, status) = (
            &policy.policy().services[index].name,
            credential.get_status(),
        );
        let was_revoked = std::mem::replace(&mut state.revocations[index], status.is_revoked);
        let has_new_metadata = (status.value.as_ref())
            .is_some_and(|(value, _)| state.services.update_metadata(name, &get_metadata(value)));
        if has_new_metadata || was_revoked != status.is_revoked {
            self.reconfigure(state);
        } else if state.is_active {
            let command = Command::SetCredential {
                key: self.key,
                service_index: index,
                update: create_credential_update(name, &status, &state.services),
            };
            self.context.proxy.send(&command, Vec::new());
        }
        if status.is_revoked && !was_revoked {
            let service = Some(name.clone());
            (self.context).record_lifecycle(&policy.identity, LifecycleEvent::Revoked, service);
            // A proxy that doesn't reply is killed, so it can't keep the token.
            let replies = self.context.proxy.call_all::<()>(&Command::Synchronize);
            self.context.runtime.spawn(replies);
        }
    }

    /// Ends the issued state that the policy or a revocation no longer keeps, and tells the proxy.
    fn reconfigure(&self, state: &mut State) {
        if let Some(policy) = &state.policy {
            let is_revoked = |index| state.revocations[index];
            state
                .services
                .configure(policy.policy(), &policy.dialer, is_revoked);
            self.send_config(state);
        }
    }
}

/// Applies each change of `credential`, with no request waiting for it.
async fn watch_credential(sandbox: Weak<Sandbox>, credential: Arc<Credential>) {
    // A restored revocation is checked at once, because a source may never report a change.
    if credential.is_revoked() {
        _ = credential.fetch().await;
    }
    loop {
        credential.wait_for_change().await;
        let Some(sandbox) = sandbox.upgrade() else {
            return;
        };
        sandbox.apply_credential(&credential);
        sandbox.schedule_save();
    }
}
