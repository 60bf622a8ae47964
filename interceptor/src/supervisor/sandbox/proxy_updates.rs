//! Sends a sandbox's state to the proxy.

use std::sync::Arc;

use interceptor_proxy::credential::CredentialStatus;
use interceptor_proxy::ipc::{Command, SandboxConfig};
use interceptor_proxy::service::ReplicaUpdate;

use super::{Sandbox, State};
use crate::supervisor::active_policy::create_credential_update;

impl Sandbox {
    pub(super) fn send_config(&self, state: &mut State) {
        self.send_queue_updates(state);
        let Some(policy) = state.policy.as_ref().filter(|_| state.is_active) else {
            return;
        };
        let credentials = policy.list_credentials().zip(&state.revocations);
        let credentials = credentials.map(|((name, credential), is_revoked)| {
            // A revocation ends only in `apply_credential`, which also restores the services.
            let mut status = credential.get_status();
            status.is_revoked |= is_revoked;
            let mut update = create_credential_update(name, &status, &state.services);
            if policy.validated.is_unbound() {
                update.status = CredentialStatus::Unbound;
            }
            update
        });
        let config = SandboxConfig {
            key: self.key,
            identity: policy.identity.clone(),
            authority: self.keys.authority.clone(),
            policy_version: policy.version,
            policy: policy.validated.proxy_json.clone(),
            upstream_ca_pem: policy.dialer.ca_pem(),
            placeholders: state.placeholders.clone(),
            handle_key: self.context.derive_handle_key(&self.keys.to_seed()),
            bindings: state.services.export_bindings(),
            credentials: credentials.collect(),
        };
        self.context
            .proxy
            .send(&Command::Configure(Box::new(config)), Vec::new());
    }

    pub(super) fn send_queue_updates(&self, state: &mut State) {
        for (service, update) in state.services.take_queue_updates() {
            self.send_replica_update(service, update);
        }
    }

    pub(super) fn send_replica_update(&self, service: Arc<str>, update: ReplicaUpdate) {
        let command = Command::UpdateReplica {
            key: self.key,
            service,
            update,
        };
        self.context.proxy.send(&command, Vec::new());
    }
}
