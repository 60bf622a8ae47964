//! Parses an RSA private key, and signs JWTs with it. No error quotes the key.

use anyhow::{Context, anyhow, bail};
use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{KeyPair, RSA_PKCS1_SHA256, RsaKeyPair};
use base64::Engine as _;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use serde_json::{Value, json};
use zeroize::Zeroizing;

use super::encrypted_key::decrypt_key;
use crate::secret_file::convert_utf16;

/// An RSA private key.
pub struct SigningKey(RsaKeyPair);

impl SigningKey {
    /// Parses `text`: PEM with a PKCS #1 or PKCS #8 key. `passphrase` decrypts an encrypted PKCS #8
    /// key, which may take seconds.
    pub fn parse(text: &[u8], passphrase: Option<&str>) -> anyhow::Result<Self> {
        let blocks = pem::parse_many(convert_utf16(text)?).unwrap_or_default();
        let block = (blocks
            .into_iter()
            .find(|block| block.tag().ends_with("PRIVATE KEY")))
        .context("it has no PEM private key, which starts with `-----BEGIN … PRIVATE KEY-----`")?;
        let (tag, is_legacy_encrypted) = (
            block.tag().to_owned(),
            block.headers().get("DEK-Info").is_some(),
        );
        let der = Zeroizing::new(block.into_contents());
        let key = match tag.as_str() {
            _ if is_legacy_encrypted => {
                bail!("it has OpenSSL's legacy encryption: convert it with `openssl pkcs8 -topk8`")
            }
            "RSA PRIVATE KEY" => RsaKeyPair::from_der(&der),
            "PRIVATE KEY" => RsaKeyPair::from_pkcs8(&der),
            "ENCRYPTED PRIVATE KEY" => {
                let passphrase = passphrase.context(
                    "it is encrypted, which needs a `key_pair` source with `passphrase_file`",
                )?;
                RsaKeyPair::from_pkcs8(&decrypt_key(&der, passphrase)?)
            }
            _ => bail!("it is not an RSA key in PKCS #1 or PKCS #8 format"),
        };
        let key =
            key.map_err(|error| anyhow!("it is not an RSA key of 2048 to 8192 bits ({error})"));
        key.map(Self)
    }

    /// Returns the base64 SHA-256 digest of the public key's DER `SubjectPublicKeyInfo`.
    pub fn compute_fingerprint(&self) -> anyhow::Result<String> {
        let der = self.0.public_key().as_der();
        let der = der.ok().context("can't encode the public key")?;
        Ok(STANDARD.encode(digest(&SHA256, der.as_ref())))
    }

    /// Returns an RS256 JWT with `claims`, and with `key_id` as its `kid`.
    pub fn sign_jwt(
        &self,
        key_id: Option<&str>,
        claims: &Value,
    ) -> anyhow::Result<Zeroizing<String>> {
        let mut header = json!({ "alg": "RS256", "typ": "JWT" });
        if let Some(key_id) = key_id {
            header["kid"] = key_id.into();
        }
        let message = [&header, claims]
            .map(|part| URL_SAFE_NO_PAD.encode(part.to_string()))
            .join(".");
        let mut signature = Zeroizing::new(vec![0; self.0.public_modulus_len()]);
        (self.0.sign(
            &RSA_PKCS1_SHA256,
            &SystemRandom::new(),
            message.as_bytes(),
            &mut signature,
        ))
        .ok()
        .context("can't sign the JWT")?;
        let signature = Zeroizing::new(URL_SAFE_NO_PAD.encode(&signature));
        Ok(Zeroizing::new([&message, ".", &signature].concat()))
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed, TestRunner};
    use tempfile::TempDir;

    use super::*;

    /// A directory with a new RSA key in `key.pem`.
    struct Fixture(TempDir);

    impl Fixture {
        fn new() -> Self {
            let fixture = Self(TempDir::new().unwrap());
            fixture.run_openssl("genrsa -out key.pem 2048");
            fixture
        }

        fn run_openssl(&self, arguments: &str) -> String {
            let mut command = Command::new("openssl");
            let output = command
                .args(arguments.split(' '))
                .current_dir(&self.0)
                .output()
                .unwrap();
            assert!(output.status.success(), "{output:?}");
            String::from_utf8(output.stdout).unwrap()
        }

        fn encrypt_key(&self, options: &str) -> String {
            self.run_openssl(&format!(
                "pkcs8 -topk8 -in key.pem -passout pass:hunter2 {options}"
            ))
        }
    }

    #[test]
    fn every_supported_encoding_yields_same_key() {
        let fixture = Fixture::new();
        fixture.run_openssl("rsa -in key.pem -pubout -outform DER -out public.der");
        fixture.run_openssl("dgst -sha256 -binary -out digest public.der");
        let expected = fixture.run_openssl("base64 -in digest");
        let pkcs1 = fixture.run_openssl("rsa -in key.pem -traditional");
        for text in [
            format!("\u{feff}Bag Attributes\n{pkcs1}\n").replace('\n', "\r\n"),
            fixture.run_openssl("rsa -in key.pem -pubout") + &pkcs1,
            fixture.encrypt_key("-nocrypt"),
            fixture.encrypt_key("-v2 des3"),
            fixture.encrypt_key("-v2 aes128 -v2prf hmacWithSHA1"),
            fixture.encrypt_key("-v2 aes192 -v2prf hmacWithSHA384"),
            fixture.encrypt_key("-v2 aes256 -v2prf hmacWithSHA512"),
        ] {
            let key = SigningKey::parse(text.as_bytes(), Some("hunter2")).unwrap();
            assert_eq!(key.compute_fingerprint().unwrap(), expected.trim());
        }
    }

    #[test]
    fn parse_error_names_cause_without_quoting_secrets() {
        let fixture = Fixture::new();
        let legacy = "rsa -in key.pem -traditional -aes256 -passout pass:hunter2";
        for (text, passphrase, cause) in [
            (
                fixture.run_openssl("rsa -in key.pem -pubout"),
                None,
                "no PEM private key",
            ),
            (
                fixture.run_openssl("genrsa 1024"),
                None,
                "2048 to 8192 bits",
            ),
            (
                fixture.run_openssl("genpkey -algorithm ed25519"),
                None,
                "not an RSA key",
            ),
            (
                fixture.run_openssl(legacy),
                Some("hunter2"),
                "legacy encryption",
            ),
            (
                fixture.encrypt_key("-scrypt"),
                Some("hunter2"),
                "not PBKDF2",
            ),
            (
                fixture.encrypt_key("-v2 des3"),
                None,
                "with `passphrase_file`",
            ),
            (
                fixture.encrypt_key("-v2 des3"),
                Some("hunter23"),
                "does not decrypt",
            ),
            (
                fixture.encrypt_key("-v2 aes256"),
                Some("hunter23"),
                "does not decrypt",
            ),
        ] {
            let message = SigningKey::parse(text.as_bytes(), passphrase)
                .err()
                .unwrap()
                .to_string();
            assert!(message.contains(cause), "{message}");
            assert!(
                !message.contains("hunter2") && !message.contains("MII"),
                "{message}"
            );
        }
    }

    #[test]
    fn damaged_encrypted_key_never_yields_another_key() {
        let text = Fixture::new().encrypt_key("-v2 aes256");
        let parse =
            |text: &str| SigningKey::parse(text.as_bytes(), Some("hunter2"))?.compute_fingerprint();
        let (expected, block) = (parse(&text).unwrap(), pem::parse(&text).unwrap());
        let mut runner = TestRunner::new(Config {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        });
        // The first 128 bytes hold the parameters.
        let result = runner.run(&(0..128_usize, any::<u8>()), |(index, byte)| {
            let mut der = block.contents().to_vec();
            der[index] = byte;
            let fingerprint = parse(&pem::Pem::new(block.tag(), der).to_string());
            prop_assert!(
                fingerprint
                    .ok()
                    .is_none_or(|fingerprint| fingerprint == expected)
            );
            Ok(())
        });
        result.unwrap();
    }
}
