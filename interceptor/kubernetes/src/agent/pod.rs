//! The fields of a protected pod that determine its sandbox.

use std::collections::BTreeSet;

use serde_json::Value;

use super::object::Object;
use crate::names::{POLICY_ANNOTATION, RUNTIME_CLASS};

/// The container keys that make kubelet connect to the pod.
const HANDLER_POINTERS: [&str; 5] = [
    "/livenessProbe",
    "/readinessProbe",
    "/startupProbe",
    "/lifecycle/postStart",
    "/lifecycle/preStop",
];

pub struct Pod {
    pub uid: String,
    pub name: String,
    pub namespace: String,
    pub service_account: String,
    /// The value of the policy annotation.
    pub policy_name: Option<String>,
    /// The user id of its first container, if the pod's spec has it.
    pub user_id: Option<u32>,
    /// The ports to which kubelet connects.
    pub probe_ports: BTreeSet<u16>,
}

impl Pod {
    /// Returns `None` if `object` has another RuntimeClass, or all its containers have ended.
    pub fn from_object(object: &Object) -> Option<Self> {
        let (metadata, spec) = (&object.metadata, &object.spec);
        let phase = object.status["phase"].as_str();
        if spec["runtimeClassName"] != RUNTIME_CLASS
            || matches!(phase, Some("Succeeded" | "Failed"))
        {
            return None;
        }
        let user_id = [&spec["containers"][0], spec]
            .into_iter()
            .find_map(|it| it["securityContext"]["runAsUser"].as_u64());
        let containers = ["initContainers", "containers"].map(|key| spec[key].as_array());
        let containers = containers.into_iter().flatten().flatten();
        Some(Self {
            uid: metadata.uid.clone()?,
            name: metadata.name.clone()?,
            namespace: metadata.namespace.clone()?,
            service_account: spec["serviceAccountName"]
                .as_str()
                .unwrap_or("default")
                .into(),
            policy_name: (metadata.annotations.as_ref())
                .and_then(|annotations| annotations.get(POLICY_ANNOTATION).cloned()),
            user_id: user_id.and_then(|id| id.try_into().ok()),
            probe_ports: containers.flat_map(list_probe_ports).collect(),
        })
    }

    /// Returns the sandbox's subject: the service account's Kubernetes user name.
    pub fn format_subject(&self) -> String {
        let (namespace, name) = (&self.namespace, &self.service_account);
        format!("system:serviceaccount:{namespace}:{name}")
    }
}

fn list_probe_ports(container: &Value) -> impl Iterator<Item = u16> {
    let handlers = HANDLER_POINTERS.map(|pointer| container.pointer(pointer));
    let ports = (handlers.into_iter().flatten())
        .flat_map(|handler| ["httpGet", "tcpSocket", "grpc"].map(|kind| &handler[kind]["port"]));
    ports.filter_map(|port| {
        let number = match port.as_str() {
            Some(name) => {
                let mut declared_ports = container["ports"].as_array()?.iter();
                &declared_ports.find(|it| it["name"] == name)?["containerPort"]
            }
            None => port,
        };
        number.as_u64()?.try_into().ok()
    })
}
