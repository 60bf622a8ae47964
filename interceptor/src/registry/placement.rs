//! A sandbox's cgroup and network namespace, or its interface, resolved to kernel ids.

use std::fmt;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::error::{ApiError, ErrorCode, WithCode};
use super::types::Placement;
use crate::capture::cgroup::{Cgroup, Network};
use crate::capture::{TargetId, interface::Interface};

/// A placement with kernel ids, because a path can later refer to another object.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ResolvedPlacement {
    #[serde(rename = "cgroup")]
    pub target: Target,
    /// The namespace of a cgroup's processes. `None` is the engine's own network.
    netns: Option<NetnsRef>,
}

/// What the eBPF programs are attached to.
#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Target {
    Cgroup(CgroupRef),
    Interface(Interface),
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct CgroupRef {
    pub path: PathBuf,
    pub id: u64,
}

#[derive(Clone, Serialize, Deserialize)]
struct NetnsRef {
    path: PathBuf,
    inode: u64,
}

impl PartialEq for NetnsRef {
    fn eq(&self, other: &Self) -> bool {
        self.inode == other.inode
    }
}

impl ResolvedPlacement {
    pub fn resolve(placement: &Placement) -> Result<Self, ApiError> {
        if placement.netns.is_some() == placement.host_network {
            return Err(
                ErrorCode::InvalidRequest.with_message("give either `netns` or `host_network`")
            );
        }
        let mut paths = placement.netns.iter().chain(&placement.cgroup);
        if paths.any(|path| path.is_relative()) {
            return Err(
                ErrorCode::InvalidRequest.with_message("`cgroup` and `netns` must be absolute")
            );
        }
        let netns = placement.netns.as_deref();
        match (&placement.cgroup, &placement.interface) {
            (Some(cgroup), None) => Self::resolve_cgroup(cgroup, netns),
            (None, Some(name)) => Interface::resolve(netns, name).map(|interface| Self {
                target: Target::Interface(interface),
                netns: None,
            }),
            _ => {
                let message = "give either `cgroup` or `interface`";
                return Err(ErrorCode::InvalidRequest.with_message(message));
            }
        }
        .with_code(ErrorCode::CannotEnforce)
    }

    fn resolve_cgroup(path: &Path, netns: Option<&Path>) -> Result<Self> {
        let cgroup = Cgroup::open(path)?;
        Ok(Self {
            target: Target::Cgroup(CgroupRef {
                path: cgroup.path().to_owned(),
                id: cgroup.id(),
            }),
            netns: netns.map(NetnsRef::resolve).transpose()?,
        })
    }

    pub fn network(&self) -> Network {
        match &self.netns {
            Some(netns) => Network::Namespace(netns.path.clone()),
            None => Network::Host,
        }
    }

    /// Returns whether its processes have exited, and its namespace no longer exists.
    pub fn has_exited(&self) -> bool {
        let is_gone =
            |known: &NetnsRef| NetnsRef::resolve(&known.path).ok().as_ref() != Some(known);
        self.netns.as_ref().is_some_and(is_gone) && !self.target.is_in_use()
    }
}

impl Target {
    pub fn id(&self) -> TargetId {
        match self {
            Self::Cgroup(cgroup) => TargetId::Cgroup(cgroup.id),
            Self::Interface(interface) => TargetId::Interface(interface.id()),
        }
    }

    pub fn as_cgroup(&self) -> Option<&CgroupRef> {
        match self {
            Self::Cgroup(cgroup) => Some(cgroup),
            Self::Interface(_) => None,
        }
    }

    pub fn as_interface(&self) -> Option<&Interface> {
        match self {
            Self::Cgroup(_) => None,
            Self::Interface(interface) => Some(interface),
        }
    }

    pub fn exists(&self) -> bool {
        match self {
            Self::Cgroup(cgroup) => cgroup.exists(),
            Self::Interface(interface) => interface.exists(),
        }
    }

    /// Returns whether a workload may be running there.
    pub fn is_in_use(&self) -> bool {
        match self {
            Self::Cgroup(cgroup) => cgroup.is_populated(),
            Self::Interface(interface) => interface.exists(),
        }
    }

    /// After a reboot, another cgroup may have both its path and its id. No cgroup has id 0.
    pub fn mark_removed(&mut self) {
        match self {
            Self::Cgroup(cgroup) => cgroup.id = 0,
            Self::Interface(interface) => interface.mark_removed(),
        }
    }
}

impl PartialEq for Target {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cgroup(cgroup) => cgroup.path.display().fmt(formatter),
            Self::Interface(interface) => interface.fmt(formatter),
        }
    }
}

impl CgroupRef {
    pub fn exists(&self) -> bool {
        fs::metadata(&self.path).is_ok_and(|metadata| metadata.ino() == self.id)
    }

    fn is_populated(&self) -> bool {
        let events = fs::read_to_string(self.path.join("cgroup.events"));
        self.exists() && !events.is_ok_and(|events| events.contains("populated 0"))
    }

    /// Returns the cgroup without the checks of [`Self::open`], which only an attachment needs.
    pub fn to_cgroup(&self) -> Cgroup {
        Cgroup::from_validated(self.path.clone(), self.id)
    }

    /// Returns the cgroup, unless it was removed or can no longer be attached.
    pub fn open(&self) -> Result<Cgroup> {
        Some(Cgroup::open(&self.path)?)
            .filter(|cgroup| cgroup.id() == self.id)
            .with_context(|| format!("the cgroup {} was removed", self.path.display()))
    }
}

impl NetnsRef {
    fn resolve(path: &Path) -> Result<Self> {
        let metadata = fs::metadata(path).with_context(|| {
            format!(
                "cannot find the network namespace {}; create it first",
                path.display()
            )
        })?;
        Ok(Self {
            path: path.to_owned(),
            inode: metadata.ino(),
        })
    }
}

/// Returns the id of the current boot. Each boot reuses the ids of cgroups and namespaces.
pub fn boot_id() -> Result<String> {
    let path = "/proc/sys/kernel/random/boot_id";
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?;
    Ok(text.trim().to_owned())
}
