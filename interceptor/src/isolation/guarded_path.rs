//! One path that the file guard protects, and the mount that covers it.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Dir, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::fanotify::FileId;
use super::mounts::mount_read_only;

/// What the sandbox sees at a guarded path.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Cover {
    /// The host's file, read-only.
    ReadOnly,
    /// The file at the sandbox path `source`. The host's file contains a secret, in each of
    /// `variables` if it is a `.env` file.
    Substitute {
        source: PathBuf,
        variables: Vec<String>,
    },
    /// A directory that the mount plan made a mount point. The host must not replace it.
    Directory,
}

/// A guarded path, open in `sandbox-init`.
pub(super) struct GuardedPath {
    pub path: PathBuf,
    pub name: OsString,
    pub cover: Cover,
    pub directory: OwnedFd,
    pub directory_id: FileId,
    /// The directory's entries at the start.
    pub initial_names: HashSet<OsString>,
}

impl GuardedPath {
    /// Opens and lists the parent directory of `path`.
    pub fn open(path: &Path, cover: Cover) -> Result<Self> {
        let (parent, name) = (path.parent().zip(path.file_name())).context("it has no name")?;
        let directory = rustix::fs::openat2(
            rustix::fs::CWD,
            parent,
            OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS,
        )?;
        let initial_names = Dir::read_from(&directory)?
            .map(|entry| Ok(OsStr::from_bytes(entry?.file_name().to_bytes()).into()))
            .collect::<Result<_>>()?;
        Ok(Self {
            path: path.into(),
            name: name.into(),
            cover,
            directory_id: FileId::from_descriptor(&directory)?,
            directory,
            initial_names,
        })
    }

    /// Returns true if the host's file contains a secret.
    pub fn is_secret(&self) -> bool {
        matches!(self.cover, Cover::Substitute { .. })
    }

    /// Returns true if `name` contains this file's name, as the name of a backup usually does.
    pub fn is_part_of_name(&self, name: &OsStr) -> bool {
        memchr::memmem::find(name.as_bytes(), self.name.as_bytes()).is_some()
    }

    /// Returns true if `name` is new in the directory, and contains this file's name.
    pub fn is_backup_name(&self, name: &OsStr) -> bool {
        self.is_part_of_name(name) && !self.initial_names.contains(name)
    }

    /// Mounts the cover, unless the path is missing or covered. Returns the id of the host's file.
    pub fn mount_cover(&self) -> Result<Option<FileId>> {
        let file = match rustix::fs::openat2(
            &self.directory,
            &*self.name,
            OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
            ResolveFlags::NO_XDEV,
        ) {
            Err(Errno::XDEV | Errno::NOENT) => return Ok(None),
            result => result?,
        };
        let stat = rustix::fs::fstat(&file)?;
        ensure!(
            FileType::from_raw_mode(stat.st_mode).is_file(),
            "it was replaced by a directory or a symbolic link"
        );
        ensure!(stat.st_nlink <= 1, "it has other hard links");
        let result = match &self.cover {
            Cover::Substitute { source, .. } => {
                mount_read_only(&super::host::open_host_path(source)?, &file)
            }
            Cover::ReadOnly | Cover::Directory => mount_read_only(&file, &file),
        };
        match result {
            // It was replaced again, and that event is queued.
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            result => result?,
        }
        Ok(Some(FileId::from_descriptor(&file)?))
    }

    /// Returns once each rename or creation in the directory that has taken effect has also queued
    /// its event. Those operations hold the directory's lock until then, and `getdents` takes it.
    pub fn wait_for_directory_lock(&self) {
        // The buffer is too small for an entry, so the call fails after it took the lock.
        rustix::fs::RawDir::new(&self.directory, &mut [std::mem::MaybeUninit::uninit(); 16]).next();
    }
}
