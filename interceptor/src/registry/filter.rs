//! Selects the sandboxes that `list` returns.

use interceptor_proxy::audit::SandboxIdentity;

use super::table::Entry;
use super::types::State;

/// A sandbox matches if it meets every condition. The default matches all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SandboxFilter {
    pub subject: Option<String>,
    /// Keys and values.
    pub labels: Vec<(String, String)>,
    pub state: Option<State>,
    pub unbound: Option<bool>,
}

impl SandboxFilter {
    /// Returns whether a sandbox with `identity` matches. `state` is `None` if it was removed.
    pub fn matches(
        &self,
        identity: &SandboxIdentity,
        state: Option<State>,
        is_unbound: bool,
    ) -> bool {
        self.matches_identity(identity)
            && (self.state.is_none() || self.state == state)
            && self.unbound.is_none_or(|expected| expected == is_unbound)
    }

    pub(super) fn matches_identity(&self, identity: &SandboxIdentity) -> bool {
        (self.subject.is_none() || self.subject == identity.subject)
            && (self.labels.iter()).all(|(key, value)| identity.labels.get(key) == Some(value))
    }

    pub(super) fn matches_entry(&self, entry: &Entry) -> bool {
        self.matches(entry.identity(), Some(entry.state()), entry.is_unbound())
    }
}
