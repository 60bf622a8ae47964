//! Writes the `Valid` condition of each SandboxPolicy.
//!
//! Every node's agent computes the same condition, so there is no leader. An agent writes only a
//! condition that differs, and at most once for a generation, so two versions can't alternate.

use std::collections::HashMap;
use std::convert::Infallible;
use std::pin::pin;

use futures_util::StreamExt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher::{Config, Event};
use serde_json::{Value, json};

use super::object::Object;
use super::watch::{Kind, watch_all};
use crate::policy::OperatorConfig;
use crate::policy::PolicyTemplate;

/// Validates each SandboxPolicy of the cluster whenever its spec changes.
pub async fn report_statuses(client: &kube::Client, config: &OperatorConfig) -> Infallible {
    let mut events = pin!(watch_all(client, Kind::SandboxPolicy, Config::default()));
    let mut reported_generations = HashMap::new();
    while let Some(event) = events.next().await {
        match event {
            Event::Apply(object) | Event::InitApply(object) => {
                let generation = object.metadata.generation;
                if reported_generations.get(&object.uid()) != Some(&generation) {
                    match write_condition(client, &object, config).await {
                        Ok(()) => _ = reported_generations.insert(object.uid(), generation),
                        // Another write came first, and its event follows.
                        Err(kube::Error::Api(status)) if status.code == 409 => {}
                        Err(error) => tracing::warn!("cannot write a policy's status: {error}"),
                    }
                }
            }
            Event::Delete(object) => _ = reported_generations.remove(&object.uid()),
            Event::Init => reported_generations.clear(),
            Event::InitDone => {}
        }
    }
    std::future::pending().await
}

async fn write_condition(
    client: &kube::Client,
    object: &Object,
    config: &OperatorConfig,
) -> kube::Result<()> {
    let namespace = object.namespace().unwrap_or_default();
    let (status, reason, message) = match PolicyTemplate::parse(&object.spec, &namespace, config) {
        Ok(_) => ("True", "Valid", String::new()),
        Err(error) => ("False", "Invalid", format!("{error:#}")),
    };
    let previous = &object.status["conditions"][0];
    let transition_time: Value = match previous["status"] == status {
        true => previous["lastTransitionTime"].clone(),
        false => json!(Time(Timestamp::now())),
    };
    let condition = json!({
        "type": "Valid",
        "status": status,
        "reason": reason,
        "message": message,
        "observedGeneration": object.metadata.generation,
        "lastTransitionTime": transition_time,
    });
    if condition == *previous {
        return Ok(());
    }
    let patch = Patch::Merge(json!({
        "metadata": { "resourceVersion": object.resource_version() },
        "status": { "conditions": [condition] },
    }));
    let api = Kind::SandboxPolicy.open_api(client, Some(&namespace));
    let (name, parameters) = (object.name_any(), PatchParams::default());
    api.patch_status(&name, &parameters, &patch).await.map(drop)
}
