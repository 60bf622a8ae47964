//! Writes and removes a kit's directory. This runs as root on a path that other users may control,
//! so every operation is relative to the directory's descriptor, follows no symlink, and modifies
//! only the files that the manifest lists.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirBuilder};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use rustix::fs::{AtFlags, Dir, Mode, OFlags, Uid};
use rustix::io::Errno;

use super::builder::KitFile;
use crate::atomic_file::{TempFile, WriteOptions};

const MANIFEST_FILE_NAME: &str = ".interceptor-kit";
const MAX_MANIFEST_BYTES: u64 = 1 << 20;
/// The name under which a file is written before it is renamed over the previous version.
const TEMP_FILE_NAME: &str = ".interceptor-kit.new";

/// Creates or updates the kit in `dir` so that it has exactly `files`, owned by `owner` if given.
/// Fails if that would overwrite a file that the manifest does not list.
pub(super) fn write(
    dir: &Path,
    files: &BTreeMap<String, KitFile>,
    owner: Option<u32>,
) -> Result<()> {
    let directory = match KitDirectory::open(dir) {
        Err(Errno::NOENT) => {
            DirBuilder::new().recursive(true).mode(0o755).create(dir)?;
            KitDirectory::open(dir)?
        }
        Err(Errno::NOTDIR | Errno::LOOP) => {
            bail!("the path is a file or a symbolic link; give --kit a new or empty directory")
        }
        opened => opened?,
    };
    let existing_names = directory.list_file_names()?;
    let manifest = directory.read_manifest()?;
    let is_conflicting = |name: &&String| match &manifest {
        Some(manifest) => files.contains_key(*name) && !manifest.contains(*name),
        None => *name != TEMP_FILE_NAME,
    };
    if let Some(name) = existing_names.iter().find(is_conflicting) {
        bail!(
            "the directory contains {name:?}, which is not a kit file; give --kit a new or empty directory"
        );
    }
    rustix::fs::fchmod(&directory.0, Mode::from_raw_mode(0o755))?;

    // Remove stale files before the manifest is replaced and add new ones after, so that a crash
    // leaves no unlisted file.
    for stale in manifest
        .iter()
        .flatten()
        .filter(|name| !files.contains_key(*name))
    {
        directory.unlink(stale)?;
    }
    let names: String = files.keys().map(|name| format!("{name}\n")).collect();
    directory.replace_file(
        MANIFEST_FILE_NAME,
        &KitFile {
            bytes: names.into(),
            mode: 0o644,
        },
        None,
    )?;
    for (name, file) in files {
        if existing_names.contains(name) {
            directory.replace_file(name, file, owner)?;
        } else {
            directory.create_file(name, file, owner)?;
        }
    }
    Ok(())
}

/// Removes the kit's files from `dir`, and then `dir` if it is empty. Succeeds if there is no kit.
pub fn remove(dir: &Path) -> Result<()> {
    let remove = || -> io::Result<()> {
        let directory = match KitDirectory::open(dir) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => return Ok(()),
            opened => opened?,
        };
        let Some(manifest) = directory.read_manifest()? else {
            return Ok(());
        };
        for name in manifest
            .iter()
            .map(String::as_str)
            .chain([TEMP_FILE_NAME, MANIFEST_FILE_NAME])
        {
            directory.unlink(name)?;
        }
        match rustix::fs::rmdir(dir) {
            Err(Errno::NOTEMPTY | Errno::BUSY) => Ok(()),
            removed => Ok(removed?),
        }
    };
    remove().with_context(|| format!("cannot remove the kit {}", dir.display()))
}

struct KitDirectory(OwnedFd);

impl KitDirectory {
    fn open(path: &Path) -> Result<Self, Errno> {
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        // Strip any trailing slash, with which the kernel would follow a symlink despite
        // `O_NOFOLLOW`.
        rustix::fs::open(path.components().as_path(), flags, Mode::empty()).map(Self)
    }

    fn list_file_names(&self) -> io::Result<BTreeSet<String>> {
        let mut names = BTreeSet::new();
        for entry in Dir::read_from(&self.0)? {
            names.insert(entry?.file_name().to_string_lossy().into_owned());
        }
        names.retain(|name| name != "." && name != "..");
        Ok(names)
    }

    /// Returns the file names in the manifest, or `None` if there is no manifest.
    fn read_manifest(&self) -> io::Result<Option<BTreeSet<String>>> {
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = match rustix::fs::openat(&self.0, MANIFEST_FILE_NAME, flags, Mode::empty()) {
            Err(Errno::NOENT | Errno::LOOP) => return Ok(None),
            opened => fs::File::from(opened?),
        };
        let text = io::read_to_string(file.take(MAX_MANIFEST_BYTES))?;
        let names = text.lines().filter(|name| !name.contains('/'));
        Ok(Some(names.map(String::from).collect()))
    }

    fn create_file(&self, name: &str, file: &KitFile, owner: Option<u32>) -> io::Result<()> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mode = Mode::from_raw_mode(file.mode);
        let created = rustix::fs::openat(&self.0, name, flags, mode)?;
        // Set the mode again, because the umask applied to `openat`.
        rustix::fs::fchmod(&created, mode)?;
        if let Some(owner) = owner {
            rustix::fs::fchown(&created, Some(Uid::from_raw_unchecked(owner)), None)?;
        }
        fs::File::from(created).write_all(&file.bytes)
    }

    /// Replaces the file `name` atomically.
    fn replace_file(&self, name: &str, file: &KitFile, owner: Option<u32>) -> io::Result<()> {
        let options = WriteOptions {
            temp_name: Some(TEMP_FILE_NAME.as_ref()),
            mode: Some(file.mode),
            uid: owner,
            ..WriteOptions::default()
        };
        TempFile::write(self.0.as_fd(), &file.bytes, options)?.persist(name.as_ref())
    }

    fn unlink(&self, name: &str) -> io::Result<()> {
        match rustix::fs::unlinkat(&self.0, name, AtFlags::empty()) {
            Err(Errno::NOENT) => Ok(()),
            unlinked => Ok(unlinked?),
        }
    }
}
