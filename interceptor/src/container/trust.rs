//! Adds a sandbox's CA to a container's trust stores, from its `createRuntime` hook.
//!
//! Mounts in the CDI file could not do this: the file is written before the image is known, and a
//! package manager fails if it cannot replace the system's bundle.

use std::fs::File;
use std::os::fd::AsFd;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns, unshare};

use super::Bundle;
use crate::isolation::{RootEditor, TrustAnchor};

/// Adds the CA of the kit at the host path `kit` to the container of `bundle`, whose first process
/// is `pid`. Returns a warning for each trust store that it could not update.
pub fn install_trust_anchor(bundle: &Bundle, pid: u32, kit: &Path) -> Result<Vec<String>> {
    let anchor = TrustAnchor::read(kit)?;
    let task = PathBuf::from(format!("/proc/{pid}"));
    let root_path = bundle.get_root_path().context("the bundle has no `root`")?;
    // The hook runs after the container's mounts are created, and before `pivot_root`.
    let root_path = task
        .join("root")
        .join(root_path.canonicalize()?.strip_prefix("/")?);
    let mut root = RootEditor::open(&root_path, bundle.is_root_read_only(), &task)
        .context("cannot open the container's root directory")?;
    for mount_point in bundle.list_tmpfs_mount_points() {
        root.add_private_mount(mount_point);
    }
    if let Some(label) = bundle.get_mount_label() {
        root.set_selinux_label(label);
    }
    let home = match bundle.get_variable("HOME") {
        Some(home) => Some(home.into()),
        None => root.find_home_directory(bundle.get_uid()),
    };
    let namespace = File::open(task.join("ns/mnt"))?;
    // `setns` permanently changes the calling thread, so it runs on a temporary one.
    let installer = thread::Builder::new().spawn(move || {
        unshare(CloneFlags::CLONE_FS)?;
        setns(namespace.as_fd(), CloneFlags::CLONE_NEWNS)
            .context("cannot enter the container's mount namespace")?;
        Ok(anchor.install(root, home.as_deref()))
    })?;
    installer
        .join()
        .unwrap_or_else(|panic| resume_unwind(panic))
}
