//! The epoch of the handles of each HTTP API and AWS service, in the supervisor. A new epoch ends all earlier handles.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::source_identity::identify_source;
use crate::policy::{Policy, ServiceKind};

/// By service name. This is also the stored form, and it holds no secret.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct HandleEpochs(BTreeMap<Arc<str>, ServiceEpoch>);

#[derive(Clone, Serialize, Deserialize)]
struct ServiceEpoch {
    epoch: u64,
    token_source: Value,
    hosts: Vec<String>,
}

/// Returns an epoch that is also unique across restarts and removed services.
pub(super) fn generate_epoch() -> u64 {
    RandomState::new().hash_one(())
}

impl HandleEpochs {
    /// Returns the first epochs of a sandbox with `policy`. They are constant, so handles outlive a
    /// restart even if the sandbox's record has no epochs yet.
    pub fn from_policy(policy: &Policy) -> Self {
        let mut epochs = Self::default();
        epochs.configure(policy, |_| false);
        epochs.0.values_mut().for_each(|entry| entry.epoch = 0);
        epochs
    }

    /// Applies `policy`. A service keeps its epoch if it keeps its token source and one of its
    /// hosts, unless `is_revoked` accepts its index.
    pub fn configure(&mut self, policy: &Policy, is_revoked: impl Fn(usize) -> bool) {
        let earlier = std::mem::take(&mut self.0);
        for (index, service) in policy.services.iter().enumerate() {
            let hosts = match &service.kind {
                ServiceKind::Http(http) => {
                    Vec::from_iter(http.hosts.iter().map(ToString::to_string))
                }
                // Keys that one role has obtained end with that role.
                ServiceKind::Aws(aws) => vec![aws.role_arn.clone().unwrap_or_default()],
                _ => continue,
            };
            let token_source = identify_source(&service.token);
            let kept = earlier.get(&service.name).filter(|earlier| {
                earlier.token_source == token_source
                    && earlier.hosts.iter().any(|host| hosts.contains(host))
                    && !is_revoked(index)
            });
            let entry = ServiceEpoch {
                epoch: kept.map_or_else(generate_epoch, |earlier| earlier.epoch),
                token_source,
                hosts,
            };
            self.0.insert(service.name.clone(), entry);
        }
    }

    /// Ends the handles of all services.
    pub fn end_all(&mut self) {
        (self.0.values_mut()).for_each(|entry| entry.epoch = generate_epoch());
    }

    /// Returns the name and the epoch of each service.
    pub fn list_epochs(&self) -> impl Iterator<Item = (Arc<str>, u64)> {
        (self.0.iter()).map(|(name, entry)| (name.clone(), entry.epoch))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_policy(hosts: &str, variable: &str) -> Policy {
        let text = format!(
            "[service.api]\nhosts = [{hosts}]\ntoken.env = '{variable}'\ninject = ['bearer']"
        );
        text.parse().unwrap()
    }

    #[test]
    fn epoch_changes_only_with_identity_or_revocation() {
        let original = parse_policy("'a.example.com'", "A");
        for (hosts, variable, is_revoked, expected_is_kept) in [
            ("'a.example.com'", "A", false, true),
            ("'b.example.com', 'a.example.com'", "A", false, true),
            ("'b.example.com'", "A", false, false),
            ("'a.example.com'", "B", false, false),
            ("'a.example.com'", "A", true, false),
        ] {
            let mut epochs = HandleEpochs::from_policy(&original);
            epochs.configure(&parse_policy(hosts, variable), |_| is_revoked);
            let is_kept = epochs.0["api"].epoch == 0;
            assert_eq!(is_kept, expected_is_kept, "{hosts} {variable} {is_revoked}");
        }
        let mut epochs = HandleEpochs::from_policy(&original);
        epochs.configure(&Policy::default(), |_| false);
        epochs.configure(&original, |_| false);
        assert_ne!(epochs.0["api"].epoch, 0);
    }
}
