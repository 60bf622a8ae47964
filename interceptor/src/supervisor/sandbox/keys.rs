//! A sandbox's CA and placeholders, and the part of them that its clones inherit.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use interceptor_proxy::ipc::StoredAuthority;
use interceptor_proxy::policy::{Placeholder, Policy};
use interceptor_proxy::sandbox::authority::{check_authority, generate_authority};
use serde::{Deserialize, Serialize};

/// Placeholders by service name.
pub type Placeholders = BTreeMap<Arc<str>, Placeholder>;

/// The keys that are constant for the life of a sandbox.
#[derive(Clone, Serialize, Deserialize)]
pub(in crate::supervisor) struct SandboxKeys {
    pub authority: StoredAuthority,
    /// Random, and set only for a clone, whose CA other sandboxes have too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    clone_nonce: Option<u64>,
}

impl SandboxKeys {
    /// Returns a text that no other sandbox has. The `SandboxKey` and the handle key derive from it.
    pub fn to_seed(&self) -> String {
        let certificate = &self.authority.certificate;
        match self.clone_nonce {
            Some(nonce) => format!("{certificate}{nonce}"),
            None => certificate.clone(),
        }
    }
}

/// What a workload remembers of its sandbox, with the CA's key. It has no credential or handle.
#[derive(Serialize, Deserialize)]
pub struct SandboxTemplate {
    pub(super) authority: StoredAuthority,
    pub(super) placeholders: Placeholders,
}

impl SandboxTemplate {
    /// Returns whether both templates have the same CA.
    pub fn has_same_authority(&self, other: &Self) -> bool {
        self.authority.certificate == other.authority.certificate
    }

    /// Fails if `policy` configures a placeholder that differs from the template's.
    pub fn check_policy(&self, policy: &Policy) -> Result<()> {
        check_placeholders(&self.placeholders, policy)
    }
}

/// Where a new sandbox gets its CA and its placeholders. A service that lacks one gets a new one.
pub enum KeySource {
    /// A new CA, and these placeholders.
    Generated(Placeholders),
    /// Those of the template, which makes the sandbox a clone.
    Template(SandboxTemplate),
}

impl KeySource {
    /// Returns the keys and the placeholders of the new sandbox `id`.
    pub(super) fn create_keys(self, id: &str) -> Result<(SandboxKeys, Placeholders)> {
        let (authority, clone_nonce, placeholders) = match self {
            Self::Generated(placeholders) => (generate_authority(id)?, None, placeholders),
            Self::Template(template) => {
                check_authority(&template.authority)?;
                let mut nonce = [0; 8];
                aws_lc_rs::rand::fill(&mut nonce)
                    .map_err(|_| anyhow!("cannot generate a nonce"))?;
                let nonce = u64::from_le_bytes(nonce);
                (template.authority, Some(nonce), template.placeholders)
            }
        };
        Ok((
            SandboxKeys {
                authority,
                clone_nonce,
            },
            placeholders,
        ))
    }
}

/// Fails if `policy` changes one of the `placeholders` that the workload has, or reuses one.
pub(super) fn check_placeholders(placeholders: &Placeholders, policy: &Policy) -> Result<()> {
    for service in &policy.services {
        let has_conflict = service.placeholder.as_ref().is_some_and(|configured| {
            (placeholders.iter())
                .any(|(name, used)| (*name == service.name) != (used == configured))
        });
        ensure!(
            !has_conflict,
            "the service {} can't change its placeholder, or take another's, while the sandbox lives",
            service.name
        );
    }
    Ok(())
}
