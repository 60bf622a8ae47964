//! The state of a credential that persists across engine restarts.
//!
//! Secrets are encrypted with a key that is stored only on a memory-backed file system, so a
//! snapshot may be written to disk. A reboot destroys the key, and also ends every sandbox.

use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use interceptor_proxy::base::cipher::Key;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::Token;
use crate::atomic_file::{TempFile, WriteOptions};

const KEY_FILE: &str = "snapshot.key";
/// Holds the key when the state directory is on a disk.
const RUNTIME_DIRECTORY: &str = "/run/interceptor";
const RAMFS_MAGIC: u32 = 0x8584_58f6;

/// Whether a credential is revoked, and its recent secrets in encrypted form.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CredentialSnapshot {
    pub(super) revoked: bool,
    pub(super) encrypted_secrets: Vec<String>,
}

/// Encrypts and decrypts the secrets of snapshots.
pub struct SnapshotKey {
    cipher: RandomizedNonceKey,
    /// Determines the keys of handles and of stored sessions.
    pub(super) engine_key: Key,
}

impl SnapshotKey {
    /// Returns the key for the engine that uses `state_directory`, creating it on first use.
    pub fn load_or_create(state_directory: &Path) -> anyhow::Result<Self> {
        let mut directory = state_directory;
        if !is_in_memory(directory) {
            directory = Path::new(RUNTIME_DIRECTORY);
            ensure!(
                directory.ancestors().take(2).any(is_in_memory),
                "neither {} nor {RUNTIME_DIRECTORY} is on a tmpfs",
                state_directory.display()
            );
            let mut builder = DirBuilder::new();
            builder.recursive(true).mode(0o755).create(directory)?;
        }
        let path = directory.join(KEY_FILE);
        let bytes = read_or_create_key(directory, &path)
            .with_context(|| format!("can't use {}", path.display()))?;
        let cipher = RandomizedNonceKey::new(&AES_256_GCM, &bytes)
            .map_err(|_| anyhow!("{} is not a 32-byte key: remove it", path.display()))?;
        let engine_key = Key::from_master(&bytes, "engine key");
        Ok(Self { cipher, engine_key })
    }

    /// Returns `secret`'s nonce and ciphertext in base64.
    pub fn encrypt(&self, secret: &Token) -> Option<String> {
        let plaintext = secret.expose().as_bytes();
        let mut buffer = Vec::with_capacity(plaintext.len() + AES_256_GCM.tag_len());
        buffer.extend_from_slice(plaintext);
        let nonce = self
            .cipher
            .seal_in_place_append_tag(Aad::empty(), &mut buffer);
        Some(STANDARD.encode([&nonce.ok()?.as_ref()[..], &buffer].concat()))
    }

    /// Returns `None` if `encrypted` is corrupt or was made with another key.
    pub fn decrypt(&self, encrypted: &str) -> Option<Arc<Token>> {
        let mut buffer = Zeroizing::new(STANDARD.decode(encrypted).ok()?);
        let (nonce, ciphertext) = buffer.split_first_chunk_mut::<NONCE_LEN>()?;
        let nonce = Nonce::assume_unique_for_key(*nonce);
        let plaintext = self
            .cipher
            .open_in_place(nonce, Aad::empty(), ciphertext)
            .ok()?;
        Token::parse(plaintext).ok().map(Arc::new)
    }
}

fn is_in_memory(directory: &Path) -> bool {
    let magic = rustix::fs::statfs(directory).map(|status| status.f_type as u32);
    magic.is_ok_and(|magic| [libc::TMPFS_MAGIC as u32, RAMFS_MAGIC].contains(&magic))
}

fn read_or_create_key(directory: &Path, path: &Path) -> anyhow::Result<Zeroizing<Vec<u8>>> {
    if !path.exists() {
        let mut key = Zeroizing::new([0; 32]);
        aws_lc_rs::rand::fill(&mut *key).map_err(|_| anyhow!("can't generate a key"))?;
        let directory = File::open(directory)?;
        let temp_file = TempFile::write(directory.as_fd(), &*key, WriteOptions::default())?;
        // Another engine may create it at the same time.
        if let Err(error) = temp_file.persist_new(KEY_FILE.as_ref())
            && error.kind() != ErrorKind::AlreadyExists
        {
            return Err(error.into());
        }
    }
    Ok(Zeroizing::new(fs::read(path)?))
}
