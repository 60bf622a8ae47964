//! One entry of a mount plan, which `run` sends to `sandbox-init`.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

/// The object to create at one path of the sandbox's file system.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Entry {
    /// A bind mount of the host's file or directory tree at the same path.
    Host { writable: bool },
    /// A read-only directory that contains only the plan's entries under it.
    Directory { mode: u32, uid: u32, gid: u32 },
    /// A writable tmpfs that the sandbox's user owns.
    Tmpfs { mode: u32 },
    /// A writable bind mount of the host directory at this path.
    PersistentHome(OsString),
    /// A symbolic link with this target.
    Link(OsString),
    /// A regular file with this content.
    Text(String),
    /// A bind mount of `/dev/null` that masks a host Unix socket.
    Mask,
}
