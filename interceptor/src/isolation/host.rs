//! Inspects the host's file system: its mounts, its Unix sockets, and the resolution of paths.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};

use crate::capture::cgroup::mounts;

/// The kernel's limit on symbolic links per path resolution.
pub(super) const MAX_SYMLINKS: usize = 40;

/// A snapshot of the calling thread's mount table.
pub struct MountTable(Vec<Mount>);

struct Mount {
    device: String,
    /// The directory of the file system that is mounted at `mount_point`.
    root: PathBuf,
    mount_point: PathBuf,
    fs_type: String,
}

impl MountTable {
    /// Reads the calling thread's mount table.
    pub fn read() -> Result<Self> {
        let infos = mounts::read_task_mounts(Path::new("/proc/thread-self"))
            .context("cannot list the mounts")?;
        let mounts = infos.into_iter().map(|info| Mount {
            device: info.majmin,
            root: unescape(&info.root),
            mount_point: unescape(&info.mount_point.to_string_lossy()),
            fs_type: info.fs_type,
        });
        Ok(Self(mounts.collect()))
    }

    /// Returns the mount point of a `cgroup2`, `bpf` or `proc` mount that contains `path` or is
    /// under it. Such a mount gives control over cgroups, eBPF programs or processes.
    pub fn find_control_mount(&self, path: &Path) -> Option<&Path> {
        let descendants = self
            .0
            .iter()
            .filter(|mount| mount.mount_point.starts_with(path));
        descendants
            .chain(self.find_containing_mount(path))
            .find(|mount| ["cgroup2", "bpf", "proc"].contains(&mount.fs_type.as_str()))
            .map(|mount| mount.mount_point.as_path())
    }

    /// Returns `path` and every other path at which a bind mount exposes the same file.
    pub(super) fn find_aliases(&self, path: &Path) -> BTreeSet<PathBuf> {
        let mut aliases = BTreeSet::from([path.to_owned()]);
        let Some(containing_mount) = self.find_containing_mount(path) else {
            return aliases;
        };
        let path_in_fs =
            replace_prefix(path, &containing_mount.mount_point, &containing_mount.root);
        let same_device = self
            .0
            .iter()
            .filter(|mount| mount.device == containing_mount.device);
        aliases.extend(
            same_device
                .filter_map(|mount| {
                    replace_prefix(path_in_fs.as_ref()?, &mount.root, &mount.mount_point)
                })
                .filter(|alias| get_file_id(alias).is_some_and(|id| Some(id) == get_file_id(path))),
        );
        aliases
    }

    fn find_containing_mount(&self, path: &Path) -> Option<&Mount> {
        // Of two mounts at one path, the later one is visible. `max_by_key` returns the last.
        let ancestors = self
            .0
            .iter()
            .filter(|mount| path.starts_with(&mount.mount_point));
        ancestors.max_by_key(|mount| mount.mount_point.as_os_str().len())
    }
}

fn replace_prefix(path: &Path, old_prefix: &Path, new_prefix: &Path) -> Option<PathBuf> {
    let suffix = path.strip_prefix(old_prefix).ok()?;
    Some(new_prefix.components().chain(suffix.components()).collect())
}

/// Decodes the octal escapes in a `mountinfo` field.
fn unescape(field: &str) -> PathBuf {
    let escapes = [
        (r"\040", " "),
        (r"\011", "\t"),
        (r"\012", "\n"),
        (r"\134", "\\"),
    ];
    let replace_escape =
        |text: String, (escape, character): &(&str, &str)| text.replace(escape, character);
    escapes.iter().fold(field.to_owned(), replace_escape).into()
}

/// Returns the device and inode numbers of `path`, without following a final symbolic link.
pub(super) fn get_file_id(path: &Path) -> Option<(u64, u64)> {
    let metadata = path.symlink_metadata().ok()?;
    Some((metadata.dev(), metadata.ino()))
}

/// Returns the paths of the Unix sockets that are bound in this network namespace.
pub(super) fn list_unix_sockets() -> Result<BTreeSet<PathBuf>> {
    let table = fs::read("/proc/self/net/unix").context("cannot list the host's sockets")?;
    // The path is the last column, and may contain spaces.
    let paths = table.split(|&byte| byte == b'\n').filter_map(|line| {
        let start = memchr::memmem::find(line, b" /")? + 1;
        Some(Path::new(OsStr::from_bytes(&line[start..])))
    });
    let is_socket = |path: &PathBuf| {
        path.metadata()
            .is_ok_and(|metadata| metadata.file_type().is_socket())
    };
    Ok(BTreeSet::from_iter(paths)
        .into_iter()
        .filter_map(|path| path.canonicalize().ok())
        .filter(is_socket)
        .collect())
}

/// The resolution of a path: every directory entry that determines the file that it refers to. No
/// stored path has a symbolic link among its parent directories.
#[derive(Debug, Default)]
pub struct ResolvedPath {
    /// Symbolic links to directories, and directories that a later `..` leaves.
    pub directory_links: Vec<PathBuf>,
    /// Symbolic links in the final component.
    pub file_links: Vec<PathBuf>,
    /// The resolved path, which need not exist.
    pub target: PathBuf,
}

impl ResolvedPath {
    /// Resolves `path` one component at a time, and records the links that it follows.
    pub fn resolve(path: &Path) -> Result<Self> {
        let mut resolved = Self::default();
        let mut pending = Vec::new();
        resolved.push_components(&std::path::absolute(path)?, &mut pending);
        let mut link_count = 0;
        while let Some(component) = pending.pop() {
            if component == ".." {
                resolved.directory_links.push(resolved.target.clone());
                resolved.target.pop();
                continue;
            }
            let next = resolved.target.join(component);
            let Ok(link_target) = next.read_link() else {
                resolved.target = next;
                continue;
            };
            link_count += 1;
            ensure!(
                link_count <= MAX_SYMLINKS,
                "cannot resolve {}: more than {MAX_SYMLINKS} symbolic links",
                path.display()
            );
            if pending.is_empty() {
                resolved.file_links.push(next);
            } else {
                resolved.directory_links.push(next);
            }
            resolved.push_components(&link_target, &mut pending);
        }
        Ok(resolved)
    }

    /// Returns all recorded paths, ending with `target`.
    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.directory_links
            .iter()
            .chain(&self.file_links)
            .chain([&self.target])
    }

    /// Pushes the components of `path` onto the stack `pending`. An absolute `path` resets
    /// `target`.
    fn push_components(&mut self, path: &Path, pending: &mut Vec<OsString>) {
        for component in path.components().rev() {
            match component {
                Component::RootDir => self.target = "/".into(),
                Component::CurDir => {}
                _ => pending.push(component.as_os_str().to_owned()),
            }
        }
    }
}

/// Opens `path` relative to `directory` with `O_PATH`, without following any symbolic link.
pub(super) fn open_without_symlinks(
    directory: impl AsFd,
    path: &OsStr,
) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::openat2(
        directory,
        path,
        flags,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    )
}

/// Opens `host_path` with `O_PATH`, without following any symbolic link.
pub(super) fn open_host_path(host_path: &Path) -> io::Result<OwnedFd> {
    Ok(open_without_symlinks(CWD, host_path.as_os_str())?)
}
