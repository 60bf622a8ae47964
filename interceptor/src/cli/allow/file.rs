//! Rewrites a policy file in place.
//!
//! A running sandbox has the file mounted read-only. A rename would detach that mount, and would
//! need a temporary file in a directory that the sandbox can write to.

use std::fs::{File, TryLockError};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;

use crate::invoking_user::find_home_directory;
use crate::isolation::ResolvedPath;
use interceptor_proxy::policy::Document;

/// A sandbox can hold the lock too.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// An open policy file that no other `allow` can edit meanwhile.
pub(super) struct LockedFile {
    file: File,
    /// The file's path, with no symbolic link.
    pub target: PathBuf,
    document: Document,
    /// The length of the byte order mark, if there is one.
    text_offset: u64,
}

impl LockedFile {
    /// Opens and parses the policy at `path`.
    pub fn open(path: &Path) -> Result<Self> {
        let resolved = ResolvedPath::resolve(path)?;
        let (flags, no_links) = (OFlags::RDWR | OFlags::CLOEXEC, ResolveFlags::NO_SYMLINKS);
        let file = match openat2(CWD, &resolved.target, flags, Mode::empty(), no_links) {
            Err(Errno::ROFS) => {
                bail!("it is read-only; from a sandbox, ask the user to run this outside")
            }
            result => File::from(result?),
        };
        let metadata = file.metadata()?;
        ensure!(metadata.is_file(), "it is not a regular file");
        // A cloned repository could link to one of root's files. Without `..`, each recorded path
        // was a link, whatever has replaced it since.
        let has_parent_component = path.components().any(|it| it == Component::ParentDir);
        for link in resolved.directory_links.iter().chain(&resolved.file_links) {
            let entry = link.symlink_metadata()?;
            ensure!(
                [0, metadata.uid()].contains(&entry.uid())
                    || (has_parent_component && !entry.is_symlink()),
                "a symbolic link leads to another user's file; pass its own path to --policy"
            );
        }
        lock_with_timeout(&file)?;
        let document = Document::read(&file, path, find_home_directory().as_deref())?;
        let text_length = document.source_text().len() as u64;
        let text_offset = file.metadata()?.len().saturating_sub(text_length);
        Ok(Self {
            file,
            target: resolved.target,
            document,
            text_offset,
        })
    }

    /// Returns the text that the file had when it was opened.
    pub fn text(&self) -> &str {
        self.document.source_text()
    }

    /// Replaces the file's text with `text`. A full file system leaves the file as it was.
    pub fn replace_text(&self, text: &str) -> Result<()> {
        let (file, offset) = (&self.file, self.text_offset);
        let old_length = offset + self.text().len() as u64;
        let padding = "\n".repeat(text.len().saturating_sub(self.text().len()));
        if let Err(error) = file.write_all_at(padding.as_bytes(), old_length) {
            file.set_len(old_length).ok();
            return Err(error).context("cannot extend the file");
        }
        file.write_all_at(text.as_bytes(), offset)?;
        file.set_len(offset + text.len() as u64)?;
        Ok(file.sync_all()?)
    }
}

fn lock_with_timeout(file: &File) -> Result<()> {
    let deadline = Instant::now() + LOCK_TIMEOUT;
    loop {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                std::thread::sleep(LOCK_RETRY_INTERVAL);
            }
            Err(TryLockError::WouldBlock) => {
                bail!("another process has locked it for {LOCK_TIMEOUT:?}")
            }
            result => return Ok(result?),
        }
    }
}
