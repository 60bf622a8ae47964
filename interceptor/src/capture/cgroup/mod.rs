//! Captures a cgroup's traffic with eBPF. This module has no knowledge of HTTP or credentials.
//!
//! [`CgroupBackend::attach`] attaches the programs of `interceptor-ebpf` to a cgroup. They deny all
//! traffic until the cgroup's map entry contains the engine's ports. An attachment that is
//! interrupted after its first program is attached therefore fails closed.

mod bpf;
pub(super) mod events;
pub(crate) mod hierarchy;
pub(crate) mod mounts;
pub(crate) mod netns;
pub(super) mod pins;
pub(super) mod programs;
mod sock_diag;
pub(super) mod socket_options;
mod sockets;
mod state;
mod validate;
mod watcher;

use std::{
    collections::BTreeSet,
    fs::File,
    os::fd::{AsFd, BorrowedFd},
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use interceptor_common::{CgroupConfig, MAX_INBOUND, SocketScope, SocketState};
use parking_lot::Mutex;

use crate::privileges;

pub use events::DeniedTraffic;
pub use hierarchy::Cgroup;
pub use mounts::check_pin_dir;
pub use netns::{run_in_netns, set_loopback_up};
use pins::PinDirectory;
use programs::Programs;
pub(crate) use socket_options::open_netns as open_socket_netns;
use sockets::BoundSockets;
pub(super) use sockets::LISTEN_BACKLOG;
pub use sockets::{CaptureSockets, Network};
use state::AttachmentTable;
pub use validate::FORBIDDEN_CAPABILITIES;
pub(super) use validate::get_obtainable_capabilities;
pub use watcher::{CgroupEvent, CgroupWatcher};

/// The default value of `--pin-dir`.
pub const DEFAULT_PIN_DIR: &str = "/sys/fs/bpf/interceptor";

/// The loaded eBPF programs, and the cgroups to which they are attached.
pub struct CgroupBackend {
    programs: Arc<Programs>,
    pins: Option<PinDirectory>,
    engine_netns: u64,
    table: Mutex<AttachmentTable>,
}

impl CgroupBackend {
    /// Loads the programs, and restores the attachments that are pinned in `pin_dir`.
    ///
    /// If `pin_dir` is `None`, nothing is pinned: the programs stay attached to a cgroup until it
    /// is removed, and cannot be detached.
    pub fn load(pin_dir: Option<&Path>) -> Result<Arc<Self>> {
        Self::load_with_lock(pin_dir, None)
    }

    /// Like [`load`](Self::load). `pin_lock` is from [`clone_pin_lock`](Self::clone_pin_lock) in an
    /// engine that is being replaced.
    pub fn load_with_lock(pin_dir: Option<&Path>, pin_lock: Option<File>) -> Result<Arc<Self>> {
        privileges::require_capabilities()?;
        let engine_netns = netns::get_current_cookie()?;
        let (pins, programs) = match pin_dir {
            Some(pin_dir) => {
                let (pins, programs) = PinDirectory::open(pin_dir, pin_lock)?;
                (Some(pins), programs)
            }
            None => (None, Programs::load_unpinned()?),
        };
        let mut table = AttachmentTable::new(programs.open_maps()?);
        if let Some(pins) = &pins {
            for (cgroup_id, sandbox_id) in pins.list_cgroups()? {
                table.insert_attachment(cgroup_id, &sandbox_id, false);
            }
        }
        let kernel = Self {
            programs: Arc::new(programs),
            pins,
            engine_netns,
            table: Mutex::new(table),
        };
        kernel.remove_stale_pins()?;
        Ok(Arc::new(kernel))
    }

    /// Redirects the traffic of `cgroup` to new sockets, and returns them. `inbound` lists the
    /// ports that accept external connections. Fails if a process in `cgroup` could bypass the
    /// programs.
    ///
    /// Calling it again resumes the sandbox after a restart, an interrupted attachment, an upgrade
    /// or [`block`](Self::block). It also takes over a cgroup that another sandbox left blocked.
    pub fn attach(
        &self,
        sandbox_id: &str,
        cgroup: &Cgroup,
        network: &Network,
        inbound: &[u16],
    ) -> Result<CaptureSockets> {
        self.validate_processes(sandbox_id, cgroup)?;
        self.attach_without_validation(sandbox_id, cgroup, network, inbound)
    }

    /// Fails if a process in `cgroup` could bypass the programs, unless `sandbox_id` is resuming.
    /// It blocks, for a time that the workload controls.
    pub fn validate_processes(&self, sandbox_id: &str, cgroup: &Cgroup) -> Result<()> {
        let previous_config = self.table.lock().get_previous_config(sandbox_id, cgroup);
        let is_resuming = previous_config.tcp_port != 0;
        if !is_resuming {
            validate::validate_processes(cgroup)?;
        }
        Ok(())
    }

    /// Like [`attach`](Self::attach), but does not validate the processes in `cgroup`. The caller
    /// must have validated the workload by other means, such as its container configuration.
    pub fn attach_without_validation(
        &self,
        sandbox_id: &str,
        cgroup: &Cgroup,
        network: &Network,
        inbound: &[u16],
    ) -> Result<CaptureSockets> {
        let inbound = to_port_array(inbound)?;
        let cgroup_dir = cgroup.open_dir()?;
        let mut table = self.table.lock();
        let existing = table.get_attachment(cgroup.id());
        if let Some(attachment) = existing
            && attachment.is_active
            && attachment.sandbox_id != sandbox_id
        {
            bail!(
                "the cgroup {} is attached as {}: detach that sandbox first",
                cgroup.path().display(),
                attachment.sandbox_id
            );
        }
        let is_new = existing.is_none();
        validate::reject_nested_attachment(cgroup, cgroup_dir.as_fd(), !is_new)?;

        let previous_config = table.get_previous_config(sandbox_id, cgroup);
        let BoundSockets {
            tcp,
            dns,
            sandbox_netns,
        } = BoundSockets::open(network, cgroup, &previous_config, &self.programs)?;
        // Reusing the tag preserves the sandbox's established inbound and loopback connections.
        let tag = match previous_config.tag {
            tag if tag != 0 && previous_config.sandbox_netns == sandbox_netns => tag,
            _ => generate_tag()?,
        };
        for socket in [tcp.as_fd(), dns.as_fd()] {
            table
                .maps
                .sockets
                .insert(&socket, SocketState::new(tag, SocketScope::ENGINE), 0)?;
        }
        let config = CgroupConfig {
            tag,
            cgroup: cgroup.id(),
            sandbox_netns,
            engine_netns: self.engine_netns,
            tcp_port: tcp.local_addr()?.port(),
            dns_port: dns.local_addr()?.port(),
            inbound,
            ..CgroupConfig::BLOCKED
        };

        table.block(sandbox_id, Some(cgroup.id()))?;
        let mut result = self.attach_programs(&mut table, sandbox_id, cgroup, cgroup_dir.as_fd());
        if result.is_ok() {
            if tag != previous_config.tag {
                abort_existing_connections(cgroup);
            }
            // The programs redirect traffic to the engine only after this write.
            result = table
                .maps
                .sandboxes
                .insert(cgroup.id(), config, 0)
                .map_err(Into::into);
        }
        if result.is_err() && is_new {
            self.detach_programs(&mut table, cgroup.id())?;
        }
        result.with_context(|| {
            format!(
                "can't attach to the cgroup {}; `bpftool cgroup tree` shows whether it or \
                 an ancestor has a program that was attached exclusively",
                cgroup.path().display()
            )
        })?;
        table.insert_attachment(cgroup.id(), sandbox_id, true);
        Ok(CaptureSockets { tcp, dns, tag })
    }

    /// Continues a replaced engine's attachment of `cgroup` with its `sockets`, and switches it to
    /// this build's programs. No packet is dropped, and that engine can still serve the sockets.
    pub fn adopt(&self, sandbox_id: &str, cgroup: &Cgroup, sockets: &CaptureSockets) -> Result<()> {
        let cgroup_dir = cgroup.open_dir()?;
        let mut table = self.table.lock();
        ensure!(
            table.get_previous_config(sandbox_id, cgroup).tag == sockets.tag,
            "the pins of the cgroup {} were removed",
            cgroup.path().display()
        );
        socket_options::attach_filter(&sockets.dns, &self.programs.dns_filter)?;
        self.attach_programs(&mut table, sandbox_id, cgroup, cgroup_dir.as_fd())?;
        table.insert_attachment(cgroup.id(), sandbox_id, true);
        Ok(())
    }

    /// Returns a duplicate of the pin directory's lock, which shares it.
    pub fn clone_pin_lock(&self) -> Result<File> {
        Ok(self
            .pins
            .as_ref()
            .context("nothing is pinned")?
            .lock()
            .try_clone()?)
    }

    /// Returns a descriptor of the map of TCP handshakes, for a `ConnectionVerifier`.
    pub fn open_handshake_map(&self) -> std::io::Result<std::os::fd::OwnedFd> {
        self.programs.handshakes.fd().as_fd().try_clone_to_owned()
    }

    /// Replaces the sandbox's inbound ports. Established connections on a removed port stop passing
    /// packets.
    pub fn set_inbound(&self, sandbox_id: &str, inbound: &[u16]) -> Result<()> {
        let inbound = to_port_array(inbound)?;
        let mut table = self.table.lock();
        for cgroup_id in table.get_cgroup_ids(sandbox_id) {
            if table
                .get_attachment(cgroup_id)
                .is_some_and(|attachment| attachment.is_active)
            {
                table.update_config(cgroup_id, |config| config.inbound = inbound)?;
            }
        }
        Ok(())
    }

    /// Denies all of the sandbox's traffic, except on its own loopback interface.
    pub fn block(&self, sandbox_id: &str) -> Result<()> {
        self.table.lock().block(sandbox_id, None)
    }

    /// Detaches the programs from the sandbox's cgroups.
    pub fn release(&self, sandbox_id: &str) -> Result<()> {
        let mut table = self.table.lock();
        table.block(sandbox_id, None)?;
        for cgroup_id in table.get_cgroup_ids(sandbox_id) {
            self.detach_programs(&mut table, cgroup_id)?;
        }
        Ok(())
    }

    /// Returns the ids of the sandboxes that have attached programs, including blocked ones.
    pub fn list_attached_sandbox_ids(&self) -> Vec<String> {
        self.table.lock().list_sandbox_ids()
    }

    /// Returns the ids of the cgroups that are attached for `sandbox_id`.
    pub fn get_cgroup_ids(&self, sandbox_id: &str) -> Vec<u64> {
        self.table.lock().get_cgroup_ids(sandbox_id)
    }

    /// Removes the pins of blocked cgroups that no longer exist.
    pub fn remove_stale_pins(&self) -> Result<()> {
        let Some(pins) = &self.pins else {
            return Ok(());
        };
        let mut table = self.table.lock();
        for cgroup_id in table.list_blocked_cgroups() {
            if !pins.is_attached(cgroup_id)? {
                self.detach_programs(&mut table, cgroup_id)?;
            }
        }
        Ok(())
    }

    /// Calls `on_denial` with the sandbox id for each denial event, and forwards the programs' log
    /// messages. Returns only on error.
    pub async fn watch_denials(&self, on_denial: impl Fn(&str, DeniedTraffic)) -> Result<()> {
        events::read_events(&self.programs, |cgroup_id, traffic| {
            // The lock is released before the callback runs.
            let sandbox_id = self
                .table
                .lock()
                .get_attachment(cgroup_id)
                .map(|attachment| attachment.sandbox_id.clone());
            if let Some(sandbox_id) = sandbox_id {
                on_denial(&sandbox_id, traffic);
            }
        })
        .await
    }

    fn attach_programs(
        &self,
        table: &mut AttachmentTable,
        sandbox_id: &str,
        cgroup: &Cgroup,
        cgroup_dir: BorrowedFd,
    ) -> Result<()> {
        let hooks = &self.programs.hooks;
        let has_same_sandbox = table
            .get_attachment(cgroup.id())
            .map(|attachment| attachment.sandbox_id == sandbox_id);
        match &self.pins {
            Some(pins) => {
                if has_same_sandbox != Some(true) {
                    // Reset the entry, so that this sandbox does not inherit the previous one's tag
                    // and ports.
                    table.update_config(cgroup.id(), |config| *config = CgroupConfig::BLOCKED)?;
                    pins.write_sandbox_id(cgroup.id(), sandbox_id)?;
                    table.insert_attachment(cgroup.id(), sandbox_id, false);
                }
                pins.link_hooks(cgroup.id(), cgroup_dir, hooks)
            }
            None if has_same_sandbox.is_some() => Ok(()),
            None => {
                for hook in hooks {
                    bpf::attach_without_link(hook.program(), cgroup_dir, hook.attach_type)?;
                }
                Ok(())
            }
        }
    }

    fn detach_programs(&self, table: &mut AttachmentTable, cgroup_id: u64) -> Result<()> {
        // The map entry outlives the links, and a later attachment must not resume from it.
        table.update_config(cgroup_id, |config| *config = CgroupConfig::BLOCKED)?;
        if let Some(pins) = &self.pins {
            pins.remove_cgroup(cgroup_id)?;
        }
        table.remove_attachment(cgroup_id);
        Ok(())
    }
}

/// Aborts the TCP connections that `cgroup` opened before the attachment.
///
/// The programs already drop their packets. Without the abort, clients would wait for a timeout,
/// and queued data would be sent once the programs are detached.
fn abort_existing_connections(cgroup: &Cgroup) {
    if let Err(error) = sock_diag::abort_connections(cgroup) {
        tracing::warn!(
            "can't abort the existing connections of the cgroup {}, so they will time out \
             instead; aborting requires a kernel with CONFIG_INET_DIAG_DESTROY: {error:#}",
            cgroup.path().display()
        );
    }
}

/// Returns the distinct nonzero `ports` in ascending order, padded with zeroes.
pub(super) fn to_port_array(ports: &[u16]) -> Result<[u16; MAX_INBOUND]> {
    let ports = BTreeSet::from_iter(ports.iter().copied().filter(|port| *port != 0));
    ensure!(
        ports.len() <= MAX_INBOUND,
        "[allow] inbound has {} ports; the limit is {MAX_INBOUND}",
        ports.len()
    );
    let mut ports = ports.into_iter();
    Ok(std::array::from_fn(|_| ports.next().unwrap_or(0)))
}

/// Returns a random nonzero attachment tag.
pub(super) fn generate_tag() -> Result<u64> {
    let mut bytes = [0; 8];
    aws_lc_rs::rand::fill(&mut bytes)
        .ok()
        .context("can't read from the system's random number generator")?;
    Ok(u64::from_ne_bytes(bytes).max(1))
}
