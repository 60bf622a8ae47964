//! Stores approvals in the invoking user's home directory, one file for each policy path.

use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use aws_lc_rs::digest::{SHA256, digest};
use rustix::thread::{Gid, Uid, set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::atomic_file::{self, WriteOptions};
use crate::isolation::User;
use interceptor_proxy::policy::{Document, Policy};

const STORE_PATH: &str = ".local/state/interceptor/approvals";
const REVOKED_RECORD: &str = "revoked";

/// Whether the user has approved a policy.
#[derive(Debug, PartialEq, Eq)]
pub enum ApprovalStatus {
    Approved,
    /// No policy was approved at this path.
    Unknown,
    /// Another content was approved at this path.
    Changed,
    /// A sandbox may have changed the policy or a file that it names.
    Revoked,
}

/// The approvals of the user who started this program.
pub struct ApprovalStore {
    home: PathBuf,
    /// Under sudo, the user as whom the files are accessed.
    owner: Option<User>,
}

impl ApprovalStore {
    /// Locates the store, without creating it.
    pub fn open() -> Result<Self> {
        let is_root = rustix::process::geteuid().is_root();
        Ok(Self {
            home: crate::invoking_user::find_home_directory()
                .context("cannot find the home directory, in which approvals are stored")?,
            owner: User::from_sudo_environment()?.filter(|_| is_root),
        })
    }

    /// Returns the store's directory, which may not exist.
    pub fn directory(&self) -> PathBuf {
        self.home.join(STORE_PATH)
    }

    /// Returns the status of the policy at `path`, whose content is `text`.
    pub fn get_status(&self, path: &Path, text: &str) -> Result<ApprovalStatus> {
        self.compare_record(path, || compute_record(path, text))
    }

    /// Approves `edited` in place of `text`, if `text` is approved. Returns the status of `text`.
    /// Both must name the same paths.
    pub fn transfer_approval(
        &self,
        path: &Path,
        text: &str,
        edited: &str,
    ) -> Result<ApprovalStatus> {
        // Resolved once, so that a link can't change between the check and the new record.
        let targets = resolve_targets(path, text)?;
        let status = self.compare_record(path, || Ok(hash_record(text, &targets)))?;
        if status == ApprovalStatus::Approved {
            self.write_record(path, &hash_record(edited, &targets))?;
        }
        Ok(status)
    }

    fn compare_record(
        &self,
        path: &Path,
        compute_expected: impl Fn() -> Result<String>,
    ) -> Result<ApprovalStatus> {
        let record_path = self.get_record_path(path)?;
        Ok(match self.run_as_owner(|| std::fs::read(&record_path)) {
            Ok(record) if record == REVOKED_RECORD.as_bytes() => ApprovalStatus::Revoked,
            Ok(record) if record == compute_expected()?.as_bytes() => ApprovalStatus::Approved,
            Ok(_) => ApprovalStatus::Changed,
            Err(error) if error.kind() == ErrorKind::NotFound => ApprovalStatus::Unknown,
            Err(error) => Err(error)
                .with_context(|| format!("cannot read the approval {}", record_path.display()))?,
        })
    }

    /// Approves `text` as the content of the policy at `path`. Pass the text that the user wrote or
    /// saw: a second read of the file could return a sandbox's.
    pub fn record_approval(&self, path: &Path, text: &str) -> Result<()> {
        self.write_record(path, &compute_record(path, text)?)
    }

    /// Makes the policy at `path` need approval, whatever it asks for.
    pub fn revoke_approval(&self, path: &Path) -> Result<()> {
        self.write_record(path, REVOKED_RECORD)
    }

    /// Creates the store's directory.
    pub fn create_directory(&self) -> Result<()> {
        let (directory, mut builder) = (self.directory(), std::fs::DirBuilder::new());
        self.run_as_owner(|| builder.recursive(true).mode(0o700).create(&directory))
            .with_context(|| format!("cannot create {}", directory.display()))
    }

    fn write_record(&self, path: &Path, record: &str) -> Result<()> {
        self.create_directory()?;
        let (record_path, options) = (self.get_record_path(path)?, WriteOptions::default());
        self.run_as_owner(|| atomic_file::replace(&record_path, record.as_bytes(), options))
            .with_context(|| format!("cannot write the approval {}", record_path.display()))
    }

    fn get_record_path(&self, path: &Path) -> Result<PathBuf> {
        let name = compute_digest(normalize_path(path)?.as_os_str().as_bytes());
        Ok(self.directory().join(name))
    }

    /// Runs `operation` with the owner's ids, so that the owner's links cannot redirect root.
    fn run_as_owner<T: Send>(
        &self,
        operation: impl FnOnce() -> std::io::Result<T> + Send,
    ) -> std::io::Result<T> {
        let Some(owner) = &self.owner else {
            return operation();
        };
        let (uid, gid) = (Uid::from_raw(owner.uid), Gid::from_raw(owner.gid));
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, || {
                set_thread_groups(&[])?;
                set_thread_res_gid(gid, gid, gid)?;
                // The real and saved ids stay root's, so the owner cannot trace the thread.
                set_thread_res_uid(Uid::ROOT, uid, Uid::ROOT)?;
                operation()
            })?;
            thread.join().unwrap_or_else(|panic| resume_unwind(panic))
        })
    }
}

/// Returns `path` with a canonical directory.
pub(super) fn normalize_path(path: &Path) -> Result<PathBuf> {
    let path = std::path::absolute(path)?;
    let (directory, name) =
        (path.parent().zip(path.file_name())).context("the path has no name")?;
    Ok(directory.canonicalize()?.join(name))
}

/// Returns the digest of `text` and of the targets of the paths that it names, because a commit or a
/// sandbox can replace such a path with a symbolic link.
fn compute_record(path: &Path, text: &str) -> Result<String> {
    Ok(hash_record(text, &resolve_targets(path, text)?))
}

fn hash_record(text: &str, targets: &[u8]) -> String {
    compute_digest(&[text.trim_start_matches('\u{feff}').as_bytes(), targets].concat())
}

/// Returns the target of each path in the policy `text`, each after a zero byte.
fn resolve_targets(path: &Path, text: &str) -> Result<Vec<u8>> {
    let home = crate::invoking_user::find_home_directory();
    let document = Document::parse_with_home(text, &normalize_path(path)?, home.as_deref())?;
    let policy = Policy::new(&document)?;
    let mounts = policy.run.mounts.iter().map(|mount| mount.path.as_path());
    let mut bytes = Vec::new();
    for path in mounts.chain(policy.list_secret_files()) {
        bytes.push(0);
        let target = crate::isolation::ResolvedPath::resolve(path)?.target;
        bytes.extend(target.as_os_str().as_bytes());
    }
    Ok(bytes)
}

fn compute_digest(bytes: &[u8]) -> String {
    let digest = digest(&SHA256, bytes);
    (digest.as_ref().iter().map(|byte| format!("{byte:02x}"))).collect()
}
