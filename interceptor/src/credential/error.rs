//! The error of a failed fetch.

use std::sync::Arc;

/// The reason why no token is available. The message describes the host, so it is shown to the
/// operator and never to the sandbox.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CredentialError {
    /// Access is revoked. Open requests and sessions must be terminated too.
    #[error("{0}")]
    Revoked(Arc<str>),
    /// The fetch failed, and a later one may succeed.
    #[error("{0}")]
    Failed(Arc<str>),
}

impl CredentialError {
    /// Returns whether this is a revocation.
    pub fn is_revoked(&self) -> bool {
        matches!(self, Self::Revoked(_))
    }

    pub(super) fn revoked_by_source() -> Self {
        Self::Revoked("the token's source reports that access is revoked for this subject".into())
    }

    /// Prefixes the message of a `Failed` error with `source`.
    pub(super) fn with_source(self, source: &str) -> Self {
        match self {
            Self::Revoked(_) => self,
            Self::Failed(cause) => Self::Failed(format!("{source} failed: {cause}").into()),
        }
    }
}

impl From<anyhow::Error> for CredentialError {
    fn from(error: anyhow::Error) -> Self {
        Self::Failed(format!("{error:#}").into())
    }
}
