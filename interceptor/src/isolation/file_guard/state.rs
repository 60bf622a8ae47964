//! The files that the guard tracks, and the rules that make a change to one a violation.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use zeroize::Zeroizing;

use crate::isolation::fanotify::{DirectoryEvent, FileId};
use crate::isolation::guarded_path::{Cover, GuardedPath};
use crate::isolation::host::open_without_symlinks;
use crate::{dotenv, secret_file};

/// How long an `open` of a new host file waits, in case the host renames it to a guarded name.
pub const NEW_FILE_DELAY: Duration = Duration::from_millis(500);
const BACKUP_LINKED: &str =
    "the command moved or linked a copy that the host made of a hidden file";
/// Beyond this count, every file is assumed to have been opened.
const MAX_OPENED_FILES: usize = 1 << 20;

/// What the guard knows about the files in the gated mounts.
#[derive(Default)]
pub struct State {
    /// The files that have had a guarded name.
    pub guarded_files: HashSet<FileId>,
    /// The files that the sandbox has opened, renamed or modified.
    opened_files: HashSet<FileId>,
    /// The files that the host put in a guarded directory, until the sandbox may open them.
    pub new_files: HashMap<FileId, NewFile>,
    /// The backups and swap files that the host created next to a secret file, until it deletes
    /// them. Under another name, the next run would not recognize one.
    backups: HashMap<FileId, OwnedFd>,
    pub failure: Option<anyhow::Error>,
}

/// A file that the host created in, or moved to, a guarded directory.
pub struct NewFile {
    pub directory: FileId,
    pub name: OsString,
    pub created_at: Instant,
    pub is_being_written: bool,
}

impl State {
    /// Records a violation if a backup that still exists has a second name.
    pub fn check_backups(&mut self) {
        if self.failure.is_none() && self.backups.values().any(|file| count_links(file) > 1) {
            self.failure = Some(anyhow!("{BACKUP_LINKED}; replace its tokens"));
        }
    }

    /// Records that the sandbox has had access to `file`.
    pub fn record_open(&mut self, file: FileId) {
        if self.opened_files.len() < MAX_OPENED_FILES {
            self.opened_files.insert(file);
        }
    }

    /// Fails if `event`, in the directory of `guarded`, is a violation. Covers a new version.
    pub fn check_event(&mut self, guarded: &GuardedPath, event: &DirectoryEvent) -> Result<()> {
        if event.name != guarded.name {
            return self.check_sibling_event(guarded, event);
        }
        ensure!(
            !event.is_from_sandbox,
            "the command changed it while the host was replacing it"
        );
        if event.mask & (libc::FAN_CREATE | libc::FAN_MOVED_TO) == 0 {
            return Ok(());
        }
        ensure!(
            !matches!(guarded.cover, Cover::Directory),
            "the host replaced this directory, which contains protected files"
        );
        ensure!(
            self.opened_files.len() < MAX_OPENED_FILES && !self.opened_files.contains(&event.file),
            "the host replaced it with a file that the command had access to"
        );
        self.guarded_files.insert(event.file);
        // If it is not this event's file, its own event follows.
        self.backups.remove(&event.file);
        guarded.mount_cover().map(drop)
    }

    /// Fails if `event`, for another name next to `guarded`, gave a copy of its secret a new name.
    fn check_sibling_event(&mut self, guarded: &GuardedPath, event: &DirectoryEvent) -> Result<()> {
        if !guarded.is_secret() {
            return Ok(());
        }
        let has_event = |mask| event.mask & mask != 0;
        if event.is_from_sandbox && has_event(libc::FAN_MOVED_FROM) {
            let is_suspect = |file: &NewFile| {
                file.created_at.elapsed() < NEW_FILE_DELAY || guarded.is_backup_name(&file.name)
            };
            ensure!(
                !self.new_files.get(&event.file).is_some_and(is_suspect),
                BACKUP_LINKED
            );
        }
        if !guarded.is_backup_name(&event.name) {
            return Ok(());
        }
        if !event.is_from_sandbox
            && has_event(libc::FAN_CREATE | libc::FAN_MOVED_TO)
            && !has_event(libc::FAN_ONDIR)
            && let Ok(file) = open_without_symlinks(&guarded.directory, &event.name)
            && FileId::from_descriptor(&file).is_ok_and(|id| id == event.file)
        {
            self.backups.insert(event.file, file);
        }
        if has_event(libc::FAN_DELETE)
            && let Some(file) = self.backups.remove(&event.file)
        {
            ensure!(count_links(&file) == 0, BACKUP_LINKED);
        }
        Ok(())
    }
}

impl NewFile {
    /// Returns true if this file, which is open as `file`, may contain the secret of `guarded`.
    pub fn may_be_copy_of(&self, guarded: &GuardedPath, file: &File) -> bool {
        let Cover::Substitute { variables, .. } = &guarded.cover else {
            return false;
        };
        self.is_being_written
            || guarded.is_backup_name(&self.name)
            || assigns_any_variable(file, variables).unwrap_or(true)
    }
}

fn count_links(file: &OwnedFd) -> u64 {
    rustix::fs::fstat(file).map_or(u64::MAX, |stat| stat.st_nlink as _)
}

/// Returns true if the start of `file` assigns a value to one of `variables`.
fn assigns_any_variable(mut file: &File, variables: &[String]) -> Result<bool> {
    let mut bytes = Zeroizing::new(Vec::new());
    std::io::Seek::rewind(&mut file)?;
    file.take(dotenv::MAX_FILE_BYTES as u64)
        .read_to_end(&mut bytes)?;
    let text = secret_file::convert_utf16(&bytes)?;
    Ok(dotenv::parse(&text).iter().any(|assignment| {
        !assignment.value_range.is_empty() && variables.iter().any(|name| name == assignment.name)
    }))
}
