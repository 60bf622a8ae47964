//! A plug-in for containerd's Node Resource Interface (NRI) that only edits new containers.

mod messages;
mod transport;

use std::convert::Infallible;
use std::path::Path;

use anyhow::{Context, Result, bail};
use prost::Message;
use tokio::net::UnixStream;

use crate::names::RUNTIME_CLASS;
use messages::{
    ConfigureResponse, CreateContainerRequest, CreateContainerResponse, RegisterPluginRequest,
    Request, Response, Status, SynchronizeRequest, SynchronizeResponse,
};
pub use messages::{ContainerAdjustment, KeyValue, Mount, PodSandbox};
use transport::{Channel, Frame, Transport};

const RUNTIME_SERVICE: &str = "nri.pkg.api.v1alpha1.Runtime";
/// The runtime calls its plug-ins in the order of this number.
const PLUGIN_INDEX: &str = "90";
const CREATE_CONTAINER_EVENT: i32 = 1 << 3;
/// gRPC's `FAILED_PRECONDITION`. After `DEADLINE_EXCEEDED`, the runtime would omit the plug-in.
const REFUSAL_CODE: i32 = 9;

/// The decisions of a plug-in. The runtime drops one that takes over 2 seconds for a call.
pub trait Plugin {
    /// Receives some of the pods that existed at registration. `is_complete` is true in the last
    /// call.
    fn synchronize(&self, pods: &[PodSandbox], is_complete: bool);

    /// Returns the edits for a new container of `pod` that has `mounts`. An error refuses it.
    async fn adjust_container(
        &self,
        pod: &PodSandbox,
        mounts: &[Mount],
    ) -> Result<Option<ContainerAdjustment>>;
}

/// Registers `plugin` at the runtime's `socket`, and serves its calls until the connection fails.
pub async fn serve(socket: &Path, plugin: &impl Plugin) -> Result<Infallible> {
    let stream = (UnixStream::connect(socket).await)
        .with_context(|| format!("cannot connect to {}", socket.display()))?;
    let mut transport = Transport::new(stream);
    let registration = RegisterPluginRequest {
        plugin_name: RUNTIME_CLASS.into(),
        plugin_index: PLUGIN_INDEX.into(),
    };
    let request = Request {
        service: RUNTIME_SERVICE.into(),
        method: "RegisterPlugin".into(),
        payload: registration.encode_to_vec(),
    };
    let registration_frame = Frame {
        channel: Channel::Runtime,
        stream_id: 1,
        payload: request.encode_to_vec(),
    };
    transport.send(&registration_frame).await?;
    loop {
        let frame = transport.receive().await?;
        match frame.channel {
            Channel::Runtime => {
                let status = Response::decode(&*frame.payload)?.status;
                if let Some(status) = status.filter(|status| status.code != 0) {
                    bail!("the runtime refused the plug-in: {}", status.message);
                }
            }
            Channel::Plugin => {
                let request = Request::decode(&*frame.payload)?;
                let response = match handle_call(plugin, &request).await {
                    Ok(payload) => Response {
                        status: None,
                        payload,
                    },
                    Err(error) => Response {
                        status: Some(Status {
                            code: REFUSAL_CODE,
                            message: format!("interceptor: {error:#}"),
                        }),
                        payload: Vec::new(),
                    },
                };
                let payload = response.encode_to_vec();
                transport.send(&Frame { payload, ..frame }).await?;
            }
        }
    }
}

/// Returns the encoded response message of `request`.
async fn handle_call(plugin: &impl Plugin, request: &Request) -> Result<Vec<u8>> {
    Ok(match request.method.as_str() {
        "Configure" => ConfigureResponse {
            events: CREATE_CONTAINER_EVENT,
        }
        .encode_to_vec(),
        "Synchronize" => {
            let SynchronizeRequest { pods, more } = Message::decode(&*request.payload)?;
            plugin.synchronize(&pods, !more);
            SynchronizeResponse { more }.encode_to_vec()
        }
        "CreateContainer" => {
            let CreateContainerRequest { pod, container } = Message::decode(&*request.payload)?;
            let (pod, container) = (pod.unwrap_or_default(), container.unwrap_or_default());
            let adjust = plugin.adjust_container(&pod, &container.mounts).await?;
            CreateContainerResponse { adjust }.encode_to_vec()
        }
        // No bytes encode a message of any type with default values.
        _ => Vec::new(),
    })
}
