//! Creates the sockets to which a sandbox's traffic is redirected.

use std::{
    io,
    net::{Ipv4Addr, SocketAddrV4, TcpListener, UdpSocket},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use interceptor_common::CgroupConfig;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

use super::hierarchy::Cgroup;
use super::programs::Programs;
use super::{netns, socket_options};

pub const LISTEN_BACKLOG: i32 = 4096;

/// The network namespace of a sandbox's sockets.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Network {
    /// A separate namespace, such as `/proc/PID/ns/net`. The sandbox may use its loopback
    /// interface.
    Namespace(PathBuf),
    /// The engine's namespace. The sandbox is denied access to loopback services.
    Host,
}

/// The non-blocking sockets that receive a sandbox's redirected traffic.
pub struct CaptureSockets {
    /// Accepts every outbound TCP connection, including DNS over TCP.
    pub tcp: TcpListener,
    /// Receives DNS queries over UDP. A socket filter drops datagrams from outside the sandbox.
    pub dns: UdpSocket,
    /// Identifies the sandbox's entries in the map of TCP handshakes. A guest has
    /// [`interceptor_common::guest::CAPTURE_TAG`].
    pub tag: u64,
}

/// The engine's sockets for one sandbox, and the namespace in which they are bound.
pub(super) struct BoundSockets {
    pub tcp: TcpListener,
    pub dns: UdpSocket,
    /// The cookie of the sandbox's network namespace, or 0 for [`Network::Host`].
    pub sandbox_netns: u64,
}

impl BoundSockets {
    /// Binds the sockets in `network`. `previous_config` is the sandbox's map entry from before a
    /// restart, or all zeroes.
    pub fn open(
        network: &Network,
        cgroup: &Cgroup,
        previous_config: &CgroupConfig,
        programs: &Programs,
    ) -> Result<Self> {
        let bind = || Self::bind(previous_config.dns_port, programs);
        let Network::Namespace(path) = network else {
            return bind().context("can't listen on 127.0.0.1; is `lo` up?");
        };
        let bind_in_netns = |path: &Path| {
            netns::run_in_netns(&netns::open_sandbox_netns(path)?, || {
                let sandbox_netns = netns::get_current_cookie()?;
                // Skipped on resume, because it takes the host-wide RTNL lock.
                if sandbox_netns != previous_config.sandbox_netns {
                    netns::set_loopback_up()?;
                }
                let sockets = bind().context("can't listen on 127.0.0.1 in that namespace")?;
                Ok(Self {
                    sandbox_netns,
                    ..sockets
                })
            })
        };
        let is_previous_netns =
            |sockets: &Self| sockets.sandbox_netns == previous_config.sandbox_netns;
        let result = bind_in_netns(path);
        if previous_config.sandbox_netns != 0 && !result.as_ref().is_ok_and(is_previous_netns) {
            // `path` may refer to a process that has exited. Find the previous namespace through a
            // thread that is still in the cgroup.
            for thread_id in cgroup.list_thread_ids()? {
                let path = PathBuf::from(format!("/proc/{thread_id}/ns/net"));
                if netns::get_cookie(&path)
                    .is_ok_and(|cookie| cookie == previous_config.sandbox_netns)
                {
                    return bind_in_netns(&path);
                }
            }
        }
        result.with_context(|| format!("can't use the network namespace {}", path.display()))
    }

    /// Binds both sockets on 127.0.0.1. Reuses `dns_port` if it is free, because connected UDP
    /// sockets still send to it.
    fn bind(dns_port: u16, programs: &Programs) -> io::Result<Self> {
        let create_socket = |socket_type| {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            rustix::net::socket_with(AddressFamily::INET, socket_type, flags, None)
        };
        let localhost = |port| SocketAddrV4::new(Ipv4Addr::LOCALHOST, port);

        let tcp = create_socket(SocketType::STREAM)?;
        socket_options::enable_save_syn(&tcp)?;
        rustix::net::bind(&tcp, &localhost(0))?;
        rustix::net::listen(&tcp, LISTEN_BACKLOG)?;

        let dns = create_socket(SocketType::DGRAM)?;
        socket_options::attach_filter(&dns, &programs.dns_filter)?;
        rustix::net::bind(&dns, &localhost(dns_port))
            .or_else(|_| rustix::net::bind(&dns, &localhost(0)))?;
        Ok(Self {
            tcp: tcp.into(),
            dns: dns.into(),
            sandbox_netns: 0,
        })
    }
}
