//! The cancel keys of a sandbox's PostgreSQL sessions. The server's key works from anywhere, so the
//! client gets a random one.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::base::host::Endpoint;
use crate::service::postgres::CancelKey;

/// What a cancel request for one session needs.
#[derive(Clone)]
pub(crate) struct CancelTarget {
    pub service_name: Arc<str>,
    pub endpoint: Endpoint,
    pub database: String,
    pub uses_direct_tls: bool,
    pub server_key: CancelKey,
}

/// By the client's key. It has one entry for each open session.
#[derive(Default)]
pub(crate) struct CancelKeys(Mutex<HashMap<CancelKey, CancelTarget>>);

/// Removes its key when it is dropped.
pub(crate) struct CancelRegistration<'a> {
    keys: &'a CancelKeys,
    pub client_key: CancelKey,
}

impl CancelKeys {
    /// Issues a key for `target`. It keeps the process id, which clients compare with those in
    /// notifications.
    pub fn register(&self, target: CancelTarget) -> CancelRegistration<'_> {
        loop {
            let mut secret = [0; 4];
            aws_lc_rs::rand::fill(&mut secret).expect("the system has a random source");
            let client_key = CancelKey {
                process_id: target.server_key.process_id,
                secret: i32::from_be_bytes(secret),
            };
            if let Entry::Vacant(entry) = self.0.lock().entry(client_key) {
                entry.insert(target);
                return CancelRegistration {
                    keys: self,
                    client_key,
                };
            }
        }
    }

    /// Returns the session that has `client_key`.
    pub fn find_target(&self, client_key: CancelKey) -> Option<CancelTarget> {
        self.0.lock().get(&client_key).cloned()
    }
}

impl Drop for CancelRegistration<'_> {
    fn drop(&mut self) {
        self.keys.0.lock().remove(&self.client_key);
    }
}
