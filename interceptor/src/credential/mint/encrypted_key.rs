//! Decrypts a PKCS #8 key that is encrypted with PBES2 and PBKDF2 (RFC 8018).

use std::num::NonZeroU32;

use anyhow::{Context, ensure};
use aws_lc_rs::cipher::{self, DecryptionContext, PaddedBlockDecryptingKey, UnboundCipherKey};
use aws_lc_rs::pbkdf2;
use cbc::cipher::block_padding::Pkcs7;
use cbc::cipher::{BlockModeDecrypt, KeyIvInit};
use yasna::{ASN1Error, ASN1ErrorKind, ASN1Result, BERReader};
use zeroize::Zeroizing;

/// Bounds the CPU time of one fetch. OpenSSL's default is 2,048.
const MAX_ITERATION_COUNT: u32 = 2_000_000;

const PBES2_OID: &[u64] = &[1, 2, 840, 113_549, 1, 5, 13];
const PBKDF2_OID: &[u64] = &[1, 2, 840, 113_549, 1, 5, 12];

struct KeyDerivation {
    algorithm: pbkdf2::Algorithm,
    salt: Vec<u8>,
    iteration_count: NonZeroU32,
}

/// A block cipher in CBC mode.
#[derive(Clone, Copy)]
enum Cipher {
    Aes(&'static cipher::Algorithm),
    /// Snowflake's instructions create keys with `-v2 des3`.
    TripleDes,
}

struct Encryption {
    cipher: Cipher,
    key_length: usize,
    iv: Vec<u8>,
}

/// Returns the DER `PrivateKeyInfo` in `der`, which is an `EncryptedPrivateKeyInfo`.
pub fn decrypt_key(der: &[u8], passphrase: &str) -> anyhow::Result<Zeroizing<Vec<u8>>> {
    let parsed = yasna::parse_der(der, |reader| {
        reader
            .read_sequence(|fields| Ok((parse_scheme(fields.next())?, fields.next().read_bytes()?)))
    });
    let ((derivation, encryption), ciphertext) = parsed.ok().context(
        "it is damaged, or its encryption is not PBKDF2 with AES-CBC or Triple DES: convert it \
         with `openssl pkcs8 -topk8 -v2 aes256`",
    )?;
    let KeyDerivation {
        algorithm,
        salt,
        iteration_count,
    } = derivation;
    ensure!(
        iteration_count.get() <= MAX_ITERATION_COUNT,
        "its iteration count of {iteration_count} exceeds the limit of {MAX_ITERATION_COUNT}"
    );
    let mut key = Zeroizing::new(vec![0; encryption.key_length]);
    pbkdf2::derive(
        algorithm,
        iteration_count,
        &salt,
        passphrase.as_bytes(),
        &mut key,
    );
    let mut buffer = Zeroizing::new(ciphertext);
    // One wrong passphrase in 256 yields valid padding, so the DER header is checked too.
    let length = (encryption.decrypt(&key, &mut buffer))
        .filter(|&length| is_der_sequence(&buffer[..length]))
        .context("the passphrase in `passphrase_file` does not decrypt it")?;
    buffer.truncate(length);
    Ok(buffer)
}

impl Encryption {
    /// Decrypts `buffer` in place, and returns the length of the plaintext.
    fn decrypt(&self, key: &[u8], buffer: &mut [u8]) -> Option<usize> {
        match self.cipher {
            Cipher::Aes(algorithm) => {
                let key = UnboundCipherKey::new(algorithm, key).ok()?;
                let context = DecryptionContext::Iv128(self.iv.as_slice().try_into().ok()?);
                let key = PaddedBlockDecryptingKey::cbc_pkcs7(key).ok()?;
                Some(key.decrypt(buffer, context).ok()?.len())
            }
            Cipher::TripleDes => {
                let key = cbc::Decryptor::<des::TdesEde3>::new_from_slices(key, &self.iv).ok()?;
                Some(key.decrypt_padded::<Pkcs7>(buffer).ok()?.len())
            }
        }
    }
}

fn is_der_sequence(der: &[u8]) -> bool {
    matches!(der, [0x30, 0..=0x82, ..])
}

fn parse_scheme(reader: BERReader) -> ASN1Result<(KeyDerivation, Encryption)> {
    reader.read_sequence(|fields| {
        expect_oid(fields.next(), PBES2_OID)?;
        fields.next().read_sequence(|fields| {
            Ok((
                parse_key_derivation(fields.next())?,
                parse_encryption(fields.next())?,
            ))
        })
    })
}

fn parse_key_derivation(reader: BERReader) -> ASN1Result<KeyDerivation> {
    reader.read_sequence(|fields| {
        expect_oid(fields.next(), PBKDF2_OID)?;
        fields.next().read_sequence(|fields| {
            let salt = fields.next().read_bytes()?;
            let iteration_count = NonZeroU32::new(fields.next().read_u32()?);
            // The cipher determines the key length.
            fields.read_optional(|key_length| key_length.read_u32())?;
            let algorithm = fields.read_optional(parse_hmac_algorithm)?;
            Ok(KeyDerivation {
                algorithm: algorithm.unwrap_or(pbkdf2::PBKDF2_HMAC_SHA1),
                salt,
                iteration_count: iteration_count.ok_or_else(create_unsupported_error)?,
            })
        })
    })
}

fn parse_hmac_algorithm(reader: BERReader) -> ASN1Result<pbkdf2::Algorithm> {
    reader.read_sequence(|fields| {
        let oid = fields.next().read_oid()?;
        fields.read_optional(|parameters| parameters.read_null())?;
        match oid.components()[..] {
            [1, 2, 840, 113_549, 2, 7] => Ok(pbkdf2::PBKDF2_HMAC_SHA1),
            [1, 2, 840, 113_549, 2, 9] => Ok(pbkdf2::PBKDF2_HMAC_SHA256),
            [1, 2, 840, 113_549, 2, 10] => Ok(pbkdf2::PBKDF2_HMAC_SHA384),
            [1, 2, 840, 113_549, 2, 11] => Ok(pbkdf2::PBKDF2_HMAC_SHA512),
            _ => Err(create_unsupported_error()),
        }
    })
}

fn parse_encryption(reader: BERReader) -> ASN1Result<Encryption> {
    reader.read_sequence(|fields| {
        let (cipher, key_length) = match fields.next().read_oid()?.components()[..] {
            [1, 2, 840, 113_549, 3, 7] => (Cipher::TripleDes, 24),
            [2, 16, 840, 1, 101, 3, 4, 1, 2] => (Cipher::Aes(&cipher::AES_128), 16),
            [2, 16, 840, 1, 101, 3, 4, 1, 22] => (Cipher::Aes(&cipher::AES_192), 24),
            [2, 16, 840, 1, 101, 3, 4, 1, 42] => (Cipher::Aes(&cipher::AES_256), 32),
            _ => return Err(create_unsupported_error()),
        };
        let iv = fields.next().read_bytes()?;
        Ok(Encryption {
            cipher,
            key_length,
            iv,
        })
    })
}

fn expect_oid(reader: BERReader, expected: &[u64]) -> ASN1Result<()> {
    if reader.read_oid()?.components() == expected {
        Ok(())
    } else {
        Err(create_unsupported_error())
    }
}

fn create_unsupported_error() -> ASN1Error {
    ASN1Error::new(ASN1ErrorKind::Invalid)
}
