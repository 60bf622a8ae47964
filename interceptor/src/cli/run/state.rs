//! The state that `run` keeps for one user and policy file: placeholders and home directories.
//!
//! It is under a directory that only root can enter, so no program of the user's loads by accident
//! what a sandbox wrote there.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use aws_lc_rs::digest::{SHA256, digest};

use super::notices;
use crate::atomic_file::{self, WriteOptions};
use crate::cli::repository::Repository;
use crate::isolation::User;
use interceptor_proxy::policy::{Placeholder, Policy};

const STATE_ROOT: &str = "/var/lib/interceptor/run";
const PLACEHOLDERS_FILE: &str = "placeholders.json";

/// Placeholders, by service name.
pub type Placeholders = BTreeMap<Arc<str>, Placeholder>;

/// A part of the state that `--reset` discards.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum StatePart {
    /// The placeholders of this user and policy file.
    Placeholders,
    /// This project's persistent home directory.
    Home,
}

/// The state of one user and policy file.
pub struct RunState {
    /// `None` if the policy has no path, as with a pipe.
    directory: Option<PathBuf>,
    reset: Vec<StatePart>,
}

/// A persistent home directory on the host. It cannot be reset while this value exists.
pub struct PersistentHome {
    /// The directory's path on the host.
    pub path: PathBuf,
    _shared_lock: File,
}

impl RunState {
    /// Locates the state of `policy_path` when `caller` runs a command as `user`. Each part in
    /// `reset` is discarded when it is loaded.
    pub fn new(
        policy_path: &Path,
        caller: Option<&User>,
        user: &User,
        reset: &[StatePart],
    ) -> Self {
        let caller_uid = caller.map_or(0, |caller| caller.uid);
        let directory = policy_path.canonicalize().ok().map(|path| {
            Path::new(STATE_ROOT).join(format!("{caller_uid}-{}-{}", user.uid, hash_path(&path)))
        });
        let reset = reset.to_vec();
        Self { directory, reset }
    }

    /// Returns a placeholder for each service of `policy`, and stores the new ones. If the store is
    /// unusable, prints a notice and returns placeholders for this run only.
    pub fn load_placeholders(&self, policy: &Policy) -> Placeholders {
        let mut placeholders = Placeholders::new();
        if let Some(directory) = &self.directory
            && !policy.services.is_empty()
        {
            match self.update_stored_placeholders(directory, policy) {
                Ok(stored) => placeholders = stored,
                Err(error) => notices::print_notice(format_args!(
                    "the placeholders are for this run only, because {} is unusable: {error}",
                    directory.join(PLACEHOLDERS_FILE).display()
                )),
            }
        }
        policy.add_missing_placeholders(&mut placeholders);
        placeholders
    }

    fn update_stored_placeholders(
        &self,
        directory: &Path,
        policy: &Policy,
    ) -> io::Result<Placeholders> {
        let lock = open_private_directory(directory)?;
        lock.lock()?;
        let path = directory.join(PLACEHOLDERS_FILE);
        let stored: Placeholders = match fs::read(&path) {
            _ if self.reset.contains(&StatePart::Placeholders) => Placeholders::new(),
            Err(error) if error.kind() == ErrorKind::NotFound => Placeholders::new(),
            result => serde_json::from_slice(&result?)?,
        };
        let mut placeholders = Placeholders::new();
        for service in &policy.services {
            if let Some(placeholder) = stored.get(&service.name)
                && service.placeholder.is_none()
                && service.could_generate(placeholder)
            {
                placeholders.insert(service.name.clone(), placeholder.clone());
            }
        }
        policy.add_missing_placeholders(&mut placeholders);
        // A configured placeholder is not stored, so that its removal yields a random one.
        let mut generated = placeholders.clone();
        for service in policy.services.iter().filter(|it| it.placeholder.is_some()) {
            generated.remove(&service.name);
        }
        if generated != stored {
            let options = WriteOptions {
                is_durable: true,
                ..WriteOptions::default()
            };
            atomic_file::replace(&path, &serde_json::to_vec(&generated)?, options)?;
        }
        Ok(placeholders)
    }

    /// Returns the home directory of `user` for the project in `working_directory`, if
    /// `is_persistent` is true. Projects that share a policy do not share a home.
    pub fn open_home(
        &self,
        is_persistent: bool,
        working_directory: &Path,
        user: &User,
    ) -> Result<Option<PersistentHome>> {
        let Some(directory) = &self.directory else {
            if is_persistent {
                bail!("[run] persist_home needs a policy that is a regular file");
            }
            return Ok(None);
        };
        let work_tree = Repository::find(working_directory)
            .filter(|repository| repository.is_trusted_for(working_directory))
            .map(|repository| repository.work_tree)
            .filter(|work_tree| !user.host_home().starts_with(work_tree));
        let project = work_tree.as_deref().unwrap_or(working_directory);
        // The sandbox can lock its home, so the lock is on a parent that it cannot open.
        let parent = directory.join(hash_path(project));
        let path = parent.join("home");
        if self.reset.contains(&StatePart::Home) && path.exists() {
            remove_home(&parent, &path)?;
        }
        let create_home = || {
            let lock = open_private_directory(&parent)?;
            lock.lock_shared()?;
            let home = open_private_directory(&path)?;
            fchown(&home, Some(user.uid), Some(user.gid))?;
            io::Result::Ok(PersistentHome {
                path: path.canonicalize()?,
                _shared_lock: lock,
            })
        };
        let home = is_persistent.then(create_home).transpose();
        home.with_context(|| format!("cannot create the home directory {}", path.display()))
    }
}

fn remove_home(parent: &Path, home: &Path) -> Result<()> {
    let lock = File::open(parent)?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => {
            bail!("cannot reset the home directory while another run uses it")
        }
        result => result?,
    }
    fs::remove_dir_all(home).with_context(|| format!("cannot remove {}", home.display()))
}

/// Opens the directory `path`. Creates it and its missing parents with mode 0700.
fn open_private_directory(path: &Path) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    File::open(path)
}

/// Returns 128 bits of the SHA-256 of `path`, in hex.
fn hash_path(path: &Path) -> String {
    let hash = digest(&SHA256, path.as_os_str().as_bytes());
    let bytes = hash.as_ref().iter().take(16);
    bytes.map(|byte| format!("{byte:02x}")).collect()
}
