//! Identifies a guest's interface, and rejects one on which the filters would not contain it.

use std::{
    fmt,
    fs::File,
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use aya::programs::{ProgramError, SchedClassifier, TcAttachType};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::rtnetlink::{Direction, Link, RouteSocket};
use crate::capture::cgroup::{netns, run_in_netns};

const MAX_NAME_BYTES: usize = libc::IFNAMSIZ - 1;
/// An address of the range that the engine's resolver uses. Only a default route covers it.
const UNASSIGNED_IP: [u8; 4] = [198, 18, 0, 1];

/// A network interface, with kernel ids, because its name and its namespace's path can be reused.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Interface {
    /// Its name when it was resolved.
    pub name: String,
    /// The path of its network namespace, to which the engine keeps no reference. `None` is the
    /// engine's namespace.
    pub netns: Option<PathBuf>,
    netns_cookie: u64,
    index: u32,
}

impl Interface {
    /// Finds the interface `name` in the namespace at `netns`. `None` is the engine's namespace.
    pub fn resolve(netns_path: Option<&Path>, name: &str) -> Result<Self> {
        ensure!(
            (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(['\0', ':']),
            "{name:?} is not an interface name: it must have 1 to {MAX_NAME_BYTES} bytes, and no `:`"
        );
        let netns = netns_path.unwrap_or(netns::CURRENT_NETNS_PATH.as_ref());
        let find_link = || {
            let link = RouteSocket::open()?.find_link(name)?;
            Ok((netns::get_current_cookie()?, link))
        };
        let (netns_cookie, link) = (File::open(netns).map_err(Into::into))
            .and_then(|file| run_in_netns(&file, find_link))
            .with_context(|| format!("cannot use the network namespace {}", netns.display()))?;
        let link = link.with_context(|| {
            let netns = netns_path.map_or("of the host".into(), Path::to_string_lossy);
            format!("the network namespace {netns} has no interface {name:?}; create it first")
        })?;
        Ok(Self {
            name: link.name,
            netns: netns_path.map(Path::to_owned),
            netns_cookie,
            index: link.index,
        })
    }

    /// Returns the cookie of its namespace and its index, which identify it within one boot.
    pub fn id(&self) -> (u64, u32) {
        (self.netns_cookie, self.index)
    }

    /// Returns false if it was removed, or if the path no longer leads to its namespace.
    pub fn exists(&self) -> bool {
        !matches!(self.open_if_present(), Ok(None))
    }

    /// After a reboot, another interface may have its id. No namespace has the cookie 0.
    pub fn mark_removed(&mut self) {
        self.netns_cookie = 0;
    }

    /// Opens its network namespace. Returns `None` if that is the engine's.
    pub fn open_other_netns(&self) -> Result<Option<File>> {
        if self.netns_cookie == netns::get_current_cookie()? {
            return Ok(None);
        }
        Ok(Some(self.open()?.netns))
    }

    pub(super) fn open(&self) -> Result<Device> {
        (self.open_if_present()?).with_context(|| format!("{self} was removed"))
    }

    /// Returns `None` unless it [exists](Self::exists).
    pub(super) fn open_if_present(&self) -> Result<Option<Device>> {
        let path = self.netns.as_deref();
        let netns = match File::open(path.unwrap_or(netns::CURRENT_NETNS_PATH.as_ref())) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            netns => netns?,
        };
        let open_socket = || Ok((netns::get_current_cookie()?, RouteSocket::open()?));
        let socket = match run_in_netns(&netns, open_socket) {
            Ok((cookie, socket)) if cookie == self.netns_cookie => socket,
            // `EINVAL` is for the empty file on which the namespace was mounted.
            Err(error) if error.downcast_ref() != Some(&Errno::INVAL) => return Err(error),
            _ => return Ok(None),
        };
        Ok(socket.get_link(self.index)?.map(|link| Device {
            link,
            socket,
            netns,
        }))
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the interface {:?}", self.name)?;
        match &self.netns {
            Some(netns) => write!(formatter, " in {}", netns.display()),
            None => Ok(()),
        }
    }
}

/// An interface that exists now. It keeps its namespace alive.
pub(super) struct Device {
    pub link: Link,
    /// A socket in its namespace.
    pub socket: RouteSocket,
    netns: File,
}

impl Device {
    /// Fails unless it can be the host's side of one guest's link, and filters with the name
    /// `filter_name` would be its only ones.
    pub fn validate(&self, filter_name: &str) -> Result<()> {
        let link = &self.link;
        ensure!(
            matches!(link.kind.as_str(), "tun" | "veth") && link.mac.is_some(),
            "it is not a tap or a veth"
        );
        ensure!(
            !link.has_master,
            "it is a port of a bridge or of another device, whose other ports the guest could \
             impersonate: remove it with `ip link set NAME nomaster`"
        );
        ensure!(
            self.socket.get_route_interface(UNASSIGNED_IP) != Some(link.index),
            "its namespace's default route uses it, so it does not lead to a guest: give the \
             host's side of the guest's link"
        );
        ensure!(
            !link.has_xdp_program && !self.has_tcx_program()?,
            "it has an XDP or TCX program, which would get the guest's frames first: remove that"
        );
        for direction in [Direction::Ingress, Direction::Egress] {
            let names = self.socket.list_filters(link.index, direction)?;
            if let Some(name) = names.iter().find(|name| *name != filter_name) {
                bail!(
                    "it has the tc filter {name:?} of another engine or program: release it \
                     there, or run `tc qdisc del dev NAME clsact`"
                );
            }
        }
        Ok(())
    }

    /// Returns true if the hook `direction` has a filter with the name `filter_name`.
    pub fn has_filter(&self, direction: Direction, filter_name: &str) -> io::Result<bool> {
        let names = self.socket.list_filters(self.link.index, direction)?;
        Ok(names.iter().any(|name| name == filter_name))
    }

    fn has_tcx_program(&self) -> Result<bool> {
        run_in_netns(&self.netns, || {
            match SchedClassifier::query_tcx(&self.link.name, TcAttachType::Ingress) {
                Ok((_, programs)) => Ok(!programs.is_empty()),
                // Linux has no TCX before 6.6.
                Err(ProgramError::SyscallError(error))
                    if error.io_error.raw_os_error() == Some(libc::EINVAL) =>
                {
                    Ok(false)
                }
                Err(error) => Err(error.into()),
            }
        })
    }
}
