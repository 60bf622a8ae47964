//! Covers a directory with a tmpfs that has the same entries, so that a file can be added to it
//! without a write to its file system.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use procfs_core::process::MountOptFields;
use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags, StatxFlags};
use rustix::io::Errno;
use rustix::mount::{self, MountAttrFlags, OpenTreeFlags, UnmountFlags};

use crate::capture::cgroup::mounts::read_task_mounts;
use crate::isolation::host::open_without_symlinks;
use crate::isolation::mounts::{NOSUID_NODEV, attach_mount, create_mount, set_mount_attributes};

const MAX_ENTRIES: usize = 10_000;
/// File systems whose files are kernel interfaces. A runtime masks parts of them after its hooks.
const KERNEL_FILE_SYSTEMS: [&str; 6] = ["cgroup", "cgroup2", "devpts", "mqueue", "proc", "sysfs"];

/// Fails if a snapshot on the mount `mount_id` would be unsafe. `task` is the `/proc` directory of
/// a process in its mount namespace.
pub(super) fn validate_mount(mount_id: u64, task: &Path) -> Result<()> {
    let mut mounts = read_task_mounts(task)?.into_iter();
    let mount = mounts.find(|mount| u64::try_from(mount.mnt_id) == Ok(mount_id));
    let mount = mount.context("its mount is not in the sandbox's mount table")?;
    ensure!(
        !KERNEL_FILE_SYSTEMS.contains(&mount.fs_type.as_str()),
        "it is on a {} file system",
        mount.fs_type
    );
    ensure!(
        !(mount.opt_fields.iter()).any(|field| matches!(field, MountOptFields::Shared(_))),
        "its mount has shared propagation, so a mount on it would appear on the host"
    );
    Ok(())
}

/// Covers `directory` with a writable tmpfs that has each of its entries except `omitted_name`, and
/// returns the tmpfs. With `is_read_only`, the entries are read-only. If this fails, `directory` is
/// uncovered again.
pub(super) fn mount(
    directory: &OwnedFd,
    omitted_name: &OsStr,
    is_read_only: bool,
    selinux_label: Option<&str>,
) -> Result<OwnedFd> {
    let stat = fs::fstat(directory)?;
    let mut options = vec![
        ("mode", format!("{:o}", stat.st_mode & 0o7777)),
        ("uid", stat.st_uid.to_string()),
        ("gid", stat.st_gid.to_string()),
    ];
    options.extend(selinux_label.map(|label| ("context", label.to_owned())));
    let snapshot = create_mount("tmpfs", &options, NOSUID_NODEV)?;
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    let entries = Dir::new(fs::openat(directory, ".", flags, Mode::empty())?)?;

    // Before Linux 6.15, nothing can be mounted on a detached mount.
    attach_mount(&snapshot, directory)?;
    let copy_entries = || {
        for (index, entry) in entries.enumerate() {
            ensure!(
                index < MAX_ENTRIES,
                "its directory exceeds the limit of {MAX_ENTRIES} entries"
            );
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name != "." && name != ".." && name != omitted_name {
                copy_entry(directory, name, &snapshot, is_read_only)?;
            }
        }
        Ok(())
    };
    if let Err(error) = copy_entries() {
        unmount(&snapshot)?;
        return Err(error);
    }
    Ok(snapshot)
}

/// Makes the mount `tree` read-only, but not the mounts under it.
pub(super) fn make_read_only(tree: &OwnedFd) -> io::Result<()> {
    set_mount_attributes(tree, MountAttrFlags::MOUNT_ATTR_RDONLY, 0)
}

/// Returns the id of the mount that contains `file`.
pub(super) fn get_mount_id(file: &impl AsFd) -> io::Result<u64> {
    Ok(fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?.stx_mnt_id)
}

/// Recreates the entry `name` of `source` in `snapshot`, as a symbolic link or a bind mount.
fn copy_entry(
    source: &OwnedFd,
    name: &OsStr,
    snapshot: &OwnedFd,
    is_read_only: bool,
) -> io::Result<()> {
    match fs::readlinkat(source, name, Vec::new()) {
        Err(Errno::INVAL) => {}
        target => return Ok(fs::symlinkat(target?, snapshot, name)?),
    }
    let entry = open_without_symlinks(source, name)?;
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH
        | OpenTreeFlags::AT_RECURSIVE;
    let tree = mount::open_tree(&entry, "", flags)?;
    // A runtime makes the root read-only after its hooks, which does not affect a clone.
    if is_read_only && get_mount_id(&entry)? == get_mount_id(source)? {
        make_read_only(&tree)?;
    }
    if FileType::from_raw_mode(fs::fstat(&entry)?.st_mode).is_dir() {
        fs::mkdirat(snapshot, name, Mode::empty())?;
    } else {
        fs::mknodat(snapshot, name, FileType::RegularFile, Mode::empty(), 0)?;
    }
    attach_mount(&tree, &open_without_symlinks(snapshot, name)?)
}

/// Detaches `tree`. No system call unmounts by descriptor, so this uses the working directory.
fn unmount(tree: &OwnedFd) -> io::Result<()> {
    let working_directory = fs::open(".", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    rustix::process::fchdir(tree)?;
    let result = mount::unmount(".", UnmountFlags::DETACH);
    rustix::process::fchdir(working_directory)?;
    Ok(result?)
}
