//! Stores an OAuth grant on disk: `refresh_token_file`, and a lock file with the suffix `.lock`.
//!
//! The lock serializes refreshes across processes. The lock file also contains the current access
//! token, because a refresh by one process could invalidate the token that the others use.

use std::borrow::Cow;
use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, bail, ensure};
use aws_lc_rs::digest;
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::Token;
use super::blocking::run_blocking;
use super::lease::{Lease, Validity};
use crate::atomic_file::{TempFile, WriteOptions};
use crate::secret_file::{self, MAX_SECRET_BYTES, READ, Resolved, WRITE};

/// One file system block, which is enough for a typical refresh token.
const PROBE_BYTES: usize = 4096;
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// The JSON content of the lock file. Other engine versions read the same keys.
#[derive(Serialize, Deserialize)]
struct SharedLease<'a> {
    fingerprint: String,
    #[serde(borrow)]
    access_token: Cow<'a, str>,
    #[serde(rename = "term")]
    validity: Validity,
}

/// Exclusive access to a refresh token file. Dropping it releases the lock.
pub struct TokenStore {
    /// The path in the policy, for error messages.
    path: PathBuf,
    /// `path` with symlinks resolved, so that all paths to the file share one lock and a rotation
    /// does not replace a symlink.
    resolved: Resolved,
    lock: Flock<File>,
}

/// Except for `lock` and `run`, the methods block: call them through `run`.
impl TokenStore {
    /// Acquires the lock of `token_file`, waiting at most `timeout`.
    pub async fn lock(token_file: &Path, timeout: Duration) -> anyhow::Result<Arc<Self>> {
        let path = token_file.to_owned();
        run_blocking(move || {
            let resolved =
                resolve_writable(&path).with_context(|| format!("can't use {}", path.display()))?;
            let lock_name = Path::new(&resolved.name).with_added_extension("lock");
            let lock_path = resolved.directory.path().join(&lock_name);
            let lock = open_lock_file(&lock_path, &resolved.file.metadata)
                .and_then(|file| acquire_lock(file, timeout))
                .with_context(|| {
                    format!("can't lock {} for {}", lock_name.display(), path.display())
                })?;
            Ok(Arc::new(Self {
                path,
                resolved,
                lock,
            }))
        })
        .await
    }

    /// Returns the result of `operation`, which runs off the runtime's threads.
    pub async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        operation: impl FnOnce(&Self) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let store = self.clone();
        run_blocking(move || operation(&store)).await
    }

    /// Returns the stored refresh token.
    pub fn read_refresh_token(&self) -> anyhow::Result<Token> {
        // Another process may have replaced the file before the lock was acquired.
        let read = || {
            let file = self.resolved.reopen(READ)?;
            Token::read_inode(&file)
        };
        read().with_context(|| format!("can't use {}", self.path.display()))
    }

    /// Detects a read-only or full file system before a single-use token is consumed.
    pub fn check_writable(&self) -> anyhow::Result<()> {
        self.write_temp_file(&[0; PROBE_BYTES], false)
            .map(drop)
            .with_context(|| self.describe_write_error())
    }

    /// Replaces the stored refresh token with `token`, atomically and durably.
    pub fn replace(&self, token: &Token) -> anyhow::Result<()> {
        self.write_temp_file(token.expose().as_bytes(), true)
            .and_then(|temp_file| temp_file.persist(&self.resolved.name))
            .with_context(|| self.describe_write_error())
    }

    /// Returns the lease in the lock file, if it matches `fingerprint` and no refresh is due.
    pub fn read_shared_lease(&self, fingerprint: &str) -> Option<Lease> {
        let mut json = Zeroizing::new(Vec::with_capacity(2 * MAX_SECRET_BYTES));
        (&*self.lock)
            .take(2 * MAX_SECRET_BYTES as u64)
            .read_to_end(&mut json)
            .ok()?;
        let shared: SharedLease = serde_json::from_slice(&json).ok()?;
        let secret = Token::parse(shared.access_token.as_bytes()).ok()?;
        let is_fresh = SystemTime::now() < shared.validity.refresh_at;
        (is_fresh && shared.fingerprint == fingerprint).then(|| Lease {
            value: Arc::new(secret.into()),
            validity: shared.validity,
        })
    }

    /// Writes `lease` to the lock file. A failure is only logged: other processes then refresh.
    pub fn write_shared_lease(&self, fingerprint: String, lease: &Lease) {
        let shared = SharedLease {
            fingerprint,
            access_token: lease.value.token.expose().into(),
            validity: lease.validity,
        };
        let write = || {
            let json = Zeroizing::new(serde_json::to_vec(&shared)?);
            self.lock.set_len(0)?;
            self.lock.write_all_at(&json, 0)
        };
        if let Err(error) = write() {
            tracing::warn!(
                "can't share the access token of {}: {error}",
                self.path.display()
            );
        }
    }

    /// Writes `content` to a temporary file with the token file's directory, owner and mode.
    fn write_temp_file(&self, content: &[u8], is_durable: bool) -> io::Result<TempFile<'_>> {
        let metadata = &self.resolved.file.metadata;
        let options = WriteOptions {
            temp_name: None,
            mode: Some(metadata.mode()),
            uid: Some(metadata.uid()),
            gid: Some(metadata.gid()),
            is_durable,
        };
        TempFile::write(self.resolved.directory.descriptor.as_fd(), content, options)
    }

    fn describe_write_error(&self) -> String {
        let directory = self.resolved.directory.path().read_link();
        let directory = directory.unwrap_or_default();
        let directory = directory.display();
        format!(
            "can't store a rotated refresh token: the engine must be able to write in {directory}"
        )
    }
}

/// Resolves `path`. A rotation writes to the file's directory, so each user who controls a link in
/// `path` must have write permission on both.
fn resolve_writable(path: &Path) -> io::Result<Resolved> {
    let resolved = secret_file::resolve(path, READ, |_| {})?;
    resolved.check_access(&resolved.directory, WRITE)?;
    resolved.check_access(&resolved.file, WRITE)?;
    Ok(resolved)
}

/// Opens or creates the lock file. The engine runs as root and another user may own the directory,
/// so symlinks, hard links and files that others can access are rejected.
fn open_lock_file(path: &Path, token_file: &Metadata) -> anyhow::Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create(true).mode(0o600);
    let file = options.custom_flags(libc::O_NOFOLLOW).open(path)?;
    let metadata = file.metadata()?;
    let engine_uid = nix::unistd::geteuid().as_raw();
    let owners = [token_file.uid(), engine_uid];
    let is_private = metadata.mode() & 0o077 == 0 && owners.contains(&metadata.uid());
    ensure!(
        metadata.is_file() && metadata.nlink() == 1 && is_private,
        "the lock file must be a regular file with one link and no group or other permissions, \
         owned by uid {} or {engine_uid}: remove it",
        token_file.uid()
    );
    // The file will contain the access token, and a workload may run as the token's owner.
    if metadata.uid() != engine_uid {
        fchown(&file, Some(engine_uid), None)?;
    }
    Ok(file)
}

fn acquire_lock(mut file: File, timeout: Duration) -> anyhow::Result<Flock<File>> {
    let started_at = Instant::now();
    while started_at.elapsed() < timeout {
        match Flock::lock(file, FlockArg::LockExclusiveNonblock) {
            Ok(lock) => return Ok(lock),
            Err((unlocked, Errno::EWOULDBLOCK)) => file = unlocked,
            Err((_, errno)) => return Err(errno.into()),
        }
        std::thread::sleep(LOCK_RETRY_INTERVAL);
    }
    bail!("another process has held the lock for {timeout:?}")
}

/// Returns the digest under which a lease for `identity` is shared.
pub fn compute_fingerprint(identity: &[&str]) -> String {
    let joined = Zeroizing::new(identity.join("\0"));
    STANDARD.encode(digest::digest(&digest::SHA256, joined.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lock_file_keys_match_released_format() {
        let time = r#"{"secs_since_epoch":1,"nanos_since_epoch":0}"#;
        let term = format!(r#"{{"refresh_at":{time},"expires_at":{time}}}"#);
        let json = format!(r#"{{"fingerprint":"f","access_token":"t","term":{term}}}"#);
        let lease: SharedLease = serde_json::from_str(&json).unwrap();
        assert_eq!(serde_json::to_string(&lease).unwrap(), json);
    }
}
