//! Enters, identifies and configures network namespaces.

use std::{
    fs::{self, File},
    os::{
        fd::AsFd,
        unix::{fs::MetadataExt, net::UnixDatagram},
    },
    path::Path,
};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, unshare};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::socket_options;

/// The path of the calling thread's network namespace.
pub(crate) const CURRENT_NETNS_PATH: &str = "/proc/thread-self/ns/net";
const LOOPBACK_IFINDEX: i32 = 1;

/// Opens the network namespace at `path`. Fails if it is the engine's or that of PID 1, because a
/// sandbox is given access to the loopback interface of its namespace.
pub(crate) fn open_sandbox_netns(path: &Path) -> Result<File> {
    let netns = File::open(path)?;
    let metadata = netns.metadata()?;
    let is_same_netns = |other_path| {
        fs::metadata(other_path)
            .is_ok_and(|other| (other.dev(), other.ino()) == (metadata.dev(), metadata.ino()))
    };
    ensure!(
        !is_same_netns(CURRENT_NETNS_PATH) && !is_same_netns("/proc/1/ns/net"),
        "it is the host's network namespace, whose loopback services must stay unreachable: \
         create a separate namespace for the sandbox, or use --host-network"
    );
    Ok(netns)
}

/// Returns the cookie of the network namespace at `path`.
pub(crate) fn get_cookie(path: &Path) -> Result<u64> {
    run_in_netns(&File::open(path)?, get_current_cookie)
}

/// Returns the cookie of the calling thread's network namespace.
pub(crate) fn get_current_cookie() -> Result<u64> {
    let socket = UnixDatagram::unbound()?;
    socket_options::get_netns_cookie(socket)
        .context("can't read SO_NETNS_COOKIE: use Linux 6.1 or later")
}

/// Moves the calling thread into `netns`, runs `operation`, and moves the thread back.
///
/// It does not use a separate thread: on a loaded host, that thread's scheduling latency exceeds
/// the time that the rest of `attach` takes.
pub fn run_in_netns<T>(netns: &impl AsFd, operation: impl FnOnce() -> Result<T>) -> Result<T> {
    let original_netns = File::open(CURRENT_NETNS_PATH)?;
    enter_netns(netns)
        .context("it is not a network namespace, such as /proc/PID/ns/net or /run/netns/NAME")?;
    let _guard = NetnsGuard(original_netns);
    operation()
}

/// Creates a network namespace. It ends with the last descriptor or socket that refers to it.
pub(crate) fn create_netns() -> Result<File> {
    let _guard = NetnsGuard(File::open(CURRENT_NETNS_PATH)?);
    unshare(CloneFlags::CLONE_NEWNET)
        .context("can't create a network namespace: check user.max_net_namespaces")?;
    Ok(File::open(CURRENT_NETNS_PATH)?)
}

/// Moves the calling thread back into its original network namespace when dropped.
struct NetnsGuard(File);

impl Drop for NetnsGuard {
    fn drop(&mut self) {
        // Abort on failure: the thread would otherwise open upstream connections from a sandbox's
        // namespace.
        if let Err(error) = enter_netns(&self.0) {
            tracing::error!("can't return to the engine's network namespace: {error}");
            crate::logging::flush();
            std::process::abort();
        }
    }
}

fn enter_netns(netns: &impl AsFd) -> rustix::io::Result<()> {
    move_into_link_name_space(netns.as_fd(), Some(LinkNameSpaceType::Network))
}

/// Brings `lo` up in the calling thread's network namespace.
#[expect(unsafe_code, reason = "aya marks its netlink calls unsafe")]
pub fn set_loopback_up() -> Result<()> {
    // SAFETY: the function sends one netlink message, and has no precondition.
    unsafe { aya::sys::netlink_set_link_up(LOOPBACK_IFINDEX) }.context("can't bring `lo` up")
}
