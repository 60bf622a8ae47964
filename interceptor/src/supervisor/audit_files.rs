//! Opens the audit log and its journals by path. The proxy gets only their descriptors.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, Result};
use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use interceptor_proxy::audit::shrink_journal;
use rustix::fs::IFlags;

/// Not beside the log, where the command may be able to write.
const RUN_JOURNAL_DIRECTORY: &str = "/run/interceptor-journal";
const RUN_JOURNAL_BYTES: u64 = 8 << 20;
const ENGINE_JOURNAL_BYTES: u64 = 32 << 20;

/// The journals of the processes that write one log: the files of `directory` named `prefix`*.
#[derive(Clone)]
pub struct JournalSet {
    directory: PathBuf,
    prefix: String,
    max_bytes: u64,
    /// Whether to wait for each live process to end, and then recover its journal.
    watches_live_journals: bool,
}

/// An audit log and its journals.
#[derive(Clone)]
pub struct AuditFiles {
    log_path: PathBuf,
    journals: JournalSet,
}

impl AuditFiles {
    /// Opens nothing yet.
    pub fn new(log_path: &Path, journals: JournalSet) -> io::Result<Self> {
        let log_path = absolute(log_path)?;
        Ok(Self { log_path, journals })
    }

    pub(super) fn max_journal_bytes(&self) -> u64 {
        self.journals.max_bytes
    }

    /// Returns the log and a new journal, and the other journals for the proxy to recover.
    pub(super) fn open_for_proxy(&self) -> Result<(Vec<OwnedFd>, Vec<File>)> {
        let (log, journals) = (self.open_log()?, &self.journals);
        let open_journals = || {
            journals.clean_directory()?;
            let mut others = journals.open_journals()?;
            others.retain(|file| journals.watches_live_journals || file.try_lock().is_ok());
            io::Result::Ok((vec![log.into(), journals.create_journal()?.into()], others))
        };
        open_journals().with_context(|| {
            let directory = journals.directory.display();
            format!("cannot create an audit journal in {directory}; it must be writable")
        })
    }

    /// Opens the log for appending, and also for reading if it is a regular file.
    pub fn open_log(&self) -> Result<File> {
        open_for_appending(&self.log_path).with_context(|| {
            format!(
                "can't write the audit log {}; give --audit-log a file in a directory that exists \
                 and has free space",
                self.log_path.display()
            )
        })
    }

    /// Deletes the empty journals of dead processes, and their directory if it is then empty.
    pub(super) fn remove_empty_journals(&self) {
        // What remains is cleaned at the next start.
        self.journals.clean_directory().ok();
        fs::remove_dir(&self.journals.directory).ok();
    }
}

impl JournalSet {
    /// Returns the journals of the engines that use `state_directory`.
    pub fn for_engine(state_directory: &Path) -> Self {
        Self {
            directory: state_directory.join("journal"),
            prefix: "engine.".into(),
            max_bytes: ENGINE_JOURNAL_BYTES,
            watches_live_journals: true,
        }
    }

    /// Returns the journals of the `run` commands that write to `log_path`.
    pub fn for_run(log_path: &Path) -> io::Result<Self> {
        // The log itself may not exist yet.
        let mut path = absolute(log_path)?;
        if let (Some(Ok(parent)), Some(name)) =
            (path.parent().map(fs::canonicalize), path.file_name())
        {
            path = parent.join(name);
        }
        let hash = digest(&SHA256, path.as_os_str().as_bytes());
        Ok(Self {
            directory: RUN_JOURNAL_DIRECTORY.into(),
            prefix: BASE64_URL_SAFE_NO_PAD.encode(hash) + ".",
            max_bytes: RUN_JOURNAL_BYTES,
            watches_live_journals: false,
        })
    }

    /// Opens each journal of the set.
    pub fn open_journals(&self) -> io::Result<Vec<File>> {
        let files = self.open_files(&self.prefix)?;
        Ok(files.map(|(file, _)| file).collect())
    }

    fn open_files(&self, prefix: &str) -> io::Result<impl Iterator<Item = (File, PathBuf)>> {
        let entries = match fs::read_dir(&self.directory) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            result => Some(result?),
        };
        Ok(entries.into_iter().flatten().filter_map(move |entry| {
            let has_prefix =
                |entry: &fs::DirEntry| entry.file_name().as_bytes().starts_with(prefix.as_bytes());
            let path = entry.ok().filter(has_prefix)?.path();
            // Its owner may have deleted it since the directory was read.
            let file = File::options().read(true).write(true).open(&path).ok()?;
            Some((file, path))
        }))
    }

    /// Deletes the empty journals of dead processes, of any set, and shrinks their others.
    fn clean_directory(&self) -> io::Result<()> {
        for (file, path) in self.open_files("")? {
            if file.try_lock().is_ok() && matches!(shrink_journal(&file), Ok(false)) {
                fs::remove_file(path).ok();
            }
        }
        Ok(())
    }

    /// Returns a new, empty and locked file. The lock passes to the proxy with the descriptor.
    fn create_journal(&self) -> io::Result<File> {
        loop {
            (DirBuilder::new().recursive(true).mode(0o700)).create(&self.directory)?;
            let mut builder = tempfile::Builder::new();
            let created = match builder.prefix(&self.prefix).tempfile_in(&self.directory) {
                // An exiting process has just removed the directory.
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                result => result?,
            };
            let (file, _) = created.keep()?;
            file.lock()?;
            // On btrfs, overwriting a page needs new space unless the file has this flag.
            if let Ok(flags) = rustix::fs::ioctl_getflags(&file) {
                rustix::fs::ioctl_setflags(&file, flags | IFlags::NOCOW).ok();
            }
            // Until it was locked, `clean_directory` in another process could delete it.
            if file.metadata()?.nlink() > 0 {
                return Ok(file);
            }
        }
    }
}

fn open_for_appending(path: &Path) -> io::Result<File> {
    // `/dev/stdout` is a link to follow. One that a workload left in its directory is not.
    let link = fs::symlink_metadata(path).ok().filter(|it| it.is_symlink());
    let follow = match link.map(|link| link.uid()) {
        None => libc::O_NOFOLLOW,
        Some(owner) if owner == 0 || owner == rustix::process::geteuid().as_raw() => 0,
        Some(_) => return Err(io::Error::other("it is another user's symbolic link")),
    };
    // A pipe that is also open for reading would never report that its reader has exited.
    let is_regular = fs::metadata(path).map_or(true, |metadata| metadata.is_file());
    let mut options = File::options();
    options.read(is_regular).append(true).create(true);
    let mut file = options.mode(0o600).custom_flags(follow).open(path)?;
    // Even an empty write detects a device that accepts nothing.
    _ = file.write(b"")?;
    Ok(file)
}
