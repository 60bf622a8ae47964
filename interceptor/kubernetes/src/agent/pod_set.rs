//! Runs one task for each protected pod of the node.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;

use anyhow::{Context as _, Result, bail};
use futures_util::StreamExt;
use interceptor::registry::filter::SandboxFilter;
use interceptor::registry::id::SandboxId;
use kube::runtime::watcher::{Config, Event};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::object::Object;
use super::pod::Pod;
use super::pod_sandbox::{Context, PodSandbox, remove_sandbox};
use super::watch::{Kind, watch_all};
use crate::names::{SANDBOX_ID_PREFIX, get_sandbox_id};

/// Dropping it aborts the tasks, and leaves their sandboxes as they are.
struct PodSet<'c> {
    context: &'c Arc<Context>,
    /// Cancelling a pod's token ends its sandbox.
    removal_tokens: HashMap<SandboxId, CancellationToken>,
    tasks: JoinSet<()>,
}

/// Follows the node's pods. Calls `report_ready` once each existing pod has a task.
pub async fn reconcile_pods(
    context: &Arc<Context>,
    report_ready: impl Fn() -> Result<()>,
) -> Result<Infallible> {
    let config = Config::default().fields(&format!("spec.nodeName={}", context.node));
    let mut events = pin!(watch_all(&context.cluster, Kind::Pod, config));
    let mut pods = PodSet {
        context,
        removal_tokens: HashMap::new(),
        tasks: JoinSet::new(),
    };
    let mut listed_ids = HashSet::new();
    loop {
        let event = tokio::select! {
            event = events.next() => event,
            Some(result) = pods.tasks.join_next() => {
                // The pod would keep its access after a revocation, so the agent must restart.
                result.context("a pod's task failed")?;
                continue;
            }
        };
        match event {
            Some(Event::Init) => listed_ids.clear(),
            Some(Event::InitApply(object)) => listed_ids.extend(pods.apply_pod(&object)),
            Some(Event::InitDone) => {
                pods.retain_pods(&listed_ids).await?;
                report_ready()?;
            }
            Some(Event::Apply(object)) => _ = pods.apply_pod(&object),
            Some(Event::Delete(object)) => pods.remove_pod(&object),
            None => bail!("the watch on the node's pods ended"),
        }
    }
}

impl PodSet<'_> {
    /// Starts or ends the task of the pod `object`. Returns its sandbox's id if it should have one.
    fn apply_pod(&mut self, object: &Object) -> Option<SandboxId> {
        let Some(pod) = Pod::from_object(object) else {
            self.remove_pod(object);
            return None;
        };
        let id = get_sandbox_id(&pod.uid).ok()?;
        self.removal_tokens.entry(id.clone()).or_insert_with(|| {
            let token = CancellationToken::new();
            let sandbox = PodSandbox::new(self.context.clone(), pod, id.clone());
            self.tasks.spawn(sandbox.run(token.clone()));
            token
        });
        Some(id)
    }

    fn remove_pod(&mut self, object: &Object) {
        let id = get_sandbox_id(object.metadata.uid.as_deref().unwrap_or_default());
        if let Some(token) = id.ok().and_then(|id| self.removal_tokens.remove(&id)) {
            token.cancel();
        }
    }

    /// Ends the sandbox of each pod that is not in `ids`. Its deletion was missed.
    async fn retain_pods(&mut self, ids: &HashSet<SandboxId>) -> Result<()> {
        for (_, token) in self.removal_tokens.extract_if(|id, _| !ids.contains(id)) {
            token.cancel();
        }
        let filter = SandboxFilter::default();
        for sandbox in self.context.engine.list(&filter).await?.sandboxes {
            if sandbox.id.as_str().starts_with(SANDBOX_ID_PREFIX) && !ids.contains(&sandbox.id) {
                let context = self.context.clone();
                (self.tasks)
                    .spawn(async move { remove_sandbox(&context.engine, sandbox.id).await });
            }
        }
        Ok(())
    }
}
