//! Creates the sockets with which the proxy reaches a container's siblings.

use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result};
use nix::sys::socket::{setsockopt, sockopt::DontRoute};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::capture::cgroup::{open_socket_netns, run_in_netns};

/// The address of Docker's resolver in each container on a user-defined network.
const DOCKER_RESOLVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 11);
const DNS_PORT: u16 = 53;

/// Returns the resolver socket and the stream socket of the proxy's `ContainerSockets`, in the
/// network namespace of `listener`.
pub fn create_sibling_sockets(listener: impl AsFd) -> Result<[OwnedFd; 2]> {
    let netns = open_socket_netns(listener).context("cannot open the container's network")?;
    run_in_netns(&netns, || {
        // The eBPF programs drop the workload's packets to this address, so it can't answer.
        let resolver = UdpSocket::bind((DOCKER_RESOLVER, 0))?;
        resolver.connect((DOCKER_RESOLVER, DNS_PORT))?;
        resolver.set_nonblocking(true)?;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let stream = socket_with(AddressFamily::INET, SocketType::STREAM, flags, None)?;
        setsockopt(&stream, DontRoute, &true)?;
        Ok([resolver.into(), stream])
    })
}
