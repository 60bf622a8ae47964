//! Limits a pod's probe ports to its node, with an nftables table in the pod's network namespace.
//!
//! `[allow] inbound` opens a port to every address. The table outlives the agent, and the workload
//! can't change it without `CAP_NET_ADMIN`. Routing rules would not do: a socket that is bound to
//! an interface sends its replies without a route.

use std::collections::BTreeMap;
use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::panic::resume_unwind;
use std::path::Path;
use std::process::Command;
use std::thread;

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;

/// For each probe port, whether only the node may reach it.
pub type ProbePorts = BTreeMap<u16, bool>;

/// Opens the network namespace at the node's `path`. Returns `None` if it was removed.
pub fn open_netns(path: &Path) -> Result<Option<OwnedFd>> {
    let node_root = File::open("/proc/1/root")?;
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    match openat2(node_root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT) {
        Err(Errno::NOENT) => Ok(None),
        result => Ok(Some(result.with_context(|| {
            format!("cannot open the network namespace {}", path.display())
        })?)),
    }
}

/// Atomically replaces the table in `netns` with one for `ports`.
pub fn apply_rules(netns: &OwnedFd, ports: &ProbePorts) -> Result<()> {
    let pod_addresses = run_in_netns(netns, list_addresses)?;
    let mut rules = vec!["iif lo accept".to_owned()];
    for address in pod_addresses.into_iter().filter_map(find_source_address) {
        let family = if address.is_ipv4() { "ip" } else { "ip6" };
        rules.push(format!("{family} saddr {address} accept"));
    }
    let node_only_ports = ports.iter().filter(|(_, is_node_only)| **is_node_only);
    rules.extend(node_only_ports.map(|(port, _)| format!("tcp dport {port} drop")));
    let script = format!(
        "add table inet interceptor; delete table inet interceptor; table inet interceptor {{ \
         chain probes {{ type filter hook input priority 0; {}; }}; }}",
        rules.join("; ")
    );
    let output = run_in_netns(netns, || Ok(Command::new("nft").arg(&script).output()?))?;
    ensure!(
        output.status.success(),
        "cannot limit the probe ports to the node; the kernel needs CONFIG_NF_TABLES_INET: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(())
}

/// Returns the addresses in the calling thread's network namespace, other than loopback.
fn list_addresses() -> Result<Vec<IpAddr>> {
    let addresses = nix::ifaddrs::getifaddrs()?.filter_map(|interface| {
        let address = interface.address?;
        let ipv4 = address.as_sockaddr_in().map(|it| IpAddr::from(it.ip()));
        ipv4.or(address.as_sockaddr_in6().map(|it| it.ip().into()))
    });
    Ok(addresses.filter(|it| !it.is_loopback()).collect())
}

/// Returns the address from which the node, and so kubelet, reaches `destination`. It sends nothing.
fn find_source_address(destination: IpAddr) -> Option<IpAddr> {
    let unspecified: IpAddr = match destination {
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((unspecified, 0)).ok()?;
    socket.connect((destination, 1)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

/// Calls `function` in `netns`. `setns` permanently changes a thread, so it gets a temporary one.
fn run_in_netns<T: Send>(
    netns: &OwnedFd,
    function: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, || {
            setns(netns.as_fd(), CloneFlags::CLONE_NEWNET)?;
            function()
        })?;
        thread.join().unwrap_or_else(|panic| resume_unwind(panic))
    })
}
