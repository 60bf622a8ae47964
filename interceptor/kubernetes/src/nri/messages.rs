//! The fields of ttrpc's `request.proto` and NRI's `api.proto` that the plug-in uses.

use std::collections::BTreeMap;

use prost::Message;
use serde::Deserialize;

#[derive(Message)]
pub struct Request {
    #[prost(string, tag = "1")]
    pub service: String,
    #[prost(string, tag = "2")]
    pub method: String,
    #[prost(bytes = "vec", tag = "3")]
    pub payload: Vec<u8>,
}

#[derive(Message)]
pub struct Response {
    #[prost(message, optional, tag = "1")]
    pub status: Option<Status>,
    #[prost(bytes = "vec", tag = "2")]
    pub payload: Vec<u8>,
}

#[derive(Message)]
pub struct Status {
    #[prost(int32, tag = "1")]
    pub code: i32,
    #[prost(string, tag = "2")]
    pub message: String,
}

#[derive(Message)]
pub struct RegisterPluginRequest {
    #[prost(string, tag = "1")]
    pub plugin_name: String,
    #[prost(string, tag = "2")]
    pub plugin_index: String,
}

#[derive(Message)]
pub struct ConfigureResponse {
    #[prost(int32, tag = "2")]
    pub events: i32,
}

#[derive(Message)]
pub struct SynchronizeRequest {
    #[prost(message, repeated, tag = "1")]
    pub pods: Vec<PodSandbox>,
    #[prost(bool, tag = "3")]
    pub more: bool,
}

#[derive(Message)]
pub struct SynchronizeResponse {
    #[prost(bool, tag = "2")]
    pub more: bool,
}

#[derive(Message)]
pub struct CreateContainerRequest {
    #[prost(message, optional, tag = "1")]
    pub pod: Option<PodSandbox>,
    #[prost(message, optional, tag = "2")]
    pub container: Option<Container>,
}

#[derive(Message)]
pub struct CreateContainerResponse {
    #[prost(message, optional, tag = "1")]
    pub adjust: Option<ContainerAdjustment>,
}

/// A pod as the runtime knows it.
#[derive(Message)]
pub struct PodSandbox {
    #[prost(string, tag = "3")]
    pub uid: String,
    #[prost(btree_map = "string, string", tag = "6")]
    pub annotations: BTreeMap<String, String>,
    #[prost(string, tag = "7")]
    pub runtime_handler: String,
    #[prost(message, optional, tag = "8")]
    linux: Option<LinuxPodSandbox>,
}

impl PodSandbox {
    /// Returns the node's path of the pod's network namespace, unless it has none of its own.
    pub fn get_netns_path(&self) -> Option<&str> {
        let mut namespaces = self.linux.as_ref()?.namespaces.iter();
        let namespace = namespaces.find(|namespace| namespace.kind == "network")?;
        (!namespace.path.is_empty()).then_some(&namespace.path)
    }
}

#[derive(Message)]
struct LinuxPodSandbox {
    #[prost(message, repeated, tag = "5")]
    namespaces: Vec<LinuxNamespace>,
}

#[derive(Message)]
struct LinuxNamespace {
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(string, tag = "2")]
    path: String,
}

#[derive(Message)]
pub struct Container {
    #[prost(message, repeated, tag = "9")]
    pub mounts: Vec<Mount>,
}

/// Mounts and variables that are added to a container. Each replaces one of the same name.
#[derive(Clone, Message)]
pub struct ContainerAdjustment {
    #[prost(message, repeated, tag = "3")]
    pub mounts: Vec<Mount>,
    #[prost(message, repeated, tag = "4")]
    pub env: Vec<KeyValue>,
}

/// It deserializes from a mount of an OCI configuration.
#[derive(Clone, Message, Deserialize)]
pub struct Mount {
    #[prost(string, tag = "1")]
    pub destination: String,
    #[prost(string, tag = "2")]
    #[serde(rename = "type")]
    pub kind: String,
    #[prost(string, tag = "3")]
    pub source: String,
    #[prost(string, repeated, tag = "4")]
    pub options: Vec<String>,
}

#[derive(Clone, Message)]
pub struct KeyValue {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(string, tag = "2")]
    pub value: String,
}
