//! Watches on the Kubernetes API.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::{Stream, StreamExt};
use kube::api::{Api, ApiResource, GroupVersionKind};
use kube::runtime::{WatchStreamExt, watcher};
use tokio::sync::{Notify, watch};
use tokio_util::task::AbortOnDropHandle;

use super::object::Object;
use crate::names::{API_GROUP, API_VERSION, POLICY_KIND, POLICY_PLURAL};

const FORBIDDEN_RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// A type of object that the agent reads.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Pod,
    SandboxPolicy,
    Secret,
    Service,
}

impl Kind {
    /// Returns the API of this kind in `namespace`, or in all namespaces.
    pub fn open_api(self, client: &kube::Client, namespace: Option<&str>) -> Api<Object> {
        match namespace {
            Some(namespace) => Api::namespaced_with(client.clone(), namespace, &self.describe()),
            None => Api::all_with(client.clone(), &self.describe()),
        }
    }

    fn describe(self) -> ApiResource {
        let (group, version, kind, plural) = match self {
            Self::Pod => ("", "v1", "Pod", "pods"),
            Self::SandboxPolicy => (API_GROUP, API_VERSION, POLICY_KIND, POLICY_PLURAL),
            Self::Secret => ("", "v1", "Secret", "secrets"),
            Self::Service => ("", "v1", "Service", "services"),
        };
        ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, kind), plural)
    }
}

/// Returns the events of all objects of `kind` that match `config`. Errors are logged and retried.
pub fn watch_all(
    client: &kube::Client,
    kind: Kind,
    config: watcher::Config,
) -> impl Stream<Item = watcher::Event<Object>> + use<> {
    let events = watcher(kind.open_api(client, None), config).default_backoff();
    events.filter_map(move |event| {
        std::future::ready(event.inspect_err(|error| log_error(kind, error)).ok())
    })
}

fn log_error(kind: Kind, error: &watcher::Error) {
    tracing::warn!("cannot watch {}: {error}", kind.describe().plural);
}

#[derive(Clone)]
enum ObjectState {
    /// The API server has not answered yet.
    Pending,
    Forbidden,
    Known(Option<Arc<Object>>),
}

struct ObjectWatch {
    state: watch::Receiver<ObjectState>,
    /// Whether it was read since the last [`ObjectWatches::remove_unused`].
    is_used: bool,
    _task: AbortOnDropHandle<()>,
}

/// The watches on single objects that one pod depends on. So a node receives only the Secrets of
/// its own pods. While the API server is unreachable, each object keeps its last state.
pub struct ObjectWatches {
    client: kube::Client,
    watches: HashMap<(Kind, String, String), ObjectWatch>,
    change: Arc<Notify>,
}

impl ObjectWatches {
    pub fn new(client: kube::Client) -> Self {
        Self {
            client,
            watches: HashMap::new(),
            change: Arc::default(),
        }
    }

    /// Returns the current object, and starts to watch it. Fails if it is missing or forbidden.
    pub async fn get_object(
        &mut self,
        kind: Kind,
        namespace: &str,
        name: &str,
    ) -> Result<Arc<Object>> {
        let entry = self.watches.entry((kind, namespace.into(), name.into()));
        let object_watch = entry.or_insert_with(|| {
            let (sender, state) = watch::channel(ObjectState::Pending);
            let api = kind.open_api(&self.client, Some(namespace));
            let task = track_object(api, kind, name.into(), sender, self.change.clone());
            ObjectWatch {
                state,
                is_used: true,
                _task: AbortOnDropHandle::new(tokio::spawn(task)),
            }
        });
        object_watch.is_used = true;
        let state = (object_watch.state).wait_for(|it| !matches!(it, ObjectState::Pending));
        let state = state.await?.clone();
        let kind = kind.describe().kind;
        match state {
            ObjectState::Known(Some(object)) => Ok(object),
            ObjectState::Forbidden => bail!(
                "the agent may not read the {kind} {namespace}/{name}; for a Secret, add \
                 {namespace} to the chart's secretNamespaces"
            ),
            _ => bail!("the {kind} {namespace}/{name} does not exist"),
        }
    }

    /// Stops each watch that was not read since the last call.
    pub fn remove_unused(&mut self) {
        (self.watches).retain(|_, object_watch| std::mem::take(&mut object_watch.is_used));
    }

    /// Waits until an object has changed since the last call.
    pub async fn wait_for_change(&self) {
        self.change.notified().await;
    }
}

/// Publishes each state of the object `name` to `sender`, and notifies `change`.
async fn track_object(
    api: Api<Object>,
    kind: Kind,
    name: String,
    sender: watch::Sender<ObjectState>,
    change: Arc<Notify>,
) {
    let publish = |state| {
        sender.send_replace(state);
        change.notify_one();
    };
    loop {
        let mut events = pin!(watcher::watch_object(api.clone(), &name).default_backoff());
        while let Some(event) = events.next().await {
            match event {
                Ok(object) => publish(ObjectState::Known(object.map(Arc::new))),
                Err(error) if is_forbidden(&error) => break,
                Err(error) => log_error(kind, &error),
            }
        }
        // A resumed watch would not repeat the object, so a new one is started.
        publish(ObjectState::Forbidden);
        tokio::time::sleep(FORBIDDEN_RETRY_INTERVAL).await;
    }
}

fn is_forbidden(error: &watcher::Error) -> bool {
    use watcher::Error::{InitialListFailed, WatchStartFailed};
    match error {
        InitialListFailed(kube::Error::Api(status))
        | WatchStartFailed(kube::Error::Api(status))
        | watcher::Error::WatchError(status) => status.code == 403,
        _ => false,
    }
}
