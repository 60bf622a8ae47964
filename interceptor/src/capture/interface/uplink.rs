//! Creates the network namespace that holds the engine's sockets for one guest, and the uplink: the
//! veth pair that leads to it.
//!
//! Only the sockets keep the namespace alive. The kernel removes it and the uplink once they are
//! closed, so nothing needs cleaning up after a crash.

use std::{
    fs::File,
    net::SocketAddrV4,
    os::fd::{AsFd, OwnedFd},
};

use anyhow::{Context, Result};
use interceptor_common::guest::{CAPTURE_TAG, ENGINE_IP, ENGINE_PORT};
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::{
    device::Device,
    rtnetlink::{RouteSocket, VethEnd},
};
use crate::capture::cgroup::{
    CaptureSockets, LISTEN_BACKLOG, generate_tag, netns, run_in_netns, set_loopback_up,
    socket_options,
};

/// The uplink's end in the engine's namespace. Tunnel modules add devices with the first indexes.
pub const ENGINE_END: VethEnd = VethEnd {
    index: 100,
    name: "guest",
};
/// Any address will do, because the uplink has no ARP. With a gateway, forged source addresses
/// share one entry of the host-wide neighbor table.
const GATEWAY_IP: [u8; 4] = [169, 254, 0, 1];

/// Creates the namespace and the uplink for `device`. Returns the sockets, and the index of the
/// uplink's end beside `device`. No packet reaches the sockets until the filters are attached.
pub fn create(device: &Device) -> Result<(CaptureSockets, u32)> {
    // An earlier uplink may still exist, and a filter that was left in another namespace must not
    // find an interface with this index there.
    let index = generate_tag()? as u32 >> 2 | 1 << 30;
    let end = VethEnd {
        index,
        name: &format!("icpt{index:08x}"),
    };
    let netns = netns::create_netns()?;
    (device.socket)
        .create_veth(&end, &ENGINE_END, netns.as_fd(), device.link.mtu)
        .context("can't create a veth pair; it needs CONFIG_VETH")?;
    let flags = libc::IFF_UP | libc::IFF_NOARP;
    device.socket.set_link_flags(index, flags, flags)?;
    run_in_netns(&netns, || {
        set_loopback_up()?;
        let socket = RouteSocket::open()?;
        // The end that comes up second can transmit at once. The first end never transmits.
        socket.set_link_flags(ENGINE_END.index, flags, flags)?;
        socket.add_default_route(ENGINE_END.index, GATEWAY_IP)?;
        (socket.add_local_route(ENGINE_END.name))
            .context("can't add a routing rule; it needs CONFIG_IP_MULTIPLE_TABLES")?;
        let tcp = bind_socket(SocketType::STREAM)?;
        rustix::net::listen(&tcp, LISTEN_BACKLOG)?;
        let sockets = CaptureSockets {
            tcp: tcp.into(),
            dns: bind_socket(SocketType::DGRAM)?.into(),
            tag: CAPTURE_TAG,
        };
        Ok((sockets, index))
    })
}

/// Returns a netlink socket in the namespace of `sockets`.
pub fn open_engine_side(sockets: &CaptureSockets) -> Result<RouteSocket> {
    let netns = File::from(socket_options::open_netns(&sockets.tcp)?);
    run_in_netns(&netns, || Ok(RouteSocket::open()?))
}

fn bind_socket(socket_type: SocketType) -> Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::INET, socket_type, flags, None)?;
    socket_options::enable_transparent(&socket)?;
    rustix::net::bind(&socket, &SocketAddrV4::new(ENGINE_IP.into(), ENGINE_PORT))?;
    Ok(socket)
}
