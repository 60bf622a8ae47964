//! Matchers for hosts that several services share. A response from such a host could have the
//! token of any of them.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::base::host::Endpoint;
use crate::scan::SecretMatcher;

/// Caches one matcher for each shared host.
#[derive(Default)]
pub(super) struct SharedMatchers(Mutex<HashMap<Endpoint, CachedMatcher>>);

struct CachedMatcher {
    /// The credentials' own matchers, each of which is replaced when its tokens change.
    sources: Vec<Arc<SecretMatcher>>,
    matcher: Arc<SecretMatcher>,
}

impl SharedMatchers {
    /// Returns the union of `sources`, which are the matchers of the services of `endpoint`.
    pub fn join(
        &self,
        endpoint: &Endpoint,
        mut sources: Vec<Arc<SecretMatcher>>,
    ) -> Option<Arc<SecretMatcher>> {
        if sources.len() <= 1 {
            return sources.pop();
        }
        if let Some(cached) = self.0.lock().get(endpoint)
            && (cached.sources.iter().map(Arc::as_ptr)).eq(sources.iter().map(Arc::as_ptr))
        {
            return Some(cached.matcher.clone());
        }
        let matcher = Arc::new(SecretMatcher::join(&sources));
        let cached = CachedMatcher {
            sources,
            matcher: matcher.clone(),
        };
        self.0.lock().insert(endpoint.clone(), cached);
        Some(matcher)
    }
}
