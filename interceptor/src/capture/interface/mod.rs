//! Captures a guest that has its own network stack, on the host's side of its tap or veth.
//!
//! [`InterfaceBackend::attach`] attaches the programs of `interceptor-ebpf/interface` as tc filters.
//! They deny all traffic until the interface's map entry names an uplink that exists. An attachment
//! that is interrupted after its first filter is attached therefore fails closed.

mod denial;
mod device;
mod programs;
pub(crate) mod rtnetlink;
mod state;
mod uplink;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use aya::maps::MapError;
use interceptor_common::{
    MAX_INBOUND,
    guest::{GuestConfig, LAYOUT_VERSION},
};
use parking_lot::Mutex;
use tokio::sync::SetOnce;

use super::cgroup::{
    CaptureSockets, events::read_denials, generate_tag, programs::compute_hash, to_port_array,
};
use device::Device;
pub use device::Interface;
use programs::{Program, Programs};
use rtnetlink::Direction;
use state::{Attachment, AttachmentTable};

/// The tc programs, and the interfaces to which they are attached.
pub struct InterfaceBackend {
    /// Loaded on first use, with `table` locked. Most engines have no guest.
    programs: SetOnce<Programs>,
    maps_dir: Option<PathBuf>,
    /// Distinguishes this engine's filters from those of an engine with another pin directory.
    filter_name: String,
    table: Mutex<AttachmentTable>,
}

impl InterfaceBackend {
    /// Restores the attachments that are pinned in `pin_dir`, which the caller has locked. If
    /// `pin_dir` is `None`, nothing is pinned.
    pub fn open(pin_dir: Option<&Path>) -> Result<Self> {
        let pin_dir = pin_dir.map(Path::canonicalize).transpose()?;
        let directory = pin_dir.map(|pin_dir| pin_dir.join("interfaces"));
        let table = directory.as_deref().map(AttachmentTable::open);
        let path_bytes = (directory.as_ref()).map(|it| it.as_os_str().as_encoded_bytes());
        let path_hash = compute_hash(path_bytes.unwrap_or_default());
        Ok(Self {
            programs: SetOnce::new(),
            filter_name: format!("interceptor-{path_hash}"),
            table: Mutex::new(table.transpose()?.unwrap_or_default()),
            maps_dir: directory.map(|it| it.join(format!("maps-{LAYOUT_VERSION}"))),
        })
    }

    /// Redirects the traffic that arrives on `interface` to new sockets, and returns them. `inbound`
    /// lists the guest's ports that accept connections.
    ///
    /// Calling it again resumes the sandbox after a restart, an interrupted attachment, an upgrade
    /// or [`block`](Self::block). It also takes over an interface that another sandbox left blocked.
    pub fn attach(
        &self,
        sandbox_id: &str,
        interface: &Interface,
        inbound: &[u16],
    ) -> Result<CaptureSockets> {
        let inbound = to_port_array(inbound)?;
        let device = interface.open()?;
        let mut table = self.table.lock();
        let previous = table.find_by_interface(interface).cloned();
        if let Some(previous) = &previous
            && previous.is_active
            && previous.sandbox_id != sandbox_id
        {
            let owner = &previous.sandbox_id;
            bail!("{interface} is attached as {owner}: detach that sandbox first");
        }
        (device.validate(&self.filter_name))
            .with_context(|| format!("can't attach to {interface}"))?;
        let had_filter = device.has_filter(Direction::Ingress, &self.filter_name)?;
        let programs = self.load_programs()?;
        let class_id = match &previous {
            Some(previous) => previous.class_id,
            None => table.allocate_class_id()?,
        };
        let other = table.find_by_sandbox(sandbox_id).cloned();
        if let Some(other) = other.filter(|other| other.class_id != class_id) {
            self.detach_programs(&mut table, &other)?;
        }

        // Reusing the tag preserves the sandbox's established inbound connections.
        let is_resuming = (previous.as_ref()).is_some_and(|it| it.sandbox_id == sandbox_id);
        let mut guests = programs.open_guest_map()?;
        let mut config = match guests.get(&class_id.into(), 0) {
            Ok(config) if is_resuming => config,
            _ => GuestConfig {
                tag: generate_tag()?,
                ..GuestConfig::BLOCKED
            },
        };
        let attachment = Attachment {
            class_id,
            sandbox_id: sandbox_id.to_owned(),
            interface: interface.clone(),
            is_active: false,
        };
        let mut activate = || {
            guests.insert(u32::from(class_id), config, 0)?;
            table.insert(attachment.clone())?;
            let (sockets, uplink_ifindex) = uplink::create(&device)?;
            self.attach_programs(&device, uplink_ifindex, &sockets, class_id)?;
            config.ifindex = device.link.index;
            config.uplink_ifindex = uplink_ifindex;
            config.gateway_mac = device.link.mac.unwrap_or_default();
            config.inbound = inbound;
            config.is_active = 1;
            // The programs redirect traffic to the engine only after this write.
            guests.insert(u32::from(class_id), config, 0)?;
            anyhow::Ok(sockets)
        };
        let result = activate();
        table.set_active(class_id, result.is_ok());
        match previous {
            _ if result.is_ok() => {}
            Some(previous) => table.insert(Attachment {
                is_active: false,
                ..previous
            })?,
            // The guest was blocked by the filters of an ended sandbox, and stays so.
            None if had_filter => {
                self.remove_config(class_id)?;
                table.remove(class_id)?;
            }
            None => self.detach_programs(&mut table, &attachment)?,
        }
        result.with_context(|| format!("can't attach to {interface}"))
    }

    /// Continues a replaced engine's attachment with its `sockets`, and switches it to this build's
    /// programs. No packet is dropped, and that engine can still serve the sockets.
    pub fn adopt(&self, sandbox_id: &str, sockets: &CaptureSockets) -> Result<()> {
        const NO_PINS: &str = "the pins of its interface were removed";
        let mut table = self.table.lock();
        let attachment = table.find_by_sandbox(sandbox_id).context(NO_PINS)?;
        let (class_id, device) = (attachment.class_id, attachment.interface.open()?);
        let guests = self.load_programs()?.open_guest_map()?;
        let config = guests.get(&class_id.into(), 0).context(NO_PINS)?;
        self.attach_programs(&device, config.uplink_ifindex, sockets, class_id)?;
        table.set_active(class_id, true);
        Ok(())
    }

    /// Replaces the sandbox's inbound ports. Established connections on a removed port stop passing
    /// packets.
    pub fn set_inbound(&self, sandbox_id: &str, inbound: &[u16]) -> Result<()> {
        let inbound = to_port_array(inbound)?;
        match self.table.lock().find_by_sandbox(sandbox_id) {
            Some(attachment) if attachment.is_active => {
                self.update_config(attachment.class_id, |config| config.inbound = inbound)
            }
            _ => Ok(()),
        }
    }

    /// Denies all of the sandbox's traffic.
    pub fn block(&self, sandbox_id: &str) -> Result<()> {
        let mut table = self.table.lock();
        if let Some(class_id) = table.find_by_sandbox(sandbox_id).map(|it| it.class_id) {
            self.update_config(class_id, |config| {
                config.is_active = 0;
                config.inbound = [0; MAX_INBOUND];
            })?;
            table.set_active(class_id, false);
        }
        Ok(())
    }

    /// Detaches the programs from the sandbox's interface.
    pub fn release(&self, sandbox_id: &str) -> Result<()> {
        let mut table = self.table.lock();
        match table.find_by_sandbox(sandbox_id).cloned() {
            Some(attachment) => self.detach_programs(&mut table, &attachment),
            None => Ok(()),
        }
    }

    /// Returns the ids of the sandboxes that have attached programs, including blocked ones.
    pub fn list_attached_sandbox_ids(&self) -> Vec<String> {
        let table = self.table.lock();
        table.iter().map(|it| it.sandbox_id.clone()).collect()
    }

    /// Returns the interface that is attached for `sandbox_id`.
    pub fn get_interface(&self, sandbox_id: &str) -> Option<Interface> {
        let table = self.table.lock();
        Some(table.find_by_sandbox(sandbox_id)?.interface.clone())
    }

    /// Returns true if `interface` has this engine's ingress filter, which may outlive its sandbox.
    pub fn is_filtered(&self, interface: &Interface) -> Result<bool> {
        match interface.open_if_present()? {
            Some(device) => Ok(device.has_filter(Direction::Ingress, &self.filter_name)?),
            None => Ok(false),
        }
    }

    /// Returns true if the sandbox had an interface, and that or its ingress filter was removed.
    pub fn has_lost_interface(&self, sandbox_id: &str) -> Result<bool> {
        match self.get_interface(sandbox_id) {
            Some(interface) => Ok(!self.is_filtered(&interface)?),
            None => Ok(false),
        }
    }

    /// Calls `on_denial` with the sandbox id and a description of each denied frame. Returns only on
    /// error.
    pub async fn watch_denials(&self, on_denial: impl Fn(&str, String)) -> Result<()> {
        read_denials(&self.programs.wait().await.denials, |event| {
            // The lock is released before the callback runs.
            let attachment = self.table.lock().get(event.cgroup as u16).cloned();
            if let Some(attachment) = attachment {
                on_denial(&attachment.sandbox_id, denial::describe_denial(&event));
            }
        })
        .await
    }

    fn load_programs(&self) -> Result<&Programs> {
        if !self.programs.initialized() {
            _ = (self.programs).set(Programs::load(self.maps_dir.as_deref())?);
        }
        self.programs.get().context("the programs are not loaded")
    }

    fn attach_programs(
        &self,
        device: &Device,
        uplink_ifindex: u32,
        sockets: &CaptureSockets,
        class_id: u16,
    ) -> Result<()> {
        use Direction::{Egress, Ingress};
        let programs = self.load_programs()?;
        let (host_side, engine_side) = (&device.socket, &uplink::open_engine_side(sockets)?);
        let (guest_ifindex, engine_ifindex) = (device.link.index, uplink::ENGINE_END.index);
        for (socket, index, direction, program) in [
            (host_side, guest_ifindex, Ingress, Program::FromGuest),
            (host_side, guest_ifindex, Egress, Program::ToGuest),
            (host_side, uplink_ifindex, Ingress, Program::FromEngine),
            (engine_side, engine_ifindex, Ingress, Program::ToEngine),
        ] {
            socket.add_clsact(index).context(
                "can't add the clsact qdisc; it needs CONFIG_NET_SCH_INGRESS, and replaces the \
                 `ingress` qdisc, so remove that",
            )?;
            let program = programs.get_fd(program);
            (socket.set_filter((index, direction), program, &self.filter_name, class_id))
                .context("can't add a tc filter; it needs CONFIG_NET_CLS_BPF")?;
        }
        Ok(())
    }

    /// An interface whose namespace has lost its path keeps its filters, which then drop everything.
    fn detach_programs(&self, table: &mut AttachmentTable, attachment: &Attachment) -> Result<()> {
        self.remove_config(attachment.class_id)?;
        table.set_active(attachment.class_id, false);
        if let Some(device) = attachment.interface.open_if_present()? {
            for direction in [Direction::Egress, Direction::Ingress] {
                if device.has_filter(direction, &self.filter_name)? {
                    device.socket.remove_filter(device.link.index, direction)?;
                }
            }
        }
        table.remove(attachment.class_id)
    }

    /// Removes the map entry `class_id`, if it exists.
    fn remove_config(&self, class_id: u16) -> Result<()> {
        let mut guests = self.load_programs()?.open_guest_map()?;
        if guests.get(&class_id.into(), 0).is_ok() {
            guests.remove(&class_id.into())?;
        }
        Ok(())
    }

    /// Applies `update` to the map entry `class_id`. Without an entry, the filters drop everything.
    fn update_config(&self, class_id: u16, update: impl FnOnce(&mut GuestConfig)) -> Result<()> {
        let mut guests = self.load_programs()?.open_guest_map()?;
        let mut config = match guests.get(&class_id.into(), 0) {
            Err(MapError::KeyNotFound) => return Ok(()),
            config => config?,
        };
        update(&mut config);
        Ok(guests.insert(u32::from(class_id), config, 0)?)
    }
}
