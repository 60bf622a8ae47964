//! Configures the sandbox's only interface, loopback, and forwards ports in both directions.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, UdpSocket};
use std::num::NonZeroU16;
use std::os::fd::AsRawFd;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::sched::{CloneFlags, setns};
use nix::sys::socket::{SockaddrIn, SockaddrLike};
use rustix::thread::CapabilitySet;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use crate::privileges;
use interceptor_proxy::base::host::Endpoint;
use interceptor_proxy::policy::Allow;

/// The name server in the sandbox's `/etc/resolv.conf`. The value is arbitrary, because DNS queries
/// to any address are redirected to the engine.
pub(super) const DNS_SERVER_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);
/// A server that binds `localhost` may be listening on either address.
const LOOPBACK_ADDRESSES: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::LOCALHOST),
    IpAddr::V6(Ipv6Addr::LOCALHOST),
];
const MAX_CONNECTIONS_PER_PORT: usize = 128;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Adds a second IPv4 address to `lo`. If 127.0.0.1 is the only address, glibc's `AI_ADDRCONFIG`
/// treats IPv4 as unavailable.
pub(super) fn add_loopback_alias() -> io::Result<()> {
    let address = SockaddrIn::from(SocketAddrV4::new(DNS_SERVER_ADDRESS, 0));
    // SAFETY: an IPv4 socket address has the size of a generic one.
    let address = unsafe { *address.as_ptr() };
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_addr: address },
    };
    for (slot, byte) in request.ifr_name.iter_mut().zip(b"lo:1") {
        *slot = *byte as libc::c_char;
    }
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    // SAFETY: the call reads one `ifreq`, which outlives it.
    Errno::result(unsafe {
        libc::ioctl(
            socket.as_raw_fd(),
            libc::SIOCSIFADDR as _,
            &raw const request,
        )
    })?;
    Ok(())
}

/// A port of the sandbox that is published on the host's 127.0.0.1, written as `PORT` or
/// `HOST_PORT:PORT`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PublishedPort {
    /// The port on the host.
    pub host_port: u16,
    /// The port in the sandbox.
    pub sandbox_port: u16,
}

impl From<u16> for PublishedPort {
    fn from(port: u16) -> Self {
        Self {
            host_port: port,
            sandbox_port: port,
        }
    }
}

impl FromStr for PublishedPort {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (host_port, sandbox_port) = text.split_once(':').unwrap_or((text, text));
        let parse_port = |text: &str| {
            let port = text.parse::<NonZeroU16>().ok().map(NonZeroU16::get);
            port.context("expected PORT or HOST_PORT:PORT, each from 1 to 65535")
        };
        Ok(Self {
            host_port: parse_port(host_port)?,
            sandbox_port: parse_port(sandbox_port)?,
        })
    }
}

/// A listener, and the addresses to try for each of its connections.
struct Forward {
    listener: std::net::TcpListener,
    targets: Vec<SocketAddr>,
}

/// Forwards `published_ports` from the host into `namespace`, until this process exits. Returns
/// listeners in `namespace` for the loopback `host_endpoints`, which the proxy process serves.
pub(super) fn forward_ports(
    published_ports: &[PublishedPort],
    host_endpoints: &[Endpoint],
    namespace: &Path,
) -> Result<Vec<std::net::TcpListener>> {
    ensure!(
        host_endpoints.len() <= Allow::MAX_LOOPBACK_TCP,
        "[allow] tcp has {} loopback entries, and the limit is {}",
        host_endpoints.len(),
        Allow::MAX_LOOPBACK_TCP
    );
    for Endpoint { host, port } in host_endpoints {
        let is_published = |it: &PublishedPort| [it.host_port, it.sandbox_port].contains(port);
        ensure!(
            !published_ports.iter().any(is_published),
            "port {port} is published, and [allow] tcp lists it for {host}; remove one of the two"
        );
    }
    // A socket belongs to the namespace of the thread that created it.
    if !published_ports.is_empty() {
        spawn_forwarder(bind_published_ports(published_ports)?, namespace.to_owned())?;
    }
    if host_endpoints.is_empty() {
        return Ok(Vec::new());
    }
    thread::scope(|scope| {
        let binding = thread::Builder::new().spawn_scoped(scope, || {
            enter_namespace(namespace)?;
            bind_host_endpoints(host_endpoints)
        })?;
        binding.join().unwrap_or_else(|panic| resume_unwind(panic))
    })
}

fn bind_published_ports(ports: &[PublishedPort]) -> Result<Vec<Forward>> {
    let forwards = BTreeSet::from_iter(ports).into_iter().map(|published| {
        let port = published.host_port;
        let listener =
            std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port)).with_context(|| {
                format!(
                    "cannot publish port {port} on 127.0.0.1; free it, or choose another with \
                     --publish HOST_PORT:PORT"
                )
            })?;
        let targets = LOOPBACK_ADDRESSES.map(|ip| SocketAddr::new(ip, published.sandbox_port));
        let targets = targets.into();
        Ok(Forward { listener, targets })
    });
    forwards.collect()
}

fn bind_host_endpoints(endpoints: &[Endpoint]) -> Result<Vec<std::net::TcpListener>> {
    let addresses = endpoints.iter().flat_map(|Endpoint { host, port }| {
        let ips = host.list_loopback_addresses().into_iter();
        ips.map(|ip| SocketAddr::new(ip, *port))
    });
    let mut listeners = Vec::new();
    for address in BTreeSet::from_iter(addresses) {
        let listener = match std::net::TcpListener::bind(address) {
            Ok(listener) => listener,
            // The kernel has no IPv6, and `localhost` is served on IPv4.
            Err(_) if address.is_ipv6() && !listeners.is_empty() => continue,
            Err(error) => bail!("cannot listen on {address} in the sandbox: {error}"),
        };
        listener.set_nonblocking(true)?;
        // Accepted sockets inherit it.
        rustix::net::sockopt::set_tcp_nodelay(&listener, true)?;
        listeners.push(listener);
    }
    Ok(listeners)
}

fn enter_namespace(namespace: &Path) -> Result<()> {
    setns(File::open(namespace)?, CloneFlags::CLONE_NEWNET)
        .context("cannot enter the sandbox's network namespace")
}

/// Serves `forwards` on a new thread with no capabilities, which connects from `namespace`.
fn spawn_forwarder(forwards: Vec<Forward>, namespace: PathBuf) -> Result<()> {
    let prepare = move || {
        enter_namespace(&namespace)?;
        privileges::retain_capabilities(CapabilitySet::empty())?;
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        for Forward { listener, targets } in forwards {
            let _runtime_guard = runtime.enter();
            listener.set_nonblocking(true)?;
            let listener = TcpListener::from_std(listener)?;
            runtime.spawn(run_accept_loop(listener, targets.into()));
        }
        anyhow::Ok(runtime)
    };
    let (result_sender, result_receiver) = std::sync::mpsc::channel();
    thread::Builder::new()
        .name("forward".into())
        .spawn(move || match prepare() {
            Ok(runtime) => {
                result_sender.send(Ok(())).ok();
                runtime.block_on(std::future::pending())
            }
            Err(error) => result_sender.send(Err(error)),
        })?;
    result_receiver.recv()?
}

async fn run_accept_loop(listener: TcpListener, targets: Arc<[SocketAddr]>) {
    let connection_permits = Arc::new(Semaphore::new(MAX_CONNECTIONS_PER_PORT));
    while let Ok(permit) = connection_permits.clone().acquire_owned().await {
        let Ok((mut client, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        let targets = targets.clone();
        tokio::spawn(async move {
            if let Err(error) = forward_connection(&mut client, &targets).await {
                tracing::debug!("a connection forwarded to {} failed: {error}", targets[0]);
                // A reset, so that the client does not take the failure for the end of the stream.
                rustix::net::sockopt::set_socket_linger(&client, Some(Duration::ZERO)).ok();
            }
            drop(permit);
        });
    }
}

async fn forward_connection(client: &mut TcpStream, targets: &[SocketAddr]) -> io::Result<()> {
    let mut server = TcpStream::connect(targets).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    tokio::io::copy_bidirectional(client, &mut server).await?;
    Ok(())
}
