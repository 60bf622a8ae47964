//! Tracks when the connections that have lost access are aborted, so that a reply can wait for that.
//!
//! A listener aborts them on its own worker, where it may wait behind its sandbox's other tasks.

use std::collections::VecDeque;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, join_all};

use crate::sandbox::Sandbox;

/// Resolves when [`wait_for_aborts`] has returned for one sandbox.
pub(super) type Aborts = Shared<BoxFuture<'static, ()>>;

/// The [`Aborts`] that may not be ready yet, oldest first.
#[derive(Default)]
pub(super) struct PendingAborts(VecDeque<Aborts>);

impl PendingAborts {
    /// Adds the listener of `sandbox`, which must have been woken or aborted already. Returns a
    /// future that waits for that listener alone.
    pub fn track(&mut self, sandbox: &Sandbox) -> &Aborts {
        let is_ready = |aborts: &mut Aborts| aborts.clone().now_or_never().is_some();
        while self.0.pop_front_if(is_ready).is_some() {}
        let task = tokio::spawn(wait_for_aborts(sandbox));
        self.0.push_back_mut(task.map(drop).boxed().shared())
    }

    /// Returns when [`wait_for_aborts`] has returned for each listener that has been added so far.
    pub fn wait_for_all(&self) -> impl Future<Output = ()> + use<> {
        join_all(self.0.clone()).map(drop)
    }
}

/// Returns when the listener of `sandbox`, which must have been woken or aborted already, has run,
/// and no connection that it aborted is still being polled.
fn wait_for_aborts(sandbox: &Sandbox) -> impl Future<Output = ()> + use<> {
    // A sandbox's tasks run in the order in which they were woken.
    let after_listener = sandbox.spawn(async {});
    let resources = sandbox.resources.clone();
    async move {
        after_listener.await.ok();
        join_all(resources.workers.iter().map(|it| it.spawn(async {}))).await;
    }
}
