//! Requests sockets in a container's network namespace, which only the supervisor can enter.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::resources::Resources;
use crate::base::rate_limiter::RateLimiter;
use crate::dial::{ContainerSockets, SocketSource};
use crate::ipc::{Request, SandboxKey};

/// Bounds the supervisor's work for one sandbox.
const REQUESTS_PER_SECOND: u32 = 500;

/// Returns the source of sockets for the sandbox `key`.
pub(super) fn create_socket_source(resources: &Resources, key: SandboxKey) -> SocketSource {
    let supervisor = resources.supervisor.clone();
    let limiter = Arc::new(RateLimiter::new(REQUESTS_PER_SECOND));
    Box::new(move || {
        let (supervisor, limiter) = (supervisor.clone(), limiter.clone());
        Box::pin(async move {
            limiter.acquire().await;
            let reply = supervisor.call(&Request::CreateContainerSockets(key), Vec::new());
            let ((), descriptors) = reply.await.ok()?;
            let [resolver, stream] = <[OwnedFd; 2]>::try_from(descriptors).ok()?;
            Some(ContainerSockets { resolver, stream })
        })
    })
}
