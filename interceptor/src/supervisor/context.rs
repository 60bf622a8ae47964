//! What all sandboxes of a supervisor share.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use interceptor_proxy::audit::{LifecycleEvent, SandboxIdentity};
use interceptor_proxy::base::cipher::{Cipher, Key};
use interceptor_proxy::dial::{Dialer, Egress};
use interceptor_proxy::ipc::Command;
use interceptor_proxy::policy::Upstream;
use interceptor_proxy::service::LogoutContext;
use tokio::runtime::Handle;
use tokio::sync::RwLock;

use super::proxy_link::ProxyLink;
use crate::credential::CredentialManager;

const RESEND_DELAY: Duration = Duration::from_millis(100);
const MAX_RESEND_COUNT: usize = 100;

pub(super) struct Context {
    /// Runs the channel, the credentials and the logouts. Its thread never blocks on the registry.
    pub runtime: Handle,
    pub proxy: Arc<ProxyLink>,
    pub credentials: CredentialManager,
    pub logouts: Arc<LogoutContext>,
    /// Never leaves the supervisor. The proxy gets the keys of its sandboxes.
    engine_key: Key,
    /// Read-locked while a record is written, and write-locked while another engine may write.
    pub write_gate: Arc<RwLock<()>>,
}

impl Context {
    pub fn new(runtime: Handle, credentials: CredentialManager, egress: Arc<Egress>) -> Arc<Self> {
        let engine_key = credentials.get_engine_key();
        let logouts = Arc::new(LogoutContext {
            runtime: runtime.clone(),
            create_dialer: Box::new(move |upstream| create_dialer(&egress, upstream)),
            token_cipher: Cipher::new(&engine_key.derive_key("stored sessions")),
        });
        Arc::new(Self {
            runtime,
            proxy: Arc::default(),
            credentials,
            logouts,
            engine_key,
            write_gate: Arc::default(),
        })
    }

    /// Returns the key of the handles of the sandbox with the unique `seed`. It is derived, so it
    /// needs no storage and outlives a crash at any time.
    pub fn derive_handle_key(&self, seed: &str) -> Key {
        (self.engine_key.derive_key("handles")).derive_key(seed)
    }

    /// Returns a dialer for `upstream`, after reading its `ca_file`.
    pub fn create_dialer(&self, upstream: &Upstream) -> Result<Arc<Dialer>> {
        (self.logouts.create_dialer)(upstream)
    }

    /// Has the proxy log `event`. If the proxy dies first, its successor does.
    pub fn record_lifecycle(
        &self,
        identity: &SandboxIdentity,
        event: LifecycleEvent,
        service: Option<Arc<str>>,
    ) {
        let command = Command::RecordLifecycle {
            identity: identity.clone(),
            event,
            service,
        };
        let (proxy, mut reply) = (self.proxy.clone(), self.proxy.call_current::<()>(&command));
        self.runtime.spawn(async move {
            for _ in 0..MAX_RESEND_COUNT {
                if reply.await.is_ok() {
                    return;
                }
                tokio::time::sleep(RESEND_DELAY).await;
                reply = proxy.call_current(&command);
            }
        });
    }
}

fn create_dialer(egress: &Arc<Egress>, upstream: &Upstream) -> Result<Arc<Dialer>> {
    let Some(path) = &upstream.ca_file else {
        return Dialer::new(egress, upstream, None);
    };
    let read_and_create = || {
        let pem = std::fs::read(path)?;
        ensure!(!pem.is_empty(), "it is empty");
        Dialer::new(egress, upstream, Some(String::from_utf8_lossy(&pem).into()))
    };
    read_and_create().with_context(|| format!("can't use the ca_file {}", path.display()))
}
