//! The sockets to which a sandbox's traffic is redirected, and their passing to the proxy.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use interceptor_proxy::ipc::Command;

use super::{Sandbox, SharedSockets};
use crate::capture::cgroup::CaptureSockets;
use crate::container::create_sibling_sockets;

impl Sandbox {
    /// Has the proxy serve `capture`, in place of any earlier sockets.
    pub fn listen(&self, capture: CaptureSockets) {
        let mut state = self.state.lock();
        self.send_sockets(state.capture.insert(SharedSockets {
            tcp: Arc::new(capture.tcp.into()),
            dns: Arc::new(capture.dns.into()),
            tag: capture.tag,
        }));
    }

    /// Sets the non-blocking `listeners` that stand for loopback ports of the host. Call it once,
    /// before [`Self::listen`].
    pub fn set_host_port_listeners(&self, listeners: Vec<std::net::TcpListener>) {
        self.host_port_listeners
            .get_or_init(|| Vec::from_iter(listeners.into_iter().map(|it| Arc::new(it.into()))));
    }

    /// If `is_container`, the sandbox can reach the siblings that its policy allows.
    pub fn set_is_container(&self, is_container: bool) {
        self.state.lock().is_container = is_container;
    }

    /// Closes the sockets and all connections.
    pub fn stop_listening(&self) {
        let mut state = self.state.lock();
        state.capture = None;
        self.context
            .proxy
            .send(&Command::StopListening(self.key), Vec::new());
    }

    /// Returns whether the sandbox has sockets.
    pub fn is_listening(&self) -> bool {
        self.state.lock().capture.is_some()
    }

    /// Returns the sockets, if the sandbox has any.
    pub fn get_sockets(&self) -> Option<SharedSockets> {
        self.state.lock().capture.clone()
    }

    /// Sends the sockets to the current proxy, which must not have them yet.
    pub(in crate::supervisor) fn send_capture(&self) {
        if let Some(capture) = &self.state.lock().capture {
            self.send_sockets(capture);
        }
    }

    fn send_sockets(&self, capture: &SharedSockets) {
        let mut sockets = vec![capture.tcp.clone(), capture.dns.clone()];
        sockets.extend(
            self.host_port_listeners
                .get()
                .into_iter()
                .flatten()
                .cloned(),
        );
        let (key, capture_tag) = (self.key, capture.tag);
        (self.context.proxy).send_listeners(&Command::Listen { key, capture_tag }, sockets);
    }

    /// Returns the descriptors of the reply to `Request::CreateContainerSockets`.
    pub(in crate::supervisor) fn create_container_sockets(&self) -> anyhow::Result<Vec<OwnedFd>> {
        let state = self.state.lock();
        match state.capture.as_ref().filter(|_| state.is_container) {
            Some(capture) => Ok(create_sibling_sockets(&capture.tcp)?.into()),
            None => Ok(Vec::new()),
        }
    }
}
