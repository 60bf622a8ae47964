//! The pending logouts of ended sandboxes: their records, and their part of the API's replies.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;

use super::record::{Content, Durability, Record};
use super::types::PendingLogouts;
use interceptor_proxy::audit::SandboxIdentity;
use interceptor_proxy::service::LogoutQueue;

/// The ended sandboxes that have pending logouts, by the path of their record.
#[derive(Clone, Default)]
pub struct ClosingSandboxes(Arc<Mutex<BTreeMap<PathBuf, Arc<ClosingSandbox>>>>);

/// What remains of an ended sandbox until its sessions are closed. It has no credential.
pub struct ClosingSandbox {
    pub identity: SandboxIdentity,
    pub logouts: Arc<LogoutQueue>,
    pub record_path: PathBuf,
    pub boot: String,
    pub durability: Durability,
}

impl ClosingSandboxes {
    /// Tracks `sandbox` until its queue is empty. The returned future must be polled. It resolves
    /// when each logout has had one attempt and the record is up to date.
    pub fn insert(&self, sandbox: ClosingSandbox) -> impl Future<Output = ()> + use<> {
        let (sandboxes, sandbox) = (self.clone(), Arc::new(sandbox));
        (self.0.lock()).insert(sandbox.record_path.clone(), sandbox.clone());
        async move {
            let mut revision = sandbox.logouts.subscribe();
            // The first write drops the policy's tokens and the CA's key from the record.
            let mut is_pending = sandboxes.update_record(&sandbox).await;
            if is_pending {
                sandbox.logouts.wait_for_attempts(0).await;
            }
            let mut saved_revision = *revision.borrow_and_update();
            if is_pending {
                is_pending = sandboxes.update_record(&sandbox).await;
            }
            // The engine's shutdown doesn't wait for retries: the next engine resumes them.
            tokio::spawn(async move {
                while is_pending {
                    let changed = revision.wait_for(|revision| *revision != saved_revision);
                    let Ok(new_revision) = changed.await.map(|revision| *revision) else {
                        return;
                    };
                    saved_revision = new_revision;
                    is_pending = sandboxes.update_record(&sandbox).await;
                }
            });
        }
    }

    /// Returns an item for each ended sandbox that has pending logouts, if `is_selected` accepts it.
    pub fn list(&self, is_selected: impl Fn(&SandboxIdentity) -> bool) -> Vec<PendingLogouts> {
        let sandboxes = self.0.lock();
        let items = sandboxes
            .values()
            .filter(|sandbox| is_selected(&sandbox.identity))
            .filter_map(|sandbox| describe_logouts(&sandbox.identity, &sandbox.logouts));
        items.collect()
    }

    /// Writes the record of `sandbox`, or removes it. Returns whether any logout is pending.
    async fn update_record(&self, sandbox: &Arc<ClosingSandbox>) -> bool {
        let logouts = sandbox.logouts.save();
        let is_pending = !logouts.is_empty();
        let shared = sandbox.clone();
        let write = move || {
            let (path, durability) = (&shared.record_path, shared.durability);
            let identity = shared.identity.clone();
            let result = match is_pending {
                true => Record::new(&shared.boot, Content::Closing { identity, logouts })
                    .write(path, durability),
                false => Record::remove(path, durability),
            };
            if let Err(error) = result {
                tracing::warn!("cannot update {}: {error}", path.display());
            }
        };
        // A panic there has been reported already.
        _ = tokio::task::spawn_blocking(write).await;
        if !is_pending {
            self.0.lock().remove(&sandbox.record_path);
        }
        is_pending
    }
}

/// Returns the API's form of `queue`, or `None` if it is empty.
pub fn describe_logouts(identity: &SandboxIdentity, queue: &LogoutQueue) -> Option<PendingLogouts> {
    let status = queue.get_status()?;
    Some(PendingLogouts {
        id: identity.id.parse().ok()?,
        subject: identity.subject.clone(),
        session_count: status.session_count,
        last_error: status.last_error,
        retry_until: humantime::format_rfc3339_seconds(status.retry_until).to_string(),
    })
}
