//! Edits files under a sandbox's root directory, as root and before its first process starts.
//!
//! The files may come from an untrusted image, so every path is resolved inside that root. What an
//! edit does depends on the directory's mount:
//!
//! - A private mount, which only the sandbox uses, is written to. The sandbox can replace the file
//!   later, as a package manager does.
//! - A read-only directory is covered by a snapshot: a tmpfs with the same entries.
//! - Any other directory is shared with the host and writable, and is left unchanged.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use rustix::fs::{
    self, AtFlags, FileType, Gid, Mode, OFlags, ResolveFlags, StatVfsMountFlags, Uid,
};
use rustix::io::Errno;

use super::snapshot::{self, get_mount_id};
use crate::atomic_file::{TempFile, WriteOptions};
use crate::isolation::host::MAX_SYMLINKS;

const MAX_FILE_BYTES: u64 = 16 << 20;

/// The directories in which [`RootEditor::edit_file`] makes an edit.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    /// Those on a private mount, and read-only ones.
    AnyDirectory,
    /// Only those on a private mount.
    PrivateDirectory,
}

/// Edits files in a sandbox. The calling thread must be in the sandbox's mount namespace.
pub struct RootEditor {
    root: OwnedFd,
    /// The ids of the mounts that may be written to.
    private_mounts: BTreeSet<u64>,
    task: PathBuf,
    /// The id of the root mount, if the runtime has yet to make it read-only.
    read_only_root: Option<u64>,
    selinux_label: Option<String>,
    snapshots: Vec<OwnedFd>,
    warnings: Vec<String>,
}

/// The location of a file that may not exist, with no symbolic link left to follow.
struct Location {
    /// The deepest ancestor directory that exists.
    directory: OwnedFd,
    /// The names of the missing directories under `directory`, outermost first.
    missing_directories: Vec<OsString>,
    name: OsString,
}

impl Location {
    /// Opens the file for reading. Returns `None` if it does not exist.
    fn open(&self) -> Result<Option<File>> {
        if !self.missing_directories.is_empty() {
            return Ok(None);
        }
        // Check the type first, because opening a device can have side effects.
        let stat = match fs::statat(&self.directory, &self.name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => return Ok(None),
            result => result?,
        };
        let is_regular = FileType::from_raw_mode(stat.st_mode).is_file();
        ensure!(is_regular, "it is not a regular file");
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file = fs::openat(&self.directory, &self.name, flags, Mode::empty())?;
        Ok(Some(file.into()))
    }
}

impl RootEditor {
    /// Opens the sandbox's root directory `path`. It is a private mount unless `is_read_only`.
    /// `task` is the `/proc` directory of a process in the sandbox's mount namespace.
    pub fn open(path: &Path, is_read_only: bool, task: &Path) -> Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root = fs::open(path, flags, Mode::empty())?;
        let root_mount = get_mount_id(&root)?;
        Ok(Self {
            root,
            private_mounts: BTreeSet::from_iter((!is_read_only).then_some(root_mount)),
            task: task.to_owned(),
            read_only_root: is_read_only.then_some(root_mount),
            selinux_label: None,
            snapshots: Vec::new(),
            warnings: Vec::new(),
        })
    }

    /// Allows writes to the mount at `mount_point`, if there is one.
    pub fn add_private_mount(&mut self, mount_point: &Path) {
        let get_id = |path: &Path| get_mount_id(&self.open_path(path).ok()?).ok();
        if let Some(id) = get_id(mount_point)
            && get_id(&mount_point.join("..")) != Some(id)
        {
            self.private_mounts.insert(id);
        }
    }

    /// Sets the SELinux context of snapshots, without which the sandbox could not read them.
    pub fn set_selinux_label(&mut self, label: &str) {
        self.selinux_label = Some(label.to_owned());
    }

    /// Returns the home directory of `uid` in the sandbox's `/etc/passwd`.
    pub fn find_home_directory(&self, uid: u32) -> Option<PathBuf> {
        let location = self.resolve(Path::new("/etc/passwd")).ok()?;
        let accounts = read_file(&location.open().ok()??).ok()?;
        String::from_utf8_lossy(&accounts).lines().find_map(|line| {
            let fields: Vec<_> = line.split(':').collect();
            (fields.get(2)?.parse() == Ok(uid)).then_some(fields.get(5)?.into())
        })
    }

    /// Returns true if `path` exists in the sandbox.
    pub(super) fn exists(&self, path: impl AsRef<Path>) -> bool {
        self.open_path(path.as_ref()).is_ok()
    }

    /// Passes the content of the file `path`, which is empty if it is missing, to `transform`, and
    /// replaces the file with the result, if any. An error becomes a warning.
    pub(super) fn edit_file(
        &mut self,
        path: impl AsRef<Path>,
        scope: Scope,
        transform: impl FnOnce(&[u8]) -> Option<Vec<u8>>,
    ) {
        let path = path.as_ref();
        if let Err(error) = self.try_edit_file(path, scope, transform) {
            let warning = format!("cannot add the sandbox's CA to {path:?}: {error:#}");
            self.warnings.push(warning);
        }
    }

    /// Makes the snapshots read-only, and returns the warnings.
    pub(super) fn finish(mut self) -> Vec<String> {
        for snapshot in &self.snapshots {
            if let Err(error) = snapshot::make_read_only(snapshot) {
                let warning = format!("cannot make a trust store read-only: {error}");
                self.warnings.push(warning);
            }
        }
        self.warnings
    }

    fn try_edit_file(
        &mut self,
        path: &Path,
        scope: Scope,
        transform: impl FnOnce(&[u8]) -> Option<Vec<u8>>,
    ) -> Result<()> {
        let location = self.resolve(path)?;
        let mount_id = get_mount_id(&location.directory)?;
        let is_read_only = self.read_only_root == Some(mount_id)
            || (fs::fstatvfs(&location.directory)?.f_flag).contains(StatVfsMountFlags::RDONLY);
        let is_private = !is_read_only && self.private_mounts.contains(&mount_id);
        if !is_private && (!is_read_only || scope == Scope::PrivateDirectory) {
            return Ok(());
        }

        let parent = fs::fstat(&location.directory)?;
        let (mut mode, mut uid, mut gid) = (0o644, parent.st_uid, parent.st_gid);
        let (mut content, mut is_mount_point) = (Vec::new(), false);
        if let Some(file) = location.open()? {
            let stat = fs::fstat(&file)?;
            (mode, uid, gid) = (stat.st_mode & 0o777, stat.st_uid, stat.st_gid);
            is_mount_point = get_mount_id(&file)? != mount_id;
            content = read_file(&file)?;
        }
        let Some(content) = transform(&content).filter(|edited| *edited != content) else {
            return Ok(());
        };

        let Location {
            mut directory,
            missing_directories,
            name,
        } = location;
        // A mount point cannot be replaced.
        if !is_private || is_mount_point {
            ensure!(scope == Scope::AnyDirectory, "it is a mount point");
            let omitted_name = missing_directories.first().unwrap_or(&name);
            directory = self.mount_snapshot(&directory, omitted_name, is_read_only)?;
        }
        for name in missing_directories {
            fs::mkdirat(&directory, &name, Mode::empty())?;
            let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            directory = fs::openat(&directory, &name, flags, Mode::empty())?;
            let (owner, group) = (Uid::from_raw(uid), Gid::from_raw(gid));
            fs::fchown(&directory, Some(owner), Some(group))?;
            // With its parent's owner and mode, it is writable for the same users.
            fs::fchmod(&directory, Mode::from_raw_mode(parent.st_mode))?;
        }
        // The default name would seed AWS-LC's generator, which takes tens of milliseconds.
        let temp_name = format!(".interceptor-{:x}", RandomState::new().hash_one(()));
        let options = WriteOptions {
            temp_name: Some(temp_name.as_ref()),
            mode: Some(mode),
            uid: Some(uid),
            gid: Some(gid),
            ..WriteOptions::default()
        };
        Ok(TempFile::write(directory.as_fd(), &content, options)?.persist(&name)?)
    }

    fn open_path(&self, path: &Path) -> Result<OwnedFd, Errno> {
        const MAX_ATTEMPTS: usize = 100;
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let resolve_flags = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        // The kernel returns EAGAIN for `..` if a rename or a mount anywhere is concurrent.
        (0..MAX_ATTEMPTS)
            .map(|_| fs::openat2(&self.root, path, flags, Mode::empty(), resolve_flags))
            .find(|result| !matches!(result, Err(Errno::AGAIN)))
            .unwrap_or(Err(Errno::AGAIN))
    }

    /// Follows the symbolic links in `path`, including dangling ones.
    fn resolve(&self, path: &Path) -> Result<Location> {
        let mut path = path.to_owned();
        // The components that were removed from the end of `path`, outermost first.
        let mut names: Vec<OsString> = Vec::new();
        let mut link_count = 0;
        loop {
            let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
                bail!("a symbolic link in the path has no file name as its target");
            };
            let directory = match self.open_path(parent) {
                Err(Errno::NOENT) => {
                    names.insert(0, name.to_owned());
                    path = parent.to_owned();
                    continue;
                }
                result => result?,
            };
            match fs::readlinkat(&directory, name, Vec::new()) {
                Ok(target) => {
                    link_count += 1;
                    ensure!(link_count <= MAX_SYMLINKS, Errno::LOOP);
                    path = parent.join(PathBuf::from(OsString::from_vec(target.into_bytes())));
                }
                Err(Errno::INVAL | Errno::NOENT) => {
                    names.insert(0, name.to_owned());
                    let name = names.pop().unwrap_or_default();
                    return Ok(Location {
                        directory,
                        missing_directories: names,
                        name,
                    });
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Covers `directory` with a snapshot that lacks `omitted_name`, and returns the snapshot.
    fn mount_snapshot(
        &mut self,
        directory: &OwnedFd,
        omitted_name: &OsStr,
        is_read_only: bool,
    ) -> Result<OwnedFd> {
        let (stat, root_stat) = (fs::fstat(directory)?, fs::fstat(&self.root)?);
        ensure!(
            (stat.st_dev, stat.st_ino) != (root_stat.st_dev, root_stat.st_ino),
            "it would need a new entry in the read-only root directory"
        );
        snapshot::validate_mount(get_mount_id(directory)?, &self.task)?;
        let label = self.selinux_label.as_deref();
        let snapshot = snapshot::mount(directory, omitted_name, is_read_only, label)?;
        self.private_mounts.insert(get_mount_id(&snapshot)?);
        self.snapshots.push(snapshot.try_clone()?);
        Ok(snapshot)
    }
}

/// Reads as many bytes as the size of `file`, which is 0 for a file in `/proc`.
fn read_file(file: &File) -> Result<Vec<u8>> {
    let size = file.metadata()?.len();
    ensure!(
        size <= MAX_FILE_BYTES,
        "its size of {size} bytes exceeds the limit of {MAX_FILE_BYTES}"
    );
    let mut content = Vec::with_capacity(size.try_into()?);
    file.take(size).read_to_end(&mut content)?;
    Ok(content)
}
