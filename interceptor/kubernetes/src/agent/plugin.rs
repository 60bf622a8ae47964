//! The NRI plug-in: adds a pod's kit to each of its containers, and limits its probe ports.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use interceptor::atomic_file::{self, WriteOptions};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};

use crate::names::{POLICY_ANNOTATION, RUNTIME_CLASS, STATE_DIRECTORY};
use crate::nri::{self, ContainerAdjustment, KeyValue, Mount, PodSandbox};
use crate::probe_rules::{self, ProbePorts};

/// Less than the runtime's 2 seconds. kubelet retries a refused container.
const PREPARATION_TIMEOUT: Duration = Duration::from_millis(1200);
const RECONNECT_INTERVAL: Duration = Duration::from_millis(50);
/// The engine answers at any address. With no search path, each name is looked up once.
const RESOLV_CONF: &str = "nameserver 127.0.0.53\n";

/// The edits for a pod's containers, or why it has no sandbox.
type Preparation = Result<ContainerAdjustment, String>;

/// What is known of a pod's network. The runtime reports the namespace, and the API the ports.
#[derive(Default)]
struct PodNetwork {
    /// The runtime can list a pod's stopped sandboxes too.
    netns_paths: Vec<PathBuf>,
    probe_ports: ProbePorts,
    /// Whether each namespace has the rules of `probe_ports`.
    is_applied: bool,
}

impl PodNetwork {
    fn add_netns(&mut self, path: &str) {
        if !self.netns_paths.iter().any(|known| known == path) {
            self.netns_paths.push(path.into());
        }
    }
}

pub struct SandboxPlugin {
    /// By pod UID.
    preparations: watch::Sender<HashMap<String, Preparation>>,
    networks: Mutex<HashMap<String, Arc<Mutex<PodNetwork>>>>,
    is_synchronized: watch::Sender<bool>,
    resolv_conf_path: String,
}

impl SandboxPlugin {
    /// Writes the `resolv.conf` that the pods share.
    pub fn new() -> Result<Self> {
        let resolv_conf_path = format!("{STATE_DIRECTORY}/resolv.conf");
        let options = WriteOptions {
            mode: Some(0o644),
            ..WriteOptions::default()
        };
        if !fs::read_to_string(&resolv_conf_path).is_ok_and(|text| text == RESOLV_CONF) {
            atomic_file::replace(resolv_conf_path.as_ref(), RESOLV_CONF.as_bytes(), options)
                .with_context(|| format!("cannot write {resolv_conf_path}"))?;
        }
        Ok(Self {
            preparations: watch::Sender::default(),
            networks: Mutex::default(),
            is_synchronized: watch::Sender::default(),
            resolv_conf_path,
        })
    }

    /// Serves the runtime at `socket`, and reconnects after each of its restarts.
    pub async fn serve(&self, socket: &Path) -> Infallible {
        let mut last_message = String::new();
        loop {
            let Err(error) = nri::serve(socket, self).await;
            let message = format!("{error:#}");
            if message != last_message {
                tracing::warn!("no protected container can start until NRI reconnects: {message}");
                last_message = message;
            }
            sleep(RECONNECT_INTERVAL).await;
        }
    }

    /// Waits until the runtime has listed its pods.
    pub async fn wait_until_synchronized(&self) {
        _ = self.is_synchronized.subscribe().wait_for(|it| *it).await;
    }

    /// Admits the containers of the pod `uid`, with the engine's `edits` for its sandbox.
    pub fn admit_pod(&self, uid: &str, edits: &Value) -> Result<()> {
        let mut mounts = Vec::<Mount>::deserialize(&edits["mounts"])?;
        mounts.push(Mount {
            destination: "/etc/resolv.conf".into(),
            kind: "bind".into(),
            source: self.resolv_conf_path.clone(),
            options: vec!["bind".into(), "ro".into()],
        });
        let assignments = Vec::<&str>::deserialize(&edits["process"]["env"])?;
        let variables = assignments.into_iter().filter_map(|assignment| {
            let (key, value) = assignment.split_once('=')?;
            let (key, value) = (key.into(), value.into());
            Some(KeyValue { key, value })
        });
        let env = variables.collect();
        self.set_preparation(uid, Ok(ContainerAdjustment { mounts, env }));
        Ok(())
    }

    /// Refuses new containers of the pod `uid` with `message`.
    pub fn refuse_pod(&self, uid: &str, message: &str) {
        self.set_preparation(uid, Err(message.into()));
    }

    /// Removes all state of the pod `uid`.
    pub fn remove_pod(&self, uid: &str) {
        self.preparations.send_modify(|pods| _ = pods.remove(uid));
        self.networks.lock().remove(uid);
    }

    /// Sets the probe ports of the pod `uid`, now and for any later network namespace.
    pub fn set_probe_ports(&self, uid: &str, ports: ProbePorts) -> Result<()> {
        let network = self.get_network(uid);
        block_in_place(|| {
            let mut network = network.lock();
            if ports.is_empty() || network.is_applied && network.probe_ports == ports {
                return Ok(());
            }
            (network.probe_ports, network.is_applied) = (ports, false);
            for path in &network.netns_paths {
                if let Some(netns) = probe_rules::open_netns(path)? {
                    probe_rules::apply_rules(&netns, &network.probe_ports)?;
                }
            }
            network.is_applied = true;
            Ok(())
        })
    }

    fn set_preparation(&self, uid: &str, preparation: Preparation) {
        (self.preparations).send_modify(|pods| _ = pods.insert(uid.into(), preparation));
    }

    fn get_network(&self, uid: &str) -> Arc<Mutex<PodNetwork>> {
        self.networks.lock().entry(uid.into()).or_default().clone()
    }

    /// Applies the rules of the probe ports to the current network namespace of `pod`.
    fn limit_probe_ports(&self, pod: &PodSandbox) -> Result<()> {
        let network = self.get_network(&pod.uid);
        let mut network = network.lock();
        if network.probe_ports.is_empty() {
            return Ok(());
        }
        let path = (pod.get_netns_path()).context("the pod has no network namespace")?;
        network.add_netns(path);
        let netns = probe_rules::open_netns(path.as_ref())?;
        let netns = netns.with_context(|| format!("the network namespace {path} is gone"))?;
        probe_rules::apply_rules(&netns, &network.probe_ports)
    }

    /// Waits only once for a pod, because the runtime creates no other container meanwhile.
    async fn wait_for_preparation(&self, uid: &str) -> Result<ContainerAdjustment> {
        let mut preparations = self.preparations.subscribe();
        let prepared = preparations.wait_for(|pods| pods.contains_key(uid));
        drop(timeout(PREPARATION_TIMEOUT, prepared).await);
        let mut preparation = Err("the pod's sandbox is not prepared yet".to_owned());
        self.preparations.send_modify(|pods| {
            preparation = pods
                .entry(uid.into())
                .or_insert(preparation.clone())
                .clone();
        });
        preparation.map_err(anyhow::Error::msg)
    }
}

impl nri::Plugin for SandboxPlugin {
    fn synchronize(&self, pods: &[PodSandbox], is_complete: bool) {
        for pod in pods {
            if pod.runtime_handler == RUNTIME_CLASS
                && let Some(path) = pod.get_netns_path()
            {
                self.get_network(&pod.uid).lock().add_netns(path);
            }
        }
        if is_complete {
            tracing::info!("registered with the runtime");
            self.is_synchronized.send_replace(true);
        }
    }

    async fn adjust_container(
        &self,
        pod: &PodSandbox,
        mounts: &[Mount],
    ) -> Result<Option<ContainerAdjustment>> {
        if pod.runtime_handler != RUNTIME_CLASS {
            ensure!(
                !pod.annotations.contains_key(POLICY_ANNOTATION),
                "the pod has the annotation {POLICY_ANNOTATION}, so it needs runtimeClassName: \
                 {RUNTIME_CLASS}"
            );
            return Ok(None);
        }
        let adjustment = self.wait_for_preparation(&pod.uid).await?;
        self.limit_probe_ports(pod)?;
        // Two agents are registered during a rolling update, and the runtime refuses repeated edits.
        let is_adjusted = mounts.iter().any(|it| it.source == self.resolv_conf_path);
        Ok((!is_adjusted).then_some(adjustment))
    }
}
