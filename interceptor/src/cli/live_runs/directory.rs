//! The directory of one run.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::registry::id::SandboxId;
use crate::supervisor::{AuditFiles, JournalSet};

/// Every user can list it, so that `allow` can tell when it needs sudo.
const ROOT_DIRECTORY: &str = "/run/interceptor-runs";
const SOCKET: &str = "control.sock";
/// The run's own log, or a link to its `--audit-log`.
const AUDIT_LOG: &str = "audit.jsonl";
/// The run's own log is in memory, and is emptied at this size.
const MAX_AUDIT_LOG_BYTES: u64 = 8 << 20;

/// The directory of this process's run. Dropping it removes the directory.
pub struct RunDirectory {
    path: PathBuf,
    listener: UnixListener,
    _lock: File,
}

/// The directory of another process's run.
pub struct LiveRun {
    pub id: String,
    path: PathBuf,
}

impl RunDirectory {
    /// Creates the directory of the run `id`, whose policy is at `policy_path`. Removes those of
    /// killed runs.
    pub fn create(id: &str, policy_path: &Path) -> Result<Self> {
        for run in list_directories().unwrap_or_default() {
            // Holding the lock keeps a new run from using the directory meanwhile.
            if let Ok(directory) = File::open(&run.path)
                && directory.try_lock().is_ok()
            {
                fs::remove_dir_all(&run.path).ok();
            }
        }
        let path = Path::new(ROOT_DIRECTORY).join(format!("{}.{id}", hash_policy(policy_path)));
        let create = || loop {
            match create_locked_directory(&path) {
                // Another run has removed it or its parent, before it was locked.
                Err(error) if error.kind() == ErrorKind::NotFound && Path::new("/run").is_dir() => {
                }
                result => {
                    break Ok::<_, io::Error>((result?, UnixListener::bind(path.join(SOCKET))?));
                }
            }
        };
        let (_lock, listener) =
            create().with_context(|| format!("cannot create {}", path.display()))?;
        Ok(Self {
            path,
            listener,
            _lock,
        })
    }

    /// Returns the control socket, registered with the current runtime.
    pub fn open_listener(&self) -> io::Result<tokio::net::UnixListener> {
        self.listener.set_nonblocking(true)?;
        tokio::net::UnixListener::from_std(self.listener.try_clone()?)
    }

    /// Returns the log for a run that has no `--audit-log`.
    pub fn get_audit_files(&self) -> io::Result<AuditFiles> {
        AuditFiles::new(
            &self.path.join(AUDIT_LOG),
            JournalSet::for_engine(&self.path),
        )
    }

    /// Makes `logs` read the existing `audit_log`, if that is a regular file.
    pub fn link_audit_log(&self, audit_log: &Path) -> io::Result<()> {
        match audit_log.canonicalize() {
            Ok(target) if target.is_file() => symlink(target, self.path.join(AUDIT_LOG)),
            _ => Ok(()),
        }
    }

    /// Removes the run's own log if it is too large. Returns true if it must be reopened.
    pub fn remove_full_audit_log(&self) -> bool {
        let path = self.path.join(AUDIT_LOG);
        (path.symlink_metadata()).is_ok_and(|it| it.len() > MAX_AUDIT_LOG_BYTES)
            && fs::remove_file(path).is_ok()
    }
}

impl Drop for RunDirectory {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.path).ok();
        // This fails while another run exists.
        fs::remove_dir(ROOT_DIRECTORY).ok();
    }
}

impl LiveRun {
    /// Returns the runs that have not ended, by id: those of `policy_path`, or else all.
    pub fn list(policy_path: Option<&Path>) -> Result<Vec<Self>> {
        let prefix = policy_path.map(hash_policy).unwrap_or_default();
        let mut runs = Vec::new();
        for run in list_directories().with_context(|| format!("cannot read {ROOT_DIRECTORY}"))? {
            let name = run.path.file_name().unwrap_or_default();
            if !name.as_bytes().starts_with(prefix.as_bytes()) {
                continue;
            }
            match File::open(&run.path).map(|directory| directory.try_lock_shared()) {
                Ok(Err(TryLockError::WouldBlock)) => runs.push(run),
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    bail!("only root may reach {}; use sudo", run.id)
                }
                _ => {}
            }
        }
        runs.sort_by(|left, right| left.id.cmp(&right.id));
        Ok(runs)
    }

    /// Returns the path of the run's audit log, which may not exist, and its journals.
    pub fn locate_audit_log(&self) -> io::Result<(PathBuf, JournalSet)> {
        let path = self.path.join(AUDIT_LOG);
        Ok(match fs::read_link(&path) {
            Ok(target) => (target.clone(), JournalSet::for_run(&target)?),
            Err(_) => (path, JournalSet::for_engine(&self.path)),
        })
    }

    /// Returns whether `path` is removed when the run ends.
    pub fn contains(&self, path: &Path) -> bool {
        path.starts_with(&self.path)
    }

    pub(super) fn socket_path(&self) -> PathBuf {
        self.path.join(SOCKET)
    }
}

/// Returns each run that has a directory, killed ones included.
fn list_directories() -> io::Result<Vec<LiveRun>> {
    let entries = match fs::read_dir(ROOT_DIRECTORY) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        result => result?,
    };
    let runs = entries.flatten().filter_map(|entry| {
        let id = entry.file_name().to_str()?.split_once('.')?.1.to_owned();
        let path = entry.path();
        Some(LiveRun { id, path })
    });
    Ok(runs.collect())
}

/// Creates `path` and returns its lock. Fails with `NotFound` if it was removed meanwhile.
fn create_locked_directory(path: &Path) -> io::Result<File> {
    match DirBuilder::new().mode(0o700).create(ROOT_DIRECTORY) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        result => result?,
    }
    // The umask applies to `mkdir`.
    fs::set_permissions(ROOT_DIRECTORY, Permissions::from_mode(0o755))?;
    DirBuilder::new().mode(0o700).create(path)?;
    let directory = File::open(path)?;
    directory.lock()?;
    let is_linked = directory.metadata()?.ino() == path.metadata()?.ino();
    Ok(is_linked.then_some(directory).ok_or(ErrorKind::NotFound)?)
}

/// Returns a name that is the same for every path of the policy at `path`.
fn hash_policy(path: &Path) -> String {
    let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    SandboxId::derive_from(path.as_os_str().as_bytes()).to_string()
}
