//! Builds a mount plan in a new mount namespace, and makes it the root file system.
//!
//! Another sandbox may write to a shared directory concurrently, so no step follows a symbolic
//! link.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;
use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountPropagationFlags, MoveMountFlags,
    OpenTreeFlags, UnmountFlags,
};

use super::host::{open_host_path, open_without_symlinks};
use super::mount_entry::Entry;
use super::streams;
use super::user::User;
use crate::capture::cgroup::hierarchy::ignore_gone;

/// The path at which the new root is assembled. No bind mount has its source under it.
const STAGING_ROOT: &str = "/sys";
const DEVICES: [&str; 6] = ["full", "null", "random", "tty", "urandom", "zero"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/ptmx", "pts/ptmx"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
];
const NOSUID: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NOSUID;
pub(super) const NOSUID_NODEV: MountAttrFlags = NOSUID.union(MountAttrFlags::MOUNT_ATTR_NODEV);
const READ_ONLY: MountAttrFlags = NOSUID_NODEV.union(MountAttrFlags::MOUNT_ATTR_RDONLY);

/// The sandbox's root file system. It is writable until [`make_read_only`](Self::make_read_only).
pub struct RootFileSystem {
    root_mount: OwnedFd,
    owner: (Uid, Gid),
    directory_mounts: Vec<OwnedFd>,
}

impl RootFileSystem {
    /// Mounts `entries` on a new tmpfs, and makes it the root with `pivot_root`. The calling
    /// process must be alone in its mount namespace.
    pub fn enter(entries: &[(OsString, Entry)], user: &User) -> Result<Self> {
        let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
        mount::mount_change("/", private).context("cannot make the mounts private")?;
        let root_mount = create_tmpfs(0o755, 0, 0)?;
        attach_mount(&root_mount, &open_host_path(Path::new(STAGING_ROOT))?)?;
        let mut root = Self {
            root_mount,
            owner: (Uid::from_raw(user.uid), Gid::from_raw(user.gid)),
            directory_mounts: Vec::new(),
        };
        root.mount_kernel_file_systems()
            .context("cannot mount /proc, /sys and /dev")?;
        for (path, entry) in entries {
            let error_context = || format!("cannot mount {} in the sandbox", path.display());
            root.add_entry(Path::new(path), entry)
                .with_context(error_context)?;
        }
        rustix::process::fchdir(&root.root_mount)?;
        rustix::process::pivot_root(".", ".").context("cannot change the root directory")?;
        mount::unmount(".", UnmountFlags::DETACH)?;
        Ok(root)
    }

    /// Makes the root and each [`Entry::Directory`] mount read-only.
    pub fn make_read_only(self) -> io::Result<()> {
        for directory in self.directory_mounts.iter().chain([&self.root_mount]) {
            set_mount_attributes(directory, READ_ONLY, 0)?;
        }
        Ok(())
    }

    /// Creates `entry` at `path`. Skips a host file that was removed after the plan was made.
    fn add_entry(&mut self, path: &Path, entry: &Entry) -> io::Result<()> {
        match entry {
            Entry::Host { writable } => {
                let attributes = if *writable { NOSUID_NODEV } else { READ_ONLY };
                if let Some(tree) = ignore_gone(clone_mount_tree(path, attributes))? {
                    ignore_gone(self.mount(path, &tree))?;
                }
                Ok(())
            }
            Entry::Mask => {
                let mask = clone_mount_tree(Path::new("/dev/null"), READ_ONLY)?;
                let socket = open_without_symlinks(&self.root_mount, strip_root(path).as_os_str());
                if let Some(socket) = ignore_gone(socket.map_err(Into::into))? {
                    ignore_gone(attach_mount(&mask, &socket))?;
                }
                Ok(())
            }
            Entry::Tmpfs { mode } => {
                let (uid, gid) = self.owner;
                self.mount(path, &create_tmpfs(*mode, uid.as_raw(), gid.as_raw())?)
            }
            Entry::Directory { mode, uid, gid } => {
                let directory = create_tmpfs(*mode, *uid, *gid)?;
                self.mount(path, &directory)?;
                self.directory_mounts.push(directory);
                Ok(())
            }
            Entry::PersistentHome(source) => {
                self.mount(path, &clone_mount_tree(Path::new(source), NOSUID_NODEV)?)
            }
            Entry::Link(target) => {
                let (directory, name) = self.create_parent_directories(path)?;
                // A persistent home has the links of the previous run.
                if fs::readlinkat(&directory, name, Vec::new()).is_ok() {
                    fs::unlinkat(&directory, name, AtFlags::empty())?;
                }
                Ok(fs::symlinkat(target, directory, name)?)
            }
            Entry::Text(text) => {
                let (directory, name) = self.create_parent_directories(path)?;
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                File::from(fs::openat(directory, name, flags, 0o644.into())?)
                    .write_all(text.as_bytes())
            }
        }
    }

    fn mount_kernel_file_systems(&mut self) -> io::Result<()> {
        self.mount(
            Path::new("/proc"),
            &create_mount("proc", &[], NOSUID_NODEV)?,
        )?;
        self.mount(Path::new("/sys"), &create_mount("sysfs", &[], READ_ONLY)?)?;
        let options = [("ptmxmode", "666".into()), ("mode", "600".into())];
        self.mount(
            Path::new("/dev/pts"),
            &create_mount("devpts", &options, NOSUID)?,
        )?;
        for device in DEVICES.map(|name| Path::new("/dev").join(name)) {
            self.mount(&device, &clone_mount_tree(&device, NOSUID)?)?;
        }
        // `ttyname` fails in the sandbox unless the inherited terminal has a path there.
        if let Some(terminal) = streams::get_stdio_fds()
            .iter()
            .find_map(|fd| nix::unistd::ttyname(fd).ok())
        {
            self.mount(
                Path::new("/dev/console"),
                &clone_mount_tree(&terminal, NOSUID)?,
            )?;
        }
        for (path, target) in DEVICE_LINKS {
            self.add_entry(Path::new(path), &Entry::Link(target.into()))?;
        }
        Ok(())
    }

    fn mount(&self, path: &Path, tree: &OwnedFd) -> io::Result<()> {
        let (directory, name) = self.create_parent_directories(path)?;
        let file_type = FileType::from_raw_mode(fs::fstat(tree)?.st_mode);
        attach_mount(
            tree,
            &self.open_or_create(&directory, name, file_type.is_dir())?,
        )
    }

    /// Creates the missing parent directories of `path`. Returns its parent and its file name.
    fn create_parent_directories<'a>(&self, path: &'a Path) -> io::Result<(OwnedFd, &'a OsStr)> {
        let mut names = strip_root(path).iter();
        let file_name = names.next_back().ok_or(Errno::INVAL)?;
        let mut directory = self.root_mount.try_clone()?;
        for name in names {
            directory = self.open_or_create(&directory, name, true)?;
        }
        Ok((directory, file_name))
    }

    fn open_or_create(
        &self,
        directory: &OwnedFd,
        name: &OsStr,
        is_dir: bool,
    ) -> io::Result<OwnedFd> {
        match open_without_symlinks(directory, name) {
            Err(Errno::NOENT) => {}
            result => return Ok(result?),
        }
        if is_dir {
            fs::mkdirat(directory, name, 0o755.into())?;
            // The user owns it, so that a mount at ~/.cache/x leaves ~/.cache writable.
            let (uid, gid) = self.owner;
            fs::chownat(
                directory,
                name,
                Some(uid),
                Some(gid),
                AtFlags::SYMLINK_NOFOLLOW,
            )?;
        } else {
            fs::mknodat(directory, name, FileType::RegularFile, Mode::empty(), 0)?;
        }
        Ok(open_without_symlinks(directory, name)?)
    }
}

fn strip_root(path: &Path) -> &Path {
    path.strip_prefix("/").unwrap_or(path)
}

/// Mounts the file `source` over the file `target`, read-only.
pub(super) fn mount_read_only(source: &OwnedFd, target: &OwnedFd) -> io::Result<()> {
    attach_mount(&clone_open_mount_tree(source, READ_ONLY)?, target)
}

/// Returns a detached recursive clone of the host's mount tree at `path`, with `attributes` set.
fn clone_mount_tree(path: &Path, attributes: MountAttrFlags) -> io::Result<OwnedFd> {
    clone_open_mount_tree(&open_host_path(path)?, attributes)
}

fn clone_open_mount_tree(source: &OwnedFd, attributes: MountAttrFlags) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH
        | OpenTreeFlags::AT_RECURSIVE;
    let tree = mount::open_tree(source, "", flags)?;
    set_mount_attributes(&tree, attributes, libc::AT_RECURSIVE)?;
    Ok(tree)
}

fn create_tmpfs(mode: u32, uid: u32, gid: u32) -> io::Result<OwnedFd> {
    let options = [
        ("mode", format!("{mode:o}")),
        ("uid", uid.to_string()),
        ("gid", gid.to_string()),
    ];
    create_mount("tmpfs", &options, NOSUID_NODEV)
}

pub(super) fn create_mount(
    fs_type: &str,
    options: &[(&str, String)],
    attributes: MountAttrFlags,
) -> io::Result<OwnedFd> {
    let context = mount::fsopen(fs_type, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (name, value) in options {
        mount::fsconfig_set_string(&context, *name, value)?;
    }
    mount::fsconfig_create(&context)?;
    Ok(mount::fsmount(
        context,
        FsMountFlags::FSMOUNT_CLOEXEC,
        attributes,
    )?)
}

pub(super) fn attach_mount(tree: &OwnedFd, mount_point: &OwnedFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(mount::move_mount(tree, "", mount_point, "", flags)?)
}

pub(super) fn set_mount_attributes(
    tree: &OwnedFd,
    attributes: MountAttrFlags,
    flags: libc::c_int,
) -> io::Result<()> {
    let mount_attr = libc::mount_attr {
        attr_set: attributes.bits().into(),
        attr_clr: 0,
        propagation: 0,
        userns_fd: 0,
    };
    // SAFETY: the path and the structure outlive the call, and the size is the structure's.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            tree.as_raw_fd(),
            c"".as_ptr(),
            flags | libc::AT_EMPTY_PATH,
            &raw const mount_attr,
            size_of_val(&mount_attr),
        )
    };
    nix::errno::Errno::result(result)?;
    Ok(())
}
