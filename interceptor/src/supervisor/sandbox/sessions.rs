//! The state that services issue to a sandbox, such as its sessions.

use std::sync::Arc;

use interceptor_proxy::service::ServiceEvent;

use super::Sandbox;

/// A response that opens a session waits while more logouts than this have had no attempt.
const MAX_UNATTEMPTED_LOGOUTS: usize = 64;

impl Sandbox {
    /// Applies the `event` of `service`. The future resolves when it is stored.
    pub(in crate::supervisor) fn store_event(
        self: &Arc<Self>,
        service: Arc<str>,
        event: ServiceEvent,
    ) -> impl Future<Output = ()> + use<> {
        let mut state = self.state.lock();
        if let Some(update) = state.services.apply_event(&service, event) {
            self.send_replica_update(service, update);
        }
        self.send_queue_updates(&mut state);
        let sandbox = self.clone();
        async move {
            sandbox.save_changes().await;
            // Logins can evict sessions, and the sandbox sets their rate.
            sandbox
                .logouts
                .wait_for_attempts(MAX_UNATTEMPTED_LOGOUTS)
                .await;
        }
    }

    /// Ends the sessions at once, for when the workload has gone but the sandbox stays. The future
    /// saves that change, and waits for the first attempt of each logout.
    pub fn close_sessions(self: &Arc<Self>) -> impl Future<Output = ()> + use<> {
        let mut state = self.state.lock();
        state.services.end_sessions();
        self.send_config(&mut state);
        let sandbox = self.clone();
        async move {
            sandbox.save_changes().await;
            sandbox.logouts.wait_for_attempts(0).await;
        }
    }
}
