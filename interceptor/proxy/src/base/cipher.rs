//! Authenticated encryption of short values, to text that needs no escaping.

use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use aws_lc_rs::hmac;
use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};
use zeroize::{Zeroize, Zeroizing};

/// A 256-bit key. It has no `Debug`, and is zeroed on drop.
#[derive(Clone, Serialize, Deserialize)]
pub struct Key([u8; 32]);

impl Key {
    /// Generates a key.
    pub fn random() -> Self {
        let mut key = Self([0; 32]);
        aws_lc_rs::rand::fill(&mut key.0).expect("the system has a random source");
        key
    }

    /// Returns the key for `purpose` that `master_key` determines. Keys for different purposes
    /// are independent.
    pub fn from_master(master_key: &[u8], purpose: &str) -> Self {
        let master_key = hmac::Key::new(hmac::HMAC_SHA256, master_key);
        let mut key = Self([0; 32]);
        (key.0).copy_from_slice(hmac::sign(&master_key, purpose.as_bytes()).as_ref());
        key
    }

    /// Returns the subkey for `purpose`.
    pub fn derive_key(&self, purpose: &str) -> Self {
        Self::from_master(&self.0, purpose)
    }

    /// Returns 64 hex digits for `purpose`, which reveal nothing about any other derived key.
    pub(crate) fn derive_identifier(&self, purpose: &str) -> String {
        let derived = self.derive_key(purpose);
        derived.0.iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        self.0.zeroize();
    }
}

/// AES-256-GCM with random nonces.
pub struct Cipher(RandomizedNonceKey);

impl Cipher {
    /// Returns the cipher for `key`.
    pub fn new(key: &Key) -> Self {
        Self(RandomizedNonceKey::new(&AES_256_GCM, &key.0).expect("the key has 256 bits"))
    }

    /// Returns the nonce and the ciphertext in base64url. Decryption needs the same `context`.
    pub fn encrypt(&self, context: &[u8], plaintext: &[u8]) -> String {
        let mut buffer = Vec::with_capacity(plaintext.len() + AES_256_GCM.tag_len());
        buffer.extend_from_slice(plaintext);
        let nonce = (self.0).seal_in_place_append_tag(Aad::from(context), &mut buffer);
        let nonce = nonce.expect("the plaintext is below AES-GCM's limit of 64 GiB");
        URL_SAFE_NO_PAD.encode([&nonce.as_ref()[..], &buffer].concat())
    }

    /// Returns `None` if `encrypted` is corrupt, or was made with another key or `context`.
    pub fn decrypt(&self, context: &[u8], encrypted: &[u8]) -> Option<Zeroizing<Vec<u8>>> {
        let mut buffer = Zeroizing::new(URL_SAFE_NO_PAD.decode(encrypted).ok()?);
        let nonce = Nonce::assume_unique_for_key(*buffer.first_chunk()?);
        let plaintext = (self.0).open_in_place(nonce, Aad::from(context), &mut buffer[NONCE_LEN..]);
        let end = NONCE_LEN + plaintext.ok()?.len();
        buffer.truncate(end);
        buffer.drain(..NONCE_LEN);
        Some(buffer)
    }
}
