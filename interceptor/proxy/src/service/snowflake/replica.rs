//! The proxy's copy of the sessions and result URLs that one account has issued to a sandbox.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::RwLock;

use super::messages::ReplicaUpdate;
use super::result_urls::ResultUrls;

#[derive(Default)]
pub(super) struct Replica {
    /// Session and master tokens, and whether each has been used since the last login.
    tokens: RwLock<HashMap<String, AtomicBool>>,
    pub result_urls: RwLock<ResultUrls>,
    pub is_logout_queue_full: AtomicBool,
}

impl Replica {
    pub fn apply_update(&self, update: ReplicaUpdate) {
        self.result_urls.write().extend(&update.added_urls);
        (self.is_logout_queue_full).store(update.is_logout_queue_full, Relaxed);
        let mut tokens = self.tokens.write();
        for token in &update.removed_tokens {
            tokens.remove(token);
        }
        for token in update.added_tokens {
            tokens.entry(token).or_default();
        }
    }

    /// Returns whether `token` belongs to one of the sandbox's sessions, and marks it as used.
    pub fn use_token(&self, token: &str) -> bool {
        let tokens = self.tokens.read();
        let is_used = tokens.get(token);
        is_used
            .inspect(|is_used| is_used.store(true, Relaxed))
            .is_some()
    }

    /// Returns the tokens that have been used since the last call.
    pub fn take_used_tokens(&self) -> Vec<String> {
        let tokens = self.tokens.read();
        let used = (tokens.iter()).filter(|(_, is_used)| is_used.swap(false, Relaxed));
        used.map(|(token, _)| token.clone()).collect()
    }
}
