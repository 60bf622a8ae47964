//! The engine's state directory.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{FsWord, Mode};

use super::id::SandboxId;

/// The control API's socket, in the state directory.
pub const SOCKET: &str = "control.sock";
/// A symbolic link in the state directory to the engine's audit log.
pub const AUDIT_LINK: &str = "audit-log";
/// The parent of the default kit directories, in the state directory.
pub const KITS_DIRECTORY: &str = "kits";

const TMPFS_MAGIC: FsWord = 0x0102_1994;
const RAMFS_MAGIC: FsWord = 0x8584_58f6;

/// A state directory that no other engine uses while this value lives.
pub struct StateDirectory {
    root: PathBuf,
    in_memory: bool,
    lock: File,
}

impl StateDirectory {
    /// Creates and locks `root`. Fails if another engine uses it.
    pub fn lock(root: &Path) -> Result<Self> {
        Self::try_lock(root)?.with_context(|| {
            format!(
                "another engine is using {}; stop it, add --replace, or give another --state-dir",
                root.display()
            )
        })
    }

    /// Like [`Self::lock`], but returns `None` if another engine uses `root`.
    pub fn try_lock(root: &Path) -> Result<Option<Self>> {
        let display_path = root.display();
        // Workloads of any user read their kits through these two.
        ensure_directory(root, 0o755)?;
        let root = root.canonicalize()?;
        ensure_directory(&root.join(KITS_DIRECTORY), 0o711)?;
        for private in ["sandboxes", "closing"] {
            ensure_directory(&root.join(private), 0o700)?;
        }
        // Any user could lock the directory itself, and prevent the engine from starting.
        let lock = File::open(root.join("sandboxes"))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            result => result.with_context(|| format!("cannot lock {display_path}"))?,
        }
        // A killed engine leaves its socket behind, which would suggest that this one is ready.
        remove_if_present(&root.join(SOCKET))?;
        Self::inherit(&root, lock).map(Some)
    }

    /// Returns `root`, whose `lock` is from [`Self::clone_lock`] in the engine that is being replaced.
    pub fn inherit(root: &Path, lock: File) -> Result<Self> {
        let root = root.canonicalize()?;
        let filesystem = rustix::fs::statfs(root.join("sandboxes"))?.f_type;
        Ok(Self {
            root,
            in_memory: matches!(filesystem, TMPFS_MAGIC | RAMFS_MAGIC),
            lock,
        })
    }

    /// Returns a duplicate of the lock, which shares it.
    pub fn clone_lock(&self) -> io::Result<File> {
        self.lock.try_clone()
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Whether a token that was passed by value may be saved here.
    pub fn is_in_memory(&self) -> bool {
        self.in_memory
    }

    /// One record per sandbox.
    pub fn records_dir(&self) -> PathBuf {
        self.root.join("sandboxes")
    }

    pub fn record_path(&self, id: &SandboxId) -> PathBuf {
        self.records_dir().join(format!("{id}.json"))
    }

    /// The records of ended sandboxes whose upstream sessions may still be open.
    pub fn closing_dir(&self) -> PathBuf {
        self.root.join("closing")
    }

    /// A fresh name there, since an id can be used again while its sessions are closing.
    pub fn closing_record_path(&self, id: &SandboxId) -> PathBuf {
        self.closing_dir()
            .join(format!("{id}.{}.json", SandboxId::random()))
    }

    /// One file per template. The directory is created with the first one.
    pub fn templates_dir(&self) -> PathBuf {
        self.root.join("templates")
    }

    pub fn kits_dir(&self) -> PathBuf {
        self.root.join(KITS_DIRECTORY)
    }

    /// Where a kit goes when the caller names no directory.
    pub fn kit_path(&self, id: &SandboxId) -> PathBuf {
        self.kits_dir().join(id.as_str())
    }

    /// Fails if `log` is the path of the link to it.
    pub fn check_audit_log(&self, log: &Path) -> Result<()> {
        ensure!(
            self.root.join(AUDIT_LINK) != log,
            "give --audit-log another name than {AUDIT_LINK}"
        );
        Ok(())
    }

    /// Lets `interceptor logs` find the audit log, also while the engine is down.
    pub fn link_audit_log(&self, log: &Path) -> Result<()> {
        let link = self.root.join(AUDIT_LINK);
        remove_if_present(&link)?;
        symlink(log, &link).with_context(|| format!("cannot create {}", link.display()))
    }
}

/// Creates the directory, or checks that only root can replace its entries.
pub(super) fn ensure_directory(path: &Path, mode: u32) -> Result<()> {
    let display_path = path.display();
    if !path.is_dir() {
        fs::create_dir_all(path)
            .and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
            .with_context(|| {
                format!("cannot create the directory {display_path}; check --state-dir")
            })?;
    }
    let metadata = fs::metadata(path)?;
    let mode = Mode::from_raw_mode(metadata.mode());
    let shared = mode.intersects(Mode::WGRP | Mode::WOTH) && !mode.contains(Mode::SVTX);
    ensure!(
        metadata.uid() == 0 && !shared,
        "users other than root can change {display_path}; run `chown root` and `chmod go-w` on it"
    );
    Ok(())
}

pub fn remove_if_present(file: &Path) -> io::Result<()> {
    match fs::remove_file(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
