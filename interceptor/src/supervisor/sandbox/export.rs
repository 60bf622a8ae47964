//! Exports what a workload has of its sandbox: the kit, the placeholders and a template.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use interceptor_proxy::policy::Placeholder;

use super::{Sandbox, SandboxTemplate};
use crate::credential::CredentialValue;
use crate::kit::Kit;

impl Sandbox {
    /// Returns each service's current token, if it has one, and its placeholder, by service name.
    pub fn list_tokens(&self) -> BTreeMap<Arc<str>, (Option<Arc<CredentialValue>>, Placeholder)> {
        let state = self.state.lock();
        let credentials = state.policy.iter().flat_map(|it| it.list_credentials());
        let tokens = credentials.filter_map(|(name, credential)| {
            let value = credential.get_status().value.map(|(value, _)| value);
            Some((name.clone(), (value, state.placeholders.get(name)?.clone())))
        });
        tokens.collect()
    }

    /// Returns the CA and the placeholders, for clones of the workload.
    pub fn export_template(&self) -> SandboxTemplate {
        SandboxTemplate {
            authority: self.keys.authority.clone(),
            placeholders: self.state.lock().placeholders.clone(),
        }
    }

    /// Writes the kit to `directory`, which the workload sees at `mount`. Returns its variables.
    pub fn write_kit(
        &self,
        directory: &Path,
        mount: &Path,
        owner: Option<u32>,
    ) -> Result<BTreeMap<String, String>> {
        self.with_kit(|kit| kit.write(directory, mount, owner))
    }

    /// Returns the result of `render` for the current kit. Fails if the sandbox has ended.
    pub fn with_kit<T>(&self, render: impl FnOnce(&Kit<'_>) -> Result<T>) -> Result<T> {
        let state = self.state.lock();
        let policy = state.policy.clone().context("the sandbox has ended")?;
        let (placeholders, accounts) = (state.placeholders.clone(), state.services.list_accounts());
        let databases = state.services.databases.clone();
        drop(state);
        let kit = Kit {
            ca_pem: &self.keys.authority.certificate,
            policy: policy.policy(),
            placeholders: &placeholders,
            accounts: &accounts,
            databases: &databases,
        };
        render(&kit)
    }
}
