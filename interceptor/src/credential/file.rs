//! The `file` and `dotenv` sources: read a token from a file. Removing the file, or its
//! assignment in a `.env` file, revokes the credential.

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use zeroize::Zeroizing;

use super::aws_keys;
use super::blocking::run_blocking;
use super::dotenv::{self, MissingVariable};
use super::inotify::Watch;
use super::lease::{Lease, Validity};
use super::{CredentialError, Token};
use crate::secret_file::{self, Inode};

/// The minimum time between reads, and the age at which a request rereads an unwatched file.
pub const MIN_READ_INTERVAL: Duration = Duration::from_millis(20);
/// The age at which a request rereads a watched file: inotify doesn't report a new mount.
const WATCHED_READ_INTERVAL: Duration = Duration::from_secs(10);
/// How often an unwatched file is read while no request arrives.
const UNWATCHED_POLL_INTERVAL: Duration = Duration::from_secs(5);
/// How long a rotation may leave the file missing or incomplete.
const ROTATION_TIMEOUT: Duration = Duration::from_secs(1);
const ROTATION_RETRY_INTERVAL: Duration = Duration::from_millis(100);

type Reader<T> = fn(&TokenFile, &Inode) -> anyhow::Result<T>;

/// How a file stores its token.
pub enum Format {
    /// The file's only line is the token.
    Line,
    /// The token is the value of this variable.
    Dotenv(String),
    /// The file has AWS keys, or assigns them to this variable.
    AwsKeys(Option<String>),
}

/// A token file, and the inotify watches on each component of its path.
pub struct TokenFile {
    path: PathBuf,
    format: Format,
    changed: Arc<Notify>,
    watches: Mutex<Vec<Watch>>,
    /// False if polling is needed to detect a removal, because `watches` is incomplete.
    is_watched: AtomicBool,
    last_failure: Mutex<Option<CredentialError>>,
}

impl TokenFile {
    /// Creates the source without opening `path`.
    pub fn new(path: &Path) -> Arc<Self> {
        Self::with_format(path, Format::Line)
    }

    /// Like [`Self::new`], for a file in `format`.
    pub fn with_format(path: &Path, format: Format) -> Arc<Self> {
        Arc::new(Self {
            path: path.to_owned(),
            format,
            changed: Arc::default(),
            watches: Mutex::default(),
            is_watched: AtomicBool::new(false),
            last_failure: Mutex::default(),
        })
    }

    /// Reads the token. The lease is longer if inotify covers the whole path.
    pub async fn fetch(self: &Arc<Self>) -> Result<Lease, CredentialError> {
        let value = Arc::new(self.read_token().await?.into());
        let interval = if self.is_watched.load(Ordering::Relaxed) {
            WATCHED_READ_INTERVAL
        } else {
            MIN_READ_INTERVAL
        };
        let validity = Validity::new(SystemTime::now(), interval + ROTATION_TIMEOUT, interval);
        Ok(Lease { value, validity })
    }

    /// Returns the file's token, waiting for a rotation that is in progress.
    ///
    /// A file that stays missing or unreadable is a revocation. An empty one is only a failure,
    /// since `command > file` leaves it empty for as long as the command runs.
    pub async fn read_token(self: &Arc<Self>) -> Result<Token, CredentialError> {
        self.read_with(Self::parse_token).await
    }

    /// Like [`Self::read_token`], but returns the whole content.
    pub async fn read_bytes(self: &Arc<Self>) -> Result<Zeroizing<Vec<u8>>, CredentialError> {
        self.read_with(|_, inode| {
            let bytes = secret_file::read_bytes(inode, secret_file::MAX_SECRET_BYTES)?;
            ensure!(!bytes.is_empty(), "the file is empty");
            Ok(bytes)
        })
        .await
    }

    async fn read_with<T: Send + 'static>(
        self: &Arc<Self>,
        read: Reader<T>,
    ) -> Result<T, CredentialError> {
        let mut deadline = None;
        loop {
            let file = self.clone();
            let error = match run_blocking(move || file.watch_and_read(read)).await {
                Ok(secret) => {
                    *self.last_failure.lock() = None;
                    return Ok(secret);
                }
                Err(error) => error,
            };
            let cause = format!("{error:#}").into();
            let failure = if is_removal(&error) {
                CredentialError::Revoked(cause)
            } else {
                CredentialError::Failed(cause)
            };
            let deadline = *deadline.get_or_insert_with(|| Instant::now() + ROTATION_TIMEOUT);
            if self.last_failure.lock().as_ref() == Some(&failure) || Instant::now() >= deadline {
                return Err(self.last_failure.lock().insert(failure).clone());
            }
            sleep(ROTATION_RETRY_INTERVAL).await;
        }
    }

    /// Returns whether the file is missing now. It renews the watches too.
    pub async fn is_removed(self: &Arc<Self>) -> bool {
        let file = self.clone();
        let result = run_blocking(move || file.watch_and_read(Self::parse_token)).await;
        result.is_err_and(|error| is_removal(&error))
    }

    /// Resolves when the file may have changed. It uses no timer while inotify covers the path.
    pub async fn wait_for_change(&self) {
        if self.is_watched.load(Ordering::Relaxed) {
            self.changed.notified().await;
        } else {
            let _ = timeout(UNWATCHED_POLL_INTERVAL, self.changed.notified()).await;
        }
    }

    fn parse_token(&self, inode: &Inode) -> anyhow::Result<Token> {
        match &self.format {
            Format::Line => Token::read_inode(inode),
            Format::Dotenv(key) => dotenv::read_token(inode, key),
            Format::AwsKeys(key) => aws_keys::read_keys(inode, key.as_deref()),
        }
    }

    fn watch_and_read<T>(&self, read: Reader<T>) -> anyhow::Result<T> {
        let get_inode_id = |inode: &Inode| (inode.metadata.dev(), inode.metadata.ino());
        let (mut watches, mut watched_inodes) = (Vec::new(), Vec::new());
        // Resolved twice: a change between a lookup and its watch shows only as a difference.
        let _ = secret_file::resolve(&self.path, secret_file::READ, |inode| {
            if let Ok(watch) = Watch::new(inode, &self.changed) {
                watches.push(watch);
                watched_inodes.push(get_inode_id(inode));
            }
        });
        let mut read_inodes = Vec::new();
        let resolved = secret_file::resolve(&self.path, secret_file::READ, |inode| {
            read_inodes.push(get_inode_id(inode));
        });
        let resolved = resolved.map_err(anyhow::Error::from);
        let is_watched = match &resolved {
            Ok(_) => watched_inodes == read_inodes,
            Err(error) => is_removal(error),
        };
        if self.is_watched.swap(is_watched, Ordering::Relaxed) && !is_watched {
            // Makes `wait_for_change` start its timer.
            self.changed.notify_one();
        }
        let _replaced = std::mem::replace(&mut *self.watches.lock(), watches);
        resolved
            .and_then(|resolved| read(self, &resolved.file))
            .with_context(|| format!("can't use {}", self.path.display()))
    }
}

fn is_removal(error: &anyhow::Error) -> bool {
    use ErrorKind::{NotADirectory, NotFound, PermissionDenied};
    let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
    matches!(kind, Some(NotFound | NotADirectory | PermissionDenied))
        || error.is::<MissingVariable>()
}
