//! The stored form of a sandbox's state.

use std::io;

use interceptor_proxy::policy::Policy;
use interceptor_proxy::service::{PendingLogout, SavedServices};
use serde::{Deserialize, Serialize};

use super::keys::{Placeholders, SandboxKeys};
use crate::supervisor::active_policy::CredentialSnapshots;

/// What a sandbox needs to outlive the engine. It holds the CA's key. Session tokens and the
/// policy's recent tokens are encrypted.
#[derive(Clone, Serialize, Deserialize)]
pub struct SavedSandbox {
    #[serde(flatten)]
    pub(super) keys: SandboxKeys,
    pub(super) placeholders: Placeholders,
    #[serde(default)]
    pub(super) credentials: CredentialSnapshots,
    #[serde(flatten)]
    pub(super) services: SavedServices,
}

impl SavedSandbox {
    /// Returns the logouts that end this sandbox's sessions. `policy` is its stored policy.
    pub fn into_logouts(self, policy: &Policy) -> Vec<PendingLogout> {
        self.services.into_logouts(policy)
    }
}

/// Writes a sandbox's state to its record.
pub type StateWriter = Box<dyn Fn(&SavedSandbox) -> io::Result<()> + Send + Sync>;
