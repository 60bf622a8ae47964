//! Rejects a cgroup whose processes could bypass the eBPF programs, which apply only to IP sockets
//! that were created in the cgroup.

use std::{
    collections::HashMap,
    ffi::OsString,
    fs::{self, File},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::{FileTypeExt, MetadataExt},
    },
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use procfs_core::{FromRead, process::Status};
use rustix::{
    fs::{getxattr, major, minor},
    io::Errno,
    thread::CapabilitySet,
};

use super::bpf::QueryScope;
use super::hierarchy::ignore_gone;
use super::programs::EGRESS_PROGRAM;
use super::{Cgroup, bpf, mounts, sock_diag};

/// The capabilities with which a workload could bypass the programs or compromise the engine. Each
/// entry has the name, the flag, and the action that it allows, for error messages.
pub const FORBIDDEN_CAPABILITIES: &[(&str, CapabilitySet, &str)] = &[
    ("NET_RAW", CapabilitySet::NET_RAW, "send raw frames"),
    (
        "NET_ADMIN",
        CapabilitySet::NET_ADMIN,
        "reroute loopback traffic",
    ),
    ("SYS_ADMIN", CapabilitySet::SYS_ADMIN, "leave its cgroup"),
    (
        "SYS_MODULE",
        CapabilitySet::SYS_MODULE,
        "load kernel modules",
    ),
    (
        "SYS_RAWIO",
        CapabilitySet::SYS_RAWIO,
        "access hardware directly",
    ),
    (
        "DAC_READ_SEARCH",
        CapabilitySet::DAC_READ_SEARCH,
        "open any cgroup's files",
    ),
    ("BPF", CapabilitySet::BPF, "load eBPF programs"),
    (
        "SYS_PTRACE",
        CapabilitySet::SYS_PTRACE,
        "read and control other processes",
    ),
    (
        "PERFMON",
        CapabilitySet::PERFMON,
        "sample the engine's memory",
    ),
    ("SYS_BOOT", CapabilitySet::SYS_BOOT, "load another kernel"),
    (
        "SYS_TIME",
        CapabilitySet::SYS_TIME,
        "set the clock by which its access expires",
    ),
];

/// Fails if any engine has attached an ancestor or a descendant of `cgroup`.
///
/// `is_reattachment` allows this engine's programs on `cgroup` itself.
pub(super) fn reject_nested_attachment(
    cgroup: &Cgroup,
    dir: BorrowedFd,
    is_reattachment: bool,
) -> Result<()> {
    let path = cgroup.path().display();
    let direct_count = count_egress_programs(dir, QueryScope::Direct)?;
    ensure!(
        is_reattachment || direct_count == 0,
        "the cgroup {path} is attached by another engine: release it there first"
    );
    ensure!(
        count_egress_programs(dir, QueryScope::Effective)? <= direct_count,
        "the cgroup {path} is inside an attached cgroup, and attachments can't be nested: \
         use a cgroup outside it"
    );
    for descendant in cgroup.list_subtree_paths()?.iter().skip(1) {
        if let Some(dir) = ignore_gone(File::open(descendant))? {
            ensure!(
                count_egress_programs(dir.as_fd(), QueryScope::Direct)? == 0,
                "the cgroup {path} contains the attached cgroup {descendant:?}, \
                 and attachments can't be nested: detach that one with --release first"
            );
        }
    }
    Ok(())
}

fn count_egress_programs(cgroup: BorrowedFd, scope: QueryScope) -> Result<usize> {
    let (name, hook) = EGRESS_PROGRAM;
    let mut count = 0;
    for id in
        bpf::query_program_ids(cgroup, hook, scope).context("can't list the cgroup's programs")?
    {
        count += usize::from(ignore_gone(bpf::has_program_name(id, name))? == Some(true));
    }
    Ok(count)
}

/// Fails if a thread in `cgroup` could send raw frames, leave the cgroup, or use a socket that was
/// created outside it.
pub(super) fn validate_processes(cgroup: &Cgroup) -> Result<()> {
    let threads = cgroup.list_thread_ids()?;
    // Maps the inode number of a socket to its process id and descriptor.
    let mut ip_sockets = HashMap::new();
    for &thread in &threads {
        ensure!(
            thread != 0,
            "the cgroup has processes that the engine can't see: run it in the host's PID namespace"
        );
        let task = Path::new("/proc").join(thread.to_string());
        let Some(status) = ignore_gone(fs::read(task.join("status")))? else {
            continue;
        };
        // The thread's name is arbitrary bytes.
        let status = Status::from_read(String::from_utf8_lossy(&status).as_bytes())?;
        match validate_thread(cgroup, &task, &status) {
            Ok(sockets) => {
                for (inode, fd) in sockets {
                    ip_sockets.insert(inode, (status.tgid, fd));
                }
            }
            // The thread exited during the checks.
            Err(_) if !task.exists() => {}
            Err(error) => {
                let (pid, name) = (status.tgid, &status.name);
                return Err(error.context(format!("process {pid} ({name:?}) can't be contained")));
            }
        }
    }
    if ip_sockets.is_empty() {
        return Ok(());
    }
    let external_sockets = sock_diag::list_external_sockets(cgroup, &threads).context(
        "can't determine in which cgroup the sockets were created: attach before the workload starts, \
         or load the modules tcp_diag and udp_diag",
    )?;
    if let Some((process, fd)) = external_sockets
        .iter()
        .find_map(|inode| ip_sockets.get(inode))
    {
        bail!(
            "process {process} can't be contained: its descriptor {} is a socket that was made \
             outside the cgroup, so the eBPF programs do not apply to it: close it before attaching",
            fd.display()
        );
    }
    Ok(())
}

/// Runs all checks on the thread at `task`, and returns its TCP and UDP sockets.
fn validate_thread(cgroup: &Cgroup, task: &Path, status: &Status) -> Result<Vec<(u64, OsString)>> {
    validate_capabilities(status)?;
    validate_cgroup_access(cgroup, task, status)?;
    validate_descriptors(task)
}

/// Returns the thread's permitted capabilities, and those that root regains on `exec`.
pub(crate) fn get_obtainable_capabilities(status: &Status) -> CapabilitySet {
    let is_root = [status.ruid, status.euid, status.suid].contains(&0);
    let regains_on_exec = is_root && status.nonewprivs != Some(1);
    let regained = if regains_on_exec {
        status.capbnd.unwrap_or(u64::MAX) | status.capinh
    } else {
        0
    };
    CapabilitySet::from_bits_retain(status.capprm | regained)
}

fn validate_capabilities(status: &Status) -> Result<()> {
    let obtainable = get_obtainable_capabilities(status);
    let forbidden = FORBIDDEN_CAPABILITIES
        .iter()
        .filter(|(_, capability, _)| obtainable.contains(*capability));
    let (names, actions): (Vec<_>, Vec<_>) =
        forbidden.map(|(name, _, action)| (*name, *action)).unzip();
    if let Some(action) = actions.first() {
        bail!(
            "it could {action}: run it as an ordinary user, or drop the capabilities {}",
            names.join(", ")
        );
    }
    Ok(())
}

/// Fails if the thread could leave `cgroup`. That requires write permission on an ancestor's
/// `cgroup.procs`, and a writable cgroup mount whose root is outside `cgroup`.
fn validate_cgroup_access(cgroup: &Cgroup, task: &Path, status: &Status) -> Result<()> {
    let override_capabilities = CapabilitySet::DAC_OVERRIDE
        | CapabilitySet::SETUID
        | CapabilitySet::FOWNER
        | CapabilitySet::CHOWN;
    let may_write = |file: fs::Metadata| {
        let in_group = [status.rgid, status.egid, status.sgid].contains(&file.gid())
            || status.groups.contains(&file.gid());
        get_obtainable_capabilities(status).intersects(override_capabilities)
            || [status.ruid, status.euid, status.suid].contains(&file.uid())
            || (in_group && file.mode() & 0o020 != 0)
            || file.mode() & 0o002 != 0
    };
    let ancestors = || {
        let ancestors = cgroup.path().ancestors().skip(1);
        ancestors.take_while(|directory| directory.join("cgroup.procs").exists())
    };
    let Some(writable_ancestor) = ancestors()
        .find(|directory| fs::metadata(directory.join("cgroup.procs")).is_ok_and(may_write))
    else {
        return Ok(());
    };
    // A thread that is exiting has no mounts left to list.
    if status.vmsize.is_none() {
        return Ok(());
    }
    for mount in mounts::read_task_mounts(task)? {
        let writable = mount.fs_type == "cgroup2" && mount.mount_options.contains_key("rw");
        ensure!(
            !writable
                || mounts::resolve_cgroup_path(Path::new(&mount.root))
                    .is_ok_and(|root| root.starts_with(cgroup.path())),
            "it could leave its cgroup through {}/cgroup.procs: \
             run it as a user who can't write that file, or mount its cgroups read-only",
            writable_ancestor.display()
        );
    }
    Ok(())
}

/// Fails if a descriptor of `task` can send raw frames. Returns the inode number and descriptor of
/// each TCP and UDP socket.
fn validate_descriptors(task: &Path) -> Result<Vec<(u64, OsString)>> {
    let mut ip_sockets = Vec::new();
    for entry in ignore_gone(fs::read_dir(task.join("fd")))?
        .into_iter()
        .flatten()
    {
        let Some(entry) = ignore_gone(entry)? else {
            continue;
        };
        match ignore_gone(classify_fd(&entry.path()))?.flatten() {
            Some(FdKind::RawNetwork(kind)) => bail!(
                "it could send raw frames through descriptor {}, which is {kind}: close it before attaching",
                entry.file_name().display()
            ),
            Some(FdKind::IpSocket { inode }) => ip_sockets.push((inode, entry.file_name())),
            None => {}
        }
    }
    Ok(ip_sockets)
}

/// The kinds of descriptor that can send network traffic.
enum FdKind {
    /// A TCP or UDP socket. The programs apply to it only if it was created in the cgroup.
    IpSocket { inode: u64 },
    /// A descriptor that bypasses the programs, with a description for error messages.
    RawNetwork(&'static str),
}

fn classify_fd(fd: &Path) -> std::io::Result<Option<FdKind>> {
    let target = fs::read_link(fd)?;
    let target = target.to_string_lossy();
    if target.starts_with("anon_inode:kvm") {
        return Ok(Some(FdKind::RawNetwork("a KVM machine")));
    }
    if target.starts_with("socket:") {
        let mut protocol = [0; 32];
        // The descriptor may have been closed, and its number reused for a file.
        let length = match getxattr(fd, "system.sockprotoname", &mut protocol) {
            Err(Errno::OPNOTSUPP | Errno::NODATA) => return Ok(None),
            length => length?,
        };
        return Ok(match &protocol[..length] {
            b"PACKET\0" | b"XDP\0" => Some(FdKind::RawNetwork("a packet socket")),
            b"RAW\0" | b"RAWv6\0" => Some(FdKind::RawNetwork("a raw socket")),
            b"AF_VSOCK\0" => Some(FdKind::RawNetwork("a vsock socket")),
            b"TCP\0" | b"TCPv6\0" | b"UDP\0" | b"UDPv6\0" => Some(FdKind::IpSocket {
                inode: fs::metadata(fd)?.ino(),
            }),
            _ => None,
        });
    }
    let file = fs::metadata(fd)?;
    let device = file
        .file_type()
        .is_char_device()
        .then(|| (major(file.rdev()), minor(file.rdev())));
    let kind = match device {
        Some((10, 200)) => Some("a TUN device"),
        Some((10, 232)) => Some("the KVM device"),
        Some((10, 238 | 241)) => Some("a vhost device"),
        Some(_) if target.starts_with("/dev/tap") => Some("a TAP device"),
        _ => None,
    };
    Ok(kind.map(FdKind::RawNetwork))
}
