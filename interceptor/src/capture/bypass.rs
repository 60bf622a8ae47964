//! Detects a guest, such as gVisor or a microVM, that was started in an attached cgroup. It sends
//! frames on a packet socket or a tap, which no cgroup hook sees.

use std::{
    collections::HashSet,
    fs::{self, File},
    os::fd::{AsFd, BorrowedFd},
    path::{Path, PathBuf},
};

use anyhow::Result;
use procfs_core::{FromRead, process::Status};
use rustix::thread::CapabilitySet;

use super::cgroup::{
    Cgroup, get_obtainable_capabilities, hierarchy::ignore_gone, run_in_netns, socket_options,
};
use super::interface::rtnetlink::{LOOPBACK_IFINDEX, RouteSocket};

/// Bounds the time of one check, because the workload controls how many descriptors it has. A
/// runtime opens its link before it starts the guest, so that descriptor is among the first.
const MAX_INSPECTED_DESCRIPTORS: usize = 20_000;
const TUN_DEVICE_PATH: &str = "/dev/net/tun";

/// The network namespace of a sandbox that has its own.
pub struct SandboxNetns(File);

impl SandboxNetns {
    /// Opens the namespace of the engine's `listener` for that sandbox.
    pub fn open(listener: impl AsFd) -> Result<Self> {
        Ok(Self(socket_options::open_netns(listener)?.into()))
    }

    /// Returns the namespace's packet sockets and taps.
    pub fn list_raw_endpoints(&self) -> Result<RawEndpoints> {
        run_in_netns(&self.0, RawEndpoints::list)
    }

    /// Sets every interface but loopback down.
    pub fn disconnect(&self) -> Result<()> {
        let socket = run_in_netns(&self.0, || Ok(RouteSocket::open()?))?;
        for link in socket.list_links(None)? {
            if link.index != LOOPBACK_IFINDEX {
                socket.set_link_flags(link.index, 0, libc::IFF_UP)?;
            }
        }
        Ok(())
    }
}

impl AsFd for SandboxNetns {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The objects through which a process can send frames in one network namespace.
pub struct RawEndpoints {
    /// Each is the target of a link in `/proc/PID/fd`.
    packet_sockets: HashSet<PathBuf>,
    tap_names: HashSet<String>,
}

impl RawEndpoints {
    /// Returns those of the calling thread's namespace.
    pub fn list() -> Result<Self> {
        // The file is missing until the `af_packet` module is loaded.
        let table = ignore_gone(fs::read_to_string("/proc/thread-self/net/packet"))?;
        let rows = table.as_deref().unwrap_or_default().lines().skip(1);
        let inodes = rows.filter_map(|row| row.split_whitespace().last());
        let taps = RouteSocket::open()?.list_links(Some("tun"))?;
        Ok(Self {
            packet_sockets: inodes.map(|it| format!("socket:[{it}]").into()).collect(),
            tap_names: taps.into_iter().map(|link| link.name).collect(),
        })
    }

    /// Returns the one of `process_ids` that has one of the endpoints open.
    pub fn find_holder(&self, process_ids: &[u32]) -> Option<u32> {
        if self.packet_sockets.is_empty() && self.tap_names.is_empty() {
            return None;
        }
        let descriptors = process_ids.iter().flat_map(|&process_id| {
            let entries = fs::read_dir(format!("/proc/{process_id}/fd")).into_iter();
            (entries.flatten().flatten()).map(move |entry| (process_id, entry))
        });
        let holder = (descriptors.take(MAX_INSPECTED_DESCRIPTORS))
            .find(|(process_id, entry)| self.contains_descriptor(*process_id, entry));
        holder.map(|(process_id, _)| process_id)
    }

    fn contains_descriptor(&self, process_id: u32, entry: &fs::DirEntry) -> bool {
        match fs::read_link(entry.path()) {
            // The tap may be in a namespace that the workload has created, which has no way out.
            Ok(target) if target == Path::new(TUN_DEVICE_PATH) => {
                let path = format!("/proc/{process_id}/fdinfo/{}", entry.file_name().display());
                let info = fs::read(path).unwrap_or_default();
                (String::from_utf8_lossy(&info).lines())
                    .filter_map(|line| line.strip_prefix("iff:\t"))
                    .any(|name| self.tap_names.contains(name))
            }
            Ok(target) => self.packet_sockets.contains(&target),
            Err(_) => false,
        }
    }
}

/// Returns the ids of the processes in `cgroup` and its descendants.
pub fn list_process_ids(cgroup: &Cgroup) -> Result<Vec<u32>> {
    // A threaded cgroup has no such list. Its processes are in that of an ancestor.
    let lists: String = (cgroup.list_subtree_paths()?.iter())
        .filter_map(|directory| fs::read_to_string(directory.join("cgroup.procs")).ok())
        .collect();
    Ok(lists.lines().filter_map(|id| id.parse().ok()).collect())
}

/// Returns whether the process `process_id` has or can regain `CAP_NET_RAW` or `CAP_NET_ADMIN`, and
/// so may open a packet socket or a tap at any time. Its own user namespace may own the network.
pub fn can_open_raw_endpoint(process_id: u32) -> bool {
    let required = CapabilitySet::NET_RAW | CapabilitySet::NET_ADMIN;
    let Ok(status) = fs::read(format!("/proc/{process_id}/status")) else {
        return false;
    };
    Status::from_read(String::from_utf8_lossy(&status).as_bytes()).map_or(true, |status| {
        get_obtainable_capabilities(&status).intersects(required)
    })
}
