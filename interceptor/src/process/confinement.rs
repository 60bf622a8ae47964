//! The restrictions that the proxy process applies to itself before it reads from any sandbox.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, chroot, fchdir, setrlimit};
use rustix::thread::{self, CapabilitySet, Gid, Uid};

use super::{lifeline, root_directory, seccomp};
use crate::privileges;

/// The proxy's user and group ID is this number plus its PID. The range is above those that
/// `useradd` and systemd allocate by default, and below 2³¹, which some programs mishandle.
const BASE_USER_ID: u32 = 0x7000_0000;

/// Confines a process that [`ProxyLauncher`](super::ProxyLauncher) started, and returns its
/// non-blocking channel to the supervisor. The process must have one thread.
///
/// The host's files, `/proc` and `/sys` are unreachable afterwards, so load the CA roots and read
/// the cgroup's CPU quota first.
pub fn enter_confinement() -> Result<UnixStream> {
    let thread_count = fs::read_dir("/proc/self/task")?.count();
    ensure!(
        thread_count == 1,
        "the proxy has {thread_count} threads before its confinement, expected 1"
    );
    let channel = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let root_directory = root_directory::receive_root_directory(&channel)
        .context("stdin is not a supervisor's channel: only `serve` and `run` start the proxy")?;
    // Otherwise stdin would keep the channel open after the caller drops it.
    rustix::stdio::dup2_stdin(io::stderr())?;
    channel.set_nonblocking(true)?;
    // The kernel named the process "exe", after `/proc/self/exe`.
    thread::set_name(c"interceptor")?;

    // Zeroing one huge page can stall a worker, and every sandbox on it, for milliseconds.
    thread::disable_transparent_huge_pages(true)?;
    set_resource_limits().context("cannot set the proxy's resource limits")?;
    change_root(root_directory)
        .context("cannot change the proxy's root directory, which requires CAP_SYS_CHROOT")?;
    drop_privileges()?;
    lifeline::arm_lifeline()?;
    seccomp::apply_filter().context("cannot apply the proxy's seccomp filter")?;
    Ok(channel)
}

fn set_resource_limits() -> Result<()> {
    privileges::preallocate_fd_table()?;
    let zero_limit = Rlimit {
        current: Some(0),
        maximum: Some(0),
    };
    Ok(setrlimit(Resource::Core, zero_limit)?)
}

fn change_root(directory: OwnedFd) -> rustix::io::Result<()> {
    fchdir(directory)?;
    chroot(".")
}

fn drop_privileges() -> Result<()> {
    privileges::limit_bounding_set(CapabilitySet::empty())
        .context("cannot clear the proxy's capability bounding set, which requires CAP_SETPCAP")?;
    let id = BASE_USER_ID + std::process::id();
    match set_user_and_group(id) {
        Err(Errno::INVAL) => bail!(
            "the proxy's user and group ID {id} is not mapped in this user namespace: run the \
             engine in the host's user namespace"
        ),
        result => result.with_context(|| {
            format!(
                "cannot set the proxy's user and group ID to {id}, which requires CAP_SETUID and \
                 CAP_SETGID"
            )
        })?,
    }
    // With `SECBIT_NO_SETUID_FIXUP`, capabilities survive a change of user ID.
    privileges::retain_capabilities(CapabilitySet::empty())?;
    thread::set_no_new_privs(true)?;
    // Last, because a change of user ID resets the flag to the value of `fs.suid_dumpable`.
    privileges::disable_core_dumps()
}

fn set_user_and_group(id: u32) -> rustix::io::Result<()> {
    let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)
}
