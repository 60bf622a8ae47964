//! Recognizes the names that a resolver makes by appending a search domain.
//!
//! Such an expansion must get NXDOMAIN, or the resolver would never try the name itself. The proxy
//! can't read the sandbox's `resolv.conf`, so it infers expansions from the queries.

use std::collections::VecDeque;

use crate::base::host::Host;

const CLUSTER_DOMAIN: &str = ".cluster.local";
const MAX_SEARCH_DOMAIN_LABELS: usize = 8;
const MAX_SEARCHED_NAMES: usize = 64;
/// With Kubernetes's `ndots:5`, a name with this many dots is tried before its expansions.
const CLUSTER_NDOTS: usize = 5;

/// How a name that the policy doesn't list came to be looked up.
#[derive(Debug, PartialEq)]
pub(super) enum NameKind {
    /// The client asked for this name.
    Original,
    /// The resolver appended a search domain.
    Expansion,
    /// An expansion of this name, which was itself classified as an expansion.
    ExpansionOfMisclassified(Host),
}

/// The names whose search through Kubernetes's domains began most recently, newest first.
///
/// A pod tries `NAME.NAMESPACE.svc.cluster.local`, `NAME.svc.cluster.local`, `NAME.cluster.local`,
/// and then the node's domains. Only the first form reveals `NAME`.
#[derive(Default)]
pub(super) struct SearchHistory(VecDeque<Box<str>>);

impl SearchHistory {
    /// Records the lookup of the unlisted `host`. Returns its kind, as far as the history shows it.
    pub fn classify(&mut self, host: &Host) -> NameKind {
        let name = host.as_str();
        if let Some(original) = self.find_cluster_original(name) {
            self.0.retain(|it| **it != *original);
            self.0.truncate(MAX_SEARCHED_NAMES - 1);
            self.0.push_front(original.into());
            // A pod of a headless service, such as `db-0.db.prod.svc.cluster.local`.
            let is_pod_name = original.ends_with(CLUSTER_DOMAIN)
                && original.matches('.').count() >= CLUSTER_NDOTS;
            return match original.parse() {
                Ok(original) if is_pod_name => NameKind::ExpansionOfMisclassified(original),
                _ => NameKind::Expansion,
            };
        }
        match !self.contains(name) && list_originals(name).any(|it| self.contains(it)) {
            true => NameKind::Expansion,
            false => NameKind::Original,
        }
    }

    /// Returns `NAME`, if `name` is `NAME.NAMESPACE.svc.cluster.local` and `NAME` has a dot.
    fn find_cluster_original<'n>(&self, name: &'n str) -> Option<&'n str> {
        let qualified = name.strip_suffix(CLUSTER_DOMAIN)?.strip_suffix(".svc")?;
        let (original, _namespace) = qualified.rsplit_once('.')?;
        (original.contains('.') && !self.contains(qualified)).then_some(original)
    }

    fn contains(&self, name: &str) -> bool {
        self.0.iter().any(|it| **it == *name)
    }
}

/// Returns each name of which `name` could be an expansion.
pub(super) fn list_originals(name: &str) -> impl Iterator<Item = &str> {
    let dots = name.rmatch_indices('.').take(MAX_SEARCH_DOMAIN_LABELS);
    // A country code is not a search domain: `example.com.au` is a name of its own.
    dots.filter(|(index, _)| name.len() - index > ".au".len())
        .map(|(index, _)| &name[..index])
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the names that `history` reports for a pod's whole search for `name`.
    fn search_in_pod(history: &mut SearchHistory, name: &str) -> Vec<String> {
        let domains = [
            ".prod.svc.cluster.local",
            ".svc.cluster.local",
            ".cluster.local",
            ".us-west-2.compute.internal",
        ];
        let mut queries = Vec::from_iter(domains.map(|domain| format!("{name}{domain}")));
        let is_tried_first = name.matches('.').count() >= CLUSTER_NDOTS;
        queries.insert(if is_tried_first { 0 } else { 4 }, name.into());
        let mut reported = Vec::new();
        for query in queries {
            match history.classify(&query.parse().unwrap()) {
                NameKind::Original => return vec![query],
                NameKind::Expansion => {}
                NameKind::ExpansionOfMisclassified(host) => reported.push(host.to_string()),
            }
        }
        reported
    }

    #[test]
    fn pod_search_reports_only_original_name() {
        let mut history = SearchHistory::default();
        let names = [
            "pypi.org",
            "api.github.com",
            "api.github",
            "pypi.org.example.net",
            "db.other.svc.cluster.local",
            "db-0.db.other.svc.cluster.local",
            "a.b.c.d.e.example.com",
        ];
        for name in names.iter().chain(&names) {
            assert_eq!(search_in_pod(&mut history, name), [*name]);
        }
        let short_name = search_in_pod(&mut history, "cache");
        assert_eq!(short_name, ["cache.prod.svc.cluster.local"]);
    }

    #[test]
    fn history_is_bounded() {
        let mut history = SearchHistory::default();
        for index in 0..3 * MAX_SEARCHED_NAMES {
            search_in_pod(&mut history, &format!("host-{index}.example.com"));
        }
        assert_eq!(history.0.len(), MAX_SEARCHED_NAMES);
    }

    #[test]
    fn country_code_is_not_a_search_domain() {
        assert_eq!(Vec::from_iter(list_originals("a.com.au")), ["a"]);
        assert_eq!(Vec::from_iter(list_originals("a.com.lan")), ["a.com", "a"]);
    }
}
